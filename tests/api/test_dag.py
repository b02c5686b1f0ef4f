"""Graphs of calls."""

import asyncio
import types
from collections import OrderedDict, defaultdict

import pytest

import obsray
from obsray.dag import InputNode, MultiOutputNode
from tests.support.runtime import events_of

pytestmark = pytest.mark.usefixtures("runtime")


@obsray.remote
def add(left, right=0):
    return left + right


@obsray.remote
class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount):
        self.count += amount
        return self.count

    @obsray.method(num_returns=2)
    def around(self, value):
        return value - 1, value + 1


def test_a_node_that_is_used_twice_runs_once_and_nested_nodes_become_references():
    shared = add.options(name="shared").bind(1, 2)
    pair = obsray.remote(lambda refs: (refs["a"][0] == refs["b"], obsray.get(refs["b"])))
    assert obsray.get(pair.bind({"a": [shared], "b": shared}).execute()) == (True, 3)
    assert events_of(ref := shared.execute())[0].label == "shared" and obsray.get(ref) == 3


def test_a_long_chain_needs_no_deep_stack():
    node = add.bind(0)
    for _ in range(1200):
        node = add.bind(node, 1)
    assert obsray.get(node.execute()) == 1200


def test_each_execution_starts_its_own_actors_and_makes_their_calls_in_order():
    counter = Counter.options(num_cpus=0).bind(add.bind(4, 6))
    counter.add.bind(2)
    last = counter.add.options(name="last").bind(3)
    counter.add.bind(100)
    assert obsray.get([last.execute(), last.execute()]) == [15, 15]


def test_the_input_by_position_key_and_attribute():
    with InputNode() as given:
        whole, by_position, by_name = (
            add.bind(given),
            add.bind(given[0], given[1]),
            add.bind(given["a"], given.b),
        )
    assert obsray.get([whole.execute(1), whole.execute(obsray.put(2)), by_position.execute(1, 2)]) == [
        1,
        2,
        3,
    ]
    assert obsray.get(by_name.execute(a=1, b=2)) == 3
    assert obsray.get(add.bind(given["a"]).execute({"a": 5})) == 5
    assert obsray.get(add.bind(given.b).execute(types.SimpleNamespace(b=6))) == 6
    with pytest.raises(ValueError, match="its input 1, which `execute` was not given"):
        by_position.experimental_compile().execute(1)


def test_a_number_indexes_the_only_argument_unless_the_graph_is_compiled():
    first = obsray.remote(lambda value: value).bind(InputNode()[0])
    assert obsray.get([first.execute([5, 6]), first.experimental_compile().execute([5, 6])]) == [5, [5, 6]]


def test_containers_keep_their_kind_and_may_hold_themselves():
    node, circle, shared = add.bind(1), [], [2]
    circle.append(circle)

    @obsray.remote
    def look(ordered, default, circle, pair):
        values = obsray.get([ordered["a"], default["b"]])
        return values, type(ordered).__name__, default["absent"], circle[0] is circle, pair[0] is pair[1]

    graph = look.bind(OrderedDict(a=node), defaultdict(list, b=node), circle, [shared, shared])
    assert obsray.get(graph.execute()) == ([1, 1], "OrderedDict", [], True, True)


def test_a_compiled_graph_gives_the_same_results():
    first, second = Counter.remote(), Counter.remote()
    with InputNode() as given:
        below, above = first.around.bind(first.add.bind(given))
        graph = MultiOutputNode([second.add.bind(above).with_tensor_transport(), below])
    assert obsray.get(graph.execute(1)) == [2, 0]
    compiled = graph.experimental_compile(enable_asyncio=True, _max_inflight_executions=5)
    assert [obsray.get(refs) for refs in [compiled.execute(1), compiled.execute(1)]] == [[5, 1], [9, 2]]

    async def once():
        return await asyncio.gather(*await compiled.execute_async(1))

    assert asyncio.run(once()) == [14, 3]
    with pytest.raises(TypeError, match="unsupported operand"):
        obsray.get(compiled.execute("one"))
    compiled.teardown(kill_actors=True)
    with pytest.raises(RuntimeError, match="torn down"):
        compiled.execute(1)
    with pytest.raises(obsray.exceptions.ActorDiedError):
        obsray.get(first.add.remote(1))


def test_a_graph_can_be_sent_to_a_task_and_grown_there():
    @obsray.remote
    def run(graph):
        return obsray.get(graph.execute(3))

    @obsray.remote
    def grow(left, right):
        return add.bind(left, right)

    counter, live = Counter.bind(obsray.put(10)), Counter.remote()
    with InputNode() as given:
        first = counter.add.bind(given)
        second = counter.add.bind(live.add.bind(given))
    assert obsray.get(run.remote(second)) == 16
    assert obsray.get(run.remote(second.experimental_compile())) == 19
    # The two halves arrive apart, and still share their input and their actor.
    assert obsray.get(obsray.get(grow.remote(first, second)).execute(1)) == 11 + 18
    chain = given
    for _ in range(2000):
        chain = add.bind(chain, 1)
    chain, depth = obsray.get(obsray.put(chain)), 0
    while chain.get_args():
        chain, depth = chain.get_args()[0], depth + 1
    assert depth == 2000


def test_mistakes_are_named():
    for mistake, says in (
        (lambda: add.bind(), "missing a required argument"),
        (lambda: Counter.bind().absent, "no method 'absent'"),
        (lambda: add.bind(InputNode(), InputNode()).execute(1), "only one InputNode"),
        (
            lambda: add.bind(types.SimpleNamespace(node=add.bind(1))).execute(),
            "inside a list, tuple, set or dict",
        ),
        (lambda: add.bind(1).experimental_compile(speed=2), "'speed'"),
        (lambda: add.bind(1).with_tensor_transport("nccl"), "transport='nccl'"),
    ):
        with pytest.raises((TypeError, ValueError, AttributeError), match=says):
            mistake()
