"""The GCS as a process: gRPC threads hand messages to one loop, which decides, commits and then sends."""

import contextlib
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import grpc
import msgspec

from obsray.base import ids, leadership, settings, versions
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.gcs import tenure
from obsray.runtime.gcs.core import Gcs
from obsray.runtime.gcs.database import NotWritten, Sqlite
from obsray.runtime.gcs.durability import Durability
from obsray.runtime.gcs.kept_events import KeptEvents
from obsray.runtime.gcs.requests import fault_in
from obsray.runtime.gcs.storage import KvRequest, Storage
from obsray.runtime.gcs.succession import Succession
from obsray.telemetry import metrics, recorder, spans
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import Writer
from obsray.wire import messages, rpc
from obsray.wire.loop import Loop, report_error
from obsray.wire.messages import cluster, control
from obsray.wire.messages.base import Answer, Ask, Failure, Message, Refused
from obsray.wire.protos import gcs_pb2, gcs_pb2_grpc
from obsray.wire.requests import Respond, answer_to
from obsray.wire.stream import Outgoing

if TYPE_CHECKING:
    from obsray.runtime.gcs.lease_keeper import LeaseKeeper

_TICK_SECONDS = 0.5
_TRIM_SECONDS = 5.0
_GOSSIP_SECONDS = 0.03
_MAX_SESSIONS = 4096


def _object_of(key: bytes) -> str:
    return key.partition(b"/")[0].decode(errors="replace")


class _Session(Outgoing):
    """One raylet's stream."""

    node_id = ""


class GcsServer(gcs_pb2_grpc.GcsServicer):
    """Gives `Gcs` its storage and connections. gRPC's threads call `Session` and `Call`; the rest is the loop's."""

    span = staticmethod(spans.record_span)

    def __init__(
        self,
        loop: Loop,
        folder: ClusterFolder,
        head: HeadInfo,
        succession: Succession | None = None,
        keeper: "LeaseKeeper | None" = None,
    ) -> None:
        """With a `keeper`, the tables are in its database. Otherwise they are in SQLite."""
        self._loop, self._folder, self._head, self._keeper = loop, folder, head, keeper
        writer = Writer(ids.random_id(), "gcs", head.node_id, os.getpid())
        database = keeper.database if keeper else Sqlite(folder.private / "gcs.sqlite", synced=head.resumable)
        self._kept = KeptEvents(database, folder, writer) if keeper else None
        earlier = (
            [folder.journals(path.name) for path in folder.private.glob("nodes/*")] if succession else []
        )
        self._storage = Storage(database, Journal(folder.journals(head.node_id), writer), earlier, self._kept)
        self._sessions: dict[str, _Session] = {}
        self._streams: set[_Session] = set()
        """Also those whose first report the loop has not read yet."""
        self._unsent: list[tuple[Callable[[bytes], object], bytes]] = []
        self._disk_failing = False
        self._durability = Durability()
        self._notice = control.Head(head)
        self._while_waiting: dict[bytes, Message] = {}
        """What `Call` can answer by itself while the loop waits for the database."""
        self._latency = metrics.instrument("obsray_rpc_duration_seconds")
        self.now = (lambda: time.monotonic() - keeper.waited) if keeper else time.monotonic
        self.wall_ns = time.time_ns
        self.load = self._storage.load
        self.forget, self.record = self._storage.forget, self._storage.record
        self._gcs = Gcs(
            self, head, random.Random(), settings.NODE_TIMEOUT.get(), settings.DRAIN_DEADLINE.get()
        )
        stored = self._storage.key_values(control.KvKeys(control.ARGUMENTS_NAMESPACE))
        assert isinstance(stored, control.Keys)
        self._gcs.actors.records.unneeded_arguments += {_object_of(key) for key in stored.keys}
        absence = tenure.begin(self, self._gcs.nodes, head, succession)
        self._flush()
        if head.resumable:
            metrics.instrument("obsray_head_epoch").set(head.epoch)
        if succession and absence is not None:
            metrics.instrument("obsray_head_changes_total").add(1, {"cause": succession.cause})
            metrics.instrument("obsray_head_absence_seconds").observe(absence)

    def serve(self, address: str, token: str, on_ready: Callable[[], None]) -> None:
        """Until the loop is stopped."""
        if self._keeper and self._kept:
            self._keeper.announce = self._announce
            self._keeper.renew()
            self._loop.every(self._keeper.interval, self._keeper.renew)
            self._loop.every(_TRIM_SECONDS, self._kept.trim)
        server = rpc.server(address, token, _MAX_SESSIONS)
        gcs_pb2_grpc.add_GcsServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        server.start()
        on_ready()
        self._loop.every(_TICK_SECONDS, self._tick)
        self._loop.run()
        ends_cluster = leadership.ending(self._folder, self._head) == "cluster"
        if ends_cluster:
            self._gcs.shut_down(Failure("SHUTDOWN", "the cluster was shut down"))
            tenure.end(self, self._head)
        self._flush()
        if ends_cluster and self._keeper:
            self._keeper.database.end_cluster()
        for session in self._sessions.values():
            session.close()
        server.stop(0.5).wait()
        self._storage.close()

    def save(self, table: str, key: str, value: object) -> None:
        self._durability.saved(value)
        self._storage.save(table, key, value)

    def send(self, node_id: str, message: Message) -> None:
        if (session := self._sessions.get(node_id)) is not None:
            self._unsent.append((session.put, messages.encode(message)))

    def Session(
        self, batches: Iterator[gcs_pb2.Batch], context: grpc.ServicerContext
    ) -> Iterator[gcs_pb2.Batch]:
        session = _Session()
        session.put(messages.encode(self._notice))
        self._streams.add(session)

        def read() -> None:
            with contextlib.suppress(grpc.RpcError):
                for batch in batches:
                    self._loop.soon(self._receive, session, batch)
            self._streams.discard(session)
            self._loop.soon(self._hang_up, session)

        threading.Thread(target=read, daemon=True).start()
        return session.batches()

    def Call(self, batch: gcs_pb2.Batch, context: grpc.ServicerContext) -> gcs_pb2.Batch:
        answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()

        def reply(answer: Message) -> None:
            self._unsent.append((answers.put, messages.encode(self._with_other_heads(answer))))

        if (known := self._known_answer(batch)) is None:
            self._loop.soon(self._request, "", batch.messages[0], reply)
        deadline = time.monotonic() + min(context.time_remaining() or 120, 120)
        while known is None:
            try:
                known = answers.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                if time.monotonic() > deadline or not context.is_active():
                    raise
                known = self._known_answer(batch)
        return gcs_pb2.Batch(messages=[known])

    def _known_answer(self, batch: gcs_pb2.Batch) -> bytes | None:
        answer = self._while_waiting.get(batch.messages[0]) if self._while_waiting else None
        return None if answer is None else messages.encode(answer)

    def _with_other_heads(self, answer: Message) -> Message:
        if self._keeper and isinstance(answer, control.Head):
            return self._notice
        if self._keeper and isinstance(answer, control.ClusterState):
            answer.head, answer.trouble = self._notice.info, self._notice.trouble
            answer.standbys = self._keeper.standbys
        return answer

    def _announce(self, notice: control.Head) -> None:
        """It does not wait for a commit, and so shows the raylets that this GCS is alive."""
        self._notice, data = notice, messages.encode(notice)
        for session in self._streams.copy():
            session.put(data)
        known: dict[bytes, Message] = {}

        def keep(request: Message, answer: Message) -> None:
            known[messages.encode(request)] = self._with_other_heads(answer)

        if notice.trouble:
            for request in (control.GetHead(versions.OBSRAY, versions.PYTHON), control.GetClusterState()):
                self._gcs.request("", request, partial(keep, request))
        self._while_waiting = known

    def _receive(self, session: _Session, batch: gcs_pb2.Batch) -> None:
        for data in batch.messages:
            try:
                message = messages.decode(data)
            except msgspec.DecodeError:
                self._hang_up(session)
                break
            if isinstance(message, cluster.Report):
                if not session.node_id:
                    session.node_id = message.view.node_id
                    if (earlier := self._sessions.get(session.node_id)) is not None:
                        earlier.close()
                    self._sessions[session.node_id] = session
                self._gcs.report(message)
            elif isinstance(message, Ask):
                self._request(session.node_id, message.body, partial(self._answer, session, message.number))
            elif isinstance(message, Answer):
                with contextlib.suppress(msgspec.DecodeError):
                    self._gcs.raylets.answered(message.number, messages.decode(message.body))
        self._loop.once(0, self._flush)

    def _answer(self, session: _Session, number: int, answer: Message) -> None:
        self._unsent.append((session.put, messages.encode(answer_to(number, answer))))

    def _request(self, node_id: str, body: bytes | msgspec.Raw, reply: Respond) -> None:
        began = time.perf_counter()
        try:
            request = messages.decode(body)
        except msgspec.DecodeError as error:
            reply(Refused(f"the GCS cannot read the request: {error}"))
            self._loop.once(0, self._flush)
            return
        if isinstance(request, KvRequest):
            reply(self._key_values(request))
        elif (why := fault_in(request)) is not None:
            reply(Refused(why))
        else:
            try:
                self._gcs.request(node_id, request, reply)
            except Exception:
                if type(request).__module__ != control.__name__:
                    raise  # A raylet's news: nobody waits for the answer, and the next GCS hears it again.
                # Its raylet would send it again to each new GCS, and end that one too.
                reply(Refused(f"internal error in the GCS: {report_error()}", internal=True))
        self._latency.observe(
            time.perf_counter() - began, {"service": "gcs", "method": type(request).__name__}
        )
        self._loop.once(0, self._flush)

    def _key_values(self, request: KvRequest) -> Message:
        if (
            isinstance(request, control.KvPut)
            and request.namespace == control.ARGUMENTS_NAMESPACE
            and _object_of(request.key) not in self._gcs.actors.records.kept_arguments
        ):
            return Refused("no living actor has this argument")
        try:
            return self._storage.key_values(request)
        except NotWritten as error:
            return Refused(f"the GCS cannot write its tables: {error}")

    def _delete_unneeded_arguments(self) -> None:
        """After their actors' deaths are committed. A GCS that dies in between finds them as it starts."""
        records = self._gcs.actors.records
        while records.unneeded_arguments:
            if (object_id := records.unneeded_arguments[-1]) not in records.kept_arguments:
                self._delete_keys(control.ARGUMENTS_NAMESPACE, object_id)
            records.unneeded_arguments.pop()

    def _delete_keys(self, namespace: str, owner_id: str) -> None:
        self._storage.key_values(control.KvDelete(namespace, f"{owner_id}/".encode(), by_prefix=True))

    def _hang_up(self, session: _Session) -> None:
        session.close()
        if self._sessions.get(session.node_id) is session:
            del self._sessions[session.node_id]

    def _tick(self) -> None:
        self._gcs.tick()
        self._flush()

    def _gossip(self) -> None:
        self._gcs.nodes.gossip()
        self._flush()

    def _publish_standings(self) -> None:
        self._gcs.sharing.publish()
        self._flush()

    def _flush(self) -> None:
        try:
            while forgotten := self._gcs.jobs.forgotten:
                self._delete_keys(control.JOB_NAMESPACE, forgotten[-1])
                forgotten.pop()
            must_sync = self._durability.must_sync(len(self._gcs.nodes.views.live))
            self._storage.commit(must_sync or self._head.shared or self._disk_failing)
            self._delete_unneeded_arguments()
            self._disk_failing = False
        except NotWritten as error:
            # Work goes on without a disk. Only a crash of the GCS before there is room again would lose state.
            self._storage.journal_events()
            if not self._disk_failing:
                recorder.record("node.warning", None, message=f"the GCS cannot write its tables: {error}")
            self._disk_failing = True
        if self._keeper:
            self._keeper.make_sure()
        unsent, self._unsent = self._unsent, []
        for put, data in unsent:
            put(data)
        if self._gcs.nodes.has_news:
            self._loop.once(_GOSSIP_SECONDS, self._gossip)
        if self._gcs.sharing.has_news:
            self._loop.once(_GOSSIP_SECONDS, self._publish_standings)
