"""For a new head without the earlier history: what is alive comes from the GCS, so that lists and `why` have it."""

import time

import msgspec

from obsray.aggregator.ingest.service import Service
from obsray.history.store.selection import Selection, strings
from obsray.telemetry import parts
from obsray.telemetry.records import EventRecord
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import Blob, ListLiving

_RETRY = 1.0
_MESSAGE = "this is from the cluster's state, and happened earlier: the event went to an earlier head"


@parts.guarded("restating of what is alive")
def restate(service: Service) -> None:
    """On a thread of its own."""
    config = service.config
    while True:
        try:
            with GcsClient(config.head.address, config.token) as gcs:
                living = msgspec.msgpack.decode(
                    gcs.call(ListLiving(), Blob).value or b"", type=list[EventRecord]
                )
            if service.catch_up():
                return service.infer(_not_stored(service, living))
        except OSError:
            time.sleep(_RETRY)


def _not_stored(service: Service, living: list[EventRecord]) -> list[EventRecord]:
    wanted = Selection({each.name for each in living}, strings([each.entity_id or "" for each in living]))
    rows = service.snapshot().collect("events", wanted, ["name", "entity_id"])
    stored = set(zip(rows["name"].to_pylist(), rows["entity_id"].to_pylist(), strict=True))
    missing = (each for each in living if (each.name, each.entity_id) not in stored)
    return [msgspec.structs.replace(each, message=_MESSAGE) for each in missing]
