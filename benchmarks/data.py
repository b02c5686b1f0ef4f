"""obsray.data beside Ray Data, with pyarrow alone as the limit.

    python -m benchmarks.data [--quick] [speed | growth | memory]

speed: read -> map_batches -> sum, and a groupby, over 5 million rows of Parquet.
growth: the same, and a sort, at 5 and at 50 million rows.
memory: a dataset ten times the object store, through map and write, and through sort.
"""

import argparse
import math
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import harness

KEYS = 1000
ROWS_PER_FILE = 625_000
STORE = 100 << 20


def write_input(folder: Path, rows: int) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for start in range(0, rows, ROWS_PER_FILE):
        ids = np.arange(start, min(rows, start + ROWS_PER_FILE))
        columns = {"id": ids, "key": random.integers(0, KEYS, len(ids)), "value": random.random(len(ids))}
        pq.write_table(pa.table(columns), folder / f"{start:012}.parquet")


def scale(batch):
    return {"scaled": batch["value"] * 2 + batch["key"]}


def on_datasets(data, folder: str):
    from importlib import import_module

    aggregate = import_module(f"{data.__name__}.aggregate")

    def groupby():
        groups = data.read_parquet(folder).groupby("key")
        rows = groups.aggregate(aggregate.Sum("value"), aggregate.Count()).take_all()
        return sum(row["sum(value)"] * row["key"] + row["count()"] for row in rows)

    def sort():
        blocks = data.read_parquet(folder).sort("value").iter_batches(batch_size=None)
        return sum(len(batch["id"]) for batch in blocks)

    return {
        "sum": lambda: data.read_parquet(folder).map_batches(scale).sum("scaled"),
        "groupby": groupby,
        "sort": sort,
    }


def on_pyarrow(folder: str):
    def total():
        batches = pq.read_table(folder).to_batches()
        return sum(
            scale({name: b[name].to_numpy() for name in b.column_names})["scaled"].sum() for b in batches
        )

    def groupby():
        table = pq.read_table(folder, columns=["key", "value"])
        groups = table.group_by("key").aggregate([("value", "sum"), ([], "count_all")])
        return pc.sum(pc.add(pc.multiply(groups["value_sum"], groups["key"]), groups["count_all"])).as_py()

    return {"sum": total, "groupby": groupby, "sort": lambda: len(pq.read_table(folder).sort_by("value"))}


def time_jobs(jobs, names: list[str], repeats: int) -> None:
    for name in names:
        times = []
        for _ in range(1 + repeats):
            started = time.perf_counter()
            result = jobs[name]()
            times.append(time.perf_counter() - started)
        figures = {
            f"{name} first": times[0],
            name: statistics.median(times[1:]),
            f"{name} result": float(result),
        }
        harness.report(**figures)


def program(engine: str, task: str, folder: str, *rest: str) -> None:
    """Runs in a process of its own, on one engine."""
    if task == "pyarrow":
        time_jobs(on_pyarrow(folder), list(rest[1:]), int(rest[0]))
        return
    ray = harness.engine()
    data = __import__(f"{engine}.data").data
    data.DataContext.get_current().enable_progress_bars = False
    if task == "memory":
        ray.init(object_store_memory=STORE)
        measure_memory(data, folder, int(rest[0]))
    else:
        ray.init()
        time_jobs(on_datasets(data, folder), list(rest[1:]), int(rest[0]))
    ray.shutdown()


def measure_memory(data, folder: str, nbytes: int) -> None:
    import psutil

    import obsray

    def widen(batch):
        return {
            "id": batch["id"],
            "key": batch["id"] * 7919 % 1_000_003,
            "pad": np.zeros((len(batch["id"]), 14)),
        }

    def write():
        data.range(nbytes // 128).map_batches(widen, batch_size=8192).write_parquet(folder)

    def sort():
        last, rows = -1, 0
        for batch in data.read_parquet(folder).sort("key").iter_batches(batch_size=None):
            assert last <= batch["key"][0] and (np.diff(batch["key"]) >= 0).all()
            last, rows = batch["key"][-1], rows + len(batch["key"])
        assert rows == nbytes // 128

    def resident() -> int:
        total = 0
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            try:
                total += process.memory_full_info().pss
            except psutil.Error:
                continue
        return total

    def watch(done: threading.Event, samples: list[int]) -> None:
        while not done.wait(0.25):
            samples.append(resident())

    for name, job in (("map and write", write), ("sort", sort)):
        done, samples, since = threading.Event(), [resident()], time.time_ns()
        watcher = threading.Thread(target=watch, args=(done, samples))
        watcher.start()
        job()
        seconds = (time.time_ns() - since) / 1e9
        done.set()
        watcher.join()
        spilled = sum(
            e.attributes.get("size", 0) for e in obsray.events.query(name="object.spilled", since=since)
        )
        harness.report(
            **{f"{name} seconds": seconds, f"{name} peak": max(samples), f"{name} spilled": spilled}
        )


def speed(folder: Path, rows: int, repeats: int) -> None:
    names = ["sum", "groupby"]
    write_input(folder / "speed", rows)
    arguments = (folder / "speed", repeats, *names)
    found = harness.alternate(Path(__file__), "time", *arguments)
    limit = harness.run(Path(__file__), "obsray", "pyarrow", *arguments)
    table = []
    for name in names:
        results = [each[f"{name} result"] for each in (*found.values(), limit)]
        assert all(math.isclose(result, results[0], rel_tol=1e-9) for result in results), results
        for figure, title in ((name, name), (f"{name} first", f"{name}, first run")):
            ours, theirs = found["obsray"][figure], found["ray"][figure]
            table.append(
                [title, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x", f"{limit[figure]:.2f} s"]
            )
    harness.print_table([f"{rows:,} rows", "obsray", "Ray", "ratio", "pyarrow alone"], table)


def growth(folder: Path, rows: int, repeats: int) -> None:
    names = ["sum", "groupby", "sort"]
    times = []
    for size in (rows, 10 * rows):
        write_input(folder / str(size), size)
        times.append(harness.run(Path(__file__), "obsray", "time", folder / str(size), 1, *names))
    allowed = 10 * math.log(10 * rows) / math.log(rows)
    table = [
        [
            name,
            *(f"{each[name]:.2f} s" for each in times),
            f"{times[1][name] / times[0][name]:.1f}x",
            f"{allowed:.1f}x",
        ]
        for name in names
    ]
    harness.print_table(["obsray", f"{rows:,} rows", f"{10 * rows:,} rows", "growth", "n log n"], table)


def memory(folder: Path, rows: int, repeats: int) -> None:
    table = []
    for times in (2, 10):
        found = harness.run(Path(__file__), "obsray", "memory", folder / f"wide{times}", times * STORE)
        table += [
            [f"{name}, {times}x", f"{found[f'{name} seconds']:.1f} s"]
            + [f"{found[f'{name} {figure}'] / 2**20:.0f} MiB" for figure in ("peak", "spilled")]
            for name in ("map and write", "sort")
        ]
    harness.print_table(
        [f"store of {STORE >> 20} MiB", "time", "peak memory, all processes", "spilled"], sorted(table)
    )


def main() -> None:
    parts = {"speed": speed, "growth": growth, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=list(parts))
    parser.add_argument(
        "--quick", action="store_true", help="a tenth of the rows, one repeat, and no memory part"
    )
    options = parser.parse_args()
    chosen = [options.part] if options.part else list(parts)[: 2 if options.quick else 3]
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), 500_000 if options.quick else 5_000_000, 1 if options.quick else 3)
        print()


if __name__ == "__main__":
    if sys.argv[1:2] in (["obsray"], ["ray"]):
        program(*sys.argv[1:])
    else:
        main()
