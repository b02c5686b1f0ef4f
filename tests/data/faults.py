"""Runs random plans while workers, nodes or the driver are killed, and compares each result with DuckDB's.

    python -m tests.data.faults --seeds 300 [--first 0]

A seed decides the plan, the way out, the fault and its moment. The order in which tasks run is left to chance.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

import obsray
from obsray import data
from obsray.cluster_utils import Cluster
from obsray.data.exceptions import ExecutionError
from obsray.data.expressions import uuid

FILES, ROWS_PER_FILE, KEYS = 6, 2500, 50
COLUMNS = ["id", "k", "v"]
PAD = bytes(64)
"""Makes blocks large enough to live in a node's store, and die with it."""


def padded(id, k, v):
    return pa.table({"id": id, "k": k, "v": v, "pad": pa.repeat(PAD, len(id))})


def shifted(batch):
    return padded(batch["id"], batch["k"], batch["v"] * 3 % 1009)


class Shifter:
    def __call__(self, batch):
        return shifted(batch)


def doubled(batch):
    yield padded(batch["id"] * 2, batch["k"], batch["v"])
    yield padded(batch["id"] * 2 + 1, batch["k"], batch["v"] + 1)


def permuted(batch):
    for rows in np.array_split(np.random.default_rng().permutation(len(batch["id"])), 3):
        yield padded(*(batch[name][rows] for name in COLUMNS))


def joined(dataset):
    other = data.range(KEYS - 5).map_batches(lambda batch: {"k": batch["id"], "w": batch["id"] * 7})
    both = dataset.join(other, on="k", num_partitions=3)
    return both.map_batches(lambda batch: padded(batch["id"], batch["k"], batch["v"] + batch["w"]))


def among_chosen(dataset):
    """One join's keys filter a read, and the next join gives its small side to every task."""
    every = data.range(KEYS * 40_000, override_num_blocks=3).rename_columns({"id": "k"})
    chosen = data.range(KEYS * 2).filter(expr="id < 40").rename_columns({"id": "k"})
    return dataset.join(every.join(chosen, on="k"), "left_semi", 3, "k")


def summed(dataset):
    sums = (
        dataset.map_batches(lambda b: {"g": b["id"] // 2, "v": b["v"]})
        .groupby("g", num_partitions=3)
        .sum("v")
    )
    return sums.map_batches(lambda batch: padded(batch["g"], batch["g"] % KEYS, batch["sum(v)"]))


def ranked(group):
    return padded(group["id"], group["k"], group["v"] + len(group["id"]))


def odd(batch):
    return padded(batch["id"] * 2 + 1, batch["k"], batch["v"])


def even(batch):
    return padded(batch["id"] * 2, batch["k"], batch["v"])


SAME, SHIFTED = "select * from t", "select id, k, v * 3 % 1009 v from t"
STEPS = {
    "map": (lambda d: d.map_batches(shifted), SHIFTED),
    "map apart": (lambda d: d.map_batches(shifted, num_cpus=0.9, batch_size=1700), SHIFTED),
    "pool": (lambda d: d.map_batches(Shifter, concurrency=1, batch_size=2000), SHIFTED),
    "filter": (lambda d: d.filter(expr="v > 200"), "select * from t where v > 200"),
    "double": (
        lambda d: d.map_batches(doubled),
        "select id * 2 id, k, v from t union all select id * 2 + 1, k, v + 1 from t",
    ),
    "permute": (lambda d: d.map_batches(permuted), SAME),
    "sort": (lambda d: d.sort(["v", "id"]), SAME),
    "shuffle": (lambda d: d.random_shuffle(), SAME),
    "repartition": (lambda d: d.repartition(5), SAME),
    "top": (lambda d: d.sort("id").limit(9000), "select * from t order by id limit 9000"),
    "join": (joined, f"select id, k, v + k * 7 v from t where k < {KEYS - 5}"),
    "chosen": (among_chosen, "select * from t where k < 40"),
    "sum": (summed, f"select id // 2 id, id // 2 % {KEYS} k, sum(v)::bigint v from t group by all"),
    "groups": (
        lambda d: d.groupby("k").map_groups(ranked),
        "select id, k, v + count(*) over (partition by k) v from t",
    ),
    "union": (
        lambda d: d.map_batches(even).union(d.map_batches(odd)),
        "select id * 2 id, k, v from t union all select id * 2 + 1, k, v from t",
    ),
}
EXTRAS = {
    # Rows go to partitions by a drawn key, so a task that drew anew would lose or repeat some.
    "drawn": (lambda d: d.with_column("key", uuid()).repartition(3, keys="key").drop_columns("key"), SAME),
    "mix": (lambda d: d.filter(expr="k < 20").mix(d.filter(expr="k >= 20"), weights=[2, 3]), SAME),
}


@dataclass
class Case:
    steps: list
    trap_after: int
    """The fault strikes in a function that comes after this many steps,"""
    trap_call: int
    """at this call of it. If it has fewer calls, nothing is killed."""
    fault: str
    way_out: str
    block_bytes: int

    @staticmethod
    def of(seed):
        draw = random.Random(seed)
        steps = draw.choices(list(STEPS), k=draw.randint(1, 4))
        fault = draw.choices(["worker", "node", "node at the consumer", "driver"], [4, 3, 1.5, 1.5])[0]
        ways = {
            "driver": ["resume", "resume", "overwrite"],
            "node at the consumer": ["iterate", "split", "materialize"],
        }
        way_out = draw.choice(ways.get(fault, ["iterate", "split", "materialize", "overwrite", "resume"]))
        after, call, size = draw.randint(0, len(steps)), draw.randint(0, 3), draw.choice([120_000, 10**6])
        if draw.random() < 0.2:
            steps.insert(place := draw.randint(0, len(steps)), draw.choice(list(EXTRAS)))
            after += place <= after
        return Case(steps, after, call, fault, way_out, size)


@dataclass
class Trap:
    """Passes each batch on in parts, and strikes between two of them."""

    folder: str
    call: int

    def __call__(self, batch):
        rows = len(batch["id"])
        yield padded(*(batch[name][: rows * 3 // 4] for name in COLUMNS))
        if self._take_number() == self.call:
            self._strike(json.loads(Path(self.folder, "victims").read_text()))
        yield padded(*(batch[name][rows * 3 // 4 :] for name in COLUMNS))

    def _take_number(self):
        for number in range(self.call + 1):
            with contextlib.suppress(FileExistsError):
                Path(self.folder, f"call{number}").touch(exist_ok=False)
                return number
        return None

    def _strike(self, victims):
        if victims:
            Path(self.folder, "struck").touch()
            for pid in victims.get(obsray.get_runtime_context().get_node_id(), []):
                os.kill(pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def dataset_of(case, source, folder):
    dataset = data.read_parquet(source, override_num_blocks=FILES)
    dataset.context.target_max_block_size, dataset.context.target_min_block_size = case.block_bytes, 100_000
    dataset.context.enable_progress_bars = False
    for position in range(len(case.steps) + 1):
        if position == case.trap_after:
            dataset = dataset.map_batches(Trap(str(folder), case.trap_call))
        if position < len(case.steps):
            dataset = (STEPS | EXTRAS)[case.steps[position]][0](dataset)
    return dataset


def write(case, source, folder):
    dataset_of(case, source, folder).write_parquet(
        folder / "out", mode="overwrite", resume=case.way_out == "resume"
    )


def rows_of(tables):
    tables = [table.select(COLUMNS) for table in tables if len(table)]
    return sorted(zip(*(pa.concat_tables(tables)[name].to_pylist() for name in COLUMNS), strict=True))


class Harness:
    """A cluster with two nodes that can be killed, which serves one seed after another."""

    def __init__(self, cluster, folder):
        import duckdb
        import pyarrow.parquet as pq

        self._cluster, self._folder, self._nodes = cluster, folder, []
        self._sql = duckdb.connect(config={"threads": 1})
        self._source = folder / "source"
        self._source.mkdir()
        for number in range(FILES):
            ids = np.arange(ROWS_PER_FILE) + number * ROWS_PER_FILE
            pq.write_table(
                padded(ids, ids * 31 % KEYS, ids * 7919 % 1009), self._source / f"{number}.parquet"
            )
        cluster.add_node(num_cpus=0)
        obsray.init(cluster.address, log_to_driver=False)

    def _expected(self, steps):
        query = f"select id, k, v from '{self._source}/*.parquet'"
        for step in steps:
            query = f"with t as ({query}) {(STEPS | EXTRAS)[step][1]}"
        return sorted(self._sql.sql(query).fetchall())

    def _remove(self, node):
        self._cluster.remove_node(node, allow_graceful=False)
        self._nodes.remove(node)

    def run(self, seed):
        """Raises at a wrong answer. Returns how it went."""
        case, folder = Case.of(seed), self._folder / str(seed)
        folder.mkdir()
        while len(self._nodes) < 2:
            self._nodes.append(self._cluster.add_node(num_cpus=1))
        raylets = {node.node_id: [node.pid_of("raylet")] for node in self._nodes}
        victims = {"worker": {"": []}, "node": raylets}.get(case.fault, {})
        (folder / "victims").write_text(json.dumps(victims))
        try:
            found = self._consume(seed, case, folder)
        except Exception as error:
            cause = getattr(error, "cause", error)
            if not (
                "permute" in case.steps and isinstance(cause, ExecutionError) and "other rows" in str(cause)
            ):
                raise
            return f"{case.fault}: refused, as a function is not repeatable"
        finally:
            alive = {node["NodeID"] for node in obsray.nodes() if node["Alive"]}
            for node in [node for node in self._nodes if node.node_id not in alive]:
                self._remove(node)
        expected = self._expected(case.steps)
        assert found == expected, (
            f"seed {seed}, {case}: {len(found)} rows differ from DuckDB's {len(expected)}"
        )
        return f"{case.fault}: {'exact' if (folder / 'struck').exists() else 'exact, but the fault never struck'}"

    def _consume(self, seed, case, folder):
        def strike():
            if case.fault == "node at the consumer" and not (folder / "struck").exists():
                (folder / "struck").touch()
                self._remove(self._nodes[seed % 2])

        if case.way_out in ("overwrite", "resume"):
            return self._written(seed, case, folder)
        dataset = dataset_of(case, self._source, folder)
        if case.way_out == "materialize":
            dataset = dataset.materialize()
            strike()
        shards = dataset.streaming_split(2) if case.way_out == "split" else [dataset.iterator()]
        found = []
        try:
            for shard in shards:
                for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
                    strike()
                    found.append(table)
        finally:
            shards[0].close()
        return rows_of(found)

    def _written(self, seed, case, folder):
        import pyarrow.parquet as pq

        (folder / "out").mkdir()
        old = padded([-1], [-1], [-1])
        pq.write_table(old, folder / "out" / "old.parquet")
        if case.fault == "driver":
            command = [
                sys.executable,
                "-m",
                "tests.data.faults",
                "--driver",
                self._cluster.address,
                str(seed),
            ]
            with subprocess.Popen([*command, str(self._source), str(folder)]) as driver:
                (folder / "victims").write_text(
                    json.dumps({node.node_id: [driver.pid] for node in self._nodes})
                )
            assert driver.returncode in (0, -signal.SIGKILL)
            files = data.read_parquet(folder / "out").input_files()
            assert rows_of(map(pq.read_table, files)) in (rows_of([old]), self._expected(case.steps))
        write(case, self._source, folder)
        assert not list(folder.glob("out/_writing_*"))
        return rows_of(map(pq.read_table, folder.glob("out/*.parquet")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--driver", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.driver:
        address, seed, source, folder = options.driver
        obsray.init(address, log_to_driver=False)
        write(Case.of(int(seed)), Path(source), Path(folder))
        return
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OBSRAY_HOME"] = f"{folder}/home"
        # Arrow imports pandas where it can, which is half of what a new worker costs. No step uses it.
        Path(folder, "pandas.py").write_text("raise ImportError('kept out')")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        cluster = Cluster()
        try:
            harness = Harness(cluster, Path(folder))
            for seed in range(options.first, options.first + options.seeds):
                started = time.monotonic()
                try:
                    outcome = harness.run(seed)
                except Exception:
                    traceback.print_exc()
                    outcome = "FAILED"
                outcomes[outcome] += 1
                print(f"seed {seed}: {outcome} ({time.monotonic() - started:.1f} s)", flush=True)
        finally:
            cluster.shutdown()
            for outcome, count in sorted(outcomes.items()):
                print(f"{count:5} {outcome}")
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    # Under its own name, so that workers import its functions and both drivers have the same plan.
    from tests.data import faults

    faults.main()
