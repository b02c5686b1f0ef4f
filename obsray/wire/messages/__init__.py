"""Every message between obsray's processes. Decoding one builds plain data, and never runs code."""

import functools
import operator
from collections.abc import Callable

import msgspec

from obsray.wire.messages import base, calls, cluster, control, leases, objects, remote, sharing
from obsray.wire.messages.base import Message

__all__ = [
    "Message",
    "base",
    "calls",
    "cluster",
    "control",
    "decode",
    "encode",
    "leases",
    "objects",
    "raw",
    "remote",
    "sharing",
]

encode: Callable[[Message], bytes] = msgspec.msgpack.Encoder().encode
decode: Callable[[bytes | memoryview | msgspec.Raw], Message] = msgspec.msgpack.Decoder(
    functools.reduce(operator.or_, Message.__subclasses__())
).decode


def raw(message: Message) -> msgspec.Raw:
    """A message as the body of another."""
    return msgspec.Raw(encode(message))
