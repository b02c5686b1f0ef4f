"""Notifications and filtered webhooks of a real cluster, to a server on loopback."""

import os
import signal

import psutil
import pytest

import obsray
from obsray.base import layout
from obsray.base.settings import SettingError
from obsray.events import record
from obsray.explain.notifications import targets
from obsray.explain.notifications.outbox import Message
from tests.support.programs import run_script
from tests.support.receiver import receiving
from tests.support.waiting import wait_until

GOOD, FLAKY = "/hook/T0SECRETGOODPATH", "/hook/T0SECRETFLAKYPATH"


def watcher():
    processes = [each for node in layout.running_nodes() for each in node.processes]
    return next((each.pid for each in processes if each.role == "watcher"), None)


def fail_a_job():
    """This process joins as a driver, and its job fails."""
    with pytest.raises(ValueError), obsray.init(address="auto"):

        @obsray.remote
        def load():
            print(os.environ.get("OBSRAY_NOTIFY"))
            raise ValueError(f"bad <b>shard</b> {os.getpid()} \x1b[31m @everyone {os.environ['DB_PASSWORD']}")

        obsray.get(load.remote())


def test_someone_is_told_once_through_an_outage_and_a_restart(cluster, home, monkeypatch):
    with receiving() as server:
        server.down.add(FLAKY)
        monkeypatch.setenv("DB_PASSWORD", "hunter2hunter2")
        with monkeypatch.context() as head:
            head.setenv("OBSRAY_NOTIFY", f"json://{server.address}{GOOD} json://{server.address}{FLAKY}")
            filtered = f"webhook+http://{server.address}/events#severity=error&name=job.*+task.*&label=load"
            head.setenv("OBSRAY_EXPORTERS", filtered)
            cluster.add_node(num_cpus=1)
        good, flaky = server.posts[GOOD], server.posts[FLAKY]
        for _ in range(3):
            fail_a_job()
        (first,) = wait_until(lambda: good)
        assert first["type"] == "failure"
        assert (
            "Root cause: Task load" in first["message"] and "ValueError: bad <b>shard</b>" in first["message"]
        )
        assert "\x1b" not in first["message"] and "@everyone" not in first["message"]
        assert "hunter2" not in first["message"]
        *_, job, _, cluster_id = first["message"].partition("run: ")[2].partition("\n")[0].split()
        assert obsray.why(job, cluster=cluster_id).root.label == "load"

        (refused,) = wait_until(lambda: list(obsray.events.query(name="telemetry.notification_failed")))
        assert refused.label == "URL 2 (json)" and "503" in refused.message
        wait_until(lambda: list(obsray.events.query(name="telemetry.notified")))
        assert not any("T0SECRET" in " ".join(each.cmdline()) for each in psutil.Process().children(True))
        os.kill(killed := watcher(), signal.SIGKILL)
        wait_until(lambda: watcher() not in (None, killed))
        server.down.clear()
        assert "It happened 3 times" in wait_until(lambda: flaky)[0]["message"]

        with obsray.init(address="auto"):
            about = {"label": "Cache", "reason": "MEMORY_GROWTH"}
            details = {
                "key": "k",
                "advice": "Bound it.",
                "culprit": {"entity": "actor", "entity_id": "ab", "label": "Cache"},
            }
            details |= {"affected": [], "number": 1, "since": 1, "evidence": {}}
            record("finding.opened", "f1" * 8, message="Cache grows.", attributes=details, **about)
            wait_until(lambda: len(good) == 2)
            assert "Cache grows.\nBound it." in good[1]["message"]
            record(
                "finding.closed", "f1" * 8, message="It is flat.", attributes={"ending": "CLEARED"}, **about
            )
        cluster.shutdown()
    assert len(good) == 3 and good[2]["type"] == "success"
    assert "Cleared: MEMORY_GROWTH in Cache\nCleared. It is flat." in good[2]["message"]
    assert "has since succeeded" in good[2]["message"]
    assert sum("Root cause" in each["message"] for each in flaky) == 1

    history = obsray.events.open_history()
    assert [line.body for line in history.logs(stream="stdout")] == ["None"] * 3
    assert "T0SECRET" not in repr(list(history.events()))
    assert [path for path in home.rglob("*") if path.is_file() and b"T0SECRET" in path.read_bytes()] == []
    assert [event["name"] for batch in server.posts["/events"] for event in batch] == ["task.failed"] * 3
    (sink,) = history.audit()["sinks"]
    assert (sink["delivered"], sink["folded"], sink["waiting"]) == (3, sink["stored"] - 3, 0)


def test_a_job_that_fails_as_its_cluster_ends_is_told(tmp_path):
    with receiving() as server:
        source = "import obsray; obsray.init(num_cpus=0); raise KeyError('customer')"
        run_script(source, tmp_path, env={"OBSRAY_NOTIFY": f"json://{server.address}{GOOD}"}, check=False)
    (message,) = server.posts[GOOD]
    assert "KeyError: 'customer'" in message["message"] and message["title"].endswith(".py failed")


def test_a_bad_url_stops_the_start_and_is_not_quoted(monkeypatch):
    monkeypatch.setenv("OBSRAY_NOTIFY", "json://127.0.0.1:1/ok slakc://T0SECRET/x")
    with pytest.raises(ValueError, match=r"OBSRAY_NOTIFY: Apprise does not accept URL 2 \(slakc\)") as raised:
        obsray.init(num_cpus=0)
    assert "T0SECRET" not in str(raised.value)


@pytest.mark.parametrize("option", ["severity=loud", "entity=tsak", "since=soon", "job=a&job=b", "limit=3"])
def test_a_bad_filter_is_refused(option):
    from obsray.aggregator.export import sinks

    with pytest.raises(SettingError):
        sinks.at(f"webhook+http://127.0.0.1:1/#{option}").create()


def test_text_stays_text_for_a_service_that_takes_html():
    with receiving() as server:
        target = targets.Target(f"json://{server.address}/html?format=html", 1)
        assert target.send(Message("title", "<script>alert(1)</script>", "error", {})) is None
    assert "&lt;script&gt;" in server.posts["/html"][0]["message"]
