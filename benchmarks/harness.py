"""Runs one program on obsray and on a peer, in turns, and reports ratios.

A program is a file that takes the engine's name as its first argument, imports that package as `ray`
(`engine()` does both), and prints its figures with `report`. Ray and Dask live in a virtual
environment of their own: `make peers` builds it, or OBSRAY_TEST_PEER_PYTHON names its interpreter.
"""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import psutil

HERE = Path(__file__).parent
_MARK = "FIGURE "
LAUNCHED = "BENCHMARK_LAUNCHED"
"""The variable that tells a program when its interpreter was launched."""


def peer_python() -> Path | None:
    chosen = Path(os.environ.get("OBSRAY_TEST_PEER_PYTHON") or HERE / ".peers/bin/python")
    return chosen if chosen.exists() else None


@contextlib.contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """An environment with fresh homes, in which Ray stays on loopback and contacts nobody.

    Left alone it reports usage, and asks cloud metadata addresses where it is unless the bootstrap file exists.
    """
    with tempfile.TemporaryDirectory(prefix="b") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        yield env | {
            "HOME": home,
            "OBSRAY_HOME": f"{home}/obsray",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "DO_NOT_TRACK": "1",
            "DAFT_ANALYTICS_ENABLED": "0",
            "DAFT_PROGRESS_BAR": "0",
        }


def run(program: Path, engine_name: str, *args: object, timeout: float = 1800) -> dict[str, float]:
    """Run a program once, and return the figures that it reported."""
    python = Path(sys.executable) if engine_name == "obsray" else peer_python()
    if python is None:
        sys.exit("Ray is not installed: run `make peers`, or set OBSRAY_TEST_PEER_PYTHON")
    with quiet_environment() as env:
        command = [str(python), str(program), engine_name, *map(str, args)]
        if engine_name == "obsray":  # The program's own checkout, in every process of the cluster.
            root = program.resolve().parents[1]
            env["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "exporters")])
        env[LAUNCHED] = str(time.time())
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        sys.exit(f"{program.name} failed on {engine_name}:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    lines = (line for line in done.stdout.splitlines() if line.startswith(_MARK))
    return {name: value for line in lines for name, value in json.loads(line[len(_MARK) :]).items()}


def alternate(
    program: Path, *args: object, engines: Sequence[str] = ("obsray", "ray"), rounds: int = 1
) -> dict[str, dict[str, float]]:
    """Each engine's median figures over `rounds` turns."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name in engines:
            runs[name].append(run(program, name, *args))
    return {
        name: {figure: statistics.median(each[figure] for each in all_runs) for figure in all_runs[0]}
        for name, all_runs in runs.items()
    }


def is_program() -> bool:
    """Whether this process was started by `run`."""
    return sys.argv[1:2] in (["obsray"], ["ray"], ["daft"])


def engine() -> ModuleType:
    """In a program: the package named by its first argument."""
    return importlib.import_module(sys.argv[1])


def report(**figures: float) -> None:
    print(_MARK + json.dumps(figures), flush=True)


def machine_cpu_seconds() -> float:
    """CPU time used so far by the whole machine, which counts every daemon and every worker that has exited."""
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def _of_family(measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total


def family_cpu_seconds() -> float:
    """CPU time used so far by this process and those under it. Other work on the machine changes it little."""
    return _of_family(lambda process: sum(process.cpu_times()[:4]))


@contextlib.contextmanager
def peak_memory(every: float = 0.25) -> Iterator[Callable[[], float]]:
    """Gives a function that says the most memory which this process and those under it have held together."""
    done, samples = threading.Event(), [0.0]

    def watch() -> None:
        while not done.wait(min(every, threading.TIMEOUT_MAX)):
            samples.append(_of_family(lambda process: process.memory_full_info().pss))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield lambda: max(samples)
    finally:
        done.set()
        watcher.join()


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
