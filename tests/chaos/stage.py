"""Three nodes and a collector, and the faults that can be made in them."""

import contextlib
import os
import random
import signal
import threading
import time
from pathlib import Path

import psutil

from obsray.cluster_utils import Cluster
from obsray.runtime.node import launch
from obsray.wire.gcs_client import GcsClient, GcsRefused
from obsray.wire.messages.control import DrainNode
from tests.chaos import invariants, other_drivers, workloads
from tests.support.otlp import Receiver
from tests.support.waiting import wait_until

NODE_TIMEOUT = 4
_FAULTS_A_RUN = 8
NODE = {"num_cpus": 2, "object_store_memory": 24 << 20}


class Stage:
    """Every process that a fault touches is a descendant of this one."""

    kinds = workloads.KINDS
    remote_driver = other_drivers.OtherDriver
    rest = 0.1
    """The seconds between two rounds of a workload."""
    absences = ()

    def __init__(self, rng: random.Random, home: Path):
        self.rng = rng
        self.log = []
        self.spared = 1
        """How many nodes, the head first, are never killed or drained."""
        self.spared_workers = set()
        self.collector = Receiver().start()
        self.home = home
        self._lasting = []
        self._began = time.monotonic()
        os.environ.update(self.collector.env(), OBSRAY_NODE_TIMEOUT=f"{NODE_TIMEOUT}s")
        self.start_nodes()

    def start_nodes(self):
        self.cluster = Cluster(initialize_head=True, head_node_args={**NODE, "dashboard_port": 0})
        self.nodes = [self.cluster.head_node, *(self.cluster.add_node(**NODE) for _ in range(2))]
        self.cluster.connect()

    def access(self):
        """The cluster's address and token."""
        return self.cluster.address, self.nodes[0].folder.token()

    def gcs(self):
        return GcsClient(*self.access(), 60)

    def plan(self):
        return self.rng.choices(list(FAULTS), list(FAULTS.values()), k=_FAULTS_A_RUN)

    def shut_down(self):
        self.cluster.shutdown()
        self.collector.stop()

    def verdict(self):
        yield from invariants.of_the_machine(self.home)
        disk_was_full = any(name == "fill_disk" for _, name, _ in self.log)
        yield from invariants.of_the_history(self.collector, disk_was_full)

    def make(self, fault):
        self.replace_lost_nodes()
        at = time.monotonic() - self._began
        if (what := fault(self)) is not None:
            self.log.append((at, fault.__name__, what))

    def calm(self):
        """Wait for every fault to be over."""
        while self._lasting:
            self._lasting.pop().join()
        self.replace_lost_nodes()

    def replace_lost_nodes(self):
        for index, node in enumerate(self.nodes[1:], 1):
            if not node.info.is_running():
                self.cluster.remove_node(node)
                self.nodes[index] = self.cluster.add_node(**NODE)

    def infos(self):
        return [node.folder.node_info(node.node_id) for node in self.nodes]

    def daemons(self, *roles):
        """Each node's, as a role and a process."""
        found = []
        for info in self.infos():
            for each in info.processes if info else ():
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(each.pid)
                    if (not roles or each.role in roles) and psutil.Process() in process.parents():
                        found.append((each.role, process))
        return found

    def workers(self):
        found = []
        for _, server in self.daemons("fork-server"):
            with contextlib.suppress(psutil.Error):
                found += [
                    ("worker", child) for child in server.children() if child.pid not in self.spared_workers
                ]
        return found

    def _pick(self, choices):
        """Draws one number however many there are to pick from, so that the rest of the seed's plan stands."""
        draw = self.rng.random()
        return choices[int(draw * len(choices))] if choices else (None, None)

    def _kill(self, choices):
        role, process = self._pick(choices)
        return _signal(process, signal.SIGKILL) and f"{role} {process.pid}"

    def _after(self, seconds, action):
        self._lasting.append(timer := threading.Timer(seconds, action))
        timer.start()

    def _other_node(self):
        return self.rng.choice(self.nodes[self.spared :])

    def _raylet_of(self, node):
        for _, raylet in self.daemons("raylet"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if raylet.ppid() == node.info.supervisor_pid:
                    return raylet
        return None

    def kill_workers(self):
        return ", ".join(filter(None, (self._kill(self.workers()) for _ in range(3))))

    def kill_raylet(self):
        node = self._other_node()
        if _signal(self._raylet_of(node), signal.SIGKILL):
            self._after(0, lambda: launch.wait_for_node(node.info, 120))
            return node.node_id

    def kill_head_raylet(self):
        """Only for a stage whose driver is not on the head."""
        head = next(info for info in self.infos() if info and info.node_id == info.head.node_id)
        pids = {each.pid for each in head.processes}
        return self._kill(
            [(role, process) for role, process in self.daemons("raylet") if process.pid in pids]
        )

    def kill_gcs(self):
        return self._kill(self.daemons("gcs"))

    def kill_aggregator(self):
        return self._kill(self.daemons("aggregator"))

    def kill_relay(self):
        return self._kill(self.daemons("relay"))

    def kill_collector(self):
        seconds = self.rng.uniform(0.3, 1.5)
        if any(timer.is_alive() and timer.function == self.collector.start for timer in self._lasting):
            return None
        self.collector.stop()
        self._after(seconds, self.collector.start)
        return f"for {seconds:.1f} s"

    def pause_process(self):
        seconds = self.rng.uniform(0.2, 1.5)
        choices = self.workers() if self.rng.random() < 0.3 else self.daemons()
        role, process = self._pick(choices)
        if _signal(process, signal.SIGSTOP):
            self._after(seconds, lambda: _signal(process, signal.SIGCONT))
            return f"{role} {process.pid} for {seconds:.1f} s"

    def silence_node(self):
        """Its raylet is paused until the node has been declared dead. Its workers run on meanwhile."""
        node = self._other_node()
        raylet = self._raylet_of(node)
        if _signal(raylet, signal.SIGSTOP):
            self._after(NODE_TIMEOUT + 1, lambda: _signal(raylet, signal.SIGCONT))
            return node.node_id

    def drain_node(self):
        node, deadline = self._other_node(), self.rng.choice([0.1, 2])
        with self.gcs() as gcs, contextlib.suppress(GcsRefused):  # It is dead already.
            gcs.call(DrainNode(node.node_id, "chaos", deadline))
            self._after(0, lambda: launch.wait_for_node(node.info, 120))
            return f"{node.node_id} within {deadline} s"

    def fill_disk(self):
        """Only a home that is a small file system of its own is filled. No node can start meanwhile."""
        seconds, filler = self.rng.uniform(0.5, 1.5), self.home / "filler"
        if not self.home.is_mount():
            return None
        end = time.monotonic() + seconds
        with open(filler, "wb", buffering=0) as file:
            while time.monotonic() < end:
                with contextlib.suppress(OSError):
                    while file.write(bytes(1 << 20)):
                        pass
                time.sleep(0.02)
        filler.unlink()
        return f"for {seconds:.1f} s"

    def wait_for_daemons(self):
        wanted = {"gcs": 1, "aggregator": 1, "relay": 2, "raylet": 3}
        wait_until(
            lambda: (
                self.replace_lost_nodes() or all(len(self.daemons(role)) == n for role, n in wanted.items())
            ),
            what="every daemon to run again",
        )


def _signal(process, number):
    """True if it was sent. psutil makes sure that the id has not passed to another process."""
    if process is not None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            return True
    return None


FAULTS = {
    Stage.kill_workers: 5,
    Stage.kill_raylet: 2,
    Stage.kill_gcs: 2,
    Stage.kill_aggregator: 1.5,
    Stage.kill_relay: 0.5,
    Stage.kill_collector: 1,
    Stage.pause_process: 3,
    Stage.silence_node: 0.5,
    Stage.drain_node: 2,
    Stage.fill_disk: 1,
}
"""Each with its weight."""
