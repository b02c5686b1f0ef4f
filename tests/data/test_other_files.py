import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from PIL import Image

from obsray import data
from obsray.data.blocks import columns
from obsray.data.datasource import Partitioning, PathPartitionFilter
from obsray.data.exceptions import ReadError
from tests.data.reading import rows_of, table_of

ROWS = [{"name": "Zoë", "day": "2024-01-02", "tags": [1, 2]}, {"name": None, "day": "2024-02-03", "tags": []}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MANY = "".join(f'{{"a": {i}}}\n' for i in range(20_000))

SAVED_AS = {
    "lines": LINES.encode(),
    "bom and crlf": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": ("\n" + LINES.replace("\n", "\n  \n")).encode(),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-le"),
    "an array": json.dumps(ROWS).encode(),
    "an indented array": json.dumps(ROWS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_json_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "ROWS.JSON").write_bytes(SAVED_AS[form])
    assert rows_of(data.read_json(tmp_path)) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a": 1}\n{"a": "x"}\n', "a number at line 1, but text at line 2"),
        (MANY + '{"a": "x"}\n', "line 20001"),
        ('{"a": 123456789012345678901}\n', "'a'"),
        ('{"a": 9007199254740993}\n{"a": 0.5}\n', "'a'"),
    ],
    ids=["text", "late text", "too long", "inexact"],
)
def test_json_values_of_no_one_type_can_be_kept_as_text(tmp_path, content, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text(content)
    with pytest.raises(ReadError, match=rf"rows\.jsonl.*{cause}.*column_types"):
        rows_of(data.read_json(path))
    expected = [str(json.loads(line)["a"]) for line in content.splitlines()]
    assert table_of(data.read_json(path, column_types={"a": "string"}))["a"].to_pylist() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a": 1}\n{"a": 2\n', "cut short"),
        ('[{"a": 1},]', "comma after the last"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('[{"o": {"v": 2.5}}, {"o": {"v": false}}]', "'o.v'"),
        ('{"o": [1, true]}', "'o'"),
        ('{"o": 1e999}', "1e999"),
        ("[1, 2]", "record 1 is 1"),
        ('{"a": 1}\nnull\n', "line 2 is null"),
        ("Export\n" + LINES, "line 1 is not JSON"),
    ],
)
def test_broken_json_names_the_cause(tmp_path, content, cause):
    (tmp_path / "rows.json").write_text(content)
    with pytest.raises(ReadError, match=cause):
        rows_of(data.read_json(tmp_path))


def test_json_fields_may_widen_or_appear_late(tmp_path):
    (tmp_path / "rows.json").write_text(MANY + '{"a": 0.5, "b": true}\n')
    rows = rows_of(data.read_json(tmp_path))
    assert (rows[1], rows[-1], len(rows)) == ({"a": 1.0, "b": None}, {"a": 0.5, "b": True}, 20_001)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-le"])
def test_text_in_any_form_of_unicode(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café “x”\r\n\r\n two\rthree".encode(encoding))
    assert table_of(data.read_text(tmp_path))["text"].to_pylist() == ["café “x”", " two", "three"]
    assert len(table_of(data.read_text(tmp_path, drop_empty_lines=False))) == 4


@pytest.mark.parametrize("read", [data.read_text, data.read_json, data.read_csv])
@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
def test_another_encoding_must_be_named(tmp_path, read, encoding):
    path = tmp_path / "a.json"
    path.write_bytes(('{"a": "René"}\n' if read is data.read_json else "a\nRené\n").encode(encoding))
    with pytest.raises(ReadError, match="encoding="):
        rows_of(read(path))
    assert "René" in rows_of(read(path, encoding=encoding))[-1].values()


def test_json_numbers_keep_their_digits_as_decimals_or_text(tmp_path):
    (tmp_path / "a.json").write_text('{"a": 12345678901234567.89, "b": 1.10, "c": 0.5}')
    kinds = {"a": pa.decimal128(20, 2), "b": "string"}
    assert rows_of(data.read_json(tmp_path, column_types=kinds)) == [
        {"a": decimal.Decimal("12345678901234567.89"), "b": "1.10", "c": 0.5}
    ]


def test_partitions_filters_and_paths(tmp_path):
    for folder, value in (("year=2023/city=New%20York", 1), ("year=2024/city=__HIVE_DEFAULT_PARTITION__", 2)):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"a": [value]}), tmp_path / folder / "part.parquet")
    assert rows_of(data.read_parquet(tmp_path)) == [
        {"a": 1, "year": "2023", "city": "New York"},
        {"a": 2, "year": "2024", "city": None},
    ]
    typed = Partitioning("hive", field_types={"year": int})
    assert (
        rows_of(data.read_parquet(tmp_path, partitioning=typed, filter=pc.field("year") > 2023))[0]["a"] == 2
    )
    early = PathPartitionFilter.of(lambda values: values["year"] == "2023")
    (row,) = rows_of(data.read_parquet(tmp_path, partition_filter=early, include_paths=True))
    assert row["path"] == str(tmp_path / "year=2023/city=New%20York/part.parquet")


def test_parquet_files_are_brought_to_one_schema(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": ["x"]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [0.5]}), tmp_path / "2.PARQUET")
    dataset = data.read_parquet("/", filesystem=pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()))
    assert (dataset.count(), dataset.schema().types) == (2, [pa.float64(), pa.string()])
    assert rows_of(dataset) == [{"a": 1.0, "b": "x"}, {"a": 0.5, "b": None}]
    pq.write_table(pa.table({"a": ["text"]}), tmp_path / "3.parquet")
    with pytest.raises(ReadError, match=r"3\.parquet.*2\.PARQUET.*schema="):
        data.read_parquet(tmp_path).count()


def test_a_file_is_not_unpickled_unless_it_is_trusted(tmp_path):
    pq.write_table(pa.table({"a": columns.objects([{1, 2}])}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", np.array([{1}], object))
    for read, expected in ((data.read_parquet, {"a": {1, 2}}), (data.read_numpy, {"data": {1}})):
        with pytest.raises(ReadError, match="allow_pickle"):
            rows_of(read(tmp_path))
        assert rows_of(read(tmp_path, allow_pickle=True)) == [expected]


def test_pickles_nested_in_a_file_need_trust_too(tmp_path):
    nested = pa.StructArray.from_arrays([columns.objects([{1}])], ["inner"])
    pq.write_table(pa.table({"a": nested}), tmp_path / "a.parquet")
    with pytest.raises(ReadError, match="allow_pickle"):
        rows_of(data.read_parquet(tmp_path))
    assert rows_of(data.read_parquet(tmp_path, allow_pickle=True)) == [{"a": {"inner": {1}}}]


@pytest.mark.parametrize(
    ("index", "shown"),
    [
        (pd.Index(["x", "y", "z"]), {"index": ["x", "y", "z"]}),
        (pd.Index([7, 3, 9], name="id"), {"id": [7, 3, 9]}),
        (pd.RangeIndex(10, 40, 10, name="id"), {"id": [10, 20, 30]}),
        (pd.Index([7, 3, 9], name="v"), {"v_": [7, 3, 9]}),
        (pd.Index([7, 3, 9]), {"index": [7, 3, 9]}),
        (pd.RangeIndex(3), {}),
    ],
)
def test_the_index_that_pandas_stored_is_a_column(tmp_path, index, shown):
    pd.DataFrame({"v": [1, 2, 3]}, index=index).to_parquet(tmp_path / "a.parquet", row_group_size=2)
    assert table_of(data.read_parquet(tmp_path)).to_pydict() == {"v": [1, 2, 3], **shown}


def test_sparks_times_do_not_wrap_around(tmp_path):
    path, never = tmp_path / "a.parquet", datetime.datetime(9999, 12, 31)
    pq.write_table(pa.table({"t": [never]}), path, use_deprecated_int96_timestamps=True, store_schema=False)
    with pytest.raises(ReadError, match=r"'t'.*schema="):
        rows_of(data.read_parquet(path))
    assert rows_of(data.read_parquet(path, schema=pa.schema({"t": pa.timestamp("us")}))) == [{"t": never}]
    fine = pa.table({"t": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(fine, path, use_deprecated_int96_timestamps=True)
    assert table_of(data.read_parquet(path)) == fine


def test_arrays_bytes_and_images(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(3, 2))
    Image.new("RGB", (4, 2), (1, 2, 3)).save(tmp_path / "1.PNG")
    Image.new("RGB", (3, 3)).save(tmp_path / "2.png")
    assert [row["data"].tolist() for row in rows_of(data.read_numpy(tmp_path))] == [[0, 1], [2, 3], [4, 5]]
    assert rows_of(data.read_binary_files(tmp_path / "a.npy")) == [
        {"bytes": (tmp_path / "a.npy").read_bytes()}
    ]
    images = [row["image"] for row in rows_of(data.read_images(tmp_path))]
    assert [image.shape for image in images] == [(2, 4, 3), (3, 3, 3)] and images[0][0, 0].tolist() == [
        1,
        2,
        3,
    ]
    assert table_of(data.read_images(tmp_path, size=(5, 6), mode="L"))["image"].type.shape == [5, 6]
    (tmp_path / "3.png").write_text("no image")
    with pytest.raises(ReadError, match=r"3\.png: it is not an image"):
        rows_of(data.read_images(tmp_path))


def test_missing_files_are_reported_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.read_csv(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"no files that end in parquet.*file_extensions"):
        data.read_parquet(tmp_path)


def test_rows_without_any_column_are_not_dropped(tmp_path):
    (tmp_path / "a.json").write_text("{}\n{}\n")
    with pytest.raises(ReadError, match="line 1 on its objects are empty"):
        rows_of(data.read_json(tmp_path))
