"""One call of `fit`: attempts, each with a new group of workers, until one finishes or too many fail."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import obsray
from obsray.base.backoff import Backoff
from obsray.base.terminal import safe
from obsray.train import settings
from obsray.train.callbacks import TrainRunContext
from obsray.train.checkpoint import Checkpoint
from obsray.train.claims import Claim
from obsray.train.errors import ControllerError, WorkerGroupError
from obsray.train.group import WorkerGroup, WorkersFailed
from obsray.train.meetings import Meetings
from obsray.train.messages import Arrival, Release, ReportedCheckpoint
from obsray.train.recording import Recorder, describe
from obsray.train.result import Result
from obsray.train.storage import RunStorage

_FLUSH_SECONDS = 1.0
_FLUSH_SHARE = 0.05
"""Of the controller's time. An object store cannot append, so there a flush takes longer as a run goes on."""
_RESTART = Backoff(0.2, 10.0)


class _Moved(Exception):
    """The group is on a draining node, and has just committed a checkpoint."""

    def __init__(self, nodes: list[str]) -> None:
        self.nodes = nodes


class Controller:
    """Runs the attempts of one `fit`, on the thread that called it."""

    def __init__(
        self,
        run: TrainRunContext,
        name: str,
        claim: Claim,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        first_checkpoint: Checkpoint | None,
        metadata: dict[str, Any],
    ) -> None:
        self._run, self._name, self._claim = run, name, claim
        self._function, self._args = function, args
        self._first_checkpoint, self._metadata = first_checkpoint, metadata
        self._storage = RunStorage(claim.filesystem, claim.folder, run.run_config.checkpoint_config).open()
        self._metrics = self._storage.latest.metrics if self._storage.latest else None
        self._settings = settings.of(run, function, first_checkpoint)
        self._changes = self._compare_with_earlier_run()
        self._has_reported = self._has_committed = False
        self._recorder = Recorder(run, name, self._storage.path)
        self._unwritten: list[dict[str, Any]] = []
        self._flush_due = 0.0
        self._failures = 0
        self._failures_in_a_row = 0

    def _compare_with_earlier_run(self) -> list[settings.Change]:
        if self._storage.latest is None:
            self._storage.set_results_aside()
            return []
        before, finished = settings.read(self._storage) or (self._settings, False)
        changes = settings.changes(before, self._settings)
        if finished and not all(change.carries_on for change in changes):
            raise settings.refusal(self._storage, changes, "which has finished")
        if changes:
            text = f"Resuming {self._storage.uri} with other settings: {'; '.join(map(str, changes))}"
            warnings.warn(safe(text), stacklevel=4)
        return changes

    def fit(self) -> Result:
        is_refused = False
        try:
            with self._recorder.within():
                self._storage.set_error(None)
                value = self._attempt_until_done()
            self._claim.require()
            if is_refused := bool(self._changes) and not self._has_reported:
                raise settings.refusal(self._storage, self._changes, "and this one reported nothing new")
            if self._has_reported:
                settings.write(self._storage, self._settings, finished=True)
        except (KeyboardInterrupt, SystemExit):
            self._recorder.stopped()
            raise
        except Exception as cause:
            error = cause if isinstance(cause, WorkerGroupError) else ControllerError(cause)
            self._recorder.failed(cause)
            if not is_refused:  # The folder is still the earlier run's.
                with contextlib.suppress(OSError):  # Storage may be what failed.
                    if self._claim.holds():
                        self._storage.set_error(error)
            raise error from (cause.__cause__ if error is cause else cause)
        self._recorder.finished()
        return Result.from_storage(self._storage, self._metrics, None, value)

    def _attempt_until_done(self) -> Any:
        while True:
            group = WorkerGroup(self._run.scaling_config)
            try:
                self._recorder.pending(group, self._storage.latest)
                with contextlib.closing(group):
                    try:
                        return self._attempt(group)
                    except WorkersFailed:
                        draining = group.draining_nodes()
                        raise
                    finally:
                        self._flush()
            except _Moved as moved:
                self._recorder.moved(moved.nodes, in_time=True)
            except WorkersFailed as failed:
                self._after_failure(group, failed, draining)
            finally:
                with contextlib.suppress(OSError):
                    if self._claim.holds():
                        self._storage.open()  # Removes what the workers left half-written.

    def _after_failure(self, group: WorkerGroup, failed: WorkersFailed, draining: list[str]) -> None:
        first = failed.failures[0]
        on_draining_node = bool(draining) and group.locations[first.rank].node_id in draining
        if first.died and (on_draining_node or getattr(first.error, "preempted", False)):
            self._recorder.moved(draining, in_time=False)
            return
        self._failures += 1
        self._failures_in_a_row += 1
        again = self._run.run_config.failure_config.allows_retry(self._failures)
        self._recorder.workers_failed(group, failed.failures, self._failures, again)
        errors = {failure.rank: failure.error for failure in failed.failures}
        for callback in self._run.run_config.callbacks or ():
            callback.after_exception(self._run, errors)
        if not again:
            message = f"{describe(failed.failures)}\nMore: obsray why {self._run.run_id}"
            raise WorkerGroupError(message, errors) from first.error
        if self._failures_in_a_row > 1:
            time.sleep(_RESTART.delay(self._failures_in_a_row))

    def _attempt(self, group: WorkerGroup) -> Any:
        config = self._run.backend_config
        backend = config.backend_cls()
        environment = self._run.run_config.worker_runtime_env
        group.start(self._name, self._storage, self._first_checkpoint, environment, self._metadata)
        backend.on_start(group, config)
        with self._shards(group) as shards:
            backend.on_training_start(group, config)
            self._recorder.running(group)
            group.running = [
                actor.run.remote(self._function, self._args, shard, config.train_func_context)
                for actor, shard in zip(group.actors, shards, strict=True)
            ]
            meetings, release = Meetings(group, self._late, self._tick), None
            while arrivals := meetings.next(release):
                is_report = arrivals[0].call == "report"
                release = self._reported(group, arrivals) if is_report else Release(arrivals[0].value)
        backend.on_shutdown(group, config)
        return obsray.get(group.running[0])

    @contextlib.contextmanager
    def _shards(self, group: WorkerGroup) -> Iterator[list[dict[str, Any]]]:
        datasets = {name: each() if callable(each) else each for name, each in self._run.datasets.items()}
        nodes = [location.node_id for location in group.locations]
        shards = self._run.dataset_config.configure(datasets, len(group), group.actors, nodes)
        try:
            yield shards
        finally:
            for iterator in shards[0].values():
                if close := getattr(iterator, "close", None):
                    close()

    def _reported(self, group: WorkerGroup, arrivals: list[Arrival]) -> Release:
        self._metrics, self._has_reported = arrivals[0].value, True
        self._unwritten.append(arrivals[0].value)
        self._recorder.reported(arrivals)
        checkpoint = self._commit(arrivals)
        self._tick()
        for callback in self._run.run_config.callbacks or ():
            callback.after_report(self._run, [arrival.value for arrival in arrivals], checkpoint)
        if checkpoint is None:
            return Release()
        if draining := group.draining_nodes():
            raise _Moved(draining)
        kept = self._storage.checkpoints
        return Release(kept=[ReportedCheckpoint(entry.checkpoint, entry.metrics) for entry in kept])

    def _commit(self, arrivals: list[Arrival]) -> Checkpoint | None:
        uploads = [arrival for arrival in arrivals if arrival.staged]
        if not uploads:
            return None
        self._flush()
        self._claim.require()
        began = time.monotonic()
        name = next((arrival.checkpoint_name for arrival in arrivals if arrival.checkpoint_name), None)
        entry = self._storage.commit(uploads[0].staged or "", arrivals[0].value, name=name)
        if not self._has_committed:
            self._has_committed = True
            settings.write(self._storage, self._settings, finished=False)
        self._failures_in_a_row = 0
        seconds = max(arrival.upload_seconds for arrival in uploads) + time.monotonic() - began
        self._recorder.checkpointed(entry, seconds)
        return entry.checkpoint

    def _late(self, waiting: dict[int, str], missing: dict[int, str], since: int | None) -> None:
        self._flush()
        self._recorder.late(waiting, missing, since)

    def _tick(self) -> None:
        if self._claim.is_lost:  # Asks nothing of storage, so a long step outlasts its outage.
            self._claim.require()
        if time.monotonic() >= self._flush_due:
            self._flush()

    def _flush(self) -> None:
        """A loop that reports at every step costs one write and one event a second."""
        if self._unwritten and self._claim.holds():
            results, self._unwritten, began = self._unwritten, [], time.monotonic()
            self._recorder.summarise()
            self._storage.append_results(results)
            self._flush_due = began + max(_FLUSH_SECONDS, (time.monotonic() - began) / _FLUSH_SHARE)
