"""Reading Ray's event export: JSON arrays of envelopes in protobuf's JSON form, with ids in base64.

Only the fields that are used are declared. Runtime environments, which can hold secrets, are never read.
"""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec

MAX_BODY = 64 << 20

Id = Annotated[bytes, msgspec.Meta(max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Name = Annotated[str, msgspec.Meta(max_length=100_000)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Amounts = Annotated[dict[Name, Amount], msgspec.Meta(max_length=10_000)]
Labels = Annotated[dict[Name, Name], msgspec.Meta(max_length=10_000)]

_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_EPOCH = datetime.fromtimestamp(0, UTC)
_UNREADABLE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)
_USERS_KEYS = {"resources", "required_resources", "unit_resources", "labels", "label_selector", "attributes"}


class Time(int):
    """Unix nanoseconds."""


class _Message(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    pass


class Cause(_Message):
    """Any of Ray's messages that say why something ended."""

    reason: str = ""
    reason_message: str = ""
    error_type: str = ""
    error_message: str = ""
    formatted_exception_string: str = ""
    exit_type: str = ""
    exit_detail: str = ""
    memory_used_bytes: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] = 0


class Placed(_Message):
    node_id: Id = b""


class Transition(_Message):
    timestamp: Time
    state: str = ""
    node_id: Id = b""
    worker_id: Id = b""
    pid: Count = 0
    resources: Amounts = {}
    alive_sub_state: str = ""
    restart_reason: str = ""
    scheduling_state: str = ""
    bundle_placements: list[Placed] = []
    death_info: Cause | None = None
    death_cause: dict[str, Cause] = {}
    message: str = ""
    driver_exit_code: Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)] | None = None


class Bundle(_Message):
    unit_resources: Amounts = {}


class Payload(_Message):
    """The definition or the lifecycle of any entity: each kind fills its own few fields."""

    task_id: Id = b""
    actor_id: Id = b""
    node_id: Id = b""
    worker_id: Id = b""
    job_id: Id = b""
    placement_group_id: Id = b""
    submission_id: Name = ""
    state_transitions: list[Transition] = []

    task_attempt: Count = 0
    task_type: str = ""
    task_name: Name = ""
    actor_task_name: Name = ""
    parent_task_id: Id = b""
    ray_error_info: Cause | None = None
    required_resources: Amounts = {}
    label_selector: Labels = {}

    name: Name = ""
    class_name: Name = ""
    ray_namespace: Name = ""
    is_detached: bool = False
    hostname: Name = ""
    node_ip_address: Name = ""
    labels: Labels = {}
    pid: Count = 0
    worker_type: str = ""
    driver_pid: Count = 0
    driver_node_id: Id = b""
    entrypoint: str = ""
    strategy: Name = "PACK"
    creator_job_id: Id = b""
    bundles: list[Bundle] = []


class UserEvent(_Message):
    """Not Ray's: `obsray.events.emit` sends it from a program that runs on Ray."""

    name: Annotated[str, msgspec.Meta(pattern=r"^user\.[^\s]{1,200}\Z")]
    severity: Annotated[str, msgspec.Meta(pattern=r"^(debug|info|warning|error)\Z")] = "info"
    message: str | None = None
    attributes: dict[str, Any] = {}
    task_id: Id = b""
    job_id: Id = b""
    node_id: Id = b""
    worker_id: Id = b""


class Envelope(msgspec.Struct, gc=False):
    kind: str
    """task, actor, node, worker, driver_job, submission_job, placement_group or user."""
    is_definition: bool
    time: int
    session: str
    payload: Payload | UserEvent


class Reading(msgspec.Struct):
    """What one request held: its envelopes, and counts of those that were left out."""

    envelopes: list[Envelope] = []
    skipped: int = 0
    """Well formed, but of a type that has no counterpart here."""
    bad: int = 0
    problem: str = ""
    """What was wrong with the first bad one."""

    def refuse(self, problem: str) -> None:
        self.bad += 1
        self.problem = self.problem or problem[:200]


class _Header(_Message):
    event_type: str
    timestamp: Time
    session_name: Name = ""


def _time(kind: type, text: object) -> Time:
    match = _TIME.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise ValueError("expected an RFC 3339 time")
    seconds = (datetime.fromisoformat(match[1] + match[3]) - _EPOCH) // timedelta(seconds=1)
    if not 0 < seconds < 9_000_000_000:
        raise ValueError("the time is out of range")
    return Time(seconds * 10**9 + int((match[2] or "").ljust(9, "0")))


def _camel(name: str) -> str:
    first, *rest = name.lower().split("_")
    return first + "".join(word.title() for word in rest)


_IDENTITY = {
    "task": "task_id", "actor": "actor_id", "node": "node_id", "worker": "worker_id", "driver_job": "job_id",
    "submission_job": "submission_id", "placement_group": "placement_group_id",
}  # fmt: skip
_KINDS = {f"{kind}_{part}_EVENT".upper(): kind for kind in _IDENTITY for part in ("definition", "lifecycle")}
_KINDS |= {"ACTOR_TASK_DEFINITION_EVENT": "task", "OBSRAY_USER_EVENT": "user"}
_KEYS = {name: _camel(name) for name in _KINDS}
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])


def identity(kind: str, payload: Payload) -> bytes | str:
    found: bytes | str = getattr(payload, _IDENTITY[kind])
    return found


def read(body: bytes) -> Reading:
    """One request's body, or one line of a saved export. Never raises: a bad event spoils no other."""
    reading = Reading()
    try:
        items = _split(body)
    except _UNREADABLE as error:
        reading.refuse(f"not a JSON array of events: {error}")
        return reading
    for item in items:
        try:
            envelope = _envelope(msgspec.json.decode(item))
        except _UNREADABLE as error:
            reading.refuse(str(error))
        else:
            reading.envelopes += [envelope] if envelope else []
            reading.skipped += envelope is None
    return reading


def _split(body: bytes) -> Sequence[Any]:
    if body.lstrip()[:1] == b"{":
        return [body]
    try:
        return _ARRAY.decode(body)
    except msgspec.DecodeError:
        # A bare NaN or half a surrogate pair is the fault of one event, and this parser gets past it.
        items = json.loads(body.decode(errors="replace"))
        if not isinstance(items, list):
            raise
        return [json.dumps(item) for item in items]


def _envelope(value: Any) -> Envelope | None:
    if isinstance(value, dict) and "event_type" in value:
        value = _in_camel_case(value)
    header = msgspec.convert(value, _Header, dec_hook=_time)
    kind = _KINDS.get(header.event_type)
    if kind is None:
        return None
    content = value.get(_KEYS[header.event_type])
    payload: Any
    try:
        payload = msgspec.convert(
            content, UserEvent if kind == "user" else Payload, strict=False, dec_hook=_time
        )
    except msgspec.ValidationError as error:
        raise ValueError(f"{header.event_type}: {error}") from None
    if isinstance(payload, Payload) and not identity(kind, payload):
        raise ValueError(f"{header.event_type} has no {_camel(_IDENTITY[kind])}")
    return Envelope(
        kind, "DEFINITION" in header.event_type, int(header.timestamp), header.session_name, payload
    )


def _in_camel_case(value: Any) -> Any:
    """Ray can be told to keep protobuf's own field names."""
    if isinstance(value, list):
        return list(map(_in_camel_case, value))
    if isinstance(value, dict):
        return {_camel(k): v if k in _USERS_KEYS else _in_camel_case(v) for k, v in value.items()}
    return value
