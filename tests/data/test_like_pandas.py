"""Random pipelines give what pandas gives."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from obsray import data
from obsray.data.aggregate import Count, Max, Mean, Min, Std, Sum
from obsray.data.expressions import col

pytestmark = pytest.mark.usefixtures("runtime")

FRAMES = st.lists(
    st.tuples(
        st.none() | st.integers(-3, 3),
        st.none() | st.sampled_from(["", "a", "b", "é"]),
        st.none() | st.sampled_from([-0.0, 0.0, 0.5, -2.25, 1e6]),
    ),
    max_size=25,
).map(
    lambda rows: pd.DataFrame(rows, columns=["k", "s", "x"], dtype=object).astype(
        {"k": "Int64", "s": "string", "x": "Float64"}
    )
)
KEYS = st.lists(st.sampled_from(["k", "s", "x"]), min_size=1, max_size=2, unique=True)


def sorting(keys, down):
    downs = down[: len(keys)]
    return (
        lambda d: d.sort(keys, descending=downs),
        lambda f: f.sort_values(keys, ascending=[not one for one in downs], kind="stable"),
    )


def limiting(rows):
    return lambda d: d.limit(rows), lambda f: f.head(rows)


def batching(form, size):
    return lambda d: d.map_batches(lambda batch: batch, batch_format=form, batch_size=size), lambda f: f


STEPS = st.one_of(
    st.builds(sorting, KEYS, st.tuples(st.booleans(), st.booleans())),
    st.builds(limiting, st.integers(0, 20)),
    st.builds(batching, st.sampled_from(["numpy", "pandas", "pyarrow"]), st.none() | st.integers(1, 9)),
    st.builds(lambda n: (lambda d: d.repartition(n), lambda f: f), st.integers(1, 5)),
    st.sampled_from([
        (lambda d: d.filter(expr="k >= 0"), lambda f: f[(f.k >= 0).fillna(False)]),
        (lambda d: d.filter(lambda row: row["s"] != "a"), lambda f: f[(f.s != "a").fillna(True)]),
        (lambda d: d.map(lambda row: {**row, "k": row["k"] and -row["k"]}), lambda f: f.assign(k=-f.k)),
        (lambda d: d.flat_map(lambda row: [row, row]), lambda f: f.iloc[np.repeat(np.arange(len(f)), 2)]),
        (lambda d: d.with_column("x", col("x") * 2), lambda f: f.assign(x=f.x * 2)),
        (lambda d: d.union(d.limit(3)), lambda f: pd.concat([f, f.head(3)])),
    ]),
)  # fmt: skip


@st.composite
def pipelines(draw, steps=3):
    frame = draw(FRAMES)
    dataset = data.from_pandas(frame, override_num_blocks=draw(st.integers(1, 4)))
    dataset.context.target_max_block_size = draw(st.sampled_from([128, 1 << 20]))
    for ours, theirs in draw(st.lists(STEPS, max_size=steps)):
        dataset, frame = ours(dataset), theirs(frame)
    return dataset, frame


def cell(value):
    return None if pd.isna(value) else value


def rows_of(source):
    rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else source.take_all()
    return [{name: cell(value) for name, value in row.items()} for row in rows]


def unordered(rows):
    return sorted(
        rows,
        key=lambda row: [
            (row[name] is None, row[name] or (0 if name[0] != "s" else "")) for name in sorted(row)
        ],
    )


@settings(max_examples=60)
@given(pipelines(steps=4))
def test_rows_and_their_order(pipeline):
    dataset, frame = pipeline
    assert rows_of(dataset) == rows_of(frame)
    assert dataset.count() == len(frame)


@settings(max_examples=30)
@given(pipelines(steps=2), KEYS, st.none() | st.integers(1, 3))
def test_groups(pipeline, keys, partitions):
    dataset, frame = pipeline
    ours = dataset.groupby(keys, partitions).aggregate(
        Count(), Sum("k"), Min("s"), Max("x"), Mean("x"), Std("x")
    )
    groups = frame.groupby(keys, dropna=False)
    theirs = pd.DataFrame({
        "count()": groups.size(), "sum(k)": groups.k.sum(min_count=1), "min(s)": groups.s.min(),
        "max(x)": groups.x.max(), "mean(x)": groups.x.mean(), "std(x)": groups.x.std(),
    }).reset_index().sort_values(keys)  # fmt: skip
    assert rows_of(ours) == [pytest.approx(row, abs=1e-6) for row in rows_of(theirs)]


@settings(max_examples=30)
@given(
    pipelines(1),
    pipelines(1),
    KEYS,
    st.sampled_from(["inner", "left", "right", "outer", "semi", "anti"]),
    st.integers(1, 3),
)
def test_joins(left, right, keys, how, partitions):
    kind = {"inner": "inner", "outer": "full_outer", "semi": "left_semi", "anti": "left_anti"}.get(
        how, f"{how}_outer"
    )
    ours = left[0].join(right[0], kind, partitions, on=keys, left_suffix="_l", right_suffix="_r")
    # pandas matches null keys with each other, and SQL does not.
    one, other = (
        f.assign(side=f[keys].isna().any(axis=1) * side) for side, f in ((1, left[1]), (2, right[1]))
    )
    if how in ("semi", "anti"):
        marked = one.merge(other[[*keys, "side"]].drop_duplicates(), "left", [*keys, "side"], indicator=True)
        theirs = marked[(marked._merge == "both") == (how == "semi")].drop(columns="_merge")
    else:
        theirs = one.merge(other, how, [*keys, "side"], suffixes=("_l", "_r"))
    found, expected = rows_of(ours), rows_of(theirs.drop(columns="side"))
    if left[1].empty or right[1].empty:
        # A function that saw no rows leaves the columns unknown, so only the keys are certain.
        found, expected = ([{key: row[key] for key in keys} for row in rows] for rows in (found, expected))
    assert unordered(found) == unordered(expected)


def test_an_exchange_with_more_partitions_than_a_task_may_make():
    values = np.random.default_rng(0).integers(0, 500, 3000)
    dataset = data.from_pandas(pd.DataFrame({"v": values, "at": np.arange(3000)}))
    dataset.context.target_max_block_size = 1000
    ordered = dataset.sort("v").materialize()
    assert ordered.num_blocks() > 16
    assert ordered.to_pandas()["at"].tolist() == np.argsort(values, kind="stable").tolist()
    assert sorted(dataset.random_shuffle().to_pandas()["at"]) == list(range(3000))
