"""Delivery from the files of a history, with no aggregator: the work of `obsray export`."""

import contextlib
import fcntl
import math
import os
from collections.abc import Iterator
from typing import Any

from obsray.aggregator.export import resource, saved, sinks
from obsray.aggregator.export.delivery import Delivery
from obsray.aggregator.export.sinks import Sink
from obsray.base.layout import ClusterFolder, make_private
from obsray.history import sink_progress
from obsray.history.readers import sink_accounts
from obsray.history.sink_progress import SinkProgress
from obsray.history.store.snapshot import Snapshot


class Busy(Exception):
    """Another `obsray export` is at work on this history."""


def known_sinks(folder: ClusterFolder) -> dict[str, Sink]:
    """Sinks by name. This process's settings win, so that a wrong address or key can be put right."""
    known = {sink.name: sink for sink in saved.saved_sinks(folder)}
    for sink in sinks.configured():
        earlier = known.get(sink.name, sink)
        # What shapes the records is kept, so that a repeat is identical. Keys are not, for a new address.
        shape = {name: earlier.env[name] for name in resource.VARIABLES if name in earlier.env}
        known[sink.name] = Sink(sink.url, earlier.detail, sink.env | shape)
    return known


def deliver(
    folder: ClusterFolder, snapshot: Snapshot, targets: list[Sink], from_start: bool
) -> list[dict[str, Any]]:
    """Go on while the sinks take records. Returns their accounts, each with its earlier one as `before`."""
    exporters = [sink.create() for sink in targets]
    totals = saved.saved_metrics(folder)
    with _alone(folder):
        delivery = Delivery(folder, lambda: snapshot)
        before = []
        for sink, exporter in zip(targets, exporters, strict=True):
            progress = sink_progress.resume(folder, sink.name, snapshot.manifest)
            if from_start:
                progress = SinkProgress(sink.name, adopted=progress.adopted)
                with contextlib.suppress(OSError):
                    sink_progress.path_of(folder, sink.name, ".pb").unlink()
            before.append(sink_accounts.account(progress, snapshot) if progress.routes else {})
            send_metrics = totals is not None and (progress.metrics_owed or "metrics" not in progress.routes)
            # A mistyped URL must not stay in the audit, nor a failed replay undo a finished delivery.
            delivery.add(
                sink,
                exporter,
                progress,
                (lambda: totals) if send_metrics else None,
                keep=bool(progress.routes),
            )
        delivery.finish(limit=math.inf)
        rows = delivery.accounts()
    return [{**row, "before": earlier} for row, earlier in zip(rows, before, strict=True)]


def forget_settled(folder: ClusterFolder, snapshot: Snapshot) -> None:
    """Delete the saved credentials of the sinks that are owed nothing."""
    settled = {
        row["name"]
        for row in sink_accounts.accounts(folder, snapshot)
        if not sink_accounts.amounts(row, "waiting")
    }
    saved.save_sinks(folder, [sink for sink in saved.saved_sinks(folder) if sink.name not in settled])


@contextlib.contextmanager
def _alone(folder: ClusterFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            fd = os.open(make_private(sink_progress.folder_of(folder)), os.O_RDONLY)
            stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy from None
        except OSError:
            pass  # A read-only history has no cursors to fight over.
        yield
