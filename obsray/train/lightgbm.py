"""Data-parallel LightGBM. Each worker trains on its own rows, and all end with the same model."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import lightgbm

from obsray.base import current
from obsray.train.backend import Backend, BackendConfig
from obsray.train.boosting import BoostingReporter
from obsray.train.checkpoint import Checkpoint
from obsray.train.data_parallel_trainer import DataParallelTrainer
from obsray.train.group import WorkerGroup

if TYPE_CHECKING:
    import pandas

_network: dict[str, Any] = {}
_reserved: list[socket.socket] = []
"""Holds this worker's port until LightGBM is told of it, so that no other process takes it."""


def get_network_params() -> dict[str, Any]:
    """Add these to LightGBM's parameters, with a `tree_learner` such as "data_parallel". Empty outside a trainer."""
    while _reserved:
        _reserved.pop().close()
    return dict(_network)


def normalize_pandas_for_lightgbm(df: "pandas.DataFrame") -> "pandas.DataFrame":
    """LightGBM refuses columns that are backed by Arrow. This gives numbers and flags numpy's types."""
    import pandas

    return df.astype({
        name: float if df[name].hasnans else kind.pyarrow_dtype.to_pandas_dtype()
        for name, kind in df.dtypes.items()
        if isinstance(kind, pandas.ArrowDtype) and kind.kind in "iufb"
    })  # fmt: skip


@dataclass
class LightGBMConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _LightGBMBackend


class _LightGBMBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: LightGBMConfig) -> None:
        hosts = [place.address for place in worker_group.locations]
        ports = worker_group.gather(
            [worker_group.execute_single_async(r, _reserve, h) for r, h in enumerate(hosts)]
        )
        worker_group.execute(_learn, [f"{host}:{port}" for host, port in zip(hosts, ports, strict=True)])


def _reserve(host: str) -> int:
    _reserved.append(held := current.require_session().node.ports.reserve(host))
    return int(held.getsockname()[1])


def _learn(machines: list[str]) -> None:
    port = _reserved[-1].getsockname()[1]
    _network.update(num_machines=len(machines), machines=",".join(machines), local_listen_port=port)


def _refuse_training_alone(params: dict[str, Any]) -> None:
    learners = (params.get(name) for name in ("tree_learner", "tree", "tree_type", "tree_learner_type"))
    is_serial = str(next(filter(None, learners), "serial")).lower() == "serial"
    if is_serial or params.keys().isdisjoint(("machines", "workers", "nodes", "machine_list_filename")):
        raise ValueError(
            "Each worker trains alone, so the model would learn from one worker's rows. Add "
            '`**get_network_params()` and a `tree_learner` such as "data_parallel" to the parameters.'
        )


class LightGBMTrainer(DataParallelTrainer):
    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        lightgbm_config: LightGBMConfig | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `DataParallelTrainer`."""
        super().__init__(train_loop_per_worker, backend_config=lightgbm_config or LightGBMConfig(), **options)


class RayTrainReportCallback(BoostingReporter):
    """Give it to `lightgbm.train`. Metrics are named `<evaluation set>-<metric>`."""

    CHECKPOINT_NAME = "model.txt"

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        with checkpoint.as_directory() as folder:
            return lightgbm.Booster(model_file=os.path.join(folder, filename))

    def __call__(self, env: Any) -> None:
        if _network.get("num_machines", 1) > 1:
            _refuse_training_alone(env.params)
        values: dict[str, Any] = {}
        for entry in env.evaluation_result_list or ():
            name, value, deviation = f"{entry[0]}-{entry[1]}", entry[2], entry[4] if len(entry) > 4 else None
            values |= (
                {name: value} if deviation is None else {f"{name}-mean": value, f"{name}-stdv": deviation}
            )
        rounds = env.iteration + 1
        self._report(
            values, env.model, self._is_due(rounds) or (self._at_end and rounds == env.end_iteration)
        )
