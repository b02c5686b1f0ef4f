"""Reads news from the history, and delivers each target's messages on a thread of its own.

The cursor and the outboxes are saved together, in the head's file `notifications.json` (format 1).
A message is marked as told after its delivery, so a restart loses none. It repeats one only if the watcher died
between the two. A new head numbers the events of its predecessor's last seconds afresh, so it goes by their ids.
"""

import contextlib
import threading
import time
from collections.abc import Callable

import msgspec

from obsray.base import ids
from obsray.base.daemon import DaemonConfig
from obsray.explain import hiding, wording
from obsray.explain.evidence import Event, Evidence
from obsray.explain.notifications import targets, troubles
from obsray.explain.notifications.outbox import Message, Outbox, Trouble
from obsray.explain.notifications.targets import Target
from obsray.history import liveness
from obsray.history.readers.history import History
from obsray.telemetry import parts, recorder
from obsray.telemetry.secrets import Secrets
from obsray.wire.head_files import HeadFile

_TROUBLES = {
    "finding.opened": troubles.of_finding,
    "job.failed": troubles.of_failed_job,
    "task.deadlocked": troubles.of_deadlock,
}
_NAMES = [*_TROUBLES, "finding.closed", "job.succeeded"]
_CATCH_UP_SECONDS = 5.0
_POLL_SECONDS = 0.5
_REMEMBERED = 600 * 10**9
_LAST_TRIES, _LAST_SECONDS = 3, 15.0


class _Saved(msgspec.Struct):
    cursor: int = 0
    outboxes: dict[str, Outbox] = {}
    format: int = 1
    epoch: int = 1
    """Of the head whose cursor this is."""
    seen: dict[str, int] = {}
    """The times of the latest events that have been read, by id."""


class Notifier:
    """The watcher's thread calls `tick` and `finish`. It shares the outboxes with the senders, under a lock."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._file = HeadFile(config, "notifications.json")
        self._state = self._file.read(_Saved) or _Saved()
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._senders = {
            target.name: threading.Thread(target=self._keep_sending, args=(target,), daemon=True)
            for target in targets.configured()
        }
        self._outboxes = {name: self._state.outboxes.setdefault(name, Outbox()) for name in self._senders}
        for sender in self._senders.values():
            sender.start()

    def tick(self, history: History) -> None:
        state, epoch = self._state, self._config.head.epoch
        is_new_head = state.epoch != epoch and bool(state.seen)
        after = max(0 if is_new_head else state.cursor, history.snapshot.expired("events"))
        if after >= history.cursor:
            return
        since = max(state.seen.values()) - _REMEMBERED if is_new_head else None
        found = history.events(name=_NAMES, after=after, since=since)
        read_until, events = history.cursor, [event for event in found if event.id not in state.seen]
        if any(event.name == "job.failed" for event in events):
            # The cause may be in the journal of another node.
            liveness.catch_up(self._config.folder, _CATCH_UP_SECONDS)
            history = history.refreshed()
        if events:
            evidence, secrets = Evidence(history), hiding.secrets_of(history, self._config.token)
            changes = [_change_for(event, evidence, secrets) for event in events]
            with self._lock:
                for change in changes:
                    for outbox in self._outboxes.values():
                        change(outbox)
                seen = state.seen | {event.id: event.time for event in events}
                oldest = max(seen.values()) - _REMEMBERED
                state.seen = {event_id: at for event_id, at in seen.items() if at >= oldest}
                state.cursor, state.epoch = read_until, epoch
                self._save()
        state.cursor, state.epoch = read_until, epoch

    def finish(self, history: History) -> None:
        """The cluster is ending, and its jobs have ended. Send what is left at once."""
        with parts.guarded("notifications"):
            liveness.catch_up(self._config.folder, _CATCH_UP_SECONDS)
            self.tick(history.refreshed())
        with self._lock:
            for outbox in self._outboxes.values():
                outbox.cluster_ends(time.time())
        self._ending.set()
        deadline = time.monotonic() + _LAST_SECONDS
        for sender in self._senders.values():
            sender.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            for name, outbox in self._outboxes.items():
                if message := outbox.next_message(time.time(), last=True):
                    _record_failure(name, message, "the cluster ended first", will_retry=False)

    def _keep_sending(self, target: Target) -> None:
        while not self._ending.wait(_POLL_SECONDS):
            self._send(target, last=False)
        for _ in range(_LAST_TRIES):
            if self._send(target, last=True):
                return
            time.sleep(_POLL_SECONDS)

    def _send(self, target: Target, last: bool) -> bool:
        """False if a message was due and could not be delivered."""
        outbox = self._outboxes[target.name]
        with self._lock:
            message = outbox.next_message(time.time(), last)
        if message is None:
            return True
        title = f"obsray {ids.short(self._config.head.cluster_id)}: {message.title}"
        try:
            failure = target.send(message._replace(title=title))
        except Exception as error:  # Its text may quote the URL.
            failure = f"Apprise raised {type(error).__name__}"
        with self._lock:
            if failure is None:
                outbox.delivered(message, time.time())
            else:
                outbox.failed(time.time())
            self._save()
        if failure is None:
            attributes = {"problems": len(message.covers)}
            recorder.record(
                "telemetry.notified", None, label=target.name, message=message.title, attributes=attributes
            )
        elif outbox.failures == 1:
            _record_failure(target.name, message, failure, will_retry=True)
        return failure is None

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # A full disk is when messages matter most.
            self._file.write(self._state)


def _change_for(event: Event, evidence: Evidence, secrets: Secrets) -> Callable[[Outbox], None]:
    if event.name == "finding.closed":
        how = troubles.how_it_ended(event, secrets)
        return lambda outbox: outbox.end(event.entity_id or "", how, time.time())
    if event.name == "job.succeeded":
        how = troubles.plain(f"Cleared. {wording.titled(event)} has since succeeded.", secrets)
        return lambda outbox: outbox.succeeded(event.label or "", how, time.time())
    # An explanation that fails must not keep anyone from being told.
    command = f"Run: obsray why {event.entity_id}"
    trouble = Trouble(event.name, event.entity_id or "", "error", event.name, command)
    with parts.guarded("explanation for a notification"):
        trouble = _TROUBLES[event.name](event, evidence, secrets)
    return lambda outbox: outbox.add(trouble, time.time())


def _record_failure(name: str, message: Message, why: str, will_retry: bool) -> None:
    recorder.record(
        "telemetry.notification_failed", None, label=name,
        message=f'the message "{message.title}" was not delivered to {name} of OBSRAY_NOTIFY: {why}',
        attributes={"problems": len(message.covers), "will_retry": will_retry},
    )  # fmt: skip
