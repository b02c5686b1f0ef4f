"""Checksums of blocks, fingerprints of plans, and which file each row came from. No cluster."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from obsray import data
from obsray.data.blocks import digests, provenance
from obsray.data.blocks.tables import Chunk
from obsray.data.runs import fingerprint
from tests.support.programs import run_script

COLUMNS = [
    pa.array([1, None, 3, 4]),
    pa.array([True, None, False, True]),
    pa.array(["a", None, "", "bc"]),
    pa.array([b"a", None, b"", b"bc"], pa.large_binary()),
    pa.array(["a", None, "", "long enough to be kept apart"], pa.string_view()),
    pa.array(["a", None, "b", "a"]).dictionary_encode(),
    pa.array([[1], None, [], [2, None]]),
    pa.array([[1], None, [], [2, None]], pa.list_view(pa.int8())),
    pa.array([[1, 2], None, [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
    pa.array([{"a": "x"}, None, {"a": None}, {"a": "y"}]),
    pa.array([[("k", 1)], None, [], [("k", 2)]], pa.map_(pa.string(), pa.int8())),
    pa.array([1, None, 3, 4], pa.decimal128(5, 0)),
    pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)),
    pa.array([(1, 2, 3), None, (0, 0, 1), (0, 1, 0)], pa.month_day_nano_interval()),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16).reshape(4, 2, 2)),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_a_checksum_follows_the_values_and_their_order_but_not_their_layout(column):
    def digest(*parts):
        return digests.of_table(pa.table({"x": pa.chunked_array(parts)}))

    assert digest(column[1:]) == digest(column[1:2], column[2:])
    assert len({digest(column[i : i + 1]) for i in (0, 1, 2)}) == 3
    assert len({digest(column), digest(column[2:], column[:2]), digest(column[:0])}) == 3


def test_moving_the_edge_between_two_values_changes_the_checksum():
    for one, other in ((["a", "bc"], ["ab", "c"]), ([[1], [2, 3]], [[1, 2], [3]])):
        assert digests.of_table(pa.table({"x": one})) != digests.of_table(pa.table({"x": other}))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.lists(st.integers(1, 9), max_size=3))
def test_rows_keep_their_file_through_any_batching(sizes, batch_sizes):
    chunks = [Chunk(pa.table({"file": pa.repeat(str(i), size)}), (str(i),)) for i, size in enumerate(sizes)]
    for size in batch_sizes:
        chunks = list(provenance.rebatch(chunks, size))
    parts = [part for chunk in chunks for part in provenance.by_file(chunk) if len(part.table)]
    assert sum(len(part.table) for part in parts) == sum(sizes)
    assert all(tuple(part.table["file"].unique().to_pylist()) == part.files for part in parts)


SCRIPT = """
    import dataclasses, functools, logging, re, sys, threading
    import numpy as np, pandas as pd, pyarrow.compute as pc
    from obsray import data
    from obsray.data.aggregate import Sum
    from obsray.data.expressions import col
    from obsray.data.runs import fingerprint
    {padding}
    WORDS, LOCK, LOG = {{"a", "b", "c", "d", "e"}}, threading.Lock(), logging.getLogger("job")
    TABLE = pd.DataFrame({{"x": [1.5, 2], "s": ["a", "b"]}})

    @dataclasses.dataclass
    class Settings:
        scale: int

    @functools.cache
    def helper(x):
        return x in {{"p", "q", "r"}} and re.compile("a+").match(x)

    class Model:
        def __init__(self, settings):
            self.settings = settings
        def __call__(self, batch):
            return helper(WORDS), LOCK, LOG, TABLE, np.ones(3)

    plan = data.read_parquet(sys.argv[1], filter=pc.field("id") > 0).filter(expr=col("id") > 1)
    plan = plan.map_batches(Model, fn_constructor_args=(Settings(2),), concurrency={pool})
    plan = plan.union(data.read_csv(sys.argv[1])).groupby("id").aggregate(Sum("id"))
    print(fingerprint.of(plan._plan, None))
"""


def test_a_plan_has_the_same_fingerprint_in_another_process(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.parquet").touch()
    printed = {
        run_script(
            SCRIPT.format(padding="\n" * n, pool=n),
            tmp_path,
            tmp_path / "in",
            env={"PYTHONHASHSEED": str(n)},
        ).stdout
        for n in (1, 2)
    }
    assert printed.pop() and not printed


def test_a_fingerprint_sees_code_and_the_values_that_it_uses():
    def scaling(factor):
        def helper(x):
            return x * factor

        return lambda row: helper(row)

    functions = [
        scaling(2), scaling(3), scaling(np.ones(2)), scaling(np.zeros(2)), scaling({1}), scaling({2}),
        lambda row: row + 1, lambda row: row + 2, lambda row: row - 2, lambda row, n=1: row, lambda row, n=2: row,
    ]  # fmt: skip
    assert len({str(fingerprint.of(data.range(1).map(fn)._plan, None)) for fn in functions}) == len(functions)
