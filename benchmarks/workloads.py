"""The programs that `benchmarks.core` times, the same on obsray and on Ray.

Each takes the engine, sets itself up, and returns a step: a function that does some work, checks its
result, and returns how many operations that was.
"""

BATCH = 1000
CALLERS = 4
FAN_OUT = 4


def _increment(ray):
    return ray.remote(lambda number: number + 1)


def _counter(ray):
    @ray.remote
    class Counter:
        def increment(self, number):
            return number + 1

    return Counter


def _one_at_a_time(ray, callee):
    def step():
        for number in range(100):
            assert ray.get(callee.remote(number)) == number + 1
        return 100

    return step


def _in_batches(ray, callee):
    def step():
        assert ray.get([callee.remote(number) for number in range(BATCH)])[-1] == BATCH
        return BATCH

    return step


def tasks_one_at_a_time(ray):
    return _one_at_a_time(ray, _increment(ray))


def tasks_in_batches(ray):
    return _in_batches(ray, _increment(ray))


def tasks_in_a_chain(ray):
    increment = _increment(ray)

    def step():
        ref = 0
        for _ in range(BATCH):
            ref = increment.remote(ref)
        assert ray.get(ref) == BATCH
        return BATCH

    return step


def tasks_nested(ray):
    increment = _increment(ray)

    @ray.remote
    def parent(count):
        return len(ray.get([increment.remote(number) for number in range(count)]))

    def step():
        return FAN_OUT + sum(ray.get([parent.remote(BATCH // FAN_OUT) for _ in range(FAN_OUT)]))

    return step


def _method_of_a_new(actor_class):
    handle = actor_class.remote()
    method = handle.increment
    method.handle = handle  # on Ray, a method does not keep its actor alive
    return method


def calls_one_at_a_time(ray):
    return _one_at_a_time(ray, _method_of_a_new(_counter(ray)))


def calls_in_batches(ray):
    return _in_batches(ray, _method_of_a_new(_counter(ray)))


def calls_of_an_async_actor(ray):
    @ray.remote
    class Counter:
        async def increment(self, number):
            return number + 1

    return _in_batches(ray, _method_of_a_new(Counter))


def calls_n_to_n(ray):
    @ray.remote
    class Caller:
        def call(self, servers, count):
            return len(ray.get([servers[n % len(servers)].increment.remote(n) for n in range(count)]))

    counter = _counter(ray)
    servers, callers = ([kind.remote() for _ in range(CALLERS)] for kind in (counter, Caller))
    return lambda: sum(ray.get([caller.call.remote(servers, BATCH) for caller in callers]))


def calls_with_an_array(ray):
    import numpy as np

    @ray.remote
    class Reader:
        def ends(self, array):
            return int(array[0] + array[-1])

    reader, array = Reader.remote(), np.ones((1 << 20) // 8, np.int64)

    def step():
        for number in range(50):
            array[0] = array[-1] = number
            assert ray.get(reader.ends.remote(array)) == 2 * number
        return 50

    return step


def small_put_and_get(ray):
    def step():
        for number in range(100):
            assert ray.get(ray.put({"number": number}))["number"] == number
        return 100

    return step


def actors_created(ray):
    counter = _counter(ray)

    def step():
        actors = [counter.remote() for _ in range(10)]
        assert ray.get([actor.increment.remote(0) for actor in actors]) == [1] * 10
        for actor in actors:
            ray.kill(actor)
        return 10

    return step


ALL = {
    workload.__name__: workload
    for workload in (
        tasks_one_at_a_time, tasks_in_batches, tasks_in_a_chain, tasks_nested, calls_one_at_a_time, calls_in_batches,
        calls_of_an_async_actor, calls_n_to_n, small_put_and_get, actors_created,
    )
}  # fmt: skip


def on_dask(client):
    """The steps of the task workloads that Dask's futures can express directly."""

    def increment(number):
        return number + 1

    def one_at_a_time():
        assert client.submit(increment, 0, pure=False).result() == 1
        return 1

    def in_batches():
        assert client.gather(client.map(increment, range(BATCH), pure=False))[-1] == BATCH
        return BATCH

    def in_a_chain():
        future = 0
        for _ in range(BATCH):
            future = client.submit(increment, future, pure=False)
        assert future.result() == BATCH
        return BATCH

    return {
        "tasks_one_at_a_time": one_at_a_time,
        "tasks_in_batches": in_batches,
        "tasks_in_a_chain": in_a_chain,
    }
