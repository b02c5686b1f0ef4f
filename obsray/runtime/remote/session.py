"""The session of a driver on a machine without a node. It starts no process, listens on no port and writes no file."""

import contextlib
import os
import pickle
import socket
import threading
from functools import partial

from obsray.base import addresses, exceptions, formatting, ids
from obsray.base.layout import HeadInfo
from obsray.runtime.owner import failures
from obsray.runtime.remote.journal import RemoteJournal
from obsray.runtime.remote.link import PATIENCE_SECONDS, TICK_SECONDS, Link
from obsray.runtime.remote.objects import RemoteObjects
from obsray.runtime.remote.references import RemoteReferences
from obsray.runtime.remote.work import RemoteWork
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.session import Session
from obsray.runtime.session.threads import Threads
from obsray.telemetry import recorder, setup
from obsray.telemetry.catalogue.remote import RECONNECT_TIMEOUT
from obsray.telemetry.records import Writer
from obsray.wire import head_port, messages
from obsray.wire.connection import Connection
from obsray.wire.endpoint import name_of
from obsray.wire.messages import leases, remote
from obsray.wire.messages.base import Done, Failure, JobConfig, Message, Refused
from obsray.wire.messages.calls import Value
from obsray.wire.requests import OnAnswer, Respond, ignore

_START_SECONDS = 180.0
_RECORDS_SECONDS = 0.02


def connect(address: str, token: str, job: JobConfig) -> "RemoteSession":
    """Have the head start a proxy for this job."""
    request = remote.StartProxy(job, socket.gethostname(), RECONNECT_TIMEOUT.get())
    gateway, _ = head_port.Gateway.first_of(address, token)
    with contextlib.closing(gateway):
        proxy = gateway.ask(request, _START_SECONDS)
    job.driver_node = proxy.node.node_id
    return RemoteSession(address, gateway, request, proxy, token)


class RemoteSession(Session):
    """Has a link to a proxy in place of `owner`, `raylet`, `endpoint` and `store`, and keeps that link connected."""

    references: RemoteReferences
    journal: RemoteJournal

    def __init__(
        self,
        heads: str,
        gateway: head_port.Gateway,
        request: remote.StartProxy,
        proxy: remote.ProxyStarted,
        token: str,
    ) -> None:
        self.remote_address = addresses.REMOTE + gateway.address
        self.address, self.frame_limit = proxy.address, proxy.frame_limit
        self.last_value: Value | None = None
        """What unfinished tasks have as their result, once the session is over."""
        self._gateway, self._timeout = gateway, request.timeout
        self._attempts: list[tuple[Connection, float]] = []
        """Connections that are being made, each with the length of the silence when it was begun."""
        self._connected_at = 0.0
        self._warned = self._looking = False
        self._heads = heads
        self._file_threads = Threads(4, "obsray-files")
        super().__init__(name_of(proxy.address), proxy.node, token, request.job, driver=True)

    @property
    def head(self) -> HeadInfo:
        return self.node.head

    def introduce(self) -> None:
        self.post(self.link.send, remote.Introduction(self.job.runtime_env))

    def ask_gcs(self, request: Message, on_answer: OnAnswer = ignore) -> None:
        self._send_records()
        self.link.ask(leases.ForGcs(messages.raw(request)), on_answer)

    def deliver_records(self) -> None:
        self.post(self._ask_after_records, Done(), answered := Signal())
        if self.ended is None:
            with contextlib.suppress(exceptions.RayError):  # The history can be read all the same.
                self.blocking.wait(answered, None)
        else:
            self.blocking.wait_even_if_ended(answered, PATIENCE_SECONDS)

    def end(self, failure: Failure, error: exceptions.RayError) -> None:
        if self.ended is None:
            self.ended, self.last_value = error, failures.as_value(error, failure)
            self.link.send(remote.Ended(failure, b""))
            try:
                self.references.fail_pending(self.last_value)
            finally:
                self.blocking.wake_all()

    def say_goodbye(self) -> None:
        """`close` does, after the last records."""

    def close(self) -> None:
        """Waits for a connection that is down, until it is back or given up."""
        try:
            recorder.close_journal()
            self.post(self._ask_after_records, leases.Goodbye(), answered := Signal())
            if self._thread.is_alive() and not self.loop.in_step:
                self.blocking.wait_even_if_ended(answered, None)
        finally:
            super().close()
            self._file_threads.close()

    def before_fork(self) -> None:
        """A child's copies of values are its own."""

    def after_fork(self) -> None:
        """See `before_fork`."""

    def _join(self, driver: bool) -> None:
        self.link = link = Link(self.loop)
        link.on_change = self._link_changed
        link.handlers |= {
            leases.Output: self._show,
            remote.Ended: lambda ended: self.end(ended.failure, pickle.loads(ended.error)),
            Refused: lambda refusal: self._give_up(refusal.why),
        }
        link.servers[remote.FileRequest] = partial(self._file_threads.submit, self._answer_about_files)
        writer = Writer(
            ids.random_id(), "driver", self.node.node_id, os.getpid(), self.job_id, self.worker_id
        )
        link.send(remote.OpenJournal(writer))
        self.journal = RemoteJournal(writer, lambda: self.later(_RECORDS_SECONDS, self._send_records))
        recorder.use_journal(self.journal)
        setup.install("driver")
        self.references = RemoteReferences(self, link)
        self.objects = RemoteObjects(self)
        self.work = work = RemoteWork(self)
        self.submit = work.submit
        self.post(self._dial)
        self.loop.every(TICK_SECONDS, self._tick)

    def _close_sockets(self) -> None:
        self._stop_dialling()
        self.link.close()

    def _abandon_sockets(self) -> None:
        for connection in (self.link.connection, *(each for each, _ in self._attempts)):
            if connection is not None:
                connection.abandon()

    def _report_failure(self, failure: Failure) -> None:
        super()._report_failure(failure)
        self.link.ask(leases.Goodbye(), lambda _: self._close_sockets())

    def _answer_about_files(self, request: remote.FileRequest, answer: Respond) -> None:
        self.post(
            answer, self.serve_files(request) if self.serve_files else Refused("it has offered no files")
        )

    def _send_records(self) -> bool:
        """False if another thread is in the way. The next tick tries again."""
        if records := self.journal.take():
            self.link.send(remote.Records(records))
        return records is not None

    def _ask_after_records(self, request: Message, answered: Signal) -> None:
        if self._send_records():
            self.link.ask(request, answered.set)
        else:
            self.later(_RECORDS_SECONDS, partial(self._ask_after_records, request, answered))

    def _tick(self) -> None:
        link = self.link
        if link.closed:
            return
        self._send_records()
        link.tick()
        if link.is_up:
            return
        if link.silence > self._timeout + PATIENCE_SECONDS:
            self._give_up(f"nothing was heard from it for {formatting.seconds(link.silence)}")
            return
        if link.silence > PATIENCE_SECONDS and not self._warned:
            self._warned = True
            self._say(
                f"the connection to {self.remote_address} is down. Work goes on there; trying to resume"
            )
        if self.head.shared and not self._looking:
            self._looking = True
            threading.Thread(target=self._look_for_successor, name="obsray-heads", daemon=True).start()
        # A connection that has just been made gets time to be heard on.
        if link.connection is None or link.silence - self._connected_at > PATIENCE_SECONDS:
            self._dial()

    def _look_for_successor(self) -> None:
        """A head that was replaced may never answer again. The one that replaced it can say so."""
        try:
            gateway, head = head_port.Gateway.first_of(self._heads, self.token, patience=0)
        except (ConnectionError, exceptions.AuthenticationError):
            return
        finally:
            self._looking = False
        gateway.close()
        if head.cluster_id == self.head.cluster_id and head.epoch > self.head.epoch:
            self.post(self._give_up, f"the head at {head.address} has taken over, so its job has failed")

    def _dial(self) -> None:
        """An attempt that the network has swallowed must not delay the next, so several may be under way."""
        for connection, begun in self._attempts:
            if self.link.silence - begun > 2 * PATIENCE_SECONDS:
                connection.close()
        self._attempts = [attempt for attempt in self._attempts if not attempt[0].closed]
        with contextlib.suppress(OSError):
            connection = self._gateway.dial(self.loop, self.worker_id)
            connection.on_open = self._connected
            self._attempts.append((connection, self.link.silence))

    def _stop_dialling(self, but: Connection | None = None) -> None:
        while self._attempts:
            if (connection := self._attempts.pop()[0]) is not but:
                connection.close()

    def _connected(self, connection: Connection, channel: int) -> None:
        self._stop_dialling(but=connection)
        self._connected_at = self.link.silence
        self.link.attach(connection)
        if ends := connection.ends():
            self.link.send(remote.Route(*ends))

    def _link_changed(self) -> None:
        self._connected_at = 0.0
        if not self.link.is_up:
            self._dial()
            return
        self._stop_dialling()
        if self._warned:
            self._warned = False
            self._say(f"the connection to {self.remote_address} is back")

    def _say(self, text: str) -> None:
        if self.ended is None:
            self._show(leases.warning(text))

    def _give_up(self, why: str) -> None:
        text = (
            f"this driver has lost the cluster at {self.remote_address}: {why}. "
            "Call obsray.shutdown(), then obsray.init()"
        )
        self.end(Failure("DRIVER_DIED", text), exceptions.ConnectionLostError(text))
        self.journal.close()
        self._close_sockets()
