"""How long each page takes on a history of a million tasks, and what an open page costs a running job.

The history is written as in history.py, with a line of output for every tenth task. For the second figure, a
program asks for a page at the pace that the page's script keeps, so a browser's own CPU time is not counted: it
usually runs on another machine. Usage: dashboard.py [--quick] [--keep FOLDER] [--only pages|job]
"""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import obsray
from benchmarks import history
from benchmarks.harness import print_table
from obsray.base import layout
from obsray.history.readers.history import History
from tests.aggregator.histories import Paper

_SCRIPT = (Path(obsray.__file__).parent / "dashboard/static/page.js").read_text()
PACE = {name: int(value) for name, value in re.findall(r"^const (\w+) = (\d+);", _SCRIPT, re.MULTILINE)}


def build(home: Path, tasks: int) -> None:
    paper = Paper(home)
    history.write_tasks(paper, tasks)
    for number in range(tasks // 10):
        paper.worker.log(f"read {number} rows from shard-{number % 977}.parquet")
    history.ingest(paper, 3 * tasks)
    paper.shut_down()


def paths_in(home: Path) -> list[str]:
    stored = History.open(layout.clusters(home)[-1])
    job, node, worker = (next(stored.records(kind, limit=1)).entity_id for kind in ("job", "node", "worker"))
    (task,) = stored.records("task", where={"state": "FAILED"}, limit=1)
    return [
        "/", "/nodes", "/jobs", "/actors", "/workers", "/tasks", "/tasks?state=FAILED", "/tasks?sort=-Ran",
        "/tasks?q=bad+row", "/tasks?sort=Task&page=100", f"/job/{job}", f"/node/{node}", f"/worker/{worker}",
        f"/task/{task.entity_id}", "/timeline", f"/timeline?from={task.started}&to={task.started + 10**6}",
        "/events", "/events?q=absent", "/events?sort=Message", "/logs", "/logs?q=shard-976", "/usage", "/profile",
        "/clusters", "/sql", "/sql?query=select+label,count(*)+from+events+group+by+1",
    ]  # fmt: skip


def client_for(link: str) -> httpx.Client:
    site, _, token = link.strip().partition("/?token=")
    return httpx.Client(
        base_url=site, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=120
    )


def measure_pages(home: Path) -> None:
    command = [sys.executable, "-m", "obsray", "dashboard", "--port", "0"]
    started, rows = time.perf_counter(), []
    environment = {**os.environ, "OBSRAY_HOME": str(home)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            with client_for(server.stdout.readline()) as client:
                client.get("/healthz")
                ready, process = time.perf_counter() - started, psutil.Process(server.pid)
                for path in paths_in(home):
                    rows.append([f"`{re.sub('[0-9a-f]{8,}', '...', path)}`"])
                    for _ in range(2):
                        began, used = time.perf_counter(), sum(process.cpu_times()[:4])
                        client.get(path).raise_for_status()
                        rows[-1] += [
                            f"{time.perf_counter() - began:.2f}",
                            f"{sum(process.cpu_times()[:4]) - used:.2f}",
                        ]
                memory = history.peak_megabytes(server.pid)
        finally:
            server.send_signal(signal.SIGINT)
    print_table(["Page", "First (s)", "Its CPU (s)", "Again (s)", "Its CPU (s)"], rows)
    print(f"\n`obsray dashboard` was ready in {ready:.1f} s, and used at most {memory:.0f} MB.\n")


def keep_open(client: httpx.Client, path: str, is_open: threading.Event, done: threading.Event) -> None:
    due = pulse_due = 0.0
    while not done.wait(0.25):
        if is_open.is_set() and time.monotonic() > pulse_due:
            client.get("/pulse")
            pulse_due = time.monotonic() + PACE["PULSE_PAUSE"] / 1000
        if is_open.is_set() and time.monotonic() > due:
            cost = int(client.get(path).raise_for_status().headers["server-timing"].partition("=")[2])
            pause = min(
                max(PACE["SHORTEST_PAUSE"], cost * PACE["REST_PER_CPU_MILLISECOND"]), PACE["LONGEST_PAUSE"]
            )
            due = time.monotonic() + pause / 1000


def measure_job(home: Path, rounds: int, seconds: float) -> None:
    """Rounds with the overview open and closed take turns, so that both see the history grow alike."""
    os.environ["OBSRAY_HOME"] = str(home)
    obsray.init()
    step = obsray.remote(lambda: sum(range(20_000)))
    client = client_for(subprocess.check_output([sys.executable, "-m", "obsray", "dashboard"], text=True))
    obsray.get([step.remote() for _ in range(1000)])
    client.get("/").raise_for_status()
    (node,) = layout.running_nodes()
    dashboard = psutil.Process(next(each.pid for each in node.processes if each.role == "dashboard"))
    is_open, done, rates = threading.Event(), threading.Event(), {False: [], True: []}
    reader = threading.Thread(target=keep_open, args=(client, "/", is_open, done))
    reader.start()
    used = history.cpu_seconds(dashboard)
    for watched in [False, True, True, False] * rounds:
        is_open.set() if watched else is_open.clear()
        began, tasks = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            tasks += len(obsray.get([step.remote() for _ in range(500)]))
        rates[watched].append(tasks / (time.perf_counter() - began))
    done.set()
    reader.join()
    share = (history.cpu_seconds(dashboard) - used) / (2 * rounds * seconds)
    obsray.shutdown()
    closed, opened = (statistics.mean(rates[watched]) for watched in (False, True))
    print(
        f"A job that keeps {os.cpu_count()} cores busy ran {closed:,.0f} tasks a second with no page open, and "
        f"{opened:,.0f} with the overview open: {1 - opened / closed:.1%} slower. Rounds with no page open differ by "
        f"{statistics.stdev(rates[False]) / closed:.1%}. The dashboard used {share:.1%} of one core."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    parser.add_argument(
        "--keep", type=Path, help="leave the history in this folder, or use the one that is there"
    )
    parser.add_argument("--only", choices=["pages", "job"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        large = options.keep or Path(scratch) / "large"
        if options.only != "job":
            if not layout.clusters(large):
                build(large, 100_000 if options.quick else 1_000_000)
            measure_pages(large)
        if options.only != "pages":
            measure_job(Path(scratch) / "live", *((1, 3) if options.quick else (3, 6)))
