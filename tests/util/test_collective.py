"""Collectives among actors, by gloo and in a graph."""

import numpy as np
import pytest

import obsray
from obsray.dag import InputNode, MultiOutputNode
from obsray.experimental import collective as in_graphs
from obsray.experimental.util.types import ReduceOp as GraphOp
from tests.support.programs import require_module

require_module("torch")


@obsray.remote
class Member:
    def join(self, rank):
        obsray.util.collective.init_collective_group(2, rank, "gloo")
        return self.total("default")

    def total(self, group):
        collective = obsray.util.collective
        collective.allreduce(value := np.array([collective.get_rank(group) + 1.0]), group)
        return value[0], collective.get_collective_group_size(group)

    def leave(self):
        obsray.util.collective.destroy_collective_group()
        return obsray.util.collective.get_rank()

    def everything(self):
        import torch

        from obsray.util import collective
        from obsray.util.collective.types import ReduceOp

        rank, found = collective.get_rank(), {}
        grid = found["strided"] = np.full((2, 2), rank + 2)
        collective.allreduce(grid[:, 0], op=ReduceOp.PRODUCT)
        collective.reduce(found.setdefault("reduce", torch.tensor([rank + 1])), 1)
        collective.broadcast(found.setdefault("broadcast", np.array([rank + 5])), 1)
        collective.allgather(list(found.setdefault("gather", np.zeros((2, 1)))), np.array([rank + 1.0]))
        parts = [torch.tensor([rank + 1.0]), torch.tensor([10.0 * rank])]
        collective.reducescatter(found.setdefault("scatter", torch.zeros(1)), parts, op=ReduceOp.MAX)
        (collective.recv if rank else collective.send)(
            found.setdefault("sent", np.array([7 - rank])), 1 - rank
        )
        collective.barrier()
        for mistake, says in (
            (lambda: collective.allreduce(np.frombuffer(bytes(8))), "read-only"),
            (lambda: collective.send(grid, rank), "itself"),
            (lambda: collective.broadcast(grid, 2), "from 0 to 1"),
            (lambda: collective.barrier("absent"), "not in the collective group 'absent'"),
        ):
            with pytest.raises((ValueError, RuntimeError), match=says):
                mistake()
        return {name: value.reshape(-1).tolist() for name, value in found.items()}

    def tensor(self, value):
        import torch

        return torch.tensor([value, 2.0 * value])

    def listed(self, tensor):
        return tensor.tolist()


@pytest.fixture(scope="module")
def members(runtime):
    return [Member.remote(), Member.remote()]


def test_every_operation_and_a_name_that_is_used_again(members):
    assert obsray.get([member.join.remote(rank) for rank, member in enumerate(members)]) == [(3, 2)] * 2
    assert obsray.get([member.everything.remote() for member in members]) == [
        {
            "strided": [6, 2, 6, 2],
            "reduce": [1],
            "broadcast": [6],
            "gather": [1, 2],
            "scatter": [2],
            "sent": [7],
        },
        {
            "strided": [6, 3, 6, 3],
            "reduce": [3],
            "broadcast": [6],
            "gather": [1, 2],
            "scatter": [10],
            "sent": [7],
        },
    ]
    assert obsray.get([member.leave.remote() for member in members]) == [-1, -1]
    assert obsray.get([member.join.remote(1 - rank) for rank, member in enumerate(members)]) == [(3, 2)] * 2


def test_a_group_that_is_declared_from_outside(members):
    def declare(_):
        obsray.util.collective.create_collective_group(members, 2, [1, 0], "gloo", "declared")

    obsray.get(members[0].__ray_call__.remote(declare))
    assert obsray.get([member.total.remote("declared") for member in members]) == [(3, 2)] * 2


def test_collectives_in_a_graph(members):
    def results(bind):
        with InputNode() as given:
            nodes = bind([member.tensor.bind(given[rank]) for rank, member in enumerate(members)])
        graph = MultiOutputNode(
            [member.listed.bind(node) for member, node in zip(members, nodes, strict=True)]
        )
        return obsray.get(graph.experimental_compile().execute(1.0, 3.0))

    assert results(in_graphs.allreduce.bind) == [[4, 8]] * 2
    assert results(lambda nodes: in_graphs.allreduce.bind(nodes, GraphOp.AVG)) == [[2, 4]] * 2
    assert results(in_graphs.allgather.bind) == [[1, 2, 3, 6]] * 2
    assert results(in_graphs.reducescatter.bind) == [[4], [8]]
