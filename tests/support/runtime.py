"""Small tools for tests of the running system."""

import os
import time
from pathlib import Path

import obsray
from tests.support.waiting import wait_until


def events(name=None, **filters):
    return list(obsray.events.query(name=name, **filters))


def events_of(ref, name=None):
    return [event for event in events(name) if event.entity_id == ref.task_id().hex()]


def stored_objects():
    """Ids of the objects that are in some node's store."""
    created = {event.entity_id for event in events("object.created")}
    return created - {event.entity_id for event in events("object.freed")}


class Gate:
    """A file that tasks wait for, so that a test decides when they go on."""

    def __init__(self, folder, name="gate"):
        self._open = Path(folder) / f"{name}.open"
        self._arrivals = Path(folder) / f"{name}.arrivals"

    def arrive(self):
        with open(self._arrivals, "a") as file:
            file.write(f"{os.getpid()}\n")

    def wait(self):
        self.arrive()
        while not self._open.exists():
            time.sleep(0.01)

    def open(self):
        self._open.touch()

    def arrivals(self):
        """The pid of each arrival."""
        return [int(pid) for pid in self._arrivals.read_text().split()] if self._arrivals.exists() else []

    def reached(self, count=1):
        return wait_until(
            lambda: len(found := self.arrivals()) >= count and found, what=f"{count} at the gate"
        )
