"""`why` is true for work far back in a line, whose event names no holder."""

import obsray
from tests.support.programs import run_cli
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until


def test_the_holders_come_from_the_history(tmp_path):
    obsray.init(num_cpus=1)
    gates = [Gate(tmp_path, name) for name in ("first", "second")]
    hold = obsray.remote(lambda gate: gate.wait())
    refs = [hold.options(name="earlier").remote(gates[0])]
    gates[0].reached()
    refs += [hold.options(name="current", memory=1000 + size).remote(gates[1]) for size in range(12)]
    wait_until(
        lambda: (
            len({event.entity_id for event in events("queue.waiting") if event.reason == "RESOURCES_BUSY"})
            == 12
        )
    )
    gates[0].open()
    gates[1].reached()
    answer = " ".join(run_cli("why", refs[-1].task_id().hex()).stdout.split())
    assert "The only node is busy. The resources are held by task current" in answer
    assert "Earlier work waits for the same resources" in answer
    gates[1].open()
    obsray.get(refs)
