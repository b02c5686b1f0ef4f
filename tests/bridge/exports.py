"""A real export of Ray 2.61 with its true counts, and a way to write more of the same."""

import base64
import json
from collections import Counter
from pathlib import Path

from obsray.bridge import envelopes
from obsray.bridge.translator import Translator
from obsray.history.model import iso

DATA = Path(__file__).with_name("data")
RECORDED = DATA / "ray-2.61-export.jsonl"
BODIES = RECORDED.read_bytes().splitlines()
TRUTH = json.loads((DATA / "ray-2.61-export.expected.json").read_text())
T0 = 1_800_000_000 * 10**9


def translate(bodies, translator=None):
    """The observed events and the inferred ones."""
    translator, outputs = translator or Translator(), []
    for body in bodies:
        translator.take(envelopes.read(body))
        outputs.append(translator.release())
    outputs.append(translator.release(everything=True))
    return [event for output in outputs for event in output.observed], [
        event for output in outputs for event in output.inferred
    ]


def assert_true_counts(tasks):
    """Of records as `obsray list tasks` gives them."""
    for name, truth in TRUTH["tasks"].items():
        attempts = [task for task in tasks if task["label"] == name.removeprefix("counter:")]
        assert Counter(task["state"] for task in attempts) == truth["attempt_states"], name
        assert sorted({task["entity_id"] for task in attempts}) == truth["task_ids"], name
    assert len(tasks) == TRUTH["totals"]["attempts"]


def raw(name, size=24):
    return base64.b64encode(name.encode().ljust(size, b"_")).decode()


def hex_of(name, size=24):
    return name.encode().ljust(size, b"_").hex()


def at(seconds):
    return iso(T0 + int(seconds * 1e9))


def envelope(kind, seconds=0, session="first", **payload):
    first, *rest = f"{kind}_event".split("_")
    key = first + "".join(word.title() for word in rest)
    return {
        "eventType": f"{kind}_event".upper(),
        "timestamp": at(seconds),
        "sessionName": session,
        key: payload,
    }


def steps(*states, seconds=0, **fields):
    return [{"state": state, "timestamp": at(seconds + n / 1000), **fields} for n, state in enumerate(states)]


def defined(name, seconds=0, **fields):
    return envelope("task_definition", seconds, taskId=raw(name), taskName=name, jobId=raw("j", 4), **fields)


def moved(name, *states, seconds=0, **fields):
    transitions = steps(*states, seconds=seconds)
    return envelope("task_lifecycle", seconds, taskId=raw(name), stateTransitions=transitions, **fields)


def whole_task(name, seconds=0, **fields):
    states = ("PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "SUBMITTED_TO_WORKER", "RUNNING", "FINISHED")
    session = {"session": fields["session"]} if "session" in fields else {}
    return [
        defined(name, seconds, **fields),
        moved(name, *states, seconds=seconds, workerId=raw("w"), **session),
    ]


def body(*items):
    return json.dumps(items).encode()
