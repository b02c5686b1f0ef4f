"""The same story on every provider: from no workers up to the limit, and back by draining."""

from obsray.events import open_history
from tests.support.waiting import wait_until

PROGRAM = """
import time
import obsray

@obsray.remote(max_retries=0)
def meet(gate):
    node = obsray.get_runtime_context().get_node_id()
    while obsray.get(gate.arrive.remote(node)) < 2:
        time.sleep(0.05)
    return node

@obsray.remote(num_cpus=0)
class Gate:
    def __init__(self):
        self.nodes = set()
    def arrive(self, node):
        self.nodes.add(node)
        return len(self.nodes)

obsray.init()
gate = Gate.options(label_selector={"obsray.io/node-type": "head"}).remote()
print("nodes used:", len(set(obsray.get([meet.remote(gate) for _ in range(12)]))))
"""


def events(history, name):
    return list(open_history(history).events(name=name))


def workers(history):
    return [node for node in open_history(history).records("node") if not node.attributes["head"]]


def check_it_went_up_and_back_down(history):
    wait_until(lambda: {node.state for node in workers(history)} == {"DEAD"}, 90)
    assert [node.reason for node in workers(history)] == ["DRAINED", "DRAINED"]
    assert open_history(history).count("task", where={"label": "meet"}) == {("FINISHED",): 12}
    assert events(history, "task.failed") == events(history, "autoscaler.node_lost") == []
    launches = events(history, "autoscaler.scaled_up")
    assert sum(event.attributes["count"] for event in launches) == 2
    assert {demand["label"] for event in launches for demand in event.attributes["demand"]} == {"meet"}
    assert {event.caused_by for event in events(history, "autoscaler.node_joined")} == {
        e.id for e in launches
    }
    assert [event.reason for event in events(history, "autoscaler.scaled_down")] == ["IDLE", "IDLE"]
