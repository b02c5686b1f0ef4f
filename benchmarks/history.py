"""The aggregator's cost, and whole commands on a history of a million tasks.

The journals are written by this program in the runtime's own format, so that the aggregator is measured
alone. One task in a thousand fails. Usage: history.py [--quick] [--keep FOLDER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import print_table
from obsray.history import liveness
from tests.aggregator.histories import Paper

# A child starts with its parent's peak memory, so commands are started from a small process.
_TIMER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(status, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def cpu_seconds(process: psutil.Process) -> float:
    return (
        sum(
            int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def ingest(paper: Paper, records: int) -> list[str]:
    """Start an aggregator on the journals as they are, and wait until it has stored them."""
    started, aggregator = time.perf_counter(), psutil.Process(paper.start_daemon().pid)
    assert liveness.catch_up(paper.folder, 600)
    seconds, cpu = time.perf_counter() - started, cpu_seconds(aggregator)
    return [
        f"{records / seconds:,.0f}",
        f"{cpu / records * 1e6:.1f}",
        f"{peak_megabytes(aggregator.pid):.0f}",
    ]


def write_tasks(paper: Paper, count: int) -> tuple[str, str]:
    """Returns a task that finished and one that failed, both from the middle."""
    workers = [paper.worker, *(paper.add_worker() for _ in range(3))]
    finished = failed = ""
    for index in range(count):
        worker, label = workers[index % 4], f"step_{index % 10}"
        if index % 1000 == 999:
            task = paper.driver.task(
                worker, "parse", "task.failed", reason="EXCEPTION", message="ValueError: bad row"
            )
            failed = task if index <= count // 2 else failed
        else:
            task = paper.driver.task(worker, label)
            finished = task if index <= count // 2 else finished
    return finished, failed


def time_command(home: Path, *arguments: str) -> list[str]:
    command = [sys.executable, "-c", _TIMER, sys.executable, "-m", "obsray", *arguments]
    done = subprocess.run(
        command, env={**os.environ, "OBSRAY_HOME": str(home)}, capture_output=True, text=True
    )
    status, seconds, cpu, kilobytes = done.stdout.split()
    assert status == "0", done.stderr
    return [
        f"`{' '.join(arguments)}`",
        f"{float(seconds):.2f}",
        f"{float(cpu):.2f}",
        f"{int(kilobytes) / 1000:.0f}",
    ]


def measure_idle(home: Path, seconds: float) -> str:
    paper = Paper(home)
    aggregator = psutil.Process(paper.start_daemon().pid)
    liveness.catch_up(paper.folder)
    start_cost = cpu_seconds(aggregator)
    time.sleep(3)
    before = cpu_seconds(aggregator)
    time.sleep(seconds)
    share, memory = (cpu_seconds(aggregator) - before) / seconds, aggregator.memory_full_info().pss
    paper.shut_down()
    return (
        f"Idle: {share:.2%} of a core and {memory / 1e6:.0f} MB (PSS). Starting: {start_cost:.2f} s of CPU."
    )


def main(home: Path, tasks: int, idle_seconds: float) -> None:
    print(measure_idle(home / "idle", idle_seconds), end="\n\n")
    queued = Paper(home / "queued")
    for _ in range(tasks):
        queued.task(until="task.submitted")
    rows = [[f"{tasks:,} tasks, all queued", *ingest(queued, tasks)]]
    queued.crash()

    paper = Paper(home / "ended")
    finished, failed = write_tasks(paper, tasks)
    rows.append([f"{tasks:,} tasks, ended", *ingest(paper, 3 * tasks)])
    paper.shut_down()
    print_table(["Backlog", "Records a second", "CPU a record (us)", "Peak memory (MB)"], rows)
    size = sum(path.stat().st_size for path in paper.folder.history.rglob("*") if path.is_file())
    print(f"\nThe history takes {size / tasks:.0f} bytes a task.\n")

    commands = [
        ["why", failed[:10]],
        ["why", finished[:10]],
        ["why", "step_3"],
        ["why"],
        ["events", "--for", finished[:10]],
        ["list", "tasks", "--filter", "state=FAILED"],
        ["list", "tasks", "--filter", "label=step_3"],
        ["list", "tasks", "--filter", "state=RUNNING"],
        ["list", "tasks", "--filter", "state=RUNNING", "--at", "2s"],
        ["events"],
        ["usage", "--by", "label"],
        ["sql", "select label, count(*) from events where name = 'task.finished' group by 1"],
        ["sql", "select state, count(*), median(seconds) from tasks group by 1"],
    ]
    rows = [time_command(home / "ended", *command) for command in commands]
    print_table(["Command", "Seconds", "CPU seconds", "Peak memory (MB)"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument("--keep", type=Path, help="leave the histories in this new folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.keep or Path(scratch), *((100_000, 2) if options.quick else (1_000_000, 10)))
