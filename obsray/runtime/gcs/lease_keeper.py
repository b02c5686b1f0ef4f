"""The active head's side of the lease: renewing it, and what the GCS does while PostgreSQL is away."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from obsray.base import formatting, leadership, settings
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.gcs.lease import Leased
from obsray.runtime.gcs.postgres import Postgres
from obsray.runtime.gcs.tenure import head_event
from obsray.telemetry import metrics, recorder
from obsray.wire.gcs_client import GcsClient, GcsRefused, GcsUnreachable
from obsray.wire.messages.control import Head

_RENEWALS = 5
"""In the length of one lease."""
_TROUBLE_SECONDS = 2.0
"""A shorter wait for the database is not worth an event."""
_NOTICE_SECONDS = 1.0


class LeaseKeeper:
    """Only the GCS's loop calls it. That loop waits while the database is away, and `announce` is called meanwhile."""

    def __init__(self, url: str, folder: ClusterFolder, head: HeadInfo, token: str) -> None:
        self.database = Leased(Postgres(url, head.node_id), head, settings.HEAD_LEASE.get())
        self.database.server.meanwhile = self._meanwhile
        self.interval = min(self.database.seconds / _RENEWALS, _NOTICE_SECONDS)
        self.announce: Callable[[Head], None] = lambda _: None
        self.standbys: list[str] = []
        self.waited = 0.0
        """All the seconds that the loop has spent waiting, in which it could hear nobody."""
        self._folder, self._head, self._token = folder, head, token
        self._trouble = ""
        self._trouble_began = self._announced_at = self._last_wait = 0.0
        self._search: threading.Thread | None = None
        self._reachable = metrics.instrument("obsray_head_state_reachable")

    def renew(self) -> None:
        standbys, new = self.database.renew()
        for address in new:
            self._record("head.standing_by", {"standby": address}, message=f"the head at {address} stands by")
        # One that could not reach the database either is still worth asking.
        if standbys or not self._trouble:
            self._head = replace(self._head, others=standbys)
        self.standbys = standbys
        metrics.instrument("obsray_head_standbys").set(len(standbys))
        if self._trouble:
            seconds, self._trouble = time.monotonic() - self._trouble_began, ""
            message = f"{self.database.server.place} answers again, after {formatting.seconds(seconds)}"
            self._record("head.reconnected", {"seconds": round(seconds, 3)}, message=message)
        self._reachable.set(1)
        self._tell()

    def make_sure(self) -> None:
        """Before anything is sent. A head that was paused finds out here that it has been replaced."""
        while self._trouble or time.monotonic() >= self.database.sure_until:
            self.renew()

    def _meanwhile(self, trouble: str, waited: float) -> None:
        now = time.monotonic()
        self.waited += min(waited, now - self._last_wait)
        self._last_wait = now
        if waited >= _TROUBLE_SECONDS and trouble and not self._trouble:
            self._trouble, self._trouble_began = trouble, time.monotonic() - waited
            self._record("head.waiting", {}, reason="STATE_UNREACHABLE", message=trouble)
            self._reachable.set(0)
            self._tell()
        elif time.monotonic() - self._announced_at >= _NOTICE_SECONDS:
            self._tell()
        if self._trouble and self._head.others and not (self._search and self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_successor, name="successor", daemon=True)
            self._search.start()

    def _tell(self) -> None:
        self._announced_at = time.monotonic()
        leadership.note_lease(self._folder, self._head, self.database.sure_until)
        self.announce(Head(self._head, self._trouble))

    def _look_for_successor(self) -> None:
        """If only this head is cut off from the database, the other heads are the only ones who can tell it."""
        own = self._head
        with (
            contextlib.suppress(GcsRefused, GcsUnreachable),
            GcsClient(",".join(own.others), self._token, 2) as gcs,
        ):
            gcs.head(lambda head: head.cluster_id == own.cluster_id and head.epoch > own.epoch)
            os._exit(leadership.REPLACED)

    def _record(self, name: str, attributes: dict[str, Any], **fields: Any) -> None:
        """Straight into the journal, since these change no table."""
        if (journal := recorder.journal()) is not None:
            journal.append(head_event(name, self._head, time.time_ns(), attributes, **fields))
