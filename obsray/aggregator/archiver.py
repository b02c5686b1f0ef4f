"""The side process that copies the history to the archive. It reads the history's files, as any reader does.

The first SIGTERM makes it close its journal, so that the aggregator can store that. The second comes after the
aggregator's last commit, which it then uploads.
"""

import contextlib
import signal
import threading
import time

from msgspec.structs import replace

from obsray.base import daemon, formatting, system
from obsray.base.backoff import Backoff
from obsray.base.daemon import DaemonConfig
from obsray.history import sink_progress
from obsray.history.archive import commits, location, progress, retention, uploading
from obsray.history.archive.objects import ArchiveAway, Objects
from obsray.history.archive.progress import Progress
from obsray.history.archive.uploading import Conflict, Superseded, Uploader
from obsray.history.model import HistoryError
from obsray.history.sink_progress import Outage, SinkProgress
from obsray.history.store.files import HeadsFolder
from obsray.history.store.manifest import Manifest
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import succession
from obsray.telemetry import parts, recorder
from obsray.telemetry.catalogue.archive import ARCHIVE_INTERVAL

_RETRY = Backoff(0.2, 5.0)
_TICK = 0.1
_HANGS_AFTER = 5.0
_LAST_SECONDS = 25.0
_PRUNE_EVERY = 3600.0


class Archiver:
    """One thread calls `keep_uploading`, which may hang with the archive. The main thread calls the rest."""

    def __init__(self, config: DaemonConfig, place: location.Location) -> None:
        self.objects = Objects(place)
        self.finished, self.has_uploaded = threading.Event(), threading.Event()
        self._folder, self._epoch = config.folder, config.head.epoch
        self._files = HeadsFolder(config.folder.history)
        self._uploader = Uploader(self.objects, config.folder, self._epoch)
        self._snapshot: Snapshot | None = None
        self._ending = threading.Event()
        self._lock = threading.Lock()
        self._uploaded: tuple[object, float] = (None, 0.0)
        self._progress = Progress(str(place), self._epoch)
        if (saved := progress.load(self._folder)) and saved.place == str(place):
            same_head = saved.epoch == self._epoch
            self._progress = saved if same_head else replace(self._progress, cursors=saved.cursors)
        self._update()

    def keep_uploading(self) -> None:
        failures = 0
        while True:
            last, began = self._ending.is_set(), time.monotonic()
            try:
                is_current = self._round(last)
                failures = 0
                self._answered()
            except Conflict:
                time.sleep(_TICK)
                continue
            except (HistoryError, OSError) as error:
                failures += 1
                self.failed(str(error), is_outage=failures > 1 or last or isinstance(error, Superseded))
                if isinstance(error, Superseded) or (last and failures > 1):
                    break
                self._ending.wait(_RETRY.delay(failures))
                continue
            if last:
                break
            pause = ARCHIVE_INTERVAL.get() - (time.monotonic() - began) if is_current else 0
            self._ending.wait(max(pause, _TICK))
        self.finished.set()

    def check_silence(self) -> bool:
        """Whether the archive hangs."""
        if hangs := self.objects.silence() > _HANGS_AFTER:
            limit = formatting.seconds(_HANGS_AFTER)
            self.failed(
                f"the archive {self.objects.location} has not answered for over {limit}", is_outage=True
            )
        return hangs

    def finish(self) -> str | None:
        """Upload the rest, for as long as the archive keeps answering. Returns what the user should be told."""
        self._ending.set()
        deadline = time.monotonic() + _LAST_SECONDS
        while not (self.finished.wait(_TICK) or self.check_silence() or time.monotonic() > deadline):
            pass
        row = progress.account(self._progress, succession.own_manifest(self._folder))
        if row["settled"]:
            return None
        return (
            f"The archive is still owed {progress.debt(row)} ({row['error'] or 'it was too slow'}). "
            f"Upload the rest later with: obsray export --cluster {self._folder.history.name}"
        )

    def failed(self, error: str, is_outage: bool) -> None:
        with self._lock:
            outage, name = self._progress.outage, self._progress.place
            if is_outage and outage is None:
                event = recorder.record(
                    "telemetry.archive_down", None, label=name, attributes={"archive": name},
                    message=f"the history is on the head's disk alone for now, because {error}",
                )  # fmt: skip
                outage = Outage(time.time_ns(), event)
            if (outage, error) != (self._progress.outage, self._progress.error):
                self._update(outage=outage, error=error)

    def _answered(self) -> None:
        with self._lock:
            outage, name = self._progress.outage, self._progress.place
            if outage is not None:
                seconds = round(max(0, time.time_ns() - outage.since) / 1e9, 1)
                recorder.record(
                    "telemetry.archive_up", None, label=name, caused_by=outage.event,
                    message=f"the archive {name} is back after {seconds} s",
                    attributes={"archive": name, "seconds": seconds},
                )  # fmt: skip
            if self._progress.error is not None:
                self._update(outage=None, error=None)

    def _round(self, last: bool) -> bool:
        """False while this head's aggregator has yet to take the history on."""
        if progress.fetched(self._folder).exists():
            return False
        sinks, snapshot = sink_progress.load_all(self._folder), self._load()
        manifest = snapshot.manifest
        news, (uploaded, when) = _news(manifest, sinks), self._uploaded
        if (
            news == uploaded
            and not (last or self._progress.error)
            and time.monotonic() - when < commits.HEARTBEAT
        ):
            return True
        if (latest := self._uploader.claim()) and not manifest.includes(latest.manifest):
            self._uploader.fetch(latest)
            return False
        if self._epoch != manifest.epoch or not manifest.generation:
            with self._lock:
                self._update(checked=True)
            return False
        self._uploader.upload(snapshot, sinks, last and manifest.ended is not None)
        self._uploaded = news, time.monotonic()
        with self._lock:
            self._progress = uploading.reached(self._progress, manifest)
            self._update()
        self.has_uploaded.set()
        return True

    def _load(self) -> Snapshot:
        try:
            self._snapshot = Snapshot.load(self._files, self._snapshot)
        except HistoryError:
            if self._epoch == 1 or self._epoch == succession.own_manifest(self._folder).epoch:
                raise
            return Snapshot(self._files, Manifest(), {})  # A loss of power has damaged it.
        return self._snapshot

    def _update(self, **changes: object) -> None:
        self._progress = replace(self._progress, **changes)
        progress.save(self._folder, self._progress)


def _news(manifest: Manifest, sinks: list[SinkProgress]) -> object:
    """What is worth a commit at once. An idle cluster's usage and metrics wait for the heartbeat."""
    return (
        [manifest.tables[name].last for name in ("events", "logs", "spans")],
        sorted(key for key, each in manifest.sequences.writers.items() if not each.sealed),
        [sink.routes.get(name) for sink in sinks for name in ("events", "task_spans", "logs", "spans")],
    )


def _keep_pruning(archiver: Archiver, cluster_id: str) -> None:
    archiver.has_uploaded.wait()
    while True:
        with parts.guarded("deletion of old histories from the archive"), contextlib.suppress(ArchiveAway):
            retention.prune(Objects(archiver.objects.location), cluster_id)
        time.sleep(_PRUNE_EVERY)


def run(config: DaemonConfig) -> None:
    place = location.configured()
    assert place is not None
    daemon.end_when_a_thread_fails()
    archiver = Archiver(config, place)
    threading.Thread(target=archiver.keep_uploading, name="upload", daemon=True).start()
    threading.Thread(target=_keep_pruning, args=(archiver, config.head.cluster_id), daemon=True).start()
    for _ in range(2):
        while not system.await_signal({signal.SIGTERM}, 0.5):
            archiver.check_silence()
        recorder.close_journal()
        daemon.tell_supervisor(config, "done", config.role)
    if note := archiver.finish():
        path = config.folder.node(config.node_id) / daemon.EXIT_NOTE
        with contextlib.suppress(OSError), open(path, "a") as file:
            print(note, file=file)
