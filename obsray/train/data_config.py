"""Which datasets are divided among the workers."""

import copy
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from obsray.data import DataIterator, Dataset

TRAIN_DATASET_KEY = "train"


class DataConfig:
    """Each worker gets an equal share of the datasets in `datasets_to_split`, and all of every other."""

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
    ) -> None:
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list):
            raise TypeError(
                f"`datasets_to_split` must be 'all' or a list of names; got {datasets_to_split!r}"
            )
        self._to_split = datasets_to_split
        self._options = execution_options

    def configure(
        self,
        datasets: "dict[str, Dataset]",
        world_size: int,
        worker_handles: list[Any] | None,
        worker_node_ids: list[str] | None,
    ) -> "list[dict[str, DataIterator]]":
        """What `get_dataset_shard` gives each rank. Override it to divide the data another way."""
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
        for name, dataset in datasets.items():
            options = self._options.get(name) if isinstance(self._options, dict) else self._options
            if options is not None:
                dataset = copy.copy(dataset)
                dataset._context = copy.copy(dataset.context)
                dataset.context.execution_options = options
            if self._to_split == "all" or name in self._to_split:
                iterators = dataset.streaming_split(world_size, equal=True)
            else:
                iterators = [dataset.iterator() for _ in range(world_size)]
            for shard, iterator in zip(shards, iterators, strict=True):
                shard[name] = iterator
        return shards
