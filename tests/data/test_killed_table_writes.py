"""The driver is killed while it writes to a table. The table has all of the rows or none, and takes the next write."""

import contextlib
import signal
import sqlite3

import pyarrow as pa
import pytest

from tests.support.postgres import postgres  # noqa: F401
from tests.support.programs import require_module, run_script

DRIVER = """
    import functools, os, signal, sqlite3, sys

    import obsray
    from obsray import data

    kind, target = sys.argv[1:]
    obsray.init(num_cpus=1)
    rows = data.range(3000, override_num_blocks=3).with_column("new", data.expressions.lit("x"))


    def dying(owner, name, call=1, before=False):
        real, calls = getattr(owner, name), []

        def method(*args, **options):
            calls.append(None)
            result = None if before else real(*args, **options)
            if len(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(owner, name, method)


    if kind.startswith("delta"):
        from deltalake import DeltaTable

        dying(DeltaTable, "create_write_transaction", before=kind == "delta before")
        rows.write_delta(target, mode="overwrite")
    elif kind == "iceberg":
        from pyiceberg.table import Transaction

        dying(Transaction, "commit_transaction", before=True)
        settings = {"type": "sql", "uri": f"sqlite:///{target}/catalog.db", "warehouse": f"file://{target}"}
        rows.write_iceberg("shop.t", settings, mode="overwrite")
    else:
        dying(data.blocks.batches, "to_rows", call=3)
        if kind == "sqlite":
            rows.write_sql("insert into t values (?, ?)", functools.partial(sqlite3.connect, target))
        else:
            import psycopg

            rows.write_sql("insert into t values (%s, %s)", lambda: psycopg.connect(target, autocommit=True))
"""
OLD = pa.table({"id": [-1]})


def killed(kind, target, folder):
    done = run_script(DRIVER, folder, kind, target, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr


@pytest.mark.parametrize(("moment", "ids"), [("before", [-1]), ("after", list(range(3000)))])
def test_delta(tmp_path, moment, ids):
    require_module("deltalake")
    import deltalake

    deltalake.write_deltalake(path := tmp_path / "t", OLD)
    killed(f"delta {moment}", path, tmp_path)
    assert len(list(path.glob("*.parquet"))) == 4
    deltalake.write_deltalake(path, pa.table({"id": [5000], "new": ["y"]}), mode="append")
    assert sorted(deltalake.DeltaTable(path).to_pyarrow_dataset().to_table()["id"].to_pylist()) == [
        *ids,
        5000,
    ]


def test_iceberg(tmp_path):
    require_module("pyiceberg")
    from pyiceberg.catalog import load_catalog

    catalog = load_catalog("default", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("shop")
    catalog.create_table("shop.t", OLD.schema).append(OLD)
    killed("iceberg", tmp_path, tmp_path)
    assert len(list(tmp_path.rglob("*.parquet"))) == 4
    catalog.load_table("shop.t").append(OLD)
    assert catalog.load_table("shop.t").scan().to_arrow().to_pydict() == {"id": [-1, -1]}


def nothing_is_inserted(kind, connect, target, folder):
    with contextlib.closing(connect(target)) as connection:
        connection.execute("create table t (id bigint primary key, new text)")
        connection.commit()
        killed(kind, target, folder)
        connection.execute("insert into t values (0, 'y')")
        assert connection.execute("select * from t").fetchall() == [(0, "y")]


def test_sqlite(tmp_path):
    nothing_is_inserted("sqlite", sqlite3.connect, tmp_path / "shop.db", tmp_path)


def test_postgres(tmp_path, postgres):  # noqa: F811
    import psycopg

    nothing_is_inserted("postgres", psycopg.connect, postgres, tmp_path)
