"""Three nodes, each with a network and a home of its own. `test_separate_hosts` runs this in new namespaces."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import obsray
from obsray.base import layout
from tests.support.programs import cli_json, run_cli
from tests.support.runtime import Gate
from tests.support.waiting import wait_until

HEAD = "10.77.0.1"
CUT = "add table inet cut; add chain inet cut {0} {{ type filter hook {0} priority 0; }}; add rule inet cut {0} {1}"


def run(line, *more, **options):
    subprocess.run([*line.split(), *map(str, more)], check=True, stdout=subprocess.DEVNULL, **options)


def start_host(name, address, folder):
    run(f"ip netns add {name}")
    run(f"ip link add to-{name} type veth peer name eth0 netns {name}")
    run(f"ip link set to-{name} master switch up")
    for line in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        run(f"ip -n {name} {line}")
    run(
        f"nsenter --net=/run/netns/{name} {sys.executable} -m obsray start --address {HEAD}:6379 --host {address}",
        "--num-cpus", 2, "--labels", json.dumps({"host": name}), "--object-store-memory", "200MB",
        env=os.environ | {"OBSRAY_HOME": str(folder / name)},
    )  # fmt: skip


def node_of(name):
    return next(node for node in obsray.nodes() if node["Labels"].get("host") == name)


@obsray.remote(max_retries=-1)
def block(number, gate=None):
    if gate:
        gate.wait()
    return np.full(200_000, number)


def preferring(name):
    strategy = obsray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_of(name)["NodeID"], True)
    return block.options(scheduling_strategy=strategy)


def through(fault, name, folder):
    """Stored results and running tasks are on the node when it is lost."""
    node_id, gate = node_of(name)["NodeID"], Gate(folder / name)
    stored = [preferring(name).remote(number) for number in range(4)]
    obsray.wait(stored, num_returns=4, fetch_local=False)
    running = [preferring(name).remote(number, gate) for number in (4, 5)]
    wait_until(lambda: len(gate.arrivals()) == 2)
    fault()
    wait_until(lambda: not node_of(name)["Alive"])
    gate.open()
    total = obsray.remote(lambda *blocks: int(sum(each.sum() for each in blocks))).remote(*stored, *running)
    assert obsray.get(total, timeout=90) == 15 * 200_000
    return node_id


def info_of(folder):
    return layout.read_json(next(folder.glob(".private/*/nodes/*/node.json")), layout.NodeInfo)


def main(folder):
    run("mount -t tmpfs run /run")
    for line in ("link set lo up", "link add switch type bridge", f"addr add {HEAD}/24 dev switch"):
        run(f"ip {line}")
    run("ip link set switch up")
    started = run_cli("start", "--head", "--host", HEAD, "--num-cpus", 2, "--object-store-memory", "200MB")
    assert "without TLS" in started.stderr
    start_host("cut", "10.77.0.2", folder)
    start_host("killed", "10.77.0.3", folder)
    obsray.init(f"{HEAD}:6379")

    def partition():
        for hook, way in (("input", "iif"), ("output", "oif")):
            run("nsenter --net=/run/netns/cut nft", CUT.format(hook, f"{way} eth0 drop"))

    def kill():
        for process in sorted(
            info_of(folder / "killed").processes, key=lambda each: each.role != "supervisor"
        ):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    cut_off = info_of(folder / "cut")
    through(partition, "cut", folder)
    run("nsenter --net=/run/netns/cut nft flush ruleset")
    wait_until(lambda: not cut_off.is_running(), 90)
    assert not node_of("cut")["Alive"]
    killed = through(kill, "killed", folder)
    obsray.shutdown()
    run_cli("stop")

    (report,) = cli_json("audit", check=False)
    assert report["written"] == report["stored"] + report["pending"] + report["lost"], report
    assert {writer["node_id"] for writer in report["unsealed_writers"]} == {killed}, report
    assert any(gap["node_id"] == killed for gap in cli_json("events", "--name", "telemetry.gap"))
    assert not [task for task in cli_json("list", "tasks") if task["state"] in ("PENDING", "RUNNING")]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
