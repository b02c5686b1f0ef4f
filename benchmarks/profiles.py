"""What profiles cost: in speed, in idle CPU, in history, and to read back. Usage: profiles.py [--quick]

Speed is compared with OBSRAY_PROFILING on and off. With `--before FOLDER`, a checkout from before calls were
metered, empty tasks are compared with that too, since metering cannot be turned off.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

if __name__ == "__main__" and sys.argv[1:2] != ["obsray"]:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import harness

_NEW_TABLES = ("samples", "stacks", "usage", "metrics")


def cluster_cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    clocks = (path for each in family for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in clocks) / 1e9


def count(steps: int) -> int:
    total = 0
    for step in range(steps):
        total += step * step % 7
    return total


def deep(depth: int, steps: int) -> int:
    return deep(depth - 1, steps) if depth else count(steps)


def speed(scale: float) -> None:
    ray = harness.engine()
    ray.init(num_cpus=2)
    empty, bound = ray.remote(lambda: None), ray.remote(deep)
    ray.get([empty.remote() for _ in range(2000)] + [bound.remote(0, 1) for _ in range(2)])
    loads = {
        "empty": lambda: [empty.remote() for _ in range(int(30_000 * scale))],
        "bound": lambda: [bound.remote(20, int(15_000_000 * scale)) for _ in range(2)],
    }
    for name, submit in loads.items():
        ray.events.flush()
        began, cpu = time.perf_counter(), cluster_cpu_seconds()
        ray.get(submit())
        seconds = time.perf_counter() - began
        ray.events.flush()
        harness.report(**{f"{name} wall": seconds, f"{name} cpu": cluster_cpu_seconds() - cpu})


def idle_and_size(scale: float) -> None:
    """Tasks of 1 ms take the most room, since each sample names another one."""
    ray = harness.engine()
    folder = Path(ray.init(num_cpus=1)["session_dir"])
    actor = ray.remote(type("Idle", (), {"ping": lambda self: None})).remote()
    ray.get([actor.ping.remote(), ray.remote(lambda: None).remote()])
    time.sleep(12 * scale)
    first, cpu = cluster_cpu_seconds(), cluster_cpu_seconds()  # The difference is the cost of asking.
    time.sleep(10 * scale)
    harness.report(idle=(cluster_cpu_seconds() - cpu - (cpu - first)) / (10 * scale))
    brief, began = ray.remote(deep), time.time()
    while time.time() - began < 15 * scale:
        ray.get([brief.remote(depth % 20, 15_000) for depth in range(500)])
    ray.shutdown()
    stored = sum(path.stat().st_size for table in _NEW_TABLES for path in (folder / table).glob("*"))
    harness.report(early_bytes=stored / (15 * scale) * 3600)


def made_up_hour(home: Path, cores: int) -> tuple[float, str]:
    """Each core runs short tasks of 20 labels, in 5,000 stacks of 30 frames. Returns bytes a core, and a task."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from obsray.history.store import schema
    from obsray.history.store.files import Folder
    from obsray.history.store.writer import Store
    from obsray.history.writing.columns import Run, rows_of
    from obsray.telemetry.profiling import frames
    from obsray.telemetry.records import Frame, StackRecord, UsageRecord
    from tests.aggregator.histories import Paper

    paper, rng, now = Paper(home), random.Random(1), time.time_ns()
    task_id = paper.task("step_0")
    paper.shut_down().history()
    store, writer = Store(Folder(paper.folder.history)), paper.worker.journal.writer
    code = [
        Frame(f"function_{n // 4}", f"/app/module_{n // 100}.py", n, n // 4 * 4, "user") for n in range(4000)
    ]
    trunks = [rng.sample(code, 25) for _ in range(100)]
    stacks = [[*rng.choice(trunks), *rng.sample(code, 5)] for _ in range(5000)]
    defined = [StackRecord(now, frames.stack_id(stack), stack) for stack in stacks]

    def add(table: str, records: list[object]) -> None:
        store.stage(
            table, rows_of(table, [Run(writer, range(len(records)), records)], store.next_cursor(table))
        )

    add("stacks", list(defined))
    size = 20 * 3600  # A sample every 50 ms.

    def drawn(values: list[object]) -> pa.Array:
        return pa.array(values).take(pc.multiply(pc.random(size), len(values)).cast(pa.int32(), safe=False))

    used = [
        UsageRecord(
            now - second * 10**9, 1, "worker", seconds=round(rng.gauss(1, 0.001), 3),
            cpu_seconds=round(rng.random(), 4),
            runnable_seconds=round(rng.random() / 10, 4), memory_bytes=rng.randrange(10**5) << 12,
            read_bytes=rng.randrange(10**6), task_id=rng.randbytes(16).hex(), calls=rng.randrange(1000),
        )
        for second in range(3600, 0, -1)
    ]  # fmt: skip
    times = pc.add(pc.multiply(pa.arange(0, size), 50 * 10**6), now - 3600 * 10**9)
    constant = {
        "writer": writer.id, "source": "worker", "node_id": writer.node_id, "job_id": paper.job_id, "attempt": 0,
        "worker_id": writer.id, "thread": "MainThread", "waiting_seconds": 0.0, "stuck_seconds": 0.0,
        "actor_id": None,
    }  # fmt: skip
    for core in range(cores):
        random_ids = os.urandom(16 * size).hex()
        task_ids = [random_ids[n : n + 32] for n in range(0, 32 * size, 32)]
        task_ids[-1] = task_ids[-1] if core else task_id
        seconds = [step / 10_000 for step in range(250, 750)]
        first = store.next_cursor("samples")
        columns = {
            "cursor": pa.arange(first, first + size), "seq": pa.arange(0, size), "task_id": pa.array(task_ids),
            "time": pc.add(times, drawn([n * 10**6 for n in range(50)])), "seconds": drawn(seconds),
            "cpu_seconds": drawn(seconds), "stack_id": drawn([each.stack_id for each in defined]),
            "label": drawn([f"step_{n}" for n in range(20)]),
            **{name: pa.repeat(value, size) for name, value in constant.items()},
        }  # fmt: skip
        store.stage(
            "samples",
            pa.table(columns).select(schema.SCHEMAS["samples"].names).cast(schema.SCHEMAS["samples"]),
        )
        add("usage", list(used))
        store.commit(finish=core == cores - 1)
    return sum(store.next.tables[table].bytes for table in _NEW_TABLES) / cores, task_id


def _reading(cores: int) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as home:
        size, task_id = made_up_hour(Path(home), cores)
        rows = [["History of one core-hour, made up", f"{size / 1e6:.1f} MB", "5 MB"]]
        for what, arguments in (("the cluster", []), ("a label", ["step_3"]), ("a task", [task_id])):
            command = [sys.executable, "-m", "obsray", "profile", *arguments, "--format", "json"]
            began, cpu = time.perf_counter(), sum(os.times()[2:4])
            subprocess.run(
                command, env={**os.environ, "OBSRAY_HOME": home}, check=True, stdout=subprocess.DEVNULL
            )
            took = f"{time.perf_counter() - began:.2f} s ({sum(os.times()[2:4]) - cpu:.2f} s of CPU)"
            rows.append([f"`profile` of {what}, in an hour of {cores} cores", took, "2 s"])
    return rows


def _speeds(scale: float, rounds: int, before: Path | None) -> list[list[str]]:
    program = Path(__file__)
    setups = {"on": (program, "1"), "off": (program, "0")}
    if before is not None:
        setups["before"] = (Path(shutil.copy(program, before / "benchmarks")), "0")
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in setups}
    for _ in range(rounds):
        for name, (path, sampled) in setups.items():
            os.environ["OBSRAY_PROFILING"] = sampled
            runs[name].append(harness.run(path, "obsray", "speed", scale))
    del os.environ["OBSRAY_PROFILING"]

    def more(figure: str, than: str) -> str:
        ours, theirs = (statistics.median(run[figure] for run in runs[name]) for name in ("on", than))
        return f"{ours / theirs - 1:+.1%}"

    return [
        [f"{what}, against {'no sampling' if than == 'off' else 'no metering either'}",
         f"{more(f'{load} wall', than)} time, {more(f'{load} cpu', than)} CPU", limit]
        for than in list(setups)[1:]
        for load, what, limit in (("bound", "CPU-bound tasks", "2%"), ("empty", "Empty tasks", "8%"))
    ]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--only", choices=("speed", "idle", "reading"))
    options = parser.parse_args()
    scale, rows = 0.1 if options.quick else 1.0, []
    if options.only in (None, "speed"):
        rows += _speeds(scale, 1 if options.quick else 3, options.before)
    if options.only in (None, "idle"):
        figures = harness.run(Path(__file__), "obsray", "idle_and_size", scale)
        rows.append(["An idle cluster with a driver and an actor", f"{figures['idle']:.2%} of a core", "1%"])
        early = f"{figures['early_bytes'] / 1e6:.1f} MB a core-hour"
        rows.append(["History of 1 ms tasks in their first seconds, when sampling is densest", early, ""])
    if options.only in (None, "reading"):
        rows += _reading(2 if options.quick else 64)
    harness.print_table(["Figure", "Measured", "Limit"], rows)


if __name__ == "__main__":
    if harness.is_program():
        {"speed": speed, "idle_and_size": idle_and_size}[sys.argv[2]](float(sys.argv[3]))
    else:
        main()
