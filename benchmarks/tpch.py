"""Queries derived from TPC-H on obsray.data, beside Daft, with DuckDB as the limit and the judge of answers.

    python -m benchmarks.tpch [--data FOLDER] [--only q1,q6] [speed | growth]

speed: scale 1. Each query runs once to warm up, and the median of three more runs counts.
growth: obsray alone, with an object store smaller than the data: scale 1 as above, and then on the same cluster
scale 10 once, with its files in the page cache as scale 1's are. It needs 4 GB of disk.
The tables are made by tpchgen-cli, which `make peers` installs, and are kept in --data if that is given.
"""

import argparse
import math
import mmap
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from decimal import Decimal
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import harness, tpch_queries

TABLES = ("region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem")
SMALL_STORE = 1 << 30


def generated(data: Path, scale: int) -> Path:
    folder = data / str(scale)
    if not folder.exists():
        python = harness.peer_python() or sys.exit("tpchgen-cli is not installed: run `make peers`")
        command = [python.with_name("tpchgen-cli"), "parquet", f"-s{scale}", f"--parts={4 * scale}"]
        subprocess.run([*command, "-o", f"{folder}.new"], check=True, capture_output=True)
        for file in Path(f"{folder}.new").glob("*/*.parquet"):
            hide_arrow_schema(file)
        Path(f"{folder}.new").rename(folder)
    return folder


def hide_arrow_schema(file: Path) -> None:
    """The footer's note asks for text as string views, which Daft cannot read. So the note gets another name."""
    with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as content:
        content.seek(content.rfind(b"ARROW:schema"))
        content.write(b"ARROW:unused")


def on_obsray(folder: str, store: int):
    import obsray
    import obsray.data

    if not obsray.is_initialized():
        obsray.init(object_store_memory=store or None)
    obsray.data.DataContext.get_current().enable_progress_bars = False

    def table(name):
        return obsray.data.read_parquet(f"{folder}/{name}")

    return lambda name: tpch_queries.DATASETS[name](table).take_all()


def on_daft(folder: str, store: int):
    import daft

    def run(name):
        sql = tpch_queries.SQL[name]
        used = {table: daft.read_parquet(f"{folder}/{table}") for table in TABLES if table in sql.split()}
        return daft.sql(sql, register_globals=False, **used).to_pylist()

    return run


def on_duckdb(folder: str, store: int):
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for table in TABLES:
        database.read_parquet(f"{folder}/{table}/*.parquet").create_view(table)
    return lambda name: database.sql(tpch_queries.SQL[name]).to_arrow_table().to_pylist()


ENGINES = {"obsray": on_obsray, "daft": on_daft, "duckdb": on_duckdb}


def cache(folder: str) -> None:
    """Or the first query to use a column would measure the disk."""
    buffer = bytearray(1 << 20)
    for file in Path(folder).glob("*/*.parquet"):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def program(_: str, engine: str, job: str) -> None:
    """Runs in a process of its own, on one engine. The file `job` says what, and then gets the results."""
    passes, names, store = pickle.loads(Path(job).read_bytes())
    results = []
    for folder, repeats in passes:
        run, figures, found = ENGINES[engine](str(folder), store), {}, {}
        cache(folder)
        with harness.peak_memory(every=0.5 if store else math.inf) as peak:
            for name in names:
                times = []
                for _ in range(1 + repeats):
                    cpu, started = harness.family_cpu_seconds(), time.perf_counter()
                    found[name] = [list(row.values()) for row in run(name)]
                    times.append((time.perf_counter() - started, harness.family_cpu_seconds() - cpu))
                medians = map(statistics.median, zip(*(times[1:] or times), strict=True))
                figures[name], figures[f"{name} cpu"] = medians
        results.append((figures | {"peak": peak()}, found))
    Path(job).write_bytes(pickle.dumps(results))


def measured(engine: str, names: list[str], *passes: tuple[Path, int], store: int = 0):
    """For each folder and number of repeats, the figures and the answers."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((passes, names, store)))
        harness.run(Path(__file__), "daft" if engine == "daft" else "obsray", engine, job)
        return pickle.loads(job.read_bytes())


def check(engine: str, found: dict, right: dict) -> None:
    """obsray's decimals must be exact. Daft rounds a mean of decimals to six places."""

    def same(value, wanted):
        if isinstance(wanted, float) or (engine == "daft" and isinstance(wanted, Decimal)):
            return math.isclose(value, wanted, rel_tol=1e-4 if engine == "daft" else 1e-12)
        return value == wanted

    for name, rows in right.items():
        alike = len(rows) == len(found[name]) and all(
            same(value, wanted)
            for ours, theirs in zip(found[name], rows, strict=True)
            for value, wanted in zip(ours, theirs, strict=True)
        )
        if not alike:
            sys.exit(f"{engine} answers {name} with {found[name][:3]}, and DuckDB with {rows[:3]}")


def speed(data: Path, names: list[str]) -> None:
    runs = {engine: measured(engine, names, (generated(data, 1), 3))[0] for engine in ENGINES}
    for engine in ("obsray", "daft"):
        check(engine, runs[engine][1], runs["duckdb"][1])
    ours, daft, limit = (figures for figures, _ in runs.values())
    ratios = [[daft[name + kind] / ours[name + kind] for name in names] for kind in ("", " cpu")]
    rows = [
        [name, *(f"{each[name]:.2f} s" for each in (ours, daft, limit)), f"{wall:.2f}x", f"{cpu:.2f}x"]
        for name, wall, cpu in zip(names, *ratios, strict=True)
    ]
    rows.append(["geometric mean", "", "", "", *(f"{statistics.geometric_mean(r):.2f}x" for r in ratios)])
    harness.print_table(["Scale 1", "obsray", "Daft", "DuckDB", "speed beside Daft", "by CPU time"], rows)


def growth(data: Path, names: list[str], scale: int) -> None:
    passes = (generated(data, 1), 3), (generated(data, scale), 0)
    (small, _), (large, answers) = measured("obsray", names, *passes, store=SMALL_STORE)
    check("obsray", answers, measured("duckdb", names, passes[1])[0][1])
    for figures in (small, large):
        figures |= {f"all{kind}": sum(figures[name + kind] for name in names) for kind in ("", " cpu")}
    rows = [
        [name, f"{small[name]:.2f} s", f"{large[name]:.2f} s"]
        + [f"{large[name + kind] / small[name + kind]:.1f}x" for kind in ("", " cpu")]
        for name in (*names, "all")
    ]
    rows.append(["peak memory", *(f"{each['peak'] / 2**20:,.0f} MiB" for each in (small, large)), "", ""])
    title = f"Store of {SMALL_STORE >> 20} MiB"
    harness.print_table([title, "Scale 1", f"Scale {scale}", "growth", "by CPU time"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["speed", "growth"], default="speed")
    parser.add_argument("--data", type=Path, help="a folder in which the tables are kept between runs")
    parser.add_argument("--only", default=",".join(tpch_queries.SQL), help="names of queries")
    parser.add_argument("--scale", type=int, default=10, help="the larger scale of growth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = (options.data or Path(folder)).resolve()
        names = options.only.split(",")
        speed(data, names) if options.part == "speed" else growth(data, names, options.scale)


if __name__ == "__main__":
    if harness.is_program():
        program(*sys.argv[1:])
    else:
        main()
