"""The job that `obsray demo` runs: counting primes on two nodes, while things go wrong."""

import os
import signal
import sys

import obsray
from obsray.api.cluster_utils import Cluster
from obsray.runtime.node import launch
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import DrainNode

_SHARD = 20_000


@obsray.remote(scheduling_strategy="SPREAD")
def count_primes(shard: int) -> int:
    if shard == 2 and obsray.get_runtime_context().get_attempt_number() == 0:
        print("shard 2: about to run out of luck", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)
    numbers = range(max(2, shard * _SHARD), (shard + 1) * _SHARD)
    return sum(all(number % factor for factor in range(2, int(number**0.5) + 1)) for number in numbers)


class Tally:
    def total(self, *counts: int) -> int:
        if not obsray.get_runtime_context().was_current_actor_reconstructed:
            os._exit(3)
        return sum(counts)


def run() -> tuple[str, str]:
    """Returns the ids of the cluster and of the task that was retried."""
    cluster = Cluster()
    try:
        print("Starting a cluster of two nodes.", flush=True)
        head, other = cluster.add_node(num_cpus=2), cluster.add_node(num_cpus=2)
        obsray.init(cluster.address, log_to_driver=False)
        print(
            "Counting primes in four shards. One kills its worker, and the actor that adds them up exits once."
        )
        counts = [count_primes.remote(shard) for shard in range(4)]
        on_the_head = {"node:__internal_head__": 0.01}
        lasting = obsray.remote(max_restarts=1, max_task_retries=1, resources=on_the_head, num_cpus=0)
        tally = lasting(Tally).remote()
        primes = obsray.get(tally.total.remote(*counts))
        obsray.events.emit("demo.counted", primes=primes)
        print(f"There are {primes} primes below {4 * _SHARD}. Draining the second node.", flush=True)
        with GcsClient(head.address, head.folder.token() or "") as gcs:
            gcs.call(DrainNode(other.node_id, "the demo is done with it"))
        launch.wait_for_node(other.info)
        return head.info.head.cluster_id, counts[2].task_id().hex()
    finally:
        cluster.shutdown()
