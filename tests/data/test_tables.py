"""Tables, databases, record formats, and users' own sources and sinks."""

import contextlib
import datetime as dt
import functools
import signal
import sqlite3
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data
from obsray.data.block import BlockAccessor, BlockMetadata
from obsray.data.datasource import FileBasedDatasource
from obsray.data.exceptions import ReadError, SchemaError, UserCodeException
from obsray.data.expressions import col
from obsray.data.runs.upserts import UpsertDatasink
from tests.data.test_execution import first_time
from tests.support.postgres import postgres  # noqa: F401
from tests.support.programs import require_module

TABLE = pa.table(
    {
        "id": [0, 1, 2, 2**63 - 1],
        "city": ["São Paulo", "a/b c%20=", None, "São Paulo"],
        "price": pa.array([Decimal("0.10"), None, Decimal("-9999999999999.99"), 3], pa.decimal128(15, 2)),
        "share": [-0.0, float("nan"), None, 0.1],
        "at": pa.array([1, None, 3, 2**50], pa.timestamp("us", "UTC")),
        "tags": [[1, None], [], None, [2**60 + 1]],
    }
)


@pytest.fixture(scope="module", autouse=True)
def small_cluster(module_home):
    """Each worker imports each library, so there are few."""
    obsray.init(num_cpus=1)
    yield
    obsray.shutdown()


def text(rows):
    return sorted(map(repr, rows.take_all() if isinstance(rows, data.Dataset) else rows.to_pylist()))


def same(dataset, table):
    assert text(dataset) == text(data.from_arrow(table))


def ids(dataset):
    return sorted(row["id"] for row in dataset.take_all())


def failing():
    return data.range(8, override_num_blocks=4).map(lambda row: {"id": 1 // (7 - row["id"])})


def rows_read(dataset):
    return dataset._stats.operators[0].stages[0].rows


def test_delta(tmp_path):
    require_module("deltalake")
    from deltalake import DeltaTable, write_deltalake

    ours, theirs = tmp_path / "our table", tmp_path / "theirs"
    data.from_arrow(TABLE, override_num_blocks=2).write_delta(ours, partition_by=["city"], mode="error")
    write_deltalake(theirs, TABLE, partition_by=["city"])
    assert text(DeltaTable(ours).to_pyarrow_table()) == text(TABLE) and DeltaTable(ours).version() == 0
    for path in (ours, theirs, theirs.as_uri()):
        same(data.read_delta(path), TABLE)

    with pytest.raises(UserCodeException):
        failing().write_delta(ours, mode="overwrite")
    for bad, problem in (
        ({"id": "7"}, "'id' is string"),
        ({"city": ""}, "partition"),
        ({"price": Decimal("0.001")}, "'price'"),
    ):
        with pytest.raises(SchemaError, match=problem):
            data.from_items([bad]).write_delta(ours)
    with pytest.raises(SchemaError, match="schema_mode"):
        data.from_items([{"new": 1}]).write_delta(ours, schema_mode="error")
    data.range(1).write_delta(ours, mode="ignore")
    assert DeltaTable(ours).version() == 0

    data.from_items([{"id": 7, "city": "Oslo", "new": 1.5}]).write_delta(ours)
    for file in ours.glob("city=S*/*.parquet"):
        file.write_bytes(b"never opened")
    assert data.read_delta(ours).filter(expr="city == 'Oslo'").take_all()[0]["new"] == 1.5
    assert ids(data.read_delta(ours, 0).filter(expr="id == 1 or id == 2")) == [1, 2]
    assert ids(data.read_delta(ours, partition_filters=[("city", "=", "Oslo")])) == [7]
    assert data.read_delta(ours).filter(expr="id < 0").take_all() == []
    data.range(2).write_delta(ours, mode="overwrite")
    assert ids(data.read_delta(ours)) == [0, 1]

    DeltaTable(theirs).alter.add_constraint({"positive": "id >= 0"})
    with pytest.raises(NotImplementedError, match=r"(?i)constraints"):
        data.range(1).write_delta(theirs)
    with pytest.raises(ReadError, match="nothing"):
        data.read_delta(tmp_path / "nothing")


def test_delta_refuses_a_folder_that_its_library_would_mistake(tmp_path):
    require_module("deltalake")
    odd, plain = tmp_path / "a%41" / "table", tmp_path / "100%"
    (tmp_path / "link").symlink_to(odd)
    for path in (odd, odd.as_uri(), tmp_path / "link"):
        for use in (data.range(1).write_delta, data.read_delta):
            with pytest.raises(ValueError, match="'%41' as an escape"):
                use(path)
    assert not odd.parent.exists()
    data.range(2).write_delta(plain)
    (tmp_path / "b%41").symlink_to(plain)
    assert ids(data.read_delta(plain)) == ids(data.read_delta(tmp_path / "b%41")) == [0, 1]


def test_iceberg(tmp_path):
    require_module("pyiceberg")
    from pyiceberg.catalog import load_catalog
    from pyiceberg.transforms import BucketTransform

    settings = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": tmp_path.as_uri()}
    catalog = load_catalog("default", **settings)
    catalog.create_namespace("shop")
    with catalog.create_table("shop.sales", TABLE.schema).update_spec() as spec:
        spec.add_identity("city").add_field("id", BucketTransform(2), "bucket")
    read = functools.partial(data.read_iceberg, table_identifier="shop.sales", catalog_kwargs=settings)
    assert read().take_all() == []

    data.from_arrow(TABLE, override_num_blocks=2).write_iceberg("shop.sales", settings)
    (first,) = catalog.load_table("shop.sales").snapshots()
    assert text(catalog.load_table("shop.sales").scan().to_arrow()) == text(TABLE)
    same(read(), TABLE)
    chosen = (
        read().filter(expr=col("city").is_in(["a/b c%20="]) & (col("id") < 2**64 - 1)).select_columns(["id"])
    )
    assert ids(chosen) == [1] and rows_read(chosen) == 1
    assert ids(read(row_filter="id >= 2", selected_fields=["id"])) == [2, 2**63 - 1]
    assert ids(
        read(row_filter=col("at") < dt.datetime(1971, 1, 1, tzinfo=dt.UTC), selected_fields=["id"])
    ) == [0, 2]

    with pytest.raises(UserCodeException):
        failing().write_iceberg("shop.sales", settings, mode="overwrite")
    newer = data.from_items([{"id": 7, "city": "São Paulo", "new": "x"}])
    newer.write_iceberg("shop.sales", settings, mode="overwrite", overwrite_filter=col("city") == "São Paulo")
    assert sorted((row["id"], row["new"]) for row in read().take_all()) == [(1, None), (2, None), (7, "x")]
    same(read(snapshot_id=first.snapshot_id), TABLE)


def test_iceberg_keeps_null_lists_and_buckets_decimals(tmp_path):
    require_module("pyiceberg")
    from pyiceberg.catalog import load_catalog
    from pyiceberg.transforms import BucketTransform

    settings = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": tmp_path.as_uri()}
    catalog = load_catalog("default", **settings)
    catalog.create_namespace("shop")
    read = functools.partial(data.read_iceberg, catalog_kwargs=settings)
    nested = pa.table(
        {
            "id": [0, 1, 2],
            "lines": [[{"n": 1}, None], [], None],
            "inside": [None, {"lines": [{"n": 1}]}, {"lines": None}],
            "named": pa.array([[("a", {"n": 1})], [], None], pa.map_(pa.string(), pa.struct({"n": "int64"}))),
        }
    )
    pq.write_table(nested, tmp_path / "theirs.parquet")
    catalog.create_table("shop.nested", nested.schema).add_files([str(tmp_path / "theirs.parquet")])
    same(read(table_identifier="shop.nested"), nested)
    with pytest.raises(ReadError, match="'lines' has a null list"):
        read(table_identifier="shop.nested", row_filter="id > 0").take_all()
    for name in nested.column_names[1:]:
        bad = nested[:1].drop_columns([name]).append_column(name, nested[name][2:])
        with pytest.raises(SchemaError, match=f"'{name}'.*null list"):
            data.from_arrow(bad).write_iceberg("shop.nested", settings)
    replace = functools.partial(data.from_arrow(nested[:2]).write_iceberg, "shop.nested", settings)
    before = set(tmp_path.rglob("*"))
    for some in ("id < 2", col("id") == 0):
        with pytest.raises(SchemaError, match=r"only some rows.*'lines'"):
            replace(mode="overwrite", overwrite_filter=some)
    assert set(tmp_path.rglob("*")) == before
    same(read(table_identifier="shop.nested"), nested)
    replace(mode="overwrite", overwrite_filter="id < 3")
    same(read(table_identifier="shop.nested"), nested[:2])
    replace(mode="overwrite", overwrite_filter="id = 0")
    same(read(table_identifier="shop.nested"), nested.take([0, 1, 1]))

    # The nulls of other lists and maps come through a rewrite.
    flat = pa.table(
        {
            "id": [0, 1, 2],
            "lists": [[[1]], None, [None]],
            "named": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
        }
    )
    catalog.create_table("shop.flat", flat.schema).append(flat)
    data.from_arrow(flat[:1]).write_iceberg(
        "shop.flat", settings, mode="overwrite", overwrite_filter="id = 0"
    )
    same(read(table_identifier="shop.flat"), flat)

    with catalog.create_table("shop.prices", TABLE.schema).update_spec() as spec:
        spec.add_field("price", BucketTransform(2), "bucket")
    data.from_arrow([TABLE[:1], TABLE[1:]]).write_iceberg("shop.prices", settings)
    same(read(table_identifier="shop.prices"), TABLE)


def test_an_iceberg_upsert_replaces_rows_by_key_in_one_commit(tmp_path):
    require_module("pyiceberg")
    from pyiceberg.catalog import load_catalog
    from pyiceberg.exceptions import ValidationException
    from pyiceberg.transforms import BucketTransform

    settings = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": tmp_path.as_uri()}
    catalog = load_catalog("default", **settings)
    catalog.create_namespace("shop")
    with catalog.create_table("shop.sales", TABLE.schema).update_spec() as spec:
        spec.add_field("id", BucketTransform(2), "bucket")

    def upsert(dataset, *on):
        dataset.write_iceberg("shop.sales", settings, mode="upsert", upsert_kwargs={"join_cols": on})
        return catalog.load_table("shop.sales")

    assert text(upsert(data.from_arrow(TABLE), "id").scan().to_arrow()) == text(TABLE)
    new = [{"id": 0, "city": "São Paulo", "new": 1}, {"id": 1, "city": "x", "new": 2}]
    new.append({"id": 2**63 - 1, "city": "São Paulo", "new": 3})
    table = upsert(data.from_items(new), "id", "city")
    blank = dict.fromkeys([*TABLE.column_names, "new"])
    wanted = sorted(repr(blank | row) for row in [*TABLE.take([1, 2]).to_pylist(), *new])
    assert text(table.scan().to_arrow()) == wanted and len(table.snapshots()) == 2

    for rows, cause in (([5, 5], "2 rows have the key {'id': 5}"), ([5, None], "has nulls")):
        with pytest.raises(SchemaError, match=cause):
            upsert(data.from_items([{"id": id} for id in rows]), "id")
    with pytest.raises(ValueError, match="join_cols"):
        upsert(data.range(1))
    assert len(upsert(data.range(0), "id").snapshots()) == 2

    late = UpsertDatasink(table, ["id"], {})
    upsert(data.from_items([{"id": 7}]), "id")
    with pytest.raises(ValidationException):
        data.from_items([{"id": 7}]).write_datasink(late)
    assert catalog.load_table("shop.sales").scan("id = 7").count() == 1


def test_an_iceberg_upsert_by_uuid(tmp_path):
    require_module("pyiceberg")
    from pyiceberg.catalog import load_catalog

    settings = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": tmp_path.as_uri()}
    catalog = load_catalog("default", **settings)
    catalog.create_namespace("shop")
    rows = pa.table({"key": pa.array([b"a" * 16, b"b" * 16, b"b" * 16], pa.uuid()), "n": [1, 2, 3]})
    catalog.create_table("shop.users", rows.schema).append(rows[:2])
    data.from_arrow(rows[2:]).write_iceberg(
        "shop.users", settings, mode="upsert", upsert_kwargs={"join_cols": ["key"]}
    )
    assert text(catalog.load_table("shop.users").scan().to_arrow()) == text(rows.take([0, 2]))


def test_lance(tmp_path):
    require_module("lance")
    import lance

    stored = lance.write_dataset(TABLE, tmp_path, max_rows_per_file=3)
    first = data.read_lance(tmp_path)
    stored.delete("id = 1")
    same(first, TABLE)
    same(data.read_lance([tmp_path] * 2, version=1), pa.concat_tables([TABLE] * 2))
    same(
        data.read_lance(tmp_path).select_columns(["tags", "id"]), TABLE.select(["tags", "id"]).take([0, 2, 3])
    )
    assert data.read_lance(tmp_path).count() == 3
    deleted_too = {"include_deleted_rows": True, "with_row_id": True}
    assert data.read_lance(tmp_path, scanner_options=deleted_too).count() == 4
    late = data.read_lance(tmp_path, columns=["city"], filter="id > 1")
    assert late.count() == 2 and late.take_all() == [{"city": None}, {"city": "São Paulo"}]
    assert ids(data.read_lance(tmp_path, scanner_options={"limit": 1})) == [0]
    with pytest.raises(ReadError, match="nowhere"):
        data.read_lance(tmp_path / "nowhere")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return functools.partial(sqlite3.connect, tmp_path / "shop.db"), "?"
    address = request.getfixturevalue("postgres")
    import psycopg

    return functools.partial(psycopg.connect, address), "%s"


def test_sql(database):
    connect, mark = database
    with connect() as connection:
        connection.execute('create table t ("My id" bigint, note text, share double precision)')
    rows = [
        {"My id": id, "note": "'); drop table t; --", "share": 0.1}
        for id in (-(2**63), 0, 1, 2**63 - 1, None)
    ]
    insert = f"insert into t values ({mark}, {mark}, {mark})"
    data.from_items(rows).write_sql(insert, connect)
    with pytest.raises(UserCodeException) as kept:
        failing().write_sql(f'insert into t ("My id") values ({mark})', connect)
    # The error holds the failed write's frames, and they must hold no lock.
    data.range(1).write_sql(f"delete from t where 1 = {mark}", connect)
    del kept
    assert data.read_sql("select * from t", connect).take_all() == rows
    query = f"select * from t where share < {mark} -- a comment"
    shards = data.read_sql(
        query, connect, sql_params=[1], shard_keys=["note", "My id"], override_num_blocks=3
    )
    assert shards.take_all() == rows and shards._stats.operators[0].tasks == 3
    assert data.read_sql("select note from t where 1 = 0", connect).columns() == ["note"]
    with pytest.raises(ReadError, match="one name"):
        data.read_sql("select note, note from t", connect).count()


def all_or_nothing(connect, mark):
    with contextlib.closing(connect()) as connection:
        connection.execute("create table once (id bigint check (id < 3))")
    insert = f"insert into once values ({mark})"
    with pytest.raises(Exception, match=r"(?i)check constraint"):
        data.range(4, override_num_blocks=2).write_sql(insert, connect)
    data.range(2).write_sql(insert, connect)
    with contextlib.closing(connect()) as connection:
        assert connection.execute("select id from once order by id").fetchall() == [(0,), (1,)]


def test_sql_in_autocommit_mode_writes_all_or_nothing(database):
    connect, mark = database
    mode = {"isolation_level": None} if mark == "?" else {"autocommit": True}
    all_or_nothing(functools.partial(connect, **mode), mark)


def test_duckdb_writes_all_or_nothing(tmp_path):
    all_or_nothing(functools.partial(duckdb.connect, tmp_path / "shop.duckdb"), "?")


def test_orc(tmp_path):
    data.from_arrow(TABLE).write_orc(tmp_path / "all")
    assert data.read_orc(tmp_path / "all").take_batch(batch_format="pyarrow").cast(TABLE.schema).to_string(
        preview_cols=9
    ) == TABLE.to_string(preview_cols=9)
    data.range(2, override_num_blocks=2).map(lambda row: {"v": [None, 1.5][row["id"]]}).write_orc(
        tmp_path / "odd"
    )
    assert data.read_orc(tmp_path / "odd").take_all() == [{"v": None}, {"v": 1.5}]
    with pytest.raises(SchemaError, match="'at'"):
        data.from_items([{"at": dt.datetime(9999, 1, 1)}]).write_orc(tmp_path / "far")


def test_tfrecords(tmp_path):
    require_module("tfrecord")
    rows = [{"id": 2**63 - 1, "name": b"a", "xs": [0.5, 1.5]}, {"id": None, "name": b"", "xs": []}]
    data.from_items(rows, override_num_blocks=1).write_tfrecords(tmp_path)
    assert data.read_tfrecords(tmp_path).take_all() == rows
    assert data.read_tfrecords(tmp_path, lists=["name"]).take(1)[0]["name"] == [b"a"]
    with pytest.raises(SchemaError, match="32 bits"):
        data.from_items([{"x": 0.1}]).write_tfrecords(tmp_path)
    (file,) = tmp_path.glob("*.tfrecords")
    whole = file.read_bytes()
    for damaged in (whole[:-1], whole[:20] + b"?" + whole[21:]):
        file.write_bytes(damaged)
        with pytest.raises(ReadError, match="damaged"):
            data.read_tfrecords(tmp_path).count()


def test_webdataset(tmp_path):
    require_module("webdataset")
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    rows = [
        {"__key__": f"é/{i}", "png": image + i, "cls": i, "txt": ["x", None][i], "json": {"n": i}}
        for i in (0, 1)
    ]
    data.from_items(rows, override_num_blocks=1).write_webdataset(tmp_path)
    back = data.read_webdataset(tmp_path, expand_json=True).take_all()
    assert [(r["__key__"], r["cls"], r["txt"], r["n"]) for r in back] == [
        ("é/0", 0, "x", 0),
        ("é/1", 1, None, 1),
    ]
    assert (back[1]["png"] == image + 1).all()
    assert data.read_webdataset(tmp_path, decoder=False, suffixes=["cls"]).take(1)[0]["cls"] == b"0"
    with pytest.raises(SchemaError, match="would not read back"):
        data.from_items([{"__key__": "a.b", "txt": "x"}]).write_webdataset(tmp_path)


def test_avro(tmp_path):
    require_module("fastavro")
    import fastavro

    rows = [{"id": 2**62 + 1}, {"id": None}]
    with open(tmp_path / "a.avro", "wb") as file:
        fastavro.writer(
            file, {"type": "record", "name": "r", "fields": [{"name": "id", "type": ["null", "long"]}]}, rows
        )
    assert data.read_avro(tmp_path).take_all() == rows


def test_hugging_face():
    require_module("datasets")
    import datasets

    stored = datasets.Dataset(TABLE)
    same(data.from_huggingface(stored.select([3, 0])), TABLE.take([3, 0]))
    same(data.from_huggingface(stored.to_iterable_dataset(2), override_num_blocks=2), TABLE)
    with pytest.raises(TypeError, match="train"):
        data.from_huggingface(datasets.DatasetDict(train=stored))


def test_items_by_index():
    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index**2

    assert data.from_torch(Squares()).take_all() == [{"item": n} for n in (0, 1, 4)]


def test_references():
    source = data.from_arrow(TABLE, override_num_blocks=2)
    same(data.from_arrow_refs(source.to_arrow_refs()), TABLE)
    frames = source.select_columns(["id", "city"]).to_pandas_refs()
    assert isinstance(obsray.get(frames[1]), pd.DataFrame) and data.from_pandas_refs(frames).num_blocks() == 2
    assert data.from_numpy_refs(source.to_numpy_refs(column="id")).take_all()[3] == {"data": 2**63 - 1}
    with pytest.raises(TypeError, match="from_arrow_refs"):
        data.from_arrow_refs([TABLE])


class Counting(data.Datasource):
    def get_read_tasks(self, parallelism):
        def read(start):
            reused = np.zeros(1, np.int64)
            for reused[0] in (start, start + 1):
                yield {"id": reused}

        return [
            data.ReadTask(functools.partial(read, 2 * i), BlockMetadata(99, None)) for i in range(parallelism)
        ]


class Staging(data.Datasink):
    def __init__(self, marker):
        self.marker, self.calls = marker, []

    def on_write_start(self):
        self.calls.append("start")

    def write(self, blocks, ctx):
        found = [row["id"] for block in blocks for row in BlockAccessor.for_block(block).iter_rows()]
        if self.marker and ctx.task_idx == 1 and first_time(self.marker):
            signal.raise_signal(signal.SIGKILL)
        return found

    def on_write_complete(self, result):
        self.calls.append((result.num_rows, result.write_returns))

    def on_write_failed(self, error):
        self.calls.append("failed")


def test_own_file_formats(tmp_path):
    class Lines(data.BlockBasedFileDatasink):
        def write_block_to_file(self, block, file):
            file.write(" ".join(map(str, block.to_numpy("id"))).encode())

    class Numbers(FileBasedDatasource):
        def _read_stream(self, f, path):
            yield pd.DataFrame({"id": list(map(int, f.readall().split()))})

    data.range(5).write_datasink(Lines(tmp_path / "n", file_format="txt"))
    with pytest.raises(UserCodeException):
        failing().write_datasink(Lines(tmp_path / "n", file_format="txt", mode="overwrite"))
    assert ids(data.read_datasource(Numbers(tmp_path / "n", file_extensions=["txt"]))) == [0, 1, 2, 3, 4]
    data.from_numpy(np.arange(8, dtype=np.uint8).reshape(2, 2, 2)).write_images(tmp_path / "i", "data")
    assert data.read_images(tmp_path / "i").take_batch()["image"].reshape(-1).tolist() == list(range(8))


def test_a_sink_is_told_of_each_row_once_although_a_task_dies(tmp_path):
    source, sink = data.read_datasource(Counting(), override_num_blocks=3), Staging(tmp_path / "died")
    assert source.count() == 6
    source.write_datasink(sink)
    assert sink.calls == ["start", (6, [[0, 1], [2, 3], [4, 5]])]
    with pytest.raises(UserCodeException):
        failing().write_datasink(sink := Staging(None))
    assert sink.calls == ["start", "failed"]
