"""Large sizes, each also at a tenth, to show how time grows: python -m benchmarks.scale [NAME...] [--ray]

Each run has a cluster of its own, and on obsray ends when its events are stored. `--ray` adds Ray at the tenth.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

STORED = 101 << 10


def queued_tasks(ray, count):
    """Every CPU is held until the last task has been submitted."""

    @ray.remote
    def hold(folder):
        while not Path(folder, "go").exists():
            time.sleep(0.05)

    same = ray.remote(lambda number: number)
    with tempfile.TemporaryDirectory() as folder:
        holders = [hold.remote(folder) for _ in range(int(ray.cluster_resources()["CPU"]))]
        while ray.available_resources().get("CPU"):
            time.sleep(0.01)
        yield
        refs = [same.remote(number) for number in range(count)]
        Path(folder, "go").touch()
        assert ray.get(refs) == list(range(count))
        ray.get(holders)


def arguments(ray, count):
    refs = [ray.put(number) for number in range(count)]
    yield
    assert ray.get(ray.remote(lambda *numbers: sum(numbers)).remote(*refs)) == sum(range(count))


def returns(ray, count):
    yield
    assert ray.get(ray.remote(num_returns=count)(lambda: list(range(count))).remote()) == list(range(count))


def get_of_stored_objects(ray, count):
    refs = [ray.put(bytes(STORED)) for _ in range(count)]
    yield
    assert sum(map(len, ray.get(refs))) == count * STORED


def wait_one_at_a_time(ray, count):
    same = ray.remote(lambda number: number)
    yield
    waiting, total = [same.remote(number) for number in range(count)], 0
    while waiting:
        (ready,), waiting = ray.wait(waiting)
        total += ray.get(ready)
    assert total == sum(range(count))


def chain(ray, count):
    increment, ref = ray.remote(lambda number: number + 1), 0
    yield
    for _ in range(count):
        ref = increment.remote(ref)
    assert ray.get(ref) == count


def actors(ray, count):
    @ray.remote(num_cpus=0)
    class Echo:
        def echo(self, number):
            return number

    yield
    made = [Echo.remote() for _ in range(count)]
    assert ray.get([actor.echo.remote(index) for index, actor in enumerate(made)]) == list(range(count))


def bytes_in_one_object(ray, count):
    import numpy

    array = numpy.ones(count, numpy.uint8)
    yield
    assert ray.get(ray.remote(lambda seen: int(seen[::4096].sum())).remote(ray.put(array))) == -(
        -count // 4096
    )


SIZES = {
    queued_tasks: 1_000_000, arguments: 10_000, returns: 3000, get_of_stored_objects: 10_000,
    wait_one_at_a_time: 10_000, chain: 10_000, actors: 500, bytes_in_one_object: 5 * 10**9,
}  # fmt: skip
CASES = {case.__name__: case for case in SIZES}


def measure(name, count):
    """A case sets itself up, yields, and does the work that is timed."""
    ray = harness.engine()
    ray.init()
    finish = ray.events.flush if ray.__name__ == "obsray" else lambda: None
    ray.get(ray.remote(lambda: None).remote())
    case = CASES[name](ray, count)
    next(case)
    finish()
    began = time.perf_counter()
    next(case, None)
    finish()
    harness.report(seconds=time.perf_counter() - began)
    ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--ray", action="store_true")
    args, rows = parser.parse_args(), []
    for name in args.names or CASES:
        size = SIZES[CASES[name]]
        runs = [("obsray", size), ("obsray", size // 10), ("ray", size // 10)][: 2 + args.ray]
        times = [harness.run(Path(__file__), engine, name, count)["seconds"] for engine, count in runs]
        title = name.replace("_", " ").capitalize()
        rows.append((title, f"{size:,}", f"{times[0] / times[1]:.1f}x", *map(harness.figure, times)))
    header = ("Work", "Size", "Growth", "Full, s", "A tenth, s", "Ray at a tenth, s")
    harness.print_table(header[: 5 + args.ray], rows)


if __name__ == "__main__":
    measure(sys.argv[2], int(sys.argv[3])) if harness.is_program() else main()
