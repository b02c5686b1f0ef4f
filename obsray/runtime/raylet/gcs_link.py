"""The raylet's session with the GCS, opened again whenever it ends, and moved to each head that takes over."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from msgspec.structs import replace

from obsray.base import addresses
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.wire import messages, rpc
from obsray.wire.gcs_client import GcsClient, GcsRefused, GcsUnreachable
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Message
from obsray.wire.messages.control import Head
from obsray.wire.protos import gcs_pb2
from obsray.wire.stream import Outgoing

_RETRY_SECONDS = 0.1
_SEARCH_SECONDS = 2.0
_SILENCE_WITH_LEASE, _SILENCE = 2.5, 7.0
"""A GCS with a lease speaks each second. Any other answers the raylet's ping, which comes after five."""


def _wait_without_polling() -> None:
    """gRPC wakes a waiting thread ten times a second, so that signals get through. Ours handles none."""
    vars(sys.modules.get("grpc._common", grpc))["MAXIMUM_WAIT_TIMEOUT"] = 10.0


class GcsLink:
    """The stream to the GCS. One thread reads it, another looks for a newer head, and the raylet's loop does the rest.

    A head's own raylet does not `follow`: it ends with its head.
    """

    def __init__(
        self,
        loop: Loop,
        head: HeadInfo,
        on_open: Callable[[], None],
        on_message: Callable[[Message], None],
        on_new_head: Callable[[HeadInfo], None],
    ) -> None:
        self.heard_at = time.monotonic()
        self.head = head
        """The newest that it has heard from. One with a lower epoch is refused."""
        self.trouble = ""
        """Why the GCS cannot reach its database, if it has said so."""
        self._loop = loop
        self._on_open, self._on_message, self._on_new_head = on_open, on_message, on_new_head
        self._outgoing: Outgoing | None = None
        self._address = head.address
        self._given = addresses.split(head.addresses)
        """These are kept for good: one may be a name that follows the active head."""
        self._call: Any = None
        self._opened_at = self._read_at = time.monotonic()
        self._search: threading.Thread | None = None

    def start(self, token: str, folder: ClusterFolder, follow: bool) -> None:
        _wait_without_polling()
        self._token, self._folder, self._follow = token, folder, follow and self.head.resumable
        threading.Thread(target=self._run, name="gcs-link", daemon=True).start()

    def send(self, message: Message) -> None:
        if self._outgoing is not None:
            self._outgoing.put(messages.encode(message))

    def check(self) -> None:
        """Call about once a second. A head that is paused, or whose machine has gone, closes no connection."""
        if self._follow and not self._is_in_touch() and not (self._search and self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_head, name="gcs-search", daemon=True)
            self._search.start()

    def _is_silent(self) -> bool:
        return time.monotonic() - self._read_at > (_SILENCE_WITH_LEASE if self.head.shared else _SILENCE)

    def _is_in_touch(self) -> bool:
        return self._read_at > self._opened_at and not self._is_silent() and not self.trouble

    def _look_for_head(self) -> None:
        def is_current(head: HeadInfo) -> bool:
            return head.cluster_id == self.head.cluster_id and head.epoch >= self.head.epoch

        while not self._is_in_touch():
            in_this_home = self._folder.head()
            known = [*addresses.split(self.head.addresses), *([in_this_home.address] if in_this_home else [])]
            with contextlib.suppress(GcsRefused, GcsUnreachable):
                with GcsClient(",".join(known), self._token, _SEARCH_SECONDS) as gcs:
                    found = gcs.head(is_current)
                is_stuck = self._is_silent() and time.monotonic() - self._opened_at > _SEARCH_SECONDS
                if found.epoch > self.head.epoch or is_stuck:
                    self._address = found.address
                    self._call.cancel()
            time.sleep(5 * _RETRY_SECONDS)

    def _run(self) -> None:
        while True:
            outgoing, address = Outgoing(), self._address
            self._loop.soon(self._open, outgoing)
            with rpc.channel(address) as channel, contextlib.suppress(grpc.RpcError):
                session = channel.stream_stream(
                    "/obsray.gcs.Gcs/Session", gcs_pb2.Batch.SerializeToString, gcs_pb2.Batch.FromString
                )
                self._opened_at = time.monotonic()
                self._call = session(
                    outgoing.batches(), metadata=rpc.metadata(self._token), wait_for_ready=True
                )
                self._read(address)
            outgoing.close()
            time.sleep(_RETRY_SECONDS)
            self._loop.later(_RETRY_SECONDS, self.check)

    def _read(self, address: str) -> None:
        for batch in self._call:
            for message in map(messages.decode, batch.messages):
                if isinstance(message, Head) and not self._accept(message, address):
                    return
                self._loop.soon(self._receive, message)
            self._read_at = time.monotonic()

    def _accept(self, notice: Head, address: str) -> bool:
        known, heard = self.head, notice.info
        if heard.cluster_id != known.cluster_id:
            return not known.shared  # It tells this node to end, as no head of the node's own can come back.
        if heard.epoch < known.epoch:
            return False
        others = [each for each in dict.fromkeys([*self._given, *heard.others]) if each != address]
        self.head, self.trouble = replace(heard, address=address, others=others), notice.trouble
        if self.head != known:
            self._loop.soon(self._on_new_head, self.head)
        return True

    def _open(self, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        self._on_open()

    def _receive(self, message: Message) -> None:
        self.heard_at = time.monotonic()
        self._on_message(message)
