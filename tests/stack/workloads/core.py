"""A little of everything that the runtime's own dashboards show."""

import logging
import os

from opentelemetry import metrics

import obsray
from obsray.util.metrics import Counter, Gauge, Histogram
from obsray.util.placement_group import placement_group, remove_placement_group


def run(cluster):
    @obsray.remote
    def work(number):
        print("working on", number)
        logging.getLogger("work").warning("nearly done")
        Counter("rows", "Rows read.", ("job",)).inc(10, {"job": "nightly"})
        Gauge("loss", "The latest loss.").set(0.5)
        Histogram("batch_size", "Rows in a batch.", [1, 10]).observe(number)
        meter = metrics.get_meter("work")
        meter.create_histogram("db.query.duration", "s", "Queries.").record(0.1, {"db.system": "sqlite"})
        meter.create_counter("total.read", "By", "Bytes read.").add(5)
        meter.create_gauge("cache.fill", "1", "How full the cache is.").set(0.5)

    @obsray.remote(max_retries=1, retry_exceptions=True)
    def fail():
        raise ValueError("no such shard")

    @obsray.remote(resources={"far": 1}, num_cpus=0)
    def large():
        return bytes(1 << 20)

    @obsray.remote(max_restarts=1, max_task_retries=0)
    class Fragile:
        def pid(self):
            print("still here")
            return os.getpid()

        def crash(self):
            os._exit(3)

    node = cluster.add_node(num_cpus=0, resources={"far": 1})
    infeasible = work.options(resources={"absent": 1}).remote(0)
    group = placement_group([{"CPU": 1}])
    actor = Fragile.remote()
    obsray.get([group.ready(), actor.pid.remote(), *(work.remote(number) for number in range(5))])
    obsray.wait([fail.remote(), actor.crash.remote()], num_returns=2)
    kept = large.remote()
    assert len(obsray.get(kept)) == 1 << 20
    yield
    obsray.cancel(infeasible)
    obsray.kill(actor)
    remove_placement_group(group)
    cluster.remove_node(node)
