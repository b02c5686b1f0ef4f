"""Transformations that need all blocks before they give any. Their data spills if it must."""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from obsray.data import arguments, seeds
from obsray.data.blocks import keys
from obsray.data.exchange import exchanges
from obsray.data.exchange.join import JOIN_TYPES, Join
from obsray.data.grouped_data import GroupedData
from obsray.data.plan import nodes
from obsray.data.runs.base import Base

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset


class MixStoppingCondition(enum.StrEnum):
    """Whether `mix` ends when one dataset has run out, or goes on with the others."""

    STOP_ON_SHORTEST = "stop_on_shortest"
    STOP_ON_LONGEST_DROP = "stop_on_longest_drop"


def _plans(others: Sequence[Any]) -> list[nodes.Node]:
    for other in others:
        if not isinstance(other, Base):
            raise TypeError(f"expected a Dataset, not {type(other).__name__}")
    return [other._plan for other in others]


class ExchangeMethods(Base):
    def _exchange(self, exchange: exchanges.Exchange, *others: Base) -> "Dataset":
        return self._derive(nodes.AllToAll((self._plan, *_plans(others)), exchange))

    def sort(
        self,
        key: str | Sequence[str],
        descending: bool | Sequence[bool] = False,
        boundaries: Sequence[Any] | None = None,
    ) -> "Dataset":
        """Rows with equal keys keep their order, and nulls come last. `boundaries` are where blocks start."""
        names = arguments.names("key", key)
        downs = list(descending) if isinstance(descending, list | tuple) else [descending] * len(names)
        if len(downs) != len(names):
            raise ValueError(f"descending has {len(downs)} values for {len(names)} keys")
        order = [
            (name, "descending" if down else "ascending") for name, down in zip(names, downs, strict=True)
        ]
        return self._exchange(exchanges.Sort(order, boundaries))

    def random_shuffle(
        self, *, seed: int | seeds.RandomSeedConfig | None = None, num_blocks: int | None = None
    ) -> "Dataset":
        """All rows in a random order: without a seed, another one each time the dataset runs."""
        blocks = arguments.optional_whole("num_blocks", num_blocks)
        return self._exchange(exchanges.Shuffle(seeds.checked(seed), blocks))

    def randomize_block_order(self, *, seed: int | seeds.RandomSeedConfig | None = None) -> "Dataset":
        return self._exchange(exchanges.ShuffleBlocks(seeds.checked(seed)))

    def repartition(
        self,
        num_blocks: int | None = None,
        target_num_rows_per_block: int | None = None,
        *,
        strict: bool = False,
        shuffle: bool = False,
        keys: str | Sequence[str] | None = None,
        sort: bool = False,
    ) -> "Dataset":
        """Cut into equal blocks, keeping the order. With `keys`, rows of one key share a block, sorted."""
        blocks = arguments.optional_whole("num_blocks", num_blocks)
        rows = arguments.optional_whole("target_num_rows_per_block", target_num_rows_per_block)
        if (blocks is None) == (rows is None) or (rows and (shuffle or keys)):
            raise ValueError("give num_blocks, or else target_num_rows_per_block without shuffle or keys")
        if sort and not keys:
            raise ValueError("sort=True needs keys to sort by")
        if keys:
            return self._exchange(_by_keys(arguments.names("keys", keys), blocks))
        if shuffle:
            return self._exchange(exchanges.Shuffle(None, blocks, "Repartition"))
        return self._exchange(exchanges.Repartition(blocks, rows))

    def groupby(self, key: str | Sequence[str] | None, num_partitions: int | None = None) -> GroupedData:
        """Group rows by one column or several; by `None`, all rows are one group."""
        names = [] if key is None else arguments.names("key", key)
        return GroupedData(self, names, arguments.optional_whole("num_partitions", num_partitions))

    def join(
        self,
        ds: Base,
        join_type: str = "inner",
        num_partitions: int | None = None,
        on: str | Sequence[str] = ("id",),
        right_on: str | Sequence[str] | None = None,
        left_suffix: str | None = None,
        right_suffix: str | None = None,
        *,
        partition_size_hint: int | None = None,
        aggregator_ray_remote_args: Any = None,
        validate_schemas: bool = False,
    ) -> "Dataset":
        """Join on equal keys, which keep their left names. A null key matches nothing."""
        if join_type not in JOIN_TYPES:
            raise ValueError(f"join_type must be one of {', '.join(JOIN_TYPES)}, not {join_type!r}")
        left, right = arguments.names("on", on), arguments.names("right_on", right_on or on)
        if len(left) != len(right):
            raise ValueError(f"on has {len(left)} columns, and right_on has {len(right)}")
        join = Join(join_type, left, right, left_suffix or "", right_suffix or "")
        return self._exchange(
            exchanges.JoinSides(join, arguments.optional_whole("num_partitions", num_partitions)), ds
        )

    def union(self, *other: Base) -> "Dataset":
        """This dataset's rows, then the others'. Nothing is copied."""
        return self._derive(nodes.Union((self._plan, *_plans(other))))

    def mix(
        self,
        *other: Base,
        weights: Sequence[float] | None = None,
        stopping_condition: MixStoppingCondition | str = MixStoppingCondition.STOP_ON_LONGEST_DROP,
    ) -> "Dataset":
        """Whole blocks of each in turn, so that their rows come in the ratio of `weights`. Smaller blocks mix finer."""
        plans = (self._plan, *_plans(other))
        shares = (1.0,) * len(plans) if weights is None else tuple(weights)
        if len(shares) != len(plans) or not all(0 < share < math.inf for share in shares):
            raise ValueError(
                f"weights must be {len(plans)} positive numbers, one for each dataset: {weights}"
            )
        shortest = MixStoppingCondition(stopping_condition) == MixStoppingCondition.STOP_ON_SHORTEST
        return self._derive(nodes.Mix(plans, shares, shortest))

    def zip(self, *other: Base) -> "Dataset":
        """The columns of all, row by row. A name that is taken gets the suffix `_1`."""
        plan = self._plan
        for right in _plans(other):
            plan = nodes.AllToAll((plan, right), exchanges.Zip())
        return self._derive(plan)


def _by_keys(names: Sequence[str], blocks: int | None) -> exchanges.Exchange:
    return exchanges.Sort(keys.ascending(names), partitions=blocks, whole=True, name="Repartition")
