"""A replica's replies that their callers have not yet taken whole."""

import asyncio
import contextlib
import pickle
from typing import Any

from obsray.api.call_parts import cancel_part
from obsray.serve import wire
from obsray.serve.exceptions import RayServeException
from obsray.serve.replica.reply_stream import ReplyStream

SHARED_BYTES = 48 << 10
"""A reply for several requests takes no more once it has this much, so that it needs no object store."""
_SWEEPS = 2


class Streams(dict[str, ReplyStream]):
    """By call id. It belongs to the replica's event loop, but any thread may call `renew`."""

    _sweeping = False

    def end(self, call_id: str) -> None:
        if (replies := self.pop(call_id, None)) is not None:
            if replies.part is not None:
                cancel_part(replies.part)
            replies.finish(RayServeException("The request was cancelled."))
            replies.task.cancel()

    def lease(self, replies: ReplyStream) -> None:
        """No call waits for it now, so it is ended unless its caller gives signs of life."""
        replies.silences = 0
        if not self._sweeping:
            self._sweeping = True
            asyncio.get_running_loop().call_later(wire.STREAM_LEASE_S / _SWEEPS, self._sweep)

    def renew(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            if (replies := self.get(call_id)) is not None:
                replies.silences = 0

    def _sweep(self) -> None:
        """It counts its rounds, not seconds: a replica that was held up has not heard its callers either."""
        for call_id, replies in list(self.items()):
            if replies.silences is not None:
                replies.silences += 1
                if replies.silences > _SWEEPS:
                    self.end(call_id)
        self._sweeping = bool(self)
        if self._sweeping:
            asyncio.get_running_loop().call_later(wire.STREAM_LEASE_S / _SWEEPS, self._sweep)

    async def any_ready(self, call_ids: list[str]) -> None:
        ready = asyncio.get_running_loop().create_future()
        for call_id in call_ids:
            if (replies := self.get(call_id)) is None or replies.is_ready(else_resolve=ready):
                return
        await ready

    def first_parts(self, call_ids: list[str], answers: wire.Answers) -> int:
        """Add an answer for each stream that has one. Returns how many of them have yet to give a slot back.

        What might fail or delay the others stays, to be pulled: an error, or a part that is large or hard to pickle.
        """
        room, ending = SHARED_BYTES, 0
        alone = len(call_ids) == 1 and not answers
        for call_id in call_ids:
            if (replies := self.get(call_id)) is None:
                answers[call_id] = (wire.MORE, [])
                continue
            if room > 0 and replies.is_ready():
                replies.part = None
                parts: Any = replies.items if alone else _pickled(replies)
                if not parts:
                    answers[call_id] = (wire.MORE, [])
                elif replies.clear():
                    answers[call_id], room = (wire.MORE, parts), room - len(parts)
                else:
                    answers[call_id], room = (wire.DONE, parts), room - len(parts)
                    ending += replies.has_slot and replies.task.done()
                    del self[call_id]
                    continue
            self.lease(replies)
        return ending


def _pickled(replies: ReplyStream) -> bytes | None:
    if replies.items and replies.size <= SHARED_BYTES:
        with contextlib.suppress(Exception):
            return pickle.dumps(replies.items, 5)
    return None
