"""One run of `known_answers.py`, read after its cluster has ended."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import empty_pb2, unknown_fields
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
)

import obsray
from tests.support.otlp import Receiver, value_of
from tests.support.programs import cli_json, run_cli

PROGRAM = Path(__file__).with_name("known_answers.py")
MB = 10**6

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def truth(module_home):
    return json.loads(subprocess.check_output([sys.executable, PROGRAM]))


def functions(subject, **options):
    return {row.function: row for row in obsray.profile(subject, **options).functions()}


def attempt(label):
    return obsray.events.sql(f"select * from tasks where label = '{label}'").to_pylist()[0]


@pytest.mark.parametrize("label", ["phases", "holds_the_gil"])
def test_each_function_has_the_share_that_it_measured(truth, label):
    rows, whole = functions(label), sum(truth[label].values())
    for name, seconds in truth[label].items():
        assert rows[name].total_seconds / rows[label].total_seconds == pytest.approx(seconds / whole, abs=0.1)
    assert rows[label].total_seconds == pytest.approx(whole, rel=0.2)
    assert rows["rest"].cpu_seconds < 0.1 and rows["rest"].waiting_seconds > 0.8 * rows["rest"].self_seconds
    assert PROGRAM.read_text().splitlines()[rows["rest"].line - 1].endswith("# the wait")
    assert sum(row.cpu_seconds for row in rows.values()) == pytest.approx(
        attempt(label)["cpu_seconds"], rel=0.2
    )


def test_tasks_of_a_millisecond_are_seen_where_they_compute_and_not_at_the_socket():
    rows = functions("brief")
    whole = sum(row.self_seconds for row in rows.values())
    assert rows["spin"].total_seconds > 0.8 * whole
    assert rows["parse"].total_seconds / rows["spin"].total_seconds == pytest.approx(0.3, abs=0.1)
    (total,) = obsray.events.sql(
        "select sum(cpu_seconds) as cpu from tasks where label = 'brief'"
    ).to_pylist()
    assert 5.9 < total["cpu"] < 7.5


def test_a_killed_task_keeps_its_profile_even_if_c_code_kept_the_gil():
    assert 1.9 < functions("killed")["rest"].waiting_seconds < 3.5
    assert functions("killed_in_c")["killed"].waiting_seconds > 3
    figures = attempt("killed")
    assert [figures[name] for name in ("run_seconds", "cpu_seconds", "peak_memory_bytes")] == [None] * 3


def test_a_spike_of_memory_belongs_to_its_task_alone():
    assert 400 * MB < attempt("spike")["peak_memory_bytes"] < 500 * MB
    assert attempt("after_the_spike")["peak_memory_bytes"] < 100 * MB


def test_a_task_has_the_cpu_time_of_its_threads_and_children():
    assert 0.48 < attempt("delegates")["cpu_seconds"] < 0.8
    assert functions("delegates")["spin"].cpu_seconds == pytest.approx(0.2, abs=0.1)


def test_a_task_is_not_charged_for_the_waits_of_a_thread_that_an_earlier_one_left():
    rows = functions("read->clean")
    assert "score" in rows and "rest" not in rows


def test_a_step_of_a_fused_label_names_the_whole():
    assert obsray.profile("clean").title == "read->clean"


@pytest.mark.parametrize(("kind", "cpu", "wait"), [("Async", 0.6, 2.0), ("Threaded", 0.4, 1.0)])
def test_overlapping_calls_each_have_their_own_time_and_no_peak(kind, cpu, wait):
    computes, waits = attempt(f"{kind}.computes"), attempt(f"{kind}.waits")
    assert cpu <= computes["cpu_seconds"] < cpu + 0.2 and waits["cpu_seconds"] < 0.05
    assert computes["peak_memory_bytes"] is None and waits["run_seconds"] >= wait - 0.01
    assert functions(f"{kind}.computes")["spin"].cpu_seconds == pytest.approx(cpu, rel=0.35)
    assert functions(waits["entity_id"])["waits"].total_seconds == pytest.approx(
        waits["run_seconds"], rel=0.3
    )
    assert {"computes", "waits"} <= functions(kind).keys()


def test_an_actor_is_found_by_its_name_and_an_async_generator_is_seen_waiting():
    assert functions("looper")["streams"].waiting_seconds > 0.6


def test_a_job_has_its_driver_but_not_the_drivers_waits_for_tasks_nor_our_frames():
    rows = functions(PROGRAM.name)
    assert rows["in_the_driver"].total_seconds > 0.1
    assert 0.6 < rows["<module>"].waiting_seconds < 4  # It slept for a second, and spent many more in `get`.
    assert not any(row.file.startswith("obsray/") for row in rows.values())
    assert functions(PROGRAM.name, all_frames=True)["get"].file.startswith("obsray/")


def test_why_says_where_the_time_went():
    assert "in `rest` (known_answers.py:" in obsray.why("Threaded.waits").summary
    assert obsray.why("Threaded.waits").summary.endswith(", waiting.")


def test_usage_agrees_with_the_attempts_and_the_audit_balances():
    rows = obsray.events.sql(
        "select role, sum(cpu_seconds) as cpu, sum(calls) as calls from usage group by 1"
    )
    by_role = {row["role"]: row for row in rows.to_pylist()}
    assert {"driver", "worker", "actor", "raylet", "gcs", "aggregator"} <= by_role.keys()
    (tasks,) = obsray.events.sql("select sum(cpu_seconds) as cpu from tasks").to_pylist()
    assert 0.8 * tasks["cpu"] < by_role["worker"]["cpu"] + by_role["actor"]["cpu"] < 1.6 * tasks["cpu"]
    counted = "select sum(amount) as n from metrics where name = 'obsray_task_attempts_total' and labels like '%brief%'"
    assert obsray.events.sql(counted).to_pylist() == [{"n": 6000}]
    assert cli_json("audit")[0]["samples"]["stored"] > 100
    assert any(row.cpu and row.entity != "driver" for row in obsray.top())


def test_every_form_of_a_profile_has_the_same_time(tmp_path):
    rows = cli_json("profile", "phases", "-o", tmp_path / "p.speedscope.json")
    assert list(rows[0])[:6] == ["function", "file", "line", "self_seconds", "total_seconds", "cpu_seconds"]
    whole = pytest.approx(sum(row["self_seconds"] for row in rows), abs=0.01)
    assert sum(json.loads((tmp_path / "p.speedscope.json").read_text())["profiles"][0]["weights"]) == whole
    assert (
        obsray.events.sql("select sum(seconds) from profiles where label = 'phases'")[0][0].as_py() == whole
    )

    def fields(data, number):
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        return [field.data for field in found if field.field_number == number]

    obsray.profile("phases", output=tmp_path / "p.pprof")
    pprof = gzip.decompress((tmp_path / "p.pprof").read_bytes())
    assert fields(pprof, 6)[0] == b"" and b"score" in fields(pprof, 6)
    assert len(fields(pprof, 2)) == len(obsray.profile("phases").spent)


def test_a_wrong_name_or_ending_gets_one_line(tmp_path):
    wrong = run_cli("profile", "phases", "-o", tmp_path / "p.svg", check=False)
    assert (wrong.returncode, wrong.stderr.count("\n")) == (2, 1) and ".pprof" in wrong.stderr
    with pytest.raises(obsray.events.HistoryError, match="has the id or label 'absent'"):
        obsray.profile("absent")


def test_otlp_has_profiles_when_asked_and_spans_have_the_figures():
    with Receiver() as receiver:
        run_cli("export", "--to", f"otlp+{receiver.url}?profiles=true", "--from-start")
    (span,) = receiver.spans("spike")
    figures = attempt("spike")
    assert [span.attributes[f"obsray.{name}"] for name in ("cpu_seconds", "peak_memory_bytes")] == [
        figures["cpu_seconds"], figures["peak_memory_bytes"],
    ]  # fmt: skip
    waited = 0
    for request in (each for each in receiver.requests if each.path == "/v1development/profiles"):
        message = ExportProfilesServiceRequest.FromString(request.body)
        shared, text = message.dictionary, message.dictionary.string_table
        for profile in (p for group in message.resource_profiles for p in group.scope_profiles[0].profiles):
            for sample in profile.samples if text[profile.sample_type.type_strindex] == "wall" else ():
                innermost = shared.location_table[shared.stack_table[sample.stack_index].location_indices[0]]
                name = text[shared.function_table[innermost.lines[0].function_index].name_strindex]
                labels = [value_of(shared.attribute_table[index].value) for index in sample.attribute_indices]
                waited += sample.values[0] / 1e9 * (name == "rest" and "phases" in labels)
    assert waited == pytest.approx(functions("phases")["rest"].self_seconds, abs=0.01)
