"""Events that relays have made into rows are stored as if the head had read the records itself."""

import random
from collections import Counter

import msgspec
import pytest

from obsray.aggregator.metrics import tasks
from obsray.history.journals import Chunk
from obsray.history.store.sequences import Sequences
from obsray.history.writing import blocks
from obsray.history.writing.incoming import Incoming
from obsray.history.writing.log_budget import LogBudget
from obsray.telemetry.records import EventRecord, LogRecord, Writer

OWN = Writer("own", "aggregator", "", 0)
WRITERS = [Writer(f"w{number}", "worker", "node", number, "job", f"w{number}") for number in range(3)]


def payload(rng):
    time, chance = rng.randrange(1, 10**6), rng.random()
    if chance < 0.01:
        return b"\x93damaged"
    if chance < 0.2:
        return msgspec.msgpack.encode(LogRecord(time, "line", "stdout"))
    name = rng.choice(["task.submitted", "task.finished", "task.failed", "actor.alive"])
    attempt = 2**40 if chance < 0.205 else 0
    return msgspec.msgpack.encode(
        EventRecord(time, name, f"{rng.getrandbits(32):x}", rng.choice("ab"), attempt)
    )


def stored(shipments, prepares, commits):
    sequences, batches, cursors = Sequences(), [], Counter()
    incoming = Incoming(sequences, OWN, LogBudget(10**9), lambda: 1)
    for chunks, prepare, commit in zip(shipments, prepares, commits, strict=True):
        chunks, rows = blocks.separate(chunks) if prepare else (chunks, None)
        block = None if rows is None else blocks.Block(rows, tasks.sum_up(rows), lambda *_: None)
        incoming.take_shipment(chunks, block)
        if commit:
            batches.append(batch := incoming.drain(lambda table: cursors[table] + 1))
            cursors.update(events=len(batch.events), logs=len(batch.logs))
    events = [row for batch in batches for row in batch.events.to_pylist()]
    assert [row.pop("cursor") for row in events] == list(range(1, len(events) + 1))
    lines = sorted((row["writer"], row["seq"]) for batch in batches for row in batch.logs.to_pylist())
    sums = [
        each
        for batch in batches
        if len(batch.events)
        for part in (
            tasks.sum_up(blocks.outside(batch.blocks, batch.events)),
            *(b.attempts for b in batch.blocks),
        )
        for each in part
    ]
    by_writer = [[row for row in events if row["writer"] == writer.id] for writer in WRITERS]
    return by_writer, lines, sum(each.count for each in sums), sequences.lost, sequences.writers


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_rows_records_repeats_and_damage_gives_the_same_history(seed):
    rng = random.Random(seed)
    journals = {writer.id: [payload(rng) for _ in range(200)] for writer in WRITERS}
    places, shipments = dict.fromkeys(journals, 0), []
    for _ in range(15):
        shipments.append([])
        places = {key: max(0, place - rng.choice([0, 0, 0, 7, 30])) for key, place in places.items()}
        for writer in rng.choices(WRITERS, k=3):
            start = places[writer.id] + rng.choice([0, 0, 0, 2])
            places[writer.id] = start + rng.randrange(12)
            shipments[-1].append(Chunk(writer, start + 1, journals[writer.id][start : places[writer.id]]))
    commits = [rng.random() < 0.3 for _ in shipments[1:]] + [True]
    prepares = [rng.random() < 0.7 for _ in shipments]
    assert stored(shipments, prepares, commits) == stored(shipments, [False] * 15, commits)
