"""A flow whose tasks are mapped, depend on each other, and retry."""

import timing
from prefect import flow, task
from prefect.runtime import task_run
from prefect.testing.utilities import prefect_test_harness
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options


@task
def square(number):
    return number * number


@task(retries=1)
def total(squares):
    if task_run.run_count == 1:
        raise ValueError("the first run fails")
    return sum(squares)


@flow(task_runner=RayTaskRunner())
def sum_of_squares(count):
    with remote_options(num_cpus=1):
        squares = square.map(range(count))
    return total.submit(squares).result()


# One server for the driver and the workers. Without it, each process starts its own.
with prefect_test_harness(server_startup_timeout=200):
    timing.run(lambda: sum_of_squares(4))
