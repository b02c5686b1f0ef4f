"""Expression functions, the aggregations that collect values, and preprocessors."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from obsray import data
from obsray.data import aggregate as agg, preprocessors as pre
from obsray.data.blocks import storing
from obsray.data.exceptions import SchemaError
from obsray.data.expressions import DataType, col, udf, unnest
from obsray.data.preprocessor import PreprocessorNotFittedException

pytestmark = pytest.mark.usefixtures("runtime")

BIG = Decimal("123456789012345678901234567890.12")
VALUES = pa.table(
    {
        "s": pa.array([" Éa b", None, " Éa b"]).dictionary_encode(),
        "l": [[3, None, 1], None, []],
        "ll": [[[1], None, [2, 3]], None, [[]]],
        "at": pa.array([dt.datetime(2024, 12, 31, 23, 30), None, 0], pa.timestamp("ns", "Europe/Berlin")),
        "p": [{"x": 1}, None, {"x": 2}],
        "m": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int64())),
        "n": [2**60 + 1, None, -3],
        "d": pa.array([BIG, None, Decimal("0.05")], pa.decimal128(38, 2)),
    }
)


@pytest.mark.parametrize(
    ("expr", "first", "last"),
    [
        (col("s").str.strip().str.upper().str.split(" "), ["ÉA", "B"], ["ÉA", "B"]),
        (col("s").str.contains("éA", ignore_case=True), True, True),
        (col("s").str.slice(1, 3).str.pad(4, "*", "both").str.len(), 4, 4),
        (col("l").list[-1], 1, None),
        (col("l").list[::-1], [1, None, 3], []),
        (col("l").list.sort("descending", "at_start"), [None, 3, 1], []),
        (col("ll").list.flatten().list.len(), 3, 0),
        (col("at").dt.year(), 2025, 1970),
        (col("at").dt.floor("day").dt.strftime("%m-%d %H"), "01-01 00", "01-01 00"),
        (col("p").struct["x"], 1, 2),
        (col("m").map.keys(), ["k"], []),
        (col("n").round().abs(), 2**60 + 1, 3),
        (col("d") * 2 + 1, Decimal("246913578024691357802469135781.24"), Decimal("1.10")),
    ],
    ids=repr,
)
def test_expression_functions(expr, first, last):
    assert expr.evaluate(VALUES).to_pylist() == [first, None, last]
    assert expr.evaluate(VALUES[1:]).to_pylist() == [None, last]
    assert len(expr.evaluate(VALUES.schema.empty_table())) == 0


def test_a_decimal_of_too_many_digits_is_an_error():
    with pytest.raises(pa.ArrowInvalid):
        (col("d") * col("d")).evaluate(VALUES)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0.1], pa.float32()),
        (["7"], pa.int64()),
        ([dt.datetime(2024, 1, 1, 12)], pa.date32()),
        ([dt.datetime(2024, 1, 1)], pa.timestamp("us", "UTC")),
        ([{"a": 1, "b": 2}], pa.struct({"a": pa.int64()})),
        ([2**53 + 1], pa.float64()),
    ],
)
def test_a_table_never_gets_a_changed_value(values, kind):
    with pytest.raises(SchemaError, match="'v'"):
        storing.exactly(pa.table({"v": values}), pa.schema({"v": kind}))


def test_functions_in_expressions():
    @udf(DataType.struct([("half", DataType.float64())]))
    def halves(ids, by):
        return [{"half": id / by} for id in ids.to_pylist()]

    made = data.range(2).with_columns(
        {"id": col("id") + 1, "old": col("id")}, unnest(halves(col("id"), by=2))
    )
    assert made.filter(expr="half > 0").take_all() == [{"id": 2, "old": 1, "half": 0.5}]
    batches = data.range(8, override_num_blocks=1).shuffle_batches(4, seed=1).take_batch()["id"].reshape(2, 4)
    assert np.sort(batches).reshape(-1).tolist() == list(range(8)) != batches.reshape(-1).tolist()


def test_a_seed_may_move_on_after_each_execution():
    def epochs():
        seed = data.RandomSeedConfig(7, reseed_after_execution=True)
        shuffled = (
            data.range(50, override_num_blocks=1).random_sample(0.9, seed=seed).random_shuffle(seed=seed)
        )
        return shuffled.take_all(), shuffled.take_all()

    first, second = epochs()
    assert first != second and (first, second) == epochs()


def test_aggregations_that_collect_values():
    rows = [
        {"k": k, "v": v} for k, v in zip("aaaaab", [4.0, 0.0, None, 4.0, float("nan"), None], strict=True)
    ]
    kinds = [agg.Unique("v"), agg.CountDistinct("v"), agg.Quantile("v", 0.25), agg.ValueCounter("v")]
    kinds += [agg.TopKUnique("v", 2), agg.AsList("v", ignore_nulls=True), agg.MissingValuePercentage("v")]
    kinds += [
        agg.ZeroPercentage("v", False),
        agg.ApproximateQuantile("v", [0, 1]),
        agg.ApproximateTopK("v", 1),
    ]
    a, b = data.from_items(rows, override_num_blocks=3).groupby("k").aggregate(*kinds).take_all()
    assert list(a.values())[1:] == [
        [0, 4, None], 2, 2, {"values": [0, 4], "counts": [1, 2]}, [4, None], [4, 0, 4], 40, 20, [0, 4],
        [{"v": 4, "count": 2}],
    ]  # fmt: skip
    assert list(b.values())[1:] == [
        [None],
        0,
        None,
        {"values": [], "counts": []},
        [None],
        [],
        100,
        0,
        None,
        [],
    ]
    assert data.from_items(rows).filter(expr="v < 0").groupby("k").aggregate(*kinds).take_all() == []
    (found,) = data.range(100_000).aggregate(agg.ApproximateQuantile("id", [0.1, 0.5], 100)).values()
    assert found == pytest.approx([10_000, 50_000], abs=1000)


FRAME = pd.DataFrame(
    {"x": [-2.0, 1, 4, 9, 3], "n": [1, 2, 2, 7, 0], "c": list("babca"), "t": ["a b", "b", "c b", "a", "b"]}
)


@pytest.mark.parametrize(
    "name", ["StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"]
)
def test_scalers_agree_with_scikit_learn(name):
    from sklearn import preprocessing

    ours = getattr(pre, name)(["x", "n"]).fit(data.from_pandas(FRAME, 2)).transform_batch(FRAME)
    np.testing.assert_allclose(
        ours[["x", "n"]], getattr(preprocessing, name)().fit_transform(FRAME[["x", "n"]])
    )


@pytest.mark.parametrize(
    ("preprocessor", "column", "first"),
    [
        (pre.OrdinalEncoder(["c"]), "c", 1),
        (pre.OneHotEncoder(["c"], max_categories={"c": 2}, output_columns=["o"]), "o", [0, 1]),
        (pre.Chain(pre.Tokenizer(["t"]), pre.MultiHotEncoder(["t"])), "t", [1, 1, 0]),
        (pre.Categorizer(["c"]), "c", "b"),
        (pre.CountVectorizer(["t"], max_features=2), "t", [1, 1]),
        (pre.HashingVectorizer(["t"], 1), "t", [2]),
        (pre.FeatureHasher(["n", "x"], 1, "h"), "h", [-1]),
        (pre.UniformKBinsDiscretizer(["n"], 8), "n", 1),
        (pre.CustomKBinsDiscretizer(["x"], [0, 5]), "x", None),
        (pre.PowerTransformer(["x"], 1), "x", pytest.approx(-2)),
        (pre.SimpleImputer(["new"], "constant", "?"), "new", "?"),
        (pre.Concatenator(["x", "n"], dtype=np.float32), "concat_out", [-2, 1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_preprocessors(preprocessor, column, first):
    dataset = data.from_pandas(FRAME)
    again = data.Preprocessor.deserialize(preprocessor.fit(dataset).serialize())
    value = again.transform(dataset).take(1)[0][column]
    assert (value.tolist() if isinstance(value, np.ndarray) else value) == first


def test_a_chain_fills_and_encodes_and_leaves_other_columns_exact():
    rows = [
        {"v": v, "label": c, "id": id} for v, c, id in [(1, "y", 2**60 + 1), (None, "n", None), (4, None, 0)]
    ]
    labels = pre.LabelEncoder("label")
    chain = pre.Chain(pre.SimpleImputer(["v"]), pre.SimpleImputer(["label"], "most_frequent"), labels)
    with pytest.raises(PreprocessorNotFittedException):
        chain.transform(data.from_items(rows))
    made = chain.fit_transform(data.from_items(rows))
    assert [list(row.values()) for row in made.take_all()] == [[1, 1, 2**60 + 1], [2.5, 0, None], [4, 0, 0]]
    assert [row["label"] for row in labels.inverse_transform(made).take_all()] == ["y", "n", "n"]
    with pytest.raises(ValueError, match="null values"):
        pre.OrdinalEncoder(["label"]).fit(data.from_items(rows))


def test_a_preprocessor_of_ones_own():
    class Centre(data.Preprocessor):
        def _fit(self, ds):
            self.mean_ = ds.mean("id")

        def _transform_numpy(self, batch):
            batch["id"] -= int(self.mean_)
            return batch

    centre = Centre()
    assert centre.fit_transform(data.range(3)).take_batch()["id"].tolist() == [-1, 0, 1]
    assert centre.transform_batch(pd.DataFrame({"id": [5]}, index=["a"])).to_dict() == {"id": {"a": 4}}


def test_a_setting_works_or_only_tunes_ray_or_is_refused():
    context = data.DataContext()
    context.use_push_based_shuffle, context.raise_original_map_exception = True, False
    for name in ("raise_original_map_exception", "execution_no_progress_timeout_s", "max_erored_blocks"):
        with pytest.raises(NotImplementedError, match=name):
            setattr(context, name, True)
    with pytest.raises(AttributeError, match="exclude_resources"):
        context.execution_options.exclude_resources = data.ExecutionResources(cpu=1)
    with pytest.raises(ValueError, match="max_restarts is for actors"):
        data.range(1).map(abs, max_restarts=1)


def test_preprocessors_do_not_overflow():
    for values in ([300, 1], [-129.0], [float("nan")]):
        with pytest.raises(SchemaError, match="'x' has values that int8"):
            pre.Concatenator(["x"], dtype=np.int8).transform_batch({"x": np.array(values)})
    sizes = np.array([1e200, 1e-200])
    found = pre.Normalizer(["x", "y"]).transform_batch({"x": -3 * sizes, "y": 4 * sizes})
    assert found["x"].tolist() == pytest.approx([-0.6, -0.6])
