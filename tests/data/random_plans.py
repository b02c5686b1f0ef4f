"""Seeded random plans over tables of awkward values, for comparing the optimiser with the plan as written."""

import datetime as dt
import random
from dataclasses import dataclass, replace
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from obsray import data
from obsray.data.aggregate import Count, Max, Mean, Min, Sum
from obsray.data.exchange.join import JOIN_TYPES
from obsray.data.expressions import col

BERLIN = ZoneInfo("Europe/Berlin")
KINDS = {
    "small": (pa.int32(), [-3, 0, 1, 2, 3, 5, 8, 64, 65]),
    "huge": (pa.int64(), [-(2**63), -1, 0, 1, 2, 2**26 + 1, 2**53, 2**53 + 1, 2**63 - 1]),
    "unsigned": (pa.uint64(), [0, 1, 2, 2**63, 2**64 - 1]),
    "float": (pa.float64(), [float("-inf"), -1.5, -0.0, 0.0, 2.0, float("inf"), float("nan")]),
    "money": (
        pa.decimal128(15, 2),
        [Decimal(text) for text in ("-0.01", "0", "2", "2.50", "9999999999999.99")],
    ),
    "long": (pa.decimal128(38, 0), [Decimal(n) for n in (-(10**30), 0, 2, 2**64, 10**30)]),
    "text": (pa.string(), ["", "A", "a", "a\0", "ab", "é", "z" * 70]),
    "large": (pa.large_string(), ["a", "b", "é"]),
    "day": (pa.date32(), [dt.date(1, 1, 1), dt.date(1970, 1, 1), dt.date(2024, 2, 29)]),
    "at": (
        pa.timestamp("ns", "Europe/Berlin"),
        [dt.datetime(2024, 10, 27, 2, 30, fold=fold, tzinfo=BERLIN).astimezone(dt.UTC) for fold in (0, 1)],
    ),
}
ALIKE = [("small", "huge"), ("huge", "small"), ("text", "large"), ("money", "small")]
TABLES = {"a": 90, "b": 40, "c": 6, "d": 0}


def write_tables(folder):
    """Two files each, in partitions, with small row groups. Each table is sorted by one column."""
    draw = random.Random(0)
    for (name, rows), by in zip(TABLES.items(), ("float", "at", "text", "small"), strict=True):
        columns = {
            f"{name}_{kind}": pa.array(draw.choices([*values, None], k=rows), type)
            for kind, (type, values) in KINDS.items()
        }
        table = pa.table(columns).sort_by(f"{name}_{by}")
        for part, half in enumerate((table[: rows // 2], table[rows // 2 :])):
            (folder / name / f"{name}_part={'ab'[part]}").mkdir(parents=True)
            path = folder / name / f"{name}_part={'ab'[part]}" / "0.parquet"
            pq.write_table(half, path, row_group_size=4 if name != "a" else 45)


def permuted(table):
    return table.take(np.random.default_rng().permutation(len(table)))


@dataclass
class Plan:
    dataset: data.Dataset
    kinds: dict
    ordered: bool = True
    """The order of its rows is defined."""


class Planner:
    def __init__(self, seed, folder):
        self.draw, self.folder, self.made = random.Random(seed), folder, 0

    def name(self):
        self.made += 1
        return f"x{self.made}"

    def read(self):
        (name,) = self.draw.choices(list(TABLES), [5, 5, 3, 1])
        kinds = {f"{name}_{kind}": kind for kind in KINDS} | {f"{name}_part": "text"}
        dataset = data.read_parquet(self.folder / name, override_num_blocks=self.draw.choice([1, 2]))
        return Plan(dataset.materialize() if self.draw.random() < 0.1 else dataset, kinds)

    def plan(self, depth=2):
        plan = (
            self.join(self.plan(depth - 1), self.plan(depth - 1))
            if self.draw.random() < 0.4 * depth
            else None
        )
        plan = plan or self.read()
        steps = [self.filter, self.compute, self.select, self.rename, self.group, self.top, self.other]
        for step in self.draw.choices(steps, [6, 2, 2, 1, 1.5, 1, 1.5], k=self.draw.randint(0, 1 + depth)):
            plan = step(plan)
        return plan

    def condition(self, kinds, depth=1):
        draw = self.draw
        if depth and draw.random() < 0.4:
            one, other = (self.condition(kinds, depth - draw.randint(0, 1)) for _ in range(2))
            return draw.choice([one & other, one | other, one | other, ~one])
        name = draw.choice([n for n in kinds for _ in range(1 + 2 * (kinds[n] == "text"))])
        column, values = col(name), KINDS[kinds[name]][1]
        value, other = draw.choice(values), col(draw.choice([n for n in kinds if kinds[n] == kinds[name]]))
        choices = [column < value, column >= value, value < column, column <= value, column == value]
        choices += [column != value, column != other, column <= other, column.is_not_null(), column.is_null()]
        choices += [column.is_in(draw.sample([*values, None], 2)), column.not_in([value])]
        if kinds[name] in ("text", "large"):
            choices += [column.str.starts_with("a"), ~column.str.contains("z")]
        return draw.choice(choices)

    def filter(self, plan):
        dataset, name = plan.dataset, self.draw.choice(list(plan.kinds))
        if plan.kinds[name] in ("small", "huge"):
            # The second and third fail on rows that the first drops.
            dataset = dataset.filter(expr=(col(name) > 0) & (col(name) < 100))
            return replace(
                plan, dataset=dataset.filter(expr=64 // col(name) > 1).filter(expr=col(name) > 0.5)
            )
        return replace(plan, dataset=dataset.filter(expr=self.condition(plan.kinds)))

    def compute(self, plan):
        name = self.draw.choice(list(plan.kinds))
        kind, target = plan.kinds[name], self.draw.choice([self.name(), *list(plan.kinds)[:2]])
        value = -col(name) if kind in ("small", "float", "money") else col(name)
        return Plan(plan.dataset.with_column(target, value), plan.kinds | {target: kind}, plan.ordered)

    def select(self, plan):
        names = self.draw.sample(list(plan.kinds), self.draw.randint(1, min(5, len(plan.kinds))))
        kinds = {name: plan.kinds[name] for name in names}
        if self.draw.random() < 0.5:
            return Plan(plan.dataset.select_columns(names), kinds, plan.ordered)
        return Plan(plan.dataset.drop_columns([n for n in plan.kinds if n not in names]), kinds, plan.ordered)

    def rename(self, plan):
        old = self.draw.sample(list(plan.kinds), min(2, len(plan.kinds)))
        names = dict(
            zip(old, old[::-1] if self.draw.random() < 0.5 else [self.name() for _ in old], strict=True)
        )
        kinds = {names.get(name, name): kind for name, kind in plan.kinds.items()}
        return Plan(plan.dataset.rename_columns(names), kinds, plan.ordered)

    def group(self, plan):
        by = self.draw.sample(list(plan.kinds), min(len(plan.kinds), self.draw.randint(1, 2)))
        on = self.draw.choice(list(plan.kinds))
        kind, names = plan.kinds[on], [self.name(), self.name()]
        # Of 0.0 and -0.0, the least is whichever comes first.
        choices = [(Count, "huge")] if kind == "float" else [(Min, kind), (Max, kind)]
        choices += [(Sum, "long"), (Mean, "float")] * (kind in ("small", "huge", "unsigned", "money", "long"))
        aggregation, result = self.draw.choice(choices)
        dataset = plan.dataset.groupby(by).aggregate(
            Count(alias_name=names[0]), aggregation(on, alias_name=names[1])
        )
        return Plan(dataset, {name: plan.kinds[name] for name in by} | {names[0]: "small", names[1]: result})

    def top(self, plan):
        by = self.draw.sample(list(plan.kinds), min(len(plan.kinds), self.draw.randint(1, 2)))
        dataset = plan.dataset.sort(by, [self.draw.random() < 0.5 for _ in by])
        if plan.ordered:
            return replace(plan, dataset=dataset.limit(self.draw.choice([0, 1, 3, 7, 1000])))
        # Which of equal rows come first is open, so only the keys are looked at.
        kinds = {name: plan.kinds[name] for name in by if plan.kinds[name] != "float"}
        return Plan(dataset.limit(5).select_columns(list(kinds)), kinds) if kinds else plan

    def other(self, plan):
        dataset, choice = plan.dataset, self.draw.randrange(4)
        if choice == 0:
            return Plan(dataset.map_batches(permuted, batch_format="pyarrow"), plan.kinds, False)
        if choice == 1:
            return replace(plan, dataset=dataset.union(self.filter(plan).dataset))
        if choice == 2 and plan.ordered:
            return replace(plan, dataset=dataset.random_sample(0.7, seed=1))
        return replace(plan, dataset=dataset.limit(20)) if plan.ordered else plan

    def join(self, left, right):
        draw, kind = self.draw, self.draw.choice([*JOIN_TYPES, *["inner"] * 4])
        pairs = [
            (one, other)
            for one, a in left.kinds.items()
            for other, b in right.kinds.items()
            for _ in range(6 * (a == b in ("small", "huge", "unsigned")) + 2 * (a == b) + ((a, b) in ALIKE))
        ]
        if not pairs:
            return left
        first, second = draw.choices(pairs, k=2)
        both = draw.random() < 0.3 and first[0] != second[0] and first[1] != second[1]
        on, right_on = zip(*[first, second][: 1 + both], strict=True)
        left, right = (self.filter(side) if draw.random() < 0.3 else side for side in (left, right))
        ends = f"_{self.name()}", f"_{self.name()}"
        dataset = left.dataset.join(right.dataset, kind, draw.choice([None, None, 3]), on, right_on, *ends)
        if kind.endswith(("semi", "anti")):
            return Plan(dataset, (left if kind.startswith("left") else right).kinds, False)
        others = {name: kind for name, kind in right.kinds.items() if name not in right_on}
        shared = left.kinds.keys() & others.keys()
        kinds = {
            name + end * (name in shared): kind
            for side, end in zip((left.kinds, others), ends, strict=True)
            for name, kind in side.items()
        }
        return Plan(dataset, kinds, False)
