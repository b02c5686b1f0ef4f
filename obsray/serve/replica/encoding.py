"""A plain deployment's return value as an HTTP body. JSON is spelled as FastAPI spells it."""

import contextlib
from typing import Any, Protocol, runtime_checkable

import msgspec

TEXT = b"text/plain; charset=utf-8"

_SCALARS = (str, int, float, bool, type(None))


@runtime_checkable
class _Array(Protocol):
    """numpy's, torch's and pandas'."""

    def tolist(self) -> Any: ...


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {_key(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_plain)
    if hasattr(value, "tolist"):
        return value.tolist()
    from fastapi.encoders import jsonable_encoder

    try:
        return jsonable_encoder(value, custom_encoder={_Array: _plain, msgspec.Struct: _plain})
    except ValueError as error:
        raise TypeError(
            f"A {type(value).__name__} cannot be sent as JSON. Return plain data, or a Starlette Response."
        ) from error


def _key(key: Any) -> Any:
    return msgspec.json.encode(key).decode() if key is None or type(key) is bool else key


def _unsubclassed(value: Any) -> Any:
    """FastAPI leaves subclasses of the scalars as they are, and an array's items may be anything."""
    return next((kind for kind in (str, int, float) if isinstance(value, kind)), _plain)(value)


_encode_converted = msgspec.json.Encoder(enc_hook=_unsubclassed).encode


def to_json(value: Any) -> bytes:
    # Most values are plain data, which reads back as itself. Checking that is quicker than walking it.
    with contextlib.suppress(TypeError, ValueError, msgspec.MsgspecError):
        if msgspec.json.decode(body := msgspec.json.encode(value)) == value:
            return body
    return _encode_converted(_plain(value))


def encode(value: Any) -> tuple[bytes, bytes]:
    """The body and its content type."""
    if isinstance(value, str):
        return value.encode(), TEXT
    if isinstance(value, bytes):
        return value, b"text/plain"
    return (b"", TEXT) if value is None else (to_json(value), b"application/json")
