"""Connects OpenTelemetry's API, `logging` and structlog to the journal, each when it is first imported."""

import functools
import importlib
import os
import warnings
from types import ModuleType

from obsray.base import ids
from obsray.base.layout import ClusterFolder
from obsray.telemetry import recorder, sampling
from obsray.telemetry.import_hooks import when_imported
from obsray.telemetry.records import Writer

_EARLY = {
    "opentelemetry.context": "otel_context",
    "opentelemetry.trace": "otel_tracers",
    "opentelemetry.metrics": "otel_meters",
    "structlog": "structlog_lines",
}

records_programs_logs = False
"""Loggers are prepared from the start, since one may be bound before `init`. Only drivers and workers record."""

_watched: set[str] = set()


def open_daemon_journal(folder: ClusterFolder, node_id: str, source: str, job_id: str | None = None) -> None:
    """Make this process a writer, if it is neither a driver nor a worker."""
    writer = Writer(ids.random_id(), source, node_id, os.getpid(), job_id)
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
        _watch({"logging": "stdlib_logging"})


def watch_opentelemetry() -> None:
    """May come before any cluster, so that a span or a logger that is made before `init` is recorded too."""
    _watch(_EARLY)


def _watch(bridges: dict[str, str]) -> None:
    for name, bridge in bridges.items():
        if name not in _watched:
            _watched.add(name)
            when_imported(name, functools.partial(_connect, bridge))


def _connect(bridge: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"obsray.telemetry.bridges.{bridge}").connect(module)
    except (AttributeError, ImportError) as error:
        warnings.warn(f"obsray cannot record from this version of {module.__name__}: {error}", stacklevel=2)
