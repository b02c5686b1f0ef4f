"""Training runs: what they report, and which rank holds the others back."""

from grafana.kit import Dashboard, Logs, Row, Series, Stat, Traces, quantiles

CHOSEN = 'run=~"$run"'


def _per_step(part: str) -> dict[str, str]:
    seconds = f'rate(obsray_train_step_seconds_total{{{CHOSEN}, part=~"{part}"}}[$__rate_interval])'
    reports = f"sum by (run) (rate(obsray_train_reports_total{{{CHOSEN}}}[$__rate_interval]))"
    return {
        "{{run}} rank {{rank}}": f"sum by (run, rank) ({seconds}) / on (run) group_left () ({reports} > 0)"
    }


_NOW = Row("Now", [
    Stat("Workers", f"sum(obsray_train_workers{{{CHOSEN}}})", unit="short", doc="Workers that are training."),
    Stat("Reports", f"sum(obsray_train_reports_total{{{CHOSEN}}})", unit="short",
         doc="Since the cluster started."),
    Stat("Checkpoints", f"sum(obsray_train_checkpoint_seconds_count{{{CHOSEN}}})", unit="short",
         doc="Committed since the cluster started."),
    Stat("Restarts", f"sum(obsray_train_restarts_total{{{CHOSEN}}})", unit="short",
         doc="After failures and drains."),
])  # fmt: skip

_PROGRESS = Row("Progress", [
    Series("Reported values",
           {"{{run}} {{metric}}": f"max by (run, metric) (obsray_train_reported_value{{{CHOSEN}}})"},
           unit="short", doc="The numbers in rank 0's latest report."),
    Series("Step time", _per_step("working|waiting"), unit="s", doc="The time between a rank's reports."),
    Series("Own work in a step", _per_step("working"), unit="s",
           doc="Without the wait for other ranks' gradients. A line above the rest is a straggler."),
    Series("Checkpoint time", quantiles("obsray_train_checkpoint_seconds"), unit="s",
           doc="To upload and commit one."),
])  # fmt: skip

_HISTORY = Row("History", [
    Logs("Runs",
         '{service_name=~".+"} | event_name =~ "obsray.train_run.(waiting|restarting|moved|finished|failed)"'),
    Traces("Runs' traces", '{ name =~ "train .*" }'),
])  # fmt: skip

DASHBOARD = Dashboard(
    "Train",
    "What runs report, each rank's pace, checkpoints and restarts.",
    variables={"run": "obsray_train_reports_total"},
    rows=[_NOW, _PROGRESS, _HISTORY],
)
