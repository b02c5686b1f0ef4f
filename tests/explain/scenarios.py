"""For each reason, something that really comes to it. All share one cluster, without meeting.

A scenario is a generator: it sets things going, yields, waits for what it needs, and yields its `Case`.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
from typing import Any, NamedTuple

import pytest

import obsray
from obsray.util.placement_group import placement_group
from obsray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import DrainNode
from tests.support.ports import free_ports
from tests.support.programs import start_script
from tests.support.waiting import wait_until

SCENARIOS = {}
HEAD_RESOURCES = {"scarce": 1, "head": 100}


class Case(NamedTuple):
    subject: Any
    reasons: list[str]
    """Of the chain, leaving out what is healthy. The last is the root cause."""
    words: list[str]


def scenario(function):
    SCENARIOS[function.__name__.upper().rstrip("_")] = function
    return function


class Stage:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.kept = cluster, folder, []

    def node(self, name, **options):
        return self.cluster.add_node(num_cpus=0, resources={name: 5}, **options)

    def drain(self, node, seconds):
        with GcsClient(node.address, node.folder.token()) as gcs:
            gcs.call(DrainNode(node.node_id, "spot reclaimed", seconds))

    def stalled_program(self, name):
        path = self.folder / name / name
        path.parent.mkdir()
        path.write_text("#!/bin/sh\nexec /bin/sleep 600\n")
        path.chmod(0o755)
        return path


def task(function, label, on="head", **options):
    options = {"num_cpus": 0, "max_retries": 0, "resources": {on: 1} if on else None, **options}
    return obsray.remote(function).options(name=label, **options)


def actor(name, on="head", **options):
    return obsray.remote(Sleeper).options(name=name, num_cpus=0, resources={on: 1}, **options)


def nothing(*arguments):
    return None


def forever():
    threading.Event().wait()


class Sleeper:
    def __init__(self, in_constructor=nothing):
        in_constructor()

    def call(self, function=nothing, *arguments):
        return function(*arguments)


def until_running(subject):
    wait_until(lambda: obsray.why(subject).state in ("RUNNING", "ALIVE"))


def until_failed(reference):
    with pytest.raises(obsray.exceptions.RayError):
        obsray.get(reference, timeout=120)


@scenario
def infeasible(stage):
    yield
    yield Case(task(nothing, "train", None, num_gpus=1).remote(), ["INFEASIBLE"], ["GPU: 1", "no GPU"])


@scenario
def resources_busy(stage):
    hogs = [obsray.remote(Sleeper).options(num_cpus=1).remote() for _ in range(2)]
    yield
    obsray.get([hog.call.remote() for hog in hogs])
    stage.kept += hogs
    waiting = task(nothing, "fold", None, num_cpus=1).remote()
    yield Case(waiting, ["RESOURCES_BUSY"], ["CPU: 1", "2 Sleeper actors (CPU: 2)"])


@scenario
def dependency(stage):
    first = task(forever, "download").remote()
    last = task(nothing, "report").remote(task(nothing, "clean").remote(first))
    yield
    until_running(first)
    yield Case(last, ["DEPENDENCY", "DEPENDENCY"], ["the result of clean", "the result of download"])


@scenario
def label(stage):
    yield
    waiting = task(nothing, "regional", label_selector={"zone": "mars"}).remote()
    yield Case(waiting, ["INFEASIBLE"], ["label zone", "label_selector"])


@scenario
def placement_group_(stage):
    group = placement_group([{"TPU": 8}], name="gang")
    yield
    strategy = PlacementGroupSchedulingStrategy(group)
    waiting = task(nothing, "member", "TPU", scheduling_strategy=strategy).remote()
    yield Case(waiting, ["PLACEMENT_GROUP", "INFEASIBLE"], ["gang", "no TPU"])


@scenario
def runtime_env(stage):
    path = str(stage.stalled_program("conda").parent)
    environment = {"conda": {"dependencies": ["stalls"]}, "env_vars": {"PATH": path}}
    waiting = task(nothing, "needs_conda", runtime_env=environment).remote()
    yield
    yield Case(waiting, ["RUNTIME_ENV"], ["runtime environment"])


@scenario
def worker_starting(stage):
    environment = {"py_executable": str(stage.stalled_program("python"))}
    waiting = task(nothing, "slow_start", runtime_env=environment).remote()
    yield
    yield Case(waiting, ["WORKER_STARTING"], ["a worker process to start"])


@scenario
def actor_not_ready(stage):
    stage.kept.append(loading := actor("loading").remote(forever))
    yield
    yield Case(loading.call.remote(), ["ACTOR_NOT_READY", "ACTOR_NOT_READY"], ["loading", "Sleeper.__init__"])


@scenario
def actor_busy(stage):
    stage.kept.append(busy := actor("busy").remote())
    stage.kept.append(first := busy.call.options(name="long_call").remote(forever))
    yield
    until_running(first)
    yield Case(busy.call.remote(), ["ACTOR_BUSY"], ["busy with long_call", "max_concurrency"])


@scenario
def object_store_full(stage):
    def hoard():
        return [obsray.put(bytes(50 << 20)) for _ in range(2)]

    node = stage.node("small", object_store_memory=80 << 20)
    # Opening a pipe that nobody reads stalls, as a slow disk does.
    (spilled := node.folder.node(node.node_id) / "spill").mkdir(exist_ok=True)
    os.mkfifo(spilled / "0")
    waiting = task(hoard, "hoard", "small").remote()
    yield
    yield Case(waiting, ["OBJECT_STORE_FULL"], ["object_store_memory"])


@scenario
def job_limit(stage):
    source = f"""
        import sys, obsray
        from obsray.job_config import JobConfig
        obsray.init("{stage.cluster.address}", job_config=JobConfig(max_resources={{"head": 1}}))
        options = {{"num_cpus": 0, "resources": {{"head": 1}}}}
        tenant = obsray.remote(type("Tenant", (), {{}})).options(**options).remote()
        obsray.get(tenant.__ray_ready__.remote())
        print(obsray.remote(lambda: 1).options(name="capped", **options).remote().task_id().hex())
        sys.stdin.read()
    """
    with start_script(source, stage.folder, stdin=-1) as driver:
        yield
        words = ["max_resources allows head: 1", "actor Tenant (head: 1)"]
        yield Case(driver.stdout.readline().strip(), ["JOB_LIMIT"], words)


@scenario
def deadlock(stage):
    def parent():
        obsray.get(task(nothing, "inner", "scarce").remote())

    waiting = task(parent, "outer", "scarce").remote()
    yield
    yield Case(waiting, ["DEADLOCK", "DEADLOCK"], ["needs scarce: 1, which outer"])


def parse():
    print("reading row 7")
    raise KeyError("price")


@scenario
def exception(stage):
    failed = task(parse, "parse", max_retries=1, retry_exceptions=True).remote()
    yield
    until_failed(failed)
    yield Case(failed, ["EXCEPTION"], ["KeyError: 'price'", "reading row 7", "in parse", "Attempts"])


@scenario
def dependency_failed(stage):
    failed = task(nothing, "total").remote(task(parse, "parse_once").remote())
    yield
    until_failed(failed)
    yield Case(failed, ["DEPENDENCY_FAILED", "EXCEPTION"], ["parse_once", "KeyError"])


@scenario
def worker_died(stage):
    def crash():
        print("about to crash", file=sys.stderr, flush=True)
        ctypes.string_at(0)

    failed = task(crash, "crash").remote()
    yield
    until_failed(failed)
    yield Case(failed, ["WORKER_DIED", "WORKER_DIED"], ["SIGSEGV", "about to crash"])


@scenario
def out_of_memory(stage):
    cgroup = stage.folder / "cgroup"
    cgroup.mkdir()
    (cgroup / "memory.max").write_text(str(1 << 30))
    (cgroup / "memory.current").write_text("0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OBSRAY_CGROUP_ROOT", str(cgroup))
        node = stage.node("tight")
    failed = task(forever, "glutton", "tight").remote()
    yield
    until_running(failed)
    (cgroup / "memory.current").write_text(str(1 << 30))
    until_failed(failed)
    stage.cluster.remove_node(node)
    yield Case(failed, ["OUT_OF_MEMORY", "OUT_OF_MEMORY"], ["1.0 GiB of 1.0 GiB", "Largest processes"])


@scenario
def node_died(stage):
    node = stage.node("doomed")
    failed = task(forever, "on_doomed", "doomed").remote()
    yield
    until_running(failed)
    stage.cluster.remove_node(node, allow_graceful=False)
    until_failed(failed)
    yield Case(failed, ["NODE_DIED", "NODE_DIED"], [node.node_id[:8], "SIGKILL"])


@scenario
def heartbeat_lost(stage):
    node = stage.node("silent")
    stranded = actor("stranded", "silent").remote()
    obsray.get(stranded.call.remote())
    os.kill(node.pid_of("raylet"), signal.SIGSTOP)
    yield
    wait_until(lambda: not next(each for each in obsray.nodes() if each["NodeID"] == node.node_id)["Alive"])
    stage.cluster.remove_node(node, allow_graceful=False)
    yield Case(stranded, ["NODE_DIED", "HEARTBEAT_LOST"], ["stopped sending heartbeats"])


@scenario
def drained(stage):
    node = stage.node("leaving")
    stage.drain(node, 120)
    yield
    yield Case(node.node_id, ["DRAINED"], ["in good order", "spot reclaimed"])


@scenario
def preempted(stage):
    node = stage.node("spot")
    stage.kept.append(cache := actor("cache", "spot").remote())
    failed = cache.call.remote(forever)
    yield
    until_running(failed)
    stage.drain(node, 0.1)
    until_failed(failed)
    yield Case(
        task(nothing, "after_spot").remote(failed),
        ["DEPENDENCY_FAILED", *["PREEMPTED"] * 4],
        ["spot reclaimed", "cache"],
    )


@scenario
def owner_died(stage):
    owner = actor("owner").remote()
    yield
    child = obsray.get(owner.call.remote(lambda: actor("orphan").remote()))
    obsray.get(child.call.remote())
    until_failed(owner.call.remote(os._exit, 3))
    yield Case(child, ["OWNER_DIED", "WORKER_DIED"], ["exited with code 3"])


@scenario
def actor_died(stage):
    stage.kept.append(fragile := actor("fragile").remote())
    failed = fragile.call.remote(os.abort)
    yield
    until_failed(failed)
    yield Case(failed, ["ACTOR_DIED", "WORKER_DIED", "WORKER_DIED"], ["SIGABRT", "max_restarts is 0"])


def other_driver(stage, label):
    source = f"""
        import sys, threading, obsray
        obsray.init("{stage.cluster.address}")
        sleep = obsray.remote(lambda: threading.Event().wait())
        ref = sleep.options(name="{label}", num_cpus=0, resources={{"head": 1}}).remote()
        print(ref.task_id().hex())
        sys.exit(int(sys.stdin.read() or 0))
    """
    return start_script(source, stage.folder, stdin=-1)


@scenario
def driver_died(stage):
    with other_driver(stage, "abandoned") as driver:
        yield
        until_running(abandoned := driver.stdout.readline().strip())
        driver.kill()
    yield Case(abandoned, ["DRIVER_DIED", "DRIVER_DIED"], ["its driver died"])


@scenario
def job_ended(stage):
    with other_driver(stage, "unfinished") as driver:
        yield
        until_running(unfinished := driver.stdout.readline().strip())
    yield Case(unfinished, ["JOB_ENDED"], ["Call get or wait on it first"])


@scenario
def exit_code(stage):
    with other_driver(stage, "given_up") as driver:
        yield
        until_running(given_up := driver.stdout.readline().strip())
        driver.stdin.write("3")
    job = next(iter(obsray.events.query(for_id=given_up))).job_id
    yield Case(job, ["EXIT_CODE"], ["3"])


@scenario
def killed(stage):
    victim = actor("victim").remote()
    yield
    obsray.get(victim.call.remote())
    obsray.kill(victim)
    yield Case(victim, ["KILLED"], ["The program asked for this"])


@scenario
def cancelled(stage):
    unwanted = task(nothing, "unwanted", "absent").remote()
    yield
    obsray.cancel(unwanted)
    yield Case(unwanted, ["CANCELLED"], ["was cancelled"])


@scenario
def out_of_scope(stage):
    obsray.get(obsray.remote(Sleeper).options(num_cpus=0).remote().call.options(name="last_call").remote())
    (call,) = obsray.events.query(name="task.finished", label="last_call")
    yield
    yield Case(call.attributes["actor"], ["OUT_OF_SCOPE"], ["keep a handle"])


@scenario
def idle(stage):
    once = obsray.remote(max_calls=1, num_cpus=0)(lambda: obsray.get_runtime_context().get_worker_id())
    worker = once.options(runtime_env={"env_vars": {"ALONE": "1"}}).remote()
    yield
    yield Case(obsray.get(worker), ["IDLE"], ["nothing to do"])


@scenario
def unschedulable(stage):
    strategy = NodeAffinitySchedulingStrategy("ab" * 8, soft=False)
    failed = task(nothing, "pinned", scheduling_strategy=strategy).remote()
    yield
    until_failed(failed)
    yield Case(failed, ["UNSCHEDULABLE"], ["scheduling_strategy"])


@scenario
def out_of_descriptors(stage):
    def hoard(actor):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        actor.files = []
        with contextlib.suppress(OSError):
            while True:
                actor.files.append(os.dup(0))

    def call(caller, actor):
        caller.actor, ref = actor, actor.__ray_ready__.remote()
        try:
            obsray.get(ref)
        except obsray.exceptions.ActorUnavailableError:
            return ref.task_id().hex()

    def turned_away():
        """Another of its threads may have closed a file since. A caller that gets that place keeps it."""
        stage.kept.append(caller := actor(f"newcomer{len(stage.kept)}").remote())
        return obsray.get(caller.__ray_call__.remote(call, hoarder))

    hoarder = obsray.remote(type("Hoarder", (), {})).options(num_cpus=0, resources={"head": 1}).remote()
    stage.kept.append(hoarder)
    hoarded = hoarder.__ray_call__.remote(hoard)
    yield
    obsray.get(hoarded)
    yield Case(wait_until(turned_away), ["OUT_OF_DESCRIPTORS"], ["ulimit -Hn"])


@scenario
def timeout(stage):
    failed = task(forever, "endless", timeout_s=0.2).remote()
    yield
    until_failed(failed)
    yield Case(failed, ["TIMEOUT"], ["past its timeout_s", "in forever", "Raise timeout_s"])


@scenario
def out_of_ports(stage):
    first = free_ports(2)
    stage.node("narrow", min_worker_port=first, max_worker_port=first + 1)
    stage.kept.append(occupant := actor("occupant", "narrow").remote())
    obsray.get(occupant.call.remote())
    failed = task(nothing, "latecomer", "narrow").remote()
    yield
    until_failed(failed)
    yield Case(failed, ["OUT_OF_PORTS"], [f"from {first} to {first + 1}", "wider range"])


@scenario
def driver_disconnected(stage):
    source = f"""
        import os, obsray
        obsray.init("ray://{stage.cluster.address}")
        print(obsray.get_runtime_context().get_job_id())
        os._exit(0)
    """
    with start_script(source, stage.folder, env={"OBSRAY_RECONNECT_TIMEOUT": "1h"}) as laptop:
        yield
        job_id = laptop.stdout.readline().strip()
    yield Case(job_id, ["DRIVER_DISCONNECTED"], ["without its remote driver", "reconnects by itself"])


@scenario
def shutdown(stage):
    node = stage.node("stopped")
    yield
    stage.cluster.remove_node(node)
    yield Case(node.node_id, ["SHUTDOWN"], ["was shut down"])
