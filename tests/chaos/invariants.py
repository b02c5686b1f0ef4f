"""What must hold after a run, whatever its faults were. Each check yields its complaints."""

import collections
import os

import obsray
from obsray.history import merge
from obsray.history.readers import audit
from obsray.wire.messages.control import ClusterState, GetClusterState
from tests.support import leaks
from tests.support.clusters import here
from tests.support.waiting import wait_until


def of_the_idle_cluster(stage):
    """With the driver still there, and holding nothing."""

    def complaints():
        state = gcs.call(GetClusterState(), ClusterState)
        for status in state.nodes:
            view = status.view
            if view.state == "DRAINING":
                yield f"node {view.node_id} is still draining"
            elif view.state == "ALIVE" and view.available != view.total:
                yield f"node {view.node_id} has not got its resources back: {view.holders}"
            elif view.state == "ALIVE" and not (view.node_id == here() or status.idle_seconds):
                yield f"node {view.node_id} still has a worker or a stored object"
        if state.backlog or state.pending_groups:
            yield f"work still waits: {state.backlog} {state.pending_groups}"

    with stage.gcs() as gcs:
        try:
            wait_until(lambda: not any(complaints()), 40)
        except AssertionError:
            yield from complaints()


def of_the_machine(home):
    for process in leaks.marked_processes(os.environ[leaks.MARK]):
        yield f"process {process.pid} ({process.name()}) is left"
    for path in (*leaks.shared_memory_files(), *home.glob(".private/*/nodes/*/spill")):
        yield f"{path} is left"
    yield from tracebacks_in(home)


def tracebacks_in(home):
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
    yield from _all_delivered(events, report, collector)


def of_the_archive(cluster_id, collector, lost_heads):
    """As a machine that had no part in the cluster reads it.

    A lost head's own processes could not close their journals, and the audit must name them. No others may be open.
    """
    history = obsray.events.open_history(cluster_id)
    events = list(history.events())
    yield from _one_ending_each(events)
    report = history.audit()
    if report["written"] != report["stored"] or report["stored"] != len(events):
        yield f"the audit does not balance with {len(events)} events: {report}"
    on_lost_heads = _nodes_of(lost_heads, events)
    excused = [writer for writer in report["unsealed_writers"] if writer["node_id"] in on_lost_heads]
    if report["pending"] or not audit.is_clean({**report, "unsealed": report["unsealed"] - len(excused)}):
        yield f"the audit is not clean: {report}"
    if report["ended"] != "SHUTDOWN":
        yield f"the archive lacks the cluster's end: {report}"
    yield from _no_false_endings(events)
    epochs = [event.attributes["epoch"] for event in events if event.name == "head.took_over"]
    if epochs != list(range(2, 2 + len(lost_heads))):
        yield f"{len(lost_heads)} heads were lost, and the takeovers have the epochs {epochs}"
    if [event.cursor for event in events] != sorted({event.cursor for event in events}):
        yield "the cursors do not rise"
    yield from _all_delivered(events, report, collector)


def _no_false_endings(events):
    """A task whose owner lived to record its ending was never given up for lost."""
    endings = [event for event in events if event.name in merge.TASK_ENDINGS]
    observed = {merge.key_of(event) for event in endings if not event.inferred and event.source == "driver"}
    if wrong := [event for event in endings if event.inferred and merge.key_of(event) in observed]:
        yield f"{len(wrong)} of the driver's tasks were first given another ending, such as {wrong[0]}"


def _nodes_of(heads, events):
    """A head is one node for each raylet that it has had."""
    last = max((event.time for event in events if event.name == "head.took_over"), default=0)
    joinings = [event for event in events if event.name == "node.alive" and event.attributes["head"]]
    return {*heads, *(event.entity_id for event in joinings if event.time < last)}


def _all_delivered(events, report, collector):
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
