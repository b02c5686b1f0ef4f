"""What must hold after a run, whatever its faults were. Each check yields its complaints."""

import collections
import os

import obsray
from obsray.history import merge
from obsray.history.readers import audit
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import ClusterState, GetClusterState
from tests.support import leaks
from tests.support.waiting import wait_until


def of_the_idle_cluster(stage):
    """With the driver still there, and holding nothing."""
    head = stage.nodes[0]

    def complaints():
        state = gcs.call(GetClusterState(), ClusterState)
        for status in state.nodes:
            view = status.view
            if view.state == "DRAINING":
                yield f"node {view.node_id} is still draining"
            elif view.state == "ALIVE" and view.available != view.total:
                yield f"node {view.node_id} has not got its resources back: {view.holders}"
            elif view.state == "ALIVE" and not (view.head or status.idle_seconds):
                yield f"node {view.node_id} still has a worker or a stored object"
        if state.backlog or state.pending_groups:
            yield f"work still waits: {state.backlog} {state.pending_groups}"

    with GcsClient(head.address, head.folder.token(), 60) as gcs:
        try:
            wait_until(lambda: not any(complaints()), 40)
        except AssertionError:
            yield from complaints()


def of_the_machine(home):
    for process in leaks.marked_processes(os.environ[leaks.MARK]):
        yield f"process {process.pid} ({process.name()}) is left"
    for path in (*leaks.shared_memory_files(), *home.glob(".private/*/nodes/*/spill")):
        yield f"{path} is left"
    for path in home.glob(".private/*/nodes/*/*.err"):
        if "Traceback" in (text := path.read_text(errors="replace")):
            yield f"{path.name}: {text[-1500:]}"


def of_the_history(collector, disk_was_full):
    history = obsray.events.open_history()
    events = list(history.events())
    yield from _one_ending_each(events)
    report = history.audit()
    if report["written"] != report["stored"] + report["pending"] + report["lost"] or report["pending"]:
        yield f"the audit does not balance: {report}"
    if report["lost"] and not any(event.name == "telemetry.gap" for event in events):
        yield f"{report['lost']} records are lost, and no gap says so"
    excused = report["lost"] if disk_was_full else 0
    if not audit.is_clean(
        {**report, "lost": report["lost"] - excused, "written": report["written"] - excused}
    ):
        yield f"the audit is not clean: {report}"
    received = {item.attributes["log.record.uid"] for item in collector.events()}
    folded = ("task.submitted", "task.running")
    missing = [event for event in events if event.id not in received and event.name not in folded]
    if len(missing) > sum(sink["waiting"] for sink in report["sinks"]):
        yield f"the collector lacks {len(missing)} events that the audit calls delivered, such as {missing[0]}"


def _one_ending_each(events):
    for event_id, count in collections.Counter(event.id for event in events).items():
        if count > 1:
            yield f"event {event_id} is stored {count} times"
    lives = collections.defaultdict(list)
    for event in events:
        if event.state is not None and event.entity not in ("object", "queue"):
            lives[merge.key_of(event)].append(event)
    for key, life in lives.items():
        endings = [event for event in life if event.name in merge.endings()]
        observed = sum(not event.inferred for event in endings)
        if not endings or observed > 1 or len(endings) - observed > 1:
            story = [f"{event.name} {event.reason or ''}{'?' * event.inferred}" for event in life]
            yield f"{key} ({life[0].label}) has {len(endings)} endings: {story}"
