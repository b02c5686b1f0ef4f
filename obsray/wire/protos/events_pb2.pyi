from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Writer(_message.Message):
    __slots__ = ("id", "source", "node_id", "pid", "job_id", "worker_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    source: str
    node_id: str
    pid: int
    job_id: str
    worker_id: str
    def __init__(self, id: _Optional[str] = ..., source: _Optional[str] = ..., node_id: _Optional[str] = ..., pid: _Optional[int] = ..., job_id: _Optional[str] = ..., worker_id: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("writer", "first", "records", "loss", "damage", "sealed", "uncertain", "as_rows", "numbers")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    UNCERTAIN_FIELD_NUMBER: _ClassVar[int]
    AS_ROWS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    writer: Writer
    first: int
    records: _containers.RepeatedScalarFieldContainer[bytes]
    loss: str
    damage: bytes
    sealed: bool
    uncertain: bool
    as_rows: int
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, writer: _Optional[_Union[Writer, _Mapping]] = ..., first: _Optional[int] = ..., records: _Optional[_Iterable[bytes]] = ..., loss: _Optional[str] = ..., damage: _Optional[bytes] = ..., sealed: bool = ..., uncertain: bool = ..., as_rows: _Optional[int] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class Shipment(_message.Message):
    __slots__ = ("node_id", "chunks", "present", "known_round", "shipped_round", "more", "last", "began", "events", "attempts", "sinks")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    KNOWN_ROUND_FIELD_NUMBER: _ClassVar[int]
    SHIPPED_ROUND_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    present: _containers.RepeatedScalarFieldContainer[str]
    known_round: int
    shipped_round: int
    more: bool
    last: bool
    began: int
    events: bytes
    attempts: bytes
    sinks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node_id: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., present: _Optional[_Iterable[str]] = ..., known_round: _Optional[int] = ..., shipped_round: _Optional[int] = ..., more: bool = ..., last: bool = ..., began: _Optional[int] = ..., events: _Optional[bytes] = ..., attempts: _Optional[bytes] = ..., sinks: _Optional[_Iterable[str]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("round", "began", "stored", "archived", "first_cursor", "errands")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    ARCHIVED_FIELD_NUMBER: _ClassVar[int]
    FIRST_CURSOR_FIELD_NUMBER: _ClassVar[int]
    ERRANDS_FIELD_NUMBER: _ClassVar[int]
    round: int
    began: int
    stored: int
    archived: int
    first_cursor: int
    errands: _containers.RepeatedCompositeFieldContainer[Errand]
    def __init__(self, round: _Optional[int] = ..., began: _Optional[int] = ..., stored: _Optional[int] = ..., archived: _Optional[int] = ..., first_cursor: _Optional[int] = ..., errands: _Optional[_Iterable[_Union[Errand, _Mapping]]] = ...) -> None: ...

class Errand(_message.Message):
    __slots__ = ("id", "sink", "route")
    ID_FIELD_NUMBER: _ClassVar[int]
    SINK_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    id: str
    sink: str
    route: str
    def __init__(self, id: _Optional[str] = ..., sink: _Optional[str] = ..., route: _Optional[str] = ...) -> None: ...

class ExportReport(_message.Message):
    __slots__ = ("node_id", "outcomes")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    outcomes: bytes
    def __init__(self, node_id: _Optional[str] = ..., outcomes: _Optional[bytes] = ...) -> None: ...

class Noted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("name", "start", "end")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    end: int
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class CatchUpRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CaughtUp(_message.Message):
    __slots__ = ("stored",)
    STORED_FIELD_NUMBER: _ClassVar[int]
    stored: bool
    def __init__(self, stored: bool = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time", "name", "entity_id", "label", "attempt", "job_id", "node_id", "worker_id", "trace_id", "span_id", "attributes", "reason", "message", "caused_by", "severity")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ENTITY_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CAUSED_BY_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    time: int
    name: str
    entity_id: str
    label: str
    attempt: int
    job_id: str
    node_id: str
    worker_id: str
    trace_id: str
    span_id: str
    attributes: _containers.ScalarMap[str, str]
    reason: str
    message: str
    caused_by: str
    severity: str
    def __init__(self, time: _Optional[int] = ..., name: _Optional[str] = ..., entity_id: _Optional[str] = ..., label: _Optional[str] = ..., attempt: _Optional[int] = ..., job_id: _Optional[str] = ..., node_id: _Optional[str] = ..., worker_id: _Optional[str] = ..., trace_id: _Optional[str] = ..., span_id: _Optional[str] = ..., attributes: _Optional[_Mapping[str, str]] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ..., caused_by: _Optional[str] = ..., severity: _Optional[str] = ...) -> None: ...
