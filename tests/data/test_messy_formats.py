"""Awkward values and damaged files in ORC, TFRecords, WebDataset and Hugging Face's datasets.

Each format's own library writes what we read, and reads what we write.
"""

import datetime as dt
import io
import struct
import tarfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.orc as orc
import pytest

import obsray
from obsray import data
from obsray.data.exceptions import ReadError, SchemaError
from tests.data.reading import rows_of, table_of
from tests.support.programs import require_module


@pytest.fixture(scope="module", autouse=True)
def small_cluster(module_home):
    """Each worker imports each library, so there are few."""
    obsray.init(num_cpus=1)
    yield
    obsray.shutdown()


def test_orc_keeps_awkward_values(tmp_path):
    hidden = pa.array([True, False, False])
    table = pa.table(
        {
            "before 1970": pa.array([-1, -1_500_000_000, -(2**63) + 1], pa.timestamp("ns")),
            "day": [dt.date.min, dt.date(1582, 10, 10), dt.date.max],
            "long": pa.array([Decimal("9" * 38), Decimal("-" + "9" * 38), None], pa.decimal128(38, 0)),
            "thousands": pa.array([Decimal("1E+3"), None, Decimal("-99E+5")], pa.decimal128(5, -2)),
            "tiny": pa.array([Decimal(1), None, Decimal(-9)], pa.decimal128(1, 0)).view(pa.decimal128(1, 3)),
            "a.b": [float("inf"), 5e-324, None],
            "": ["", "a\0", "😀"],
            "lists": pa.ListArray.from_arrays([0, 2, 3, 4], [1, 2, 3, None], mask=hidden),
            "structs": pa.array([{"a": [0]}, None, {"a": None}, {"a": [1, None]}])[1:],
            "maps": pa.array([[("a", None)], None, []], pa.map_(pa.string(), pa.int64())),
        }
    )
    data.from_arrow(table).write_orc(tmp_path)
    for found in (orc.read_table(next(tmp_path.glob("*.orc"))), table_of(data.read_orc(tmp_path))):
        assert found.to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    ("table", "length", "cause"),
    [
        (pa.table([[1], [2]], ["a", "a"]), None, "one name"),
        (pa.table({"at": [[dt.datetime.max]]}), None, "out of range"),
        (pa.table({"a": [1]}), 50, "postscript"),
    ],
)
def test_orc_that_cannot_be_read_names_the_cause(tmp_path, table, length, cause):
    orc.write_table(table, path := tmp_path / "a.orc")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ReadError, match=rf"a\.orc.*{cause}"):
        rows_of(data.read_orc(path))


@pytest.fixture
def examples(tmp_path):
    require_module("tfrecord")
    from tfrecord import TFRecordWriter as Writer

    def read(*records):
        with open(tmp_path / "a.tfrecord", "wb") as file:
            for one in records:
                record = one if isinstance(one, bytes) else Writer.serialize_tf_example(one)
                size = struct.pack("<Q", len(record))
                file.write(size + Writer.masked_crc(size) + record + Writer.masked_crc(record))
        return rows_of(data.read_tfrecords(tmp_path))

    return read


def test_an_example_without_features_is_a_row_of_nulls(examples):
    one = {"a": ([1, 2], "int")}
    assert examples(*[{}] * 1024, one) == [*[{"a": None}] * 1024, {"a": [1, 2]}]
    assert examples(*[one] * 1024, {})[-2:] == [{"a": [1, 2]}, {"a": None}]
    with pytest.raises(ReadError, match="none of its records has a feature"):
        examples({})


def test_records_that_are_no_examples_of_one_kind_are_refused(examples):
    from tfrecord import TFRecordWriter as Writer

    with pytest.raises(ReadError, match="SequenceExample"):
        examples(Writer.serialize_tf_sequence_example({"a": (1, "int")}, {"steps": ([[1], [2]], "int")}))
    with pytest.raises(ReadError, match=r"not a tf\.train\.Example"):
        examples(b"hello")
    with pytest.raises(ReadError, match="'a' is a float_list and a int64_list"):
        examples(*[{"a": (1, "int")}] * 1024, {"a": (0.5, "float")})


def packed(*members):
    """Each member is a name, with its bytes or with the name that it links to."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, value in members:
            member = tarfile.TarInfo(name)
            if isinstance(value, str):
                member.type, member.linkname, value = tarfile.LNKTYPE, value, b""
            member.size = len(value)
            tar.addfile(member, io.BytesIO(value))
    return content.getvalue()


TWO = packed(("a.txt", b"x"), ("b.txt", b"y"))


def test_a_tar_may_hold_more_than_samples(tmp_path):
    require_module("webdataset")
    members = [("README", b"?"), ("d/._a.png", b"\0\5"), ("d/a.txt", b""), ("d/._a.cls", b"\0\5")]
    members += [("d/a.cls", b"\xef\xbb\xbf7\r\n"), ("d/.DS_Store", b"?")]
    (tmp_path / "a.tar").write_bytes(packed(*members))
    (row,) = rows_of(data.read_webdataset(tmp_path))
    assert row == {"__key__": "d/a", "__url__": str(tmp_path / "a.tar"), "txt": "", "cls": 7}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TWO[:1024], "cut short"),
        (TWO[:1100], "cut short"),
        (TWO[:1536], "not a whole tar file"),
        (TWO[:1024] + b"?" + TWO[1025:], "damaged at byte 1,024"),
        (TWO + TWO, "another file follows"),
        (packed(("a.txt", b"x"), ("b.txt", "a.txt")), r"b\.txt is a link"),
        (packed(("a.txt", b"\xe9")), r"a\.txt: 'utf-8' codec.*decoder=False"),
        (packed(("a.png", b"?")), r"a\.png: it is not an image"),
    ],
    ids=["at a member", "in a header", "in a member", "damaged", "two in one", "link", "text", "image"],
)
def test_a_tar_loses_no_sample_silently(tmp_path, content, cause):
    require_module("webdataset")
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(ReadError, match=cause):
        rows_of(data.read_webdataset(tmp_path))


@pytest.mark.parametrize(
    "row",
    [
        {"cls": "007"},
        {"json": {"price": Decimal("1.10")}},
        {"ppm": np.ones((1, 1, 4), np.uint8)},
        {"png": np.ones((1, 1, 3))},
        {"npy": [1, None]},
        {"": "a"},
        {"__key__": "a\0b", "txt": "a"},
    ],
    ids=lambda row: next(iter(row)),
)
def test_a_sample_that_would_not_read_back_is_not_written(tmp_path, row):
    require_module("webdataset")
    with pytest.raises(SchemaError, match=r"cannot hold|would not read back"):
        data.from_items([row]).write_webdataset(tmp_path)


def test_webdataset_reads_our_samples(tmp_path):
    require_module("webdataset")
    from webdataset import tariterators

    row = {"__key__": "é.d/".encode() + b"k" * 200, "cls": True, "seg.npy": np.arange(2), "txt": "a\0"}
    data.from_items([row]).write_webdataset(tmp_path)
    with next(tmp_path.glob("*.tar")).open("rb") as stream:
        members = ({**member, "__url__": ""} for member in tariterators.tar_file_iterator(stream))
        (found,) = tariterators.group_by_keys(members)
    assert (found["__key__"].encode(), found["cls"], found["txt"]) == (row["__key__"], b"1", b"a\0")
    assert np.load(io.BytesIO(found["seg.npy"])).tolist() == [0, 1]


def test_hugging_face_gives_what_its_dataset_shows():
    require_module("datasets")
    import datasets

    kinds = datasets.Features(n=datasets.Array2D((1, 2), "int64"), text=datasets.Value("string"))
    rows = [{"n": [[1, 2**62 + 1]], "text": "x"}, {"n": None, "text": None}]
    stored = datasets.Dataset.from_list(rows, kinds)
    assert data.from_huggingface(stored).take_all() == rows
    assert data.from_huggingface(stored.select([])).columns() == ["n", "text"]
    assert data.from_huggingface(stored.with_format("numpy", ["text"])).columns() == ["text"]
    with pytest.raises(ValueError, match="transform"):
        data.from_huggingface(stored.with_transform(dict))

    untyped = stored.select_columns("text").to_iterable_dataset().map(lambda row: {"copy": row["text"]})
    assert data.from_huggingface(untyped).take_all() == [{"text": t, "copy": t} for t in ("x", None)]
