"""Starts a process's telemetry: its journal, its sampler, and the bridges from other libraries."""

import os

from obsray.base import ids
from obsray.base.layout import ClusterFolder
from obsray.telemetry import recorder, sampling
from obsray.telemetry.import_hooks import watch, watch_opentelemetry
from obsray.telemetry.records import Writer

records_programs_logs = False
"""Loggers are prepared from the start, since one may be bound before `init`. Only drivers and workers record."""


def open_daemon_journal(
    folder: ClusterFolder, node_id: str, source: str, job_id: str | None = None, raylet_id: str = ""
) -> None:
    """Make this process a writer, if it is neither a driver nor a worker."""
    writer = Writer(ids.random_id(), source, raylet_id or node_id, os.getpid(), job_id)
    recorder.open_journal(folder.journals(node_id), writer)
    install(source)


def install(source: str) -> None:
    """Call once a process's journal has opened. Calling again only reads the sampler afresh."""
    global records_programs_logs
    watch_opentelemetry()
    sampling.sampler = sampling.from_environment()
    # Libraries in a daemon log the URLs of sinks, with their credentials.
    if source in ("driver", "worker"):
        records_programs_logs = True
        watch_logging()


def watch_logging() -> None:
    """Nothing is recorded until a journal opens."""
    watch({"logging": "stdlib_logging"})
