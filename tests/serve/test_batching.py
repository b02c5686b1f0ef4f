import asyncio

import pytest

from obsray import serve
from obsray.serve.exceptions import RayServeException


def together(*calls):
    async def run():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def test_full_batches_leave_at_once_and_each_instance_has_its_own():
    class Adder:
        def __init__(self, extra):
            self.extra = extra

        @serve.batch(max_batch_size=3, batch_wait_timeout_s=1000)
        async def add(self, values, *, others):
            return [(a + b + self.extra, len(values)) for a, b in zip(values, others, strict=True)]

    adders = [Adder(100), Adder(200)] * 3
    results = together(*(adder.add(n, others=10) for n, adder in enumerate(adders)))
    assert results == [(110, 3), (211, 3), (112, 3), (213, 3), (114, 3), (215, 3)]


def test_a_short_batch_leaves_after_the_wait_and_limits_can_be_changed():
    @serve.batch(max_batch_size=4, batch_wait_timeout_s=1)
    async def sizes(items):
        return [len(items)] * len(items)

    assert together(*map(sizes, range(6))) == [4, 4, 4, 4, 2, 2]
    sizes.set_max_batch_size(5)
    assert together(*map(sizes, range(6))) == [5, 5, 5, 5, 5, 1]


def test_calls_that_are_made_together_share_a_batch_even_with_no_wait():
    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0)
    async def sizes(items):
        return [len(items)] * len(items)

    assert together(*map(sizes, range(3))) == [3, 3, 3]


def test_an_error_that_is_no_exception_reaches_every_caller():
    class Abort(BaseException):
        pass

    @serve.batch(max_batch_size=2)
    async def aborts(items):
        raise Abort

    assert [type(each) for each in together(aborts(1), aborts(2))] == [Abort, Abort]


def test_batch_size_fn_weighs_items():
    @serve.batch(max_batch_size=10, batch_size_fn=sum)
    async def weigh(items):
        return [sum(items)] * len(items)

    *weights, too_heavy = together(*map(weigh, [4, 5, 3, 7, 11]))
    assert weights == [9, 9, 10, 10] and "max_batch_size" in str(too_heavy)


def test_a_failure_reaches_its_whole_batch_and_no_other():
    @serve.batch(max_batch_size=2)
    async def picky(items):
        if "raise" in items:
            raise KeyError("bad")
        return items[:1] if "short" in items else items

    results = together(*map(picky, ["raise", "a", "short", "b", "c", "d"]))
    assert list(map(type, results)) == [KeyError, KeyError, RayServeException, RayServeException, str, str]
    assert "one result for each of its 2 inputs, not 1" in str(results[2])


def test_a_cancelled_caller_leaves_the_queue_and_does_not_end_a_running_batch():
    async def scenario():
        seen, began, proceed = [], asyncio.Event(), asyncio.Event()

        @serve.batch(max_batch_size=2)
        async def slow(items):
            seen.append(items)
            began.set()
            await proceed.wait()
            return items

        calls = [asyncio.create_task(slow(n)) for n in range(4)]
        await began.wait()
        calls[0].cancel()
        calls[2].cancel()
        await asyncio.wait([calls[0], calls[2]])
        proceed.set()
        return await calls[1], await calls[3], seen

    assert asyncio.run(scenario()) == (1, 3, [[0, 1], [3]])


def test_a_batched_generator_streams_to_each_caller_until_its_own_end():
    @serve.batch(max_batch_size=2)
    async def count(limits):
        for n in range(max(limits)):
            yield [n if n < limit else StopIteration for limit in limits]

    async def collect(limit):
        return [n async for n in count(limit)]

    assert together(collect(1), collect(3)) == [[0], [0, 1, 2]]


@pytest.mark.parametrize(
    "options", [{"max_batch_size": 0}, {"max_batch_size": 1.5}, {"batch_wait_timeout_s": -1}]
)
def test_bad_limits_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        serve.batch(**options)


def test_a_plain_function_cannot_be_batched():
    with pytest.raises(TypeError, match="async def"):
        serve.batch(lambda items: items)
