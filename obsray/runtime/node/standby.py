"""A head with `--state`, while it does not hold the lease. Each function here runs in a child of the supervisor."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import grpc
import msgspec

from obsray.base import ids, layout, leadership, settings, system, versions
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.gcs import lease
from obsray.runtime.gcs.postgres import Postgres, Unreachable
from obsray.runtime.gcs.succession import Charter, Enrolment, Succession
from obsray.runtime.node.options import NodeStartError
from obsray.runtime.remote import gateway
from obsray.wire import messages, rpc
from obsray.wire.messages.control import Elsewhere
from obsray.wire.protos import gcs_pb2, gcs_pb2_grpc

_LOOK_SECONDS = 0.25
_NOT_ACTIVE = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\nThis head stands by.\n"


def enrol(url: str, charter: Charter, head: HeadInfo, must_exist: bool) -> Enrolment:
    """Begin the cluster of `charter` if the database has none. Otherwise take over, or learn that a head is alive."""
    server, seconds = Postgres(url, head.node_id), settings.HEAD_LEASE.get()
    candidate = None
    while True:
        held = lease.read(server)
        if held is None or held.state == "ended":
            if must_exist:
                what = (
                    "has no cluster"
                    if held is None
                    else f"has cluster {held.charter.cluster_id}, which was shut down"
                )
                raise NodeStartError(f"there is nothing to resume: {server.place} {what}. Leave out --resume")
            if lease.found(server, charter, head, seconds):
                return Enrolment(charter)
            continue
        if settings.TOKEN.get() not in ("", held.charter.token):
            raise NodeStartError(
                f"OBSRAY_TOKEN is not the token of the cluster in {server.place}. Unset it, or use another database"
            )
        if why := held.head.tls_mismatch(head.tls):
            raise NodeStartError(why)
        own = msgspec.structs.replace(head, cluster_id=held.charter.cluster_id)
        candidate = candidate or lease.Candidate(server, own, seconds)
        if succession := candidate.try_to_take(held):
            return Enrolment(held.charter, succession)
        if candidate.announce():
            theirs = held.charter.obsray_version, held.charter.python_version
            if theirs != (versions.OBSRAY, versions.PYTHON):
                lease.withdraw(server, head.node_id)
                raise NodeStartError(
                    f"the active head runs obsray {theirs[0]} on Python {theirs[1]}, and this one obsray "
                    f"{versions.OBSRAY} on Python {versions.PYTHON}; install the same versions on both"
                )
            return Enrolment(held.charter, active=held.head)
        time.sleep(_LOOK_SECONDS)


class _Signpost(gcs_pb2_grpc.GcsServicer):
    """Tells whoever calls this head's port where the active one is."""

    address = ""

    def Call(self, batch: gcs_pb2.Batch, context: grpc.ServicerContext) -> gcs_pb2.Batch:
        return gcs_pb2.Batch(messages=[messages.encode(Elsewhere(self.address))])


def _turn_away(listener: socket.socket) -> None:
    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(5)
            connection.recv(1 << 16)  # Closing with the request unread would discard the answer.
            connection.sendall(_NOT_ACTIVE)

    while True:
        with contextlib.suppress(OSError):
            threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


def stand_by(
    url: str,
    folder: ClusterFolder,
    head: HeadInfo,
    active: HeadInfo,
    token: str,
    places: tuple[str, socket.socket],
    on_ready: Callable[[str], None],
) -> Succession:
    """Until this head has the lease. `places` are those of its two servers, which end with this process."""
    inner = system.local_socket_address(f"standby-{ids.random_id()}")
    signpost, grpc_server = _Signpost(), rpc.server(f"unix-abstract:{inner[1:]}", token, 4)
    signpost.address = active.address
    gcs_pb2_grpc.add_GcsServicer_to_server(signpost, grpc_server)  # type: ignore[no-untyped-call]
    grpc_server.start()
    place = (gateway.listen(places[0]), inner, folder, head.node_id, head, token)
    threading.Thread(
        target=lambda: gateway.Gateway(*place, lambda: signpost.address).run(), name="gateway", daemon=True
    ).start()
    threading.Thread(target=_turn_away, args=(places[1],), name="http", daemon=True).start()
    on_ready(head.address)
    server = Postgres(url, head.node_id)
    server.meanwhile = lambda trouble, waited: None
    candidate = lease.Candidate(server, head, settings.HEAD_LEASE.get())
    while True:
        held = lease.read(server)
        if held is None or held.state == "ended" or held.charter.cluster_id != head.cluster_id:
            os._exit(leadership.REPLACED)
        if succession := candidate.try_to_take(held):
            return succession
        candidate.announce()
        if (now_active := msgspec.structs.replace(held.head, others=[head.address])) != active:
            with contextlib.suppress(OSError):
                layout.write_json(folder.node(head.node_id) / "head.json", now_active)
            active, signpost.address = now_active, now_active.address
        time.sleep(_LOOK_SECONDS)


def is_needed_by_nobody(url: str, node_id: str) -> bool:
    """Whether no head stands by. If the database cannot say, the cluster must not be ended."""
    try:
        return not lease.has_standby(Postgres(url, node_id))
    except Unreachable:
        return False


def withdraw(url: str, node_id: str) -> bool:
    """If this fails, the lease runs out by itself."""
    with contextlib.suppress(Unreachable):
        lease.withdraw(Postgres(url, node_id), node_id)
    return True
