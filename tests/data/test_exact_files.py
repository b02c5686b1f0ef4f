"""What is written reads back unchanged, or is refused with the name of the column."""

import base64

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from obsray import data
from obsray.data.blocks import columns
from obsray.data.exceptions import SchemaError
from obsray.data.io import encoders
from tests.data import generated
from tests.data.generated import ROUNDS, contents
from tests.data.reading import table_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def written(folder, kind, table, **options):
    path = folder / f"table.{kind.extension}"
    encoder = kind(pa.OSFile(str(path), "wb"), table.schema, options)
    encoder.write(table)
    encoder.close()
    return path


def written_unless(refusals, folder, kind, table):
    try:
        return written(folder, kind, table)
    except SchemaError as error:
        assert any(f"column {name!r}" in str(error) for name in table.column_names)
        assert any(refusal in str(error) for refusal in refusals)
        return None


def numbered(table):
    return table.add_column(0, "n", pa.arange(0, len(table)))


@ROUNDS
@given(generated.tables())
def test_parquet(folder, table):
    if path := written_unless(["timestamp[s"], folder, encoders.ParquetEncoder, table):
        assert contents(table_of(data.read_parquet(path))) == contents(table)


@ROUNDS
@given(generated.tables(generated.FLAT), st.booleans())
def test_csv_given_the_types(folder, table, last):
    table = table.append_column("n", pa.nulls(len(table), pa.int8())) if last else numbered(table)
    if path := written_unless(["years", "UTF8", "uuid"], folder, encoders.CsvEncoder, table):
        assert contents(table_of(data.read_csv(path, column_types=table.schema))) == contents(table)


@ROUNDS
@given(generated.tables(st.sampled_from([pa.int64(), pa.uint64(), pa.float64(), pa.string(), pa.bool_()])))
def test_csv_of_plain_types_needs_no_option(folder, table):
    path = written(folder, encoders.CsvEncoder, numbered(table))
    assert contents(table_of(data.read_csv(path))) == contents(numbered(table))


@pytest.mark.parametrize(
    ("table", "options", "text"),
    [
        ({"a": [1, None]}, {}, '"a"\n1\n""\n'),
        ({"a": ["x", None], "b": [1.0, None]}, {}, '"a","b"\n"x",1.0\n"",\n'),
        ({"a": ["x", None, " "]}, {}, '"a"\n"x"\n""\n" "\n'),
        ({"a": ["x"], "b": [1]}, {"delimiter": ";", "quoting_style": "all_valid"}, '"a";"b"\n"x";"1"\n'),
    ],
)
def test_csv_as_it_is_written(folder, table, options, text):
    path = written(folder, encoders.CsvEncoder, pa.table(table), **options)
    assert path.read_text() == text
    assert table_of(data.read_csv(path)).to_pydict() == table


def has_no_duration(kind):
    return not pa.types.is_duration(kind)


def test_json_spells_durations_and_bytes(folder):
    table = pa.table({"d": pa.array([-1], pa.duration("ns")), "b": [b"\xff"]})
    (row,) = table_of(data.read_json(written(folder, encoders.JsonEncoder, table))).to_pylist()
    assert (pd.Timedelta(row["d"]), base64.b64decode(row["b"])) == (pd.Timedelta(-1), b"\xff")


def test_json_spells_objects_that_are_plain_values(folder):
    table = pa.table({"x": columns.objects([{1.5}, {2: b"a"}])})
    assert written(folder, encoders.JsonEncoder, table).read_text() == '{"x":[1.5]}\n{"x":{"2":"YQ=="}}\n'


JSON_TYPES = st.recursive(
    st.sampled_from([*generated.WHOLES, pa.float64(), pa.string(), pa.bool_(), pa.null()]),
    lambda inner: (
        inner.map(pa.list_) | st.dictionaries(st.sampled_from("ab"), inner, min_size=1).map(pa.struct)
    ),
    max_leaves=3,
)


@ROUNDS
@given(generated.tables(JSON_TYPES))
def test_json_of_its_own_types(folder, table):
    if path := written_unless(["infinite", "NaN"], folder, encoders.JsonEncoder, table):
        assert contents(table_of(data.read_json(path))) == contents(table)


@ROUNDS
@given(generated.tables(st.sampled_from(generated.TIMES + generated.DECIMALS).filter(has_no_duration)))
def test_json_spells_other_types_in_full(folder, table):
    if path := written_unless(["ISO 8601"], folder, encoders.JsonEncoder, table):
        back = table_of(data.read_json(path, column_types=table.schema))
        assert contents(back) == contents(table)


@ROUNDS
@given(generated.tables(generated.FLAT.filter(lambda kind: kind != pa.date64())))
def test_npy(folder, table):
    table = table.select([0])
    if path := written_unless(["has nulls", "time zone"], folder, encoders.NumpyEncoder, table):
        back = table_of(data.read_numpy(path, allow_pickle=True))
        (ours,), (theirs,) = contents(back).values(), contents(table).values()
        assert ours == theirs


@pytest.mark.parametrize(
    ("kind", "column"),
    [
        (encoders.ParquetEncoder, pa.array([{}], pa.struct([]))),
        (encoders.CsvEncoder, pa.array([[1]])),
        (encoders.JsonEncoder, pa.array([[float("inf")]])),
        (encoders.JsonEncoder, pa.array([1.0, None, float("nan")])),
        (encoders.JsonEncoder, pa.array([{"x": [float("nan")]}])),
        (encoders.JsonEncoder, columns.objects([{float("nan")}])),
        (encoders.JsonEncoder, columns.objects([{1: (float("-inf"),)}])),
        (encoders.JsonEncoder, columns.objects([object()])),
        (encoders.NumpyEncoder, pa.array([1, None])),
    ],
)
def test_what_a_format_cannot_hold_is_named(folder, kind, column):
    with pytest.raises(SchemaError, match="'odd'"):
        written(folder, kind, pa.table({"odd": column}))
