"""The process on the head that is a remote driver's member of the cluster.

To everyone else it is an ordinary driver: it owns the tasks and objects, so work goes on while the real driver is out
of reach. It passes the user's code and values on as bytes, and unpickles none of them.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import time

import msgspec

from obsray.base import exceptions, formatting, ids, system
from obsray.runtime.remote.gateway import ProxyConfig, handover_address
from obsray.runtime.remote.link import TICK_SECONDS, Link, is_direct
from obsray.runtime.remote.proxy_objects import ProxyObjects
from obsray.runtime.remote.proxy_work import ProxyWork
from obsray.runtime.session import driver
from obsray.runtime.session.session import Session
from obsray.telemetry import metrics, recorder
from obsray.telemetry.journal import Journal
from obsray.wire import head_port, messages
from obsray.wire.connection import Connection
from obsray.wire.messages import leases, remote
from obsray.wire.messages.base import Done, Failure, Message, Refused
from obsray.wire.messages.control import FinishJob
from obsray.wire.requests import Respond

_OUTPUT_BACKLOG = 32 << 20
_LINGER_SECONDS = 5.0
"""How long the last words get to reach the driver."""


class Proxy(Session):
    """A session that does what a link says. Everything here runs on the I/O thread."""

    def __init__(self, node: leases.NodeFacts, token: str, request: remote.StartProxy) -> None:
        request.job.driver_node = node.node_id
        super().__init__(ids.random_id(), node, token, request.job, driver=True)
        self._hostname, self._timeout = request.hostname, request.timeout
        self._drivers_journal: Journal | None = None
        self._lines_withheld = 0
        self._away_since: float | None = None
        self._leaving = False
        self._route: remote.Route | None = None
        self._handover = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._handover.bind(handover_address(self.worker_id))
        self.loop.watch(self._handover.fileno(), self._handed_over)
        self._link = link = Link(self.loop)
        link.on_change = self._link_changed
        link.handlers |= {
            remote.Route: self._note_route,
            remote.OpenJournal: self._open_journal,
            remote.Records: self._write_records,
            remote.Introduction: self._introduce,
            remote.Ended: self._driver_leaves,
        }
        link.servers |= {
            Done: lambda done, answer: answer(done),
            leases.ForGcs: self.raylet.ask,
            leases.Goodbye: self._goodbye,
        }
        ProxyWork(self, link, ProxyObjects(self, link))
        self.loop.every(TICK_SECONDS, self._tick)

    def wait(self) -> None:
        """On the main thread: until the proxy is no longer needed."""
        self._thread.join()

    def end(self, failure: Failure, error: exceptions.RayError) -> None:
        if self.ended is None:
            self._link.send(remote.Ended(failure, pickle.dumps(error)))
        super().end(failure, error)

    def _show(self, output: leases.Output) -> None:
        if self._link.stream.backlog > _OUTPUT_BACKLOG:
            self._lines_withheld += len(output.lines)
        else:
            self._admit_withheld()
            self._link.send(output)

    def _asked_by_peer(self, connection: Connection, request: Message, answer: Respond) -> None:
        if isinstance(request, remote.FileRequest):
            self._link.ask(request, lambda answered: answer(answered or Refused("the driver has gone")))
        else:
            super()._asked_by_peer(connection, request, answer)

    def _admit_withheld(self) -> None:
        if self._lines_withheld and self._link.stream.backlog <= _OUTPUT_BACKLOG:
            self._link.send(leases.lines_not_shown(self._lines_withheld))
            self._lines_withheld = 0

    def _raylet_closed(self) -> None:
        super()._raylet_closed()
        self._leave()

    def _handed_over(self, mask: int) -> None:
        for fd in socket.recv_fds(self._handover, 1, 1)[1]:
            try:
                self.endpoint.take(socket.socket(fileno=fd), self._connected)
            except OSError:
                continue  # It has broken already.

    def _connected(self, connection: Connection, channel: int) -> None:
        if self._link.closed:
            connection.close()
        else:
            self._link.attach(connection)

    def _link_changed(self) -> None:
        link = self._link
        if self._leaving and not link.is_up:
            self.loop.stop()
        if self.ended is not None:
            return
        if not link.is_up:
            self._away_since = time.monotonic() - link.silence
            how = "closed" if link.connection is None else "has gone silent"
            recorder.record(
                "job.disconnected", self.job_id, message=f"the connection to its driver on {self._hostname} {how}",
                attributes={"timeout": self._timeout},
            )  # fmt: skip
        elif self._away_since is not None:
            seconds = time.monotonic() - self._away_since
            recorder.record(
                "job.reconnected", self.job_id, attributes={"seconds": round(seconds, 3)},
                message=f"its driver is back after {formatting.seconds(seconds)}",
            )  # fmt: skip
            metrics.instrument("obsray_remote_reconnects_total").add(1)
        drivers = metrics.instrument("obsray_remote_drivers")
        drivers.set(int(link.is_up), {"state": "connected"})
        drivers.set(int(not link.is_up), {"state": "disconnected"})

    def _tick(self) -> None:
        link = self._link
        if link.silence and self._machine_answers():
            link.silence = 0.0
        link.tick()
        self._admit_withheld()
        if link.silence > self._timeout and not self._leaving:
            self._give_up()

    def _note_route(self, route: remote.Route) -> None:
        self._route = route

    def _machine_answers(self) -> bool:
        """A driver that is stopped or holds the GIL says nothing, but its kernel still takes our heartbeats."""
        connection = self._link.connection
        if connection is None or self._route is None or (ends := connection.ends()) is None:
            return False
        return is_direct(self._route, *ends) and system.is_acknowledged(connection.fd, 2 * TICK_SECONDS)

    def _give_up(self) -> None:
        text = (
            f"nothing was heard from its driver on {self._hostname} for {formatting.seconds(self._timeout)} "
            "(OBSRAY_RECONNECT_TIMEOUT)"
        )
        self._link.set_up(False)
        failure, self._leaving = Failure("DRIVER_DIED", text), True
        self._link.close()
        self._close_handover()
        self.end(failure, exceptions.ConnectionLostError(text))
        self.owner.peers.ask_gcs(FinishJob(self.job_id, "FAILED", failure), lambda _: self.loop.stop())

    def _close_handover(self) -> None:
        """From now on the gateway tells the driver that its job has ended."""
        self.loop.unwatch(self._handover.fileno())
        self._handover.close()

    def _open_journal(self, message: remote.OpenJournal) -> None:
        self._drivers_journal = Journal(self.journal.folder, message.writer)

    def _write_records(self, message: remote.Records) -> None:
        assert self._drivers_journal is not None
        for data in message.framed:
            self._drivers_journal.append_framed(data)

    def _introduce(self, message: remote.Introduction) -> None:
        self.runtime_env = self.job.runtime_env = message.runtime_env
        self.raylet.send(self.hello)

    def _driver_leaves(self, message: remote.Ended) -> None:
        self.end(message.failure, exceptions.RaySystemError(message.failure.message))

    def _goodbye(self, message: leases.Goodbye, answer: Respond) -> None:
        """Only here is the driver's journal known to be whole. Otherwise the audit says that its tail is unknown."""
        if self._drivers_journal is not None:
            self._drivers_journal.close()
        recorder.close_journal()
        self.raylet.send(message)
        answer(Done())
        self._leave()

    def _leave(self) -> None:
        self._leaving = True
        self.later(_LINGER_SECONDS, self.loop.stop)


def _answer_gateway(answer: Message) -> None:
    """The mark sets it apart from whatever the interpreter has printed while it started."""
    os.write(1, head_port.OPENING + messages.encode(answer))
    os.dup2(2, 1)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    system.name_process("obsray-proxy")
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ProxyConfig)
    try:
        proxy = Proxy(driver.node_facts(config.raylet_address, config.token), config.token, config.request)
    except OSError as error:
        _answer_gateway(Refused(f"the head cannot take another driver: {error}"))
        return
    proxy.start()
    with contextlib.suppress(BrokenPipeError):
        _answer_gateway(remote.ProxyStarted(proxy.address, proxy.node, proxy.frame_limit))
    proxy.wait()
    recorder.close_journal()
    os._exit(0)
