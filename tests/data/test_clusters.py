"""Clusters with a small object store, or with nodes that are lost."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data

STORE = 32 << 20
ROWS = 10 * STORE // 512


def spilled_bytes():
    return sum(event.attributes["size"] for event in obsray.events.query(name="object.spilled"))


def widen(batch):
    return {"key": batch["id"] * 7919 % ROWS, "pad": pa.repeat(bytes(500), len(batch["id"]))}


def test_ten_times_the_store_streams_through_a_write_and_spills_through_a_sort(tmp_path):
    obsray.init(num_cpus=1, object_store_memory=STORE)
    wide = data.range(ROWS).map_batches(widen)
    # Other resources keep it from fusing, so that every block passes through the store.
    wide.map_batches(lambda batch: batch, num_cpus=0.5).write_parquet(tmp_path)
    assert sum(pq.read_metadata(path).num_rows for path in tmp_path.iterdir()) == ROWS
    assert spilled_bytes() == 0

    keys = [batch["key"].copy() for batch in wide.sort("key").iter_batches(batch_size=None)]
    assert np.array_equal(np.concatenate(keys), np.arange(ROWS))
    assert spilled_bytes() > 5 * STORE


class Widen:
    def __call__(self, batch):
        return {"id": batch["id"], "pad": np.zeros((len(batch["id"]), 30))}


@pytest.mark.parametrize("fn", [Widen(), Widen], ids=["tasks", "actors"])
def test_a_lost_node_changes_no_row(cluster, fn):
    cluster.add_node(num_cpus=0)
    doomed = cluster.add_node(num_cpus=2)
    obsray.init(address=cluster.address)
    dataset = data.range(40_000, override_num_blocks=8).map_batches(fn, concurrency=1).random_shuffle()
    seen = []
    for batch in dataset.iter_batches(batch_size=None):
        if not seen:
            cluster.remove_node(doomed, allow_graceful=False)
            cluster.add_node(num_cpus=2)
        seen += batch["id"].tolist()
    assert sorted(seen) == list(range(40_000))
