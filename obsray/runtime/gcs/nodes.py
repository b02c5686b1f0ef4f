"""The life of nodes: ALIVE, DRAINING, DEAD. Only this table ends one."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from obsray.base import formatting, ids, resources
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.retention import Retention
from obsray.runtime.scheduling.outcomes import describe_holder
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.view_changes import Publisher
from obsray.telemetry.recorder import event
from obsray.wire.messages.base import Done, Failure, Holder, Message, NodeView, Refused
from obsray.wire.messages.cluster import Report, Views, Welcome
from obsray.wire.messages.control import Backlog, DrainNode, NodeStatus

_STALL_SECONDS = 2.0
_FORGOTTEN = Failure("NODE_DIED", "the node was declared dead while it was out of touch")
_ORDERLY = ("DRAINED", "SHUTDOWN")


class NodeTable:
    """Each node's last report, and when it was heard. Only the GCS's loop touches it."""

    def __init__(
        self, effects: Effects, timeout: float, drain_seconds: float, on_death: Callable[[str, Failure], None]
    ) -> None:
        self.views = ClusterResourceManager()
        self._effects = effects
        self._timeout = timeout
        self._drain_seconds = drain_seconds
        self._on_death = on_death
        self._reports: dict[str, Report] = {}
        self._busy_at: dict[str, float] = {}
        self._drain_began: dict[str, int] = {}
        self._news = Publisher(effects.now)
        self._ticked = effects.now()
        for view in effects.load("nodes", NodeView):
            self.views.update(view)
        self._heard = dict.fromkeys(self.views.live, self._ticked)
        self._retention = Retention(effects.now, timeout)
        for node_id in self.views.dead:
            self._retention.ended(node_id)

    def forget_old(self) -> None:
        for node_id in self._retention.due():
            del self.views.dead[node_id]
            self._effects.forget("nodes", node_id)

    def report(self, report: Report) -> bool:
        """Take a heartbeat. True if the node's resources may have changed."""
        view, node_id = report.view, report.view.node_id
        if node_id in self.views.dead:
            self._effects.send(node_id, Views([self.views.dead[node_id]]))
            return False
        joining = node_id not in self.views.live
        if joining and view.joined and not view.head:
            self._effects.send(node_id, Views([replace(view, state="DEAD", death=_FORGOTTEN)]))
            return False
        now = self._heard[node_id] = self._effects.now()
        last = self._reports.get(node_id)
        if last is None or not (last.idle and report.idle):
            self._busy_at[node_id] = now
        if report.backlog is None and last is not None:
            report.backlog = last.backlog
        self._reports[node_id] = report
        changed = self.views.update(replace(view, state="ALIVE"))
        if joining:
            message = resources.describe({k: v for k, v in view.total.items() if k in ("CPU", "GPU")})
            self._record("node.alive", view, message=message, attributes=attributes_of(view))
            self._publish(self.views.reported(node_id))
        elif changed:
            self._news.note(self.views.reported(node_id))
        if report.holdings is not None:
            self._effects.send(node_id, Welcome([self._news.as_told(each.view) for each in self.statuses()]))
        return changed

    def drain(self, request: DrainNode) -> Message:
        wanted = request.node_id.lower()
        matches = [node_id for node_id in (*self.views.live, *self.views.dead) if node_id.startswith(wanted)]
        if len(matches) != 1:
            return Refused(f"{len(matches) or 'no'} nodes have an id that starts with {request.node_id!r}")
        view = self.views.reported(matches[0])
        report = self._reports.get(view.node_id)
        if view.head:
            return Refused("the head cannot be drained, since the cluster ends with it; use `obsray stop`")
        if view.state == "DEAD":
            return Refused(f"node {ids.short(view.node_id)} is already dead")
        if view.state == "DRAINING":
            if request.deadline_seconds is not None:
                self._hasten(view, request.deadline_seconds)
            return Done()
        if request.only_if_idle and not (report and report.idle):
            return Refused(f"node {ids.short(view.node_id)} is not idle")
        seconds = self._drain_seconds if request.deadline_seconds is None else request.deadline_seconds
        began = self._drain_began[view.node_id] = self._effects.wall_ns()
        deadline = began + int(seconds * 1e9)
        view = replace(
            view,
            state="DRAINING",
            drain_reason=request.reason,
            drain_deadline=deadline,
            drain_seconds=seconds,
        )
        self.views.update(view)
        remaining = report.remaining if report else []
        because = f"{request.reason}; " if request.reason else ""
        self._record(
            "node.draining",
            view,
            message=f"{because}deadline in {seconds:g} s; {_still_there(remaining)}",
            attributes={
                "drain_reason": request.reason,
                "deadline": deadline,
                "remaining": _listed(remaining),
            },
        )
        self._publish(view)
        return Done()

    def _hasten(self, view: NodeView, seconds: float) -> None:
        """A second drain, such as a notice of preemption, may bring the deadline forward but not put it off."""
        deadline = self._effects.wall_ns() + int(seconds * 1e9)
        if deadline < (view.drain_deadline or 0):
            view = replace(view, drain_deadline=deadline, drain_seconds=seconds)
            self.views.update(view)
            message = f"deadline now in {seconds:g} s"
            self._record("node.deadline_moved", view, message=message, attributes={"deadline": deadline})
            self._publish(view)

    def end(self, node_id: str, failure: Failure, remaining: Sequence[Holder] = ()) -> None:
        if node_id not in self.views.live:
            return
        view = self.views.reported(node_id)
        event_id = self._record(
            "node.dead",
            view,
            reason=failure.reason,
            message=f"{failure.message}; {_still_there(remaining)}" if remaining else failure.message,
            caused_by=failure.caused_by,
            severity="info" if failure.reason in _ORDERLY else "error",
            attributes={"remaining": _listed(remaining)} if remaining else None,
        )
        reason = failure.reason if failure.reason in ("PREEMPTED", *_ORDERLY) else "NODE_DIED"
        consequence = Failure(reason, f"node {ids.short(node_id)} has gone: {failure.message}", event_id)
        view = replace(view, state="DEAD", available={}, bundles=[], holders=[], death=consequence)
        self.views.update(view)
        self._publish(view)
        self._effects.send(node_id, Views([view]))
        for table in (self._reports, self._heard, self._busy_at):
            table.pop(node_id, None)
        self._retention.ended(node_id)
        if (began := self._drain_began.pop(node_id, None)) is not None:
            error = None if failure.reason == "DRAINED" else failure.message
            self._effects.span("drain node", began, None, {"obsray.node_id": node_id}, error)
        self._on_death(node_id, consequence)

    def check_heartbeats(self) -> None:
        now = self._effects.now()
        stalled, self._ticked = now - self._ticked, now
        if stalled > _STALL_SECONDS:
            # This process was not listening, so the silence may be its own.
            self._heard = {node_id: heard + stalled for node_id, heard in self._heard.items()}
        for node_id, heard in list(self._heard.items()):
            if now - heard > self._timeout and not self.views.live[node_id].head:
                self.end(
                    node_id, Failure("HEARTBEAT_LOST", f"no heartbeat for {formatting.seconds(now - heard)}")
                )

    @property
    def has_news(self) -> bool:
        return bool(self._news) and len(self.views.live) > 1

    def gossip(self) -> None:
        if (message := self._news.take(len(self.views.live))) is not None:
            self.broadcast(message)

    def broadcast(self, message: Message) -> None:
        for node_id in self.views.live:
            self._effects.send(node_id, message)

    def statuses(self) -> list[NodeStatus]:
        now = self._effects.now()
        statuses = [NodeStatus(view, 0.0, []) for view in self.views.dead.values()]
        for node_id in self.views.live:
            report = self._reports.get(node_id)
            idle = now - self._busy_at[node_id] if report and report.idle else 0.0
            statuses.append(
                NodeStatus(
                    self.views.reported(node_id),
                    idle,
                    report.processes if report else [],
                    report.memory if report else None,
                )
            )
        return sorted(statuses, key=lambda status: not status.view.head)

    def backlog(self) -> list[Backlog]:
        return [entry for report in self._reports.values() for entry in report.backlog or ()]

    def _publish(self, view: NodeView) -> None:
        self._effects.save("nodes", view.node_id, view)
        self._news.told(view)
        self.broadcast(Views([view]))

    def _record(self, name: str, view: NodeView, **fields: Any) -> str:
        return self._effects.record(
            event(name, view.node_id, label=view.hostname, node_id=view.node_id, **fields)
        )


def attributes_of(view: NodeView) -> dict[str, Any]:
    """Those of its first event."""
    return {
        "resources": resources.to_floats(view.total),
        "labels": view.labels,
        "host": view.host,
        "head": view.head,
    }


def _listed(remaining: Sequence[Holder]) -> list[dict[str, Any]]:
    return [describe_holder(holder) for holder in remaining]


def _still_there(remaining: Sequence[Holder]) -> str:
    names = ", ".join(holder.label for holder in remaining[:5]) + (", ..." if len(remaining) > 5 else "")
    return f"still there: {names}" if remaining else "nothing runs there"
