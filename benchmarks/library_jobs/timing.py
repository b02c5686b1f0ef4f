"""What the jobs share. Each is a program for Ray, and knows nothing of obsray."""

import json
import time

import ray


def run(job):
    """Start a cluster, run the job, and print its answer with its time."""
    ray.init(num_cpus=2, include_dashboard=False)
    began = time.perf_counter()
    answer = job()
    seconds = time.perf_counter() - began
    print(
        "\nANSWER",
        json.dumps({"answer": answer, "seconds": seconds, "engine": ray.init.__module__}),
        flush=True,
    )
