"""Each alert rule, run by `promtool` on series that should and should not raise it."""

import json
import subprocess

import yaml

from tests.stack.queries import GRAFANA
from tests.support.programs import require_program

RULES = GRAFANA / "stack" / "alerts.yaml"

STEADY, RISING, ONCE = "0x12", "0+10x12", "0x8 1x3"

# For each alert: series with a value a minute, and the labels of what must fire at the tenth minute.
CASES = {
    "ObsrayNodeLost": (
        {
            'obsray_node_deaths_total{reason="HEARTBEAT_LOST"}': ONCE,
            'obsray_node_deaths_total{reason="DRAINED"}': ONCE,
            'obsray_node_deaths_total{reason="SHUTDOWN"}': ONCE,
            'obsray_node_deaths_total{reason="NODE_DIED"}': "0 1x11",
        },
        ['reason="HEARTBEAT_LOST"'],
    ),
    "ObsrayTasksFailing": (
        {
            'obsray_task_attempts_total{label="bad",state="FAILED"}': RISING,
            'obsray_task_attempts_total{label="bad",state="FINISHED"}': RISING,
            'obsray_task_attempts_total{label="good",state="FAILED"}': "0+1x12",
            'obsray_task_attempts_total{label="good",state="FINISHED"}': "0+100x12",
            'obsray_task_attempts_total{label="idle",state="FAILED"}': "50x12",
        },
        ['label="bad"'],
    ),
    "ObsrayWorkInfeasible": (
        {
            'obsray_waiting{entity="actor",reason="INFEASIBLE"}': "1x12",
            'obsray_waiting{entity="queue",reason="INFEASIBLE"}': ONCE,
            'obsray_waiting{entity="queue",reason="RESOURCES_BUSY"}': "9x12",
        },
        ['entity="actor"'],
    ),
    "ObsrayActorCrashLoop": (
        {
            'obsray_actor_restarts_total{label="Flaky"}': "0+1x12",
            'obsray_actor_restarts_total{label="Unlucky"}': ONCE,
        },
        ['label="Flaky"'],
    ),
    "ObsrayFinding": (
        {'obsray_findings{reason="STALLED"}': "1x12", 'obsray_findings{reason="SKEW"}': "0x12"},
        ['reason="STALLED"'],
    ),
    "ObsrayEventsLost": (
        {
            "obsray_events_lost_total": ONCE,
            'obsray_sink_records_total{sink="strict",outcome="rejected"}': ONCE,
            'obsray_sink_records_total{sink="fine",outcome="rejected"}': STEADY,
            'obsray_sink_records_total{sink="fine",outcome="delivered"}': RISING,
        },
        ["", 'sink="strict"'],
    ),
    "ObsraySinkBehind": (
        {'obsray_sink_lag_seconds{sink="down"}': "0+60x12", 'obsray_sink_lag_seconds{sink="busy"}': "5x12"},
        ['sink="down"'],
    ),
}


def promtool(*args):
    done = subprocess.run([require_program("promtool"), *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_configuration_and_its_rules():
    promtool("check", "config", GRAFANA / "stack" / "prometheus.yaml")


def test_each_alert_fires_for_its_trouble_and_nothing_else(tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(CASES)
    tests = [
        {
            "name": alert,
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})',
                    "eval_time": "10m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}",{it}}}', "value": 1} for it in firing],
                }
            ],
        }
        for alert, (series, firing) in CASES.items()
    ]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "cases.json")
