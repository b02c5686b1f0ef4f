import os
import signal
import time

import pytest

import obsray
from obsray.autoscaler.sdk import request_resources
from obsray.base import layout
from obsray.util.placement_group import placement_group, remove_placement_group
from tests.autoscaler import burst
from tests.support.programs import run_cli, run_script
from tests.support.waiting import wait_until

FILE = """
cluster_name: local-test
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  small: {resources: {CPU: 1}, max_workers: 2, idle_timeout_s: 4}
  broken: {resources: {CPU: 1, odd: 1, object_store_memory: 1}, max_workers: 1}
"""


@pytest.fixture(scope="module")
def cluster_file(module_home, tmp_path_factory):
    path = tmp_path_factory.mktemp("up") / "cluster.yaml"
    path.write_text(FILE.partition("  broken")[0])
    run_cli("up", path, env={"OBSRAY_AUTOSCALER_INTERVAL": "200ms"})
    yield path
    obsray.shutdown()
    run_cli("down", path)
    assert layout.running_nodes() == []


@pytest.fixture
def history(cluster_file):
    return layout.clusters()[0].history


@pytest.fixture
def driver(cluster_file):
    obsray.init(address="auto", ignore_reinit_error=True)
    yield
    request_resources()


def alive():
    return [
        node["NodeID"] for node in obsray.nodes() if node["State"] == "ALIVE" and node["Resources"].get("CPU")
    ]


def why_says(ref, words):
    return wait_until(lambda: words in (answer := obsray.why(ref)).summary and answer, what=words)


@obsray.remote
def nothing():
    pass


def test_a_burst_scales_up_from_zero_finishes_and_drains_back_to_zero(history, tmp_path):
    assert "nodes used: 2" in run_script(burst.PROGRAM, tmp_path).stdout
    burst.check_it_went_up_and_back_down(history)


def test_a_node_whose_worker_is_starting_is_not_idle(driver, history):
    before = len(burst.events(history, "autoscaler.scaled_up"))
    slower_than_the_idle_timeout = {"worker_process_setup_hook": lambda: time.sleep(6)}
    obsray.get(nothing.options(runtime_env=slower_than_the_idle_timeout).remote(), timeout=90)
    assert len(burst.events(history, "autoscaler.scaled_up")) <= before + 1


def test_why_says_when_the_limit_is_reached_or_no_type_fits(driver):
    group = placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    obsray.get(group.ready(), timeout=90)
    waiting = nothing.remote()
    assert "Raise max_workers" in why_says(waiting, "max_workers is reached").advice
    why_says(
        huge := nothing.options(num_cpus=64).remote(), "no worker type of the cluster file could hold it"
    )
    assert obsray.why("autoscaler").reason in ("MAX_WORKERS", "NO_NODE_TYPE")
    obsray.cancel(huge)
    request_resources(num_cpus=1)
    remove_placement_group(group)
    obsray.get(waiting, timeout=90)


def test_requested_nodes_outlive_the_autoscaler_and_a_killed_one_is_replaced(driver, history):
    request_resources(bundles=[{"CPU": 1}] * 2)
    first, second = wait_until(lambda: len(nodes := alive()) == 2 and nodes)
    head, *others = layout.running_nodes()
    os.kill(next(process.pid for process in head.processes if process.role == "autoscaler"), signal.SIGKILL)
    wait_until(lambda: len(burst.events(history, "autoscaler.running")) == 2)
    doomed = next(node for node in others if node.node_id == first)
    os.kill(next(process.pid for process in doomed.processes if process.role == "raylet"), signal.SIGKILL)
    wait_until(lambda: len(nodes := alive()) == 2 and first not in nodes)
    assert second in alive()
    (lost,) = burst.events(history, "autoscaler.node_lost")
    assert (lost.node_id, lost.reason) == (first, "NODE_DIED")


def test_up_again_gives_the_autoscaler_a_new_type_whose_failed_launch_is_explained(
    driver, cluster_file, history
):
    cluster_file.write_text(FILE)
    assert "already running" in run_cli("up", cluster_file).stdout
    ref = nothing.options(resources={"odd": 1}).remote()
    assert "object_store_memory must be at least" in why_says(ref, "launches of type broken fail").summary
    assert burst.events(history, "autoscaler.launch_failed")[0].attributes["backoff_seconds"] == 2
    obsray.cancel(ref)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"num_cpus": 1.5}, TypeError),
        ({"num_cpus": -1}, ValueError),
        ({"bundles": {"CPU": 1}}, TypeError),
        ({"bundles": [{"CPU": "1"}]}, TypeError),
        ({"bundles": [{"CPU": float("nan")}]}, ValueError),
        ({"bundles": [{"CPU": 1}], "bundle_label_selectors": []}, ValueError),
    ],
)
def test_a_wrong_request_is_refused(arguments, error):
    with pytest.raises(error):
        request_resources(**arguments)
