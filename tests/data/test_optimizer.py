"""The optimiser changes no row, and saves the work that it is meant to."""

import os
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data
from obsray.data.exceptions import SchemaError
from obsray.data.expressions import col
from tests.data import random_plans
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")
FIRST_SEED = int(os.environ.get("OBSRAY_TEST_FIRST_SEED", 0))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    random_plans.write_tables(folder)
    return folder


def outcome(plan, optimized):
    plan.dataset.context.optimize_plans = optimized
    found = [table for table in plan.dataset._tables(plan.dataset._plan) if len(table)]
    rows = [repr(row) for table in found for row in table.to_pylist()]
    return {str(table.schema) for table in found}, rows if plan.ordered else sorted(rows)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + int(os.environ.get("OBSRAY_TEST_SEEDS", 30))))
def test_a_random_plan_gives_the_same_rows_with_and_without_it(seed, awkward):
    plan = random_plans.Planner(seed, awkward).plan()
    try:
        written = outcome(plan, False)
    except (SchemaError, pa.ArrowException, TypeError):
        # Such as a comparison that overflows. The optimiser may drop that row first.
        return
    optimized = outcome(plan, True)
    plan.dataset.explain()
    assert optimized == written


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    ids = list(range(8000))
    sales = {"id": ids, "item": [i % 200 for i in ids], "price": [Decimal(i * 7919 % 8000) / 4 for i in ids]}
    pq.write_table(pa.table(sales | {"note": ["x"] * 8000}), folder / "sales.parquet", row_group_size=1000)
    items = {"item": ids[:200], "colour": ["red", *["blue"] * 199], "weight": ids[:200]}
    pq.write_table(pa.table(items), folder / "items.parquet")
    return lambda name: data.read_parquet(folder / f"{name}.parquet")


def rows_out(dataset, stage):
    return [s.rows for operator in dataset._stats.operators for s in operator.stages if s.name == stage]


def test_a_filter_skips_row_groups(shop):
    late = shop("sales").select_columns(["id"]).filter(expr=(col("id") >= 7500) | col("id").is_in([3]))
    assert late.count() == 501
    assert rows_out(late, "ReadParquet") == [2000]


def test_a_filter_skips_partitions(tmp_path):
    data.from_items([{"day": i % 3, "v": i} for i in range(9)]).write_parquet(
        tmp_path, partition_cols=["day"]
    )
    for day, values in (("1", [1, 4, 7]), ("5", [])):
        chosen = data.read_parquet(tmp_path).filter(expr=col("day") == day)
        assert chosen.take_all() == [{"v": v, "day": day} for v in values]
        assert rows_out(chosen, "ReadParquet") == [len(values)]


def test_one_side_of_a_join_filters_the_read_of_the_other(shop, capsys):
    red = shop("sales").join(shop("items"), on="item").filter(expr="colour == 'red'").select_columns(["id"])
    assert [row["id"] for row in red.take_all()] == list(range(0, 8000, 200))
    assert rows_out(red, "ReadParquet") == [40, 200]
    red.explain()
    written, running = capsys.readouterr().out.split("As it runs:")
    assert written.index("Filter(") < written.index("Join(") and running.index("Join(") < running.index(
        "Filter("
    )
    assert "columns=['id', 'item'], item among a join's keys" in running and "weight" not in running


@pytest.mark.parametrize(("small_blocks", "routed"), [(False, []), (True, [16_000])])
def test_a_side_is_broadcast_if_its_real_size_allows(shop, small_blocks, routed):
    ids = shop("sales").map_batches(lambda batch: {"id": batch["id"]})
    joined = ids.join(ids, on="id", num_partitions=3)
    if small_blocks:
        joined.context.target_max_block_size = 20_000
    assert joined.sum("id") == sum(range(8000))
    assert [rows >= 16_000 for rows in rows_out(joined, "Join(route)")] == [True] * len(routed)


def test_a_sort_before_a_limit_moves_only_candidates(shop):
    dearest = shop("sales").sort("price", descending=True)
    assert [row["price"] for row in dearest.take(2)] == [Decimal("1999.75"), Decimal("1999.5")]
    assert rows_out(dearest, "Sort")[0] <= 2 * 8


def test_a_key_with_many_of_the_rows_is_recorded():
    uneven = (
        data.range(4000)
        .with_column("k", col("id") * (col("id") >= 3000).cast("int8"))
        .repartition(4, keys="k")
    )
    assert uneven.num_blocks() <= 4
    (event,) = wait_until(
        lambda: obsray.events.query(name="operator.skewed", entity_id=uneven._stats.operators[-1].id)
    )
    assert (event.attributes["key"], event.attributes["rows"]) == ("0", 4000) and 0.6 < event.attributes[
        "share"
    ] < 0.9


def test_no_filter_passes_a_function(shop):
    kept = shop("sales").map_batches(lambda batch: batch).filter(expr="id < 3")
    assert kept.count() == 3
    assert rows_out(kept, "MapBatches(<lambda>)") == [8000]


def test_a_mistake_is_still_an_error(shop):
    with pytest.raises(SchemaError, match="no column 'note'"):
        shop("sales").select_columns(["id"]).filter(expr="note == 'x'").count()
    with pytest.raises(SchemaError, match="both datasets have"):
        shop("items").join(shop("items"), on="item").select_columns(["item"]).count()


@pytest.mark.parametrize("few", [True, False])
def test_few_keys_reach_a_read_without_a_task_that_summarises_them(shop, few):
    red = shop("sales").join(shop("items").filter(expr="weight < 2"), on="item").select_columns(["id"])
    red.context.target_min_block_size = 1 << 20 if few else 1
    assert red.count() == 80
    assert 80 in rows_out(red, "ReadParquet") and bool(rows_out(red, "Join(route)")) != few


def test_an_exchange_makes_fewer_blocks_only_where_no_function_gets_them(shop):
    sums = shop("sales").groupby("id").count()
    sums.context.target_min_block_size = 30_000
    for dataset, routed in ((sums, False), (sums.map_batches(lambda batch: batch), True)):
        assert dataset.sum("count()") == 8000
        assert bool(rows_out(dataset, "Aggregate(route)")) == routed
