"""A backend for joblib, and so for scikit-learn's `n_jobs`."""

import contextlib
import contextvars
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

import obsray
from obsray.base import exceptions
from obsray.util.copies import Copied
from obsray.util.helpers import name_of


def register_ray() -> None:
    """After this, `with joblib.parallel_backend("ray"):` runs joblib's work on the cluster."""
    joblib.register_parallel_backend("ray", RayBackend)


@obsray.remote
def _run_batch(batch: Callable[[], Any]) -> Any:
    return Copied(batch())


class RayBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs each batch as a task, at most `n_jobs` at a time. `ray_remote_args` are the tasks' options.

    The tasks hold no CPU unless those options ask for one, so a caller that holds them all is not kept waiting.
    """

    supports_retrieve_callback = supports_timeout = True
    default_n_jobs = -1

    def __init__(self, ray_remote_args: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(ray_remote_args or {})}
        self._tasks: dict[str, Any] = {}
        self._running: set[obsray.ObjectRef[Any]] = set()
        _run_batch.options(**self._options)  # A wrong option is an error here, where it was given.

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        return max(int(obsray.cluster_resources().get("CPU", 1)) + 1 + (n_jobs or -1), 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **hints: Any) -> int:
        count, self.parallel = self.effective_n_jobs(n_jobs), parallel
        self._threads = ThreadPoolExecutor(count, "obsray-joblib")
        return count

    def submit(self, func: Any, callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        future = self._threads.submit(contextvars.copy_context().run, self._run, func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def _run(self, batch: Any) -> Any:
        label = name_of(batch.items[0][0])
        if label not in self._tasks:
            self._tasks[label] = _run_batch.options(**{"name": label, **self._options})
        self._running.add(ref := self._tasks[label].remote(Copied(batch)))
        try:
            return obsray.get(ref)
        finally:
            self._running.discard(ref)

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for ref in list(self._running):
            with contextlib.suppress(exceptions.RayError):
                obsray.cancel(ref)
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel)

    def terminate(self) -> None:
        self._threads.shutdown(wait=False)
        self.reset_batch_stats()
