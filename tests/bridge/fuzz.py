"""Fuzz the reader of Ray's events with atheris: `python -m tests.bridge.fuzz -max_total_time=60`.

An input is request bodies, one a line. One that fails is written to `data/awkward/`, where a test replays it.
"""

import copy
import json
import random
import sys
import tempfile
from pathlib import Path

_ODD = [
    None, True, 0, -1, 2**31, 2**63, 10**30, 1e308, -0.5, "", "0", "nan", "inf", "-1",
    "\x00", "\ud800", "é" * 9, [], {}, [[]], {"": {}}, "AA==", "/" * 32,
    "///////////npWKRRc1/whUt23sBAAAA", "gokXcRWNaMH///////////////8BAAAA",
    "1970-01-01T00:00:01Z", "2255-01-01T00:00:00+23:59", "2026-02-30T00:00:00Z",
    "FAILED", "FINISHED", "RUNNING", "DEAD", "ALIVE", "CREATED", "DRAINING",
    "TASK_EXECUTION_EXCEPTION", "python -m", " ",
]  # fmt: skip


def check(data):
    """Whatever comes in, what comes out can be stored, recalled and exported, and no attempt ends twice."""
    from obsray.aggregator.export import batches
    from obsray.bridge.translator import WRITER, Translator
    from obsray.history import model
    from obsray.history.writing import columns
    from obsray.telemetry import catalogue
    from tests.bridge.exports import translate
    from tests.support.otlp import MESSAGES

    observed, inferred = translate(data.split(b"\n"))
    endings = [(event.entity_id, event.attempt) for event in observed if event.span_id]
    assert len(endings) == len(set(endings))
    if events := observed + inferred:
        for event in events:
            catalogue.require(event.name)
            assert event.reason is None or event.reason in catalogue.reasons()
        rows = columns.rows_of("events", [columns.Run(WRITER, range(len(events)), events)], 1)
        rows = rows.set_column(
            rows.schema.get_field_index("corrects"), "corrects", rows["corrects"].fill_null(False)
        )
        restarted = Translator()
        for event in model.events_of(rows):
            restarted.recall(event)
        again, _ = translate(data.split(b"\n"), restarted)
        assert not set(endings) & {(event.entity_id, event.attempt) for event in again if event.span_id}
        for route in batches.routes("all"):
            if route.table == "events" and len(chosen := route.select(rows)):
                request = route.encode(chosen, lambda *_: {})
                MESSAGES["logs" if route.signal == "events" else "traces"].FromString(request)


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _change(lines, known, choose):
    holder, key = choose.choice(list(_places(lines)))
    donor, its_key = choose.choice(list(_places([copy.deepcopy(choose.choice(known))])))
    match choose.randrange(8):
        case 0:
            lines.insert(choose.randrange(len(lines) + 1), copy.deepcopy(choose.sample(known, 2)))
        case 1:
            del holder[key]
        case 2:
            holder[its_key if isinstance(holder, dict) and isinstance(its_key, str) else key] = donor[its_key]
        case 3:
            holder[key] = copy.deepcopy(choose.choice(_ODD))
        case _:
            numbers = [place for place in _places(lines) if type(place[0][place[1]]) in (int, float)]
            holder, key = choose.choice(numbers if numbers and choose.randrange(2) else [(holder, key)])
            holder[key] = choose.choice(_ODD[: _ODD.index([])])


def main():
    import atheris

    with atheris.instrument_imports(include=["obsray.bridge"]):
        from tests.bridge.exports import BODIES, DATA, body, defined, envelope, moved, raw, steps

    others = body(
        envelope("submission_job_definition", submissionId="s"),
        envelope(
            "submission_job_lifecycle", submissionId="s", stateTransitions=steps("FAILED", driverExitCode=1)
        ),
        envelope(
            "placement_group_definition", placementGroupId=raw("g"), bundles=[{"unitResources": {"CPU": 1}}]
        ),
        envelope("placement_group_lifecycle", placementGroupId=raw("g"), stateTransitions=steps("CREATED")),
        envelope("obsray_user", name="user.x", attributes={"a": [1]}, taskId=raw("t")),
    )
    known = [
        item for line in (*BODIES, others) for item in json.loads(line) if "taskProfileEvents" not in item
    ]
    unplaced = body(
        *known[:2], defined("t", requiredResources={"CPU": 1}), moved("t", "PENDING_NODE_ASSIGNMENT")
    )
    seeds = [unplaced, *(body(*known[start : start + 3]) for start in range(0, len(known), 2))]

    def mutate(data, max_size, seed):
        """Mostly by values, since few changes to bytes leave JSON that gets past the parser."""
        choose = random.Random(seed)
        if not choose.randrange(10):
            return atheris.Mutate(data, max_size)
        try:
            lines = [json.loads(line) for line in data.split(b"\n")]
            for _ in range(choose.randint(1, 4)):
                _change(lines, known, choose)
        except (ValueError, IndexError, RecursionError):
            return choose.choice(seeds)[:max_size]
        return "\n".join(map(json.dumps, lines)).encode()[:max_size]

    with tempfile.TemporaryDirectory() as corpus:
        for number, line in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(line)
        options = [f"-artifact_prefix={DATA / 'awkward'}/", "-max_len=8000", "-timeout=10"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:], corpus], check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
