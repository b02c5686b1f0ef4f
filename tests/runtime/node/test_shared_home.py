"""One OBSRAY_HOME that several machines or containers have."""

import os
import signal
import subprocess
import sys

import msgspec
import numpy as np
import psutil
import pytest

import obsray
from obsray.base import hosts, layout, procfs
from obsray.cluster_utils import Cluster
from obsray.history import liveness
from obsray.runtime.node import launch, local_disk
from obsray.runtime.node.options import NodeOptions, NodeStartError
from tests.support import leaks
from tests.support.programs import cli_json, missing, require_program

ELSEWHERE = hosts.Host("another boot", 1)


def spilling_cluster():
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"object_store_memory": 4 << 20})
    refs = [obsray.put(np.full(1 << 17, number)) for number in range(8)]
    assert os.listdir(cluster.head_node.info.spill_folder)
    return cluster, refs


def move_to(host, node):
    path = node.folder.node(node.node_id) / "node.json"
    layout.write_json(path, msgspec.structs.replace(layout.read_json(path, layout.NodeInfo), host=host))


def kill_everything(cluster):
    leaks.kill_all([psutil.Process(each.pid) for each in cluster.head_node.info.processes])
    cluster.shutdown()


def test_a_node_in_another_pid_namespace_is_neither_swept_nor_stopped_nor_recovered(home):
    unshare = [require_program("unshare"), "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("permission to make namespaces")
    cluster, refs = spilling_cluster()
    script = (
        "import obsray; from obsray.base import layout; from obsray.history import liveness\n"
        "(theirs,) = layout.clusters()\n"
        "assert liveness.is_running(theirs) and theirs.live_nodes() and not layout.running_nodes()\n"
        "obsray.init(num_cpus=1); obsray.shutdown()"
    )
    subprocess.run([*unshare, sys.executable, "-c", script], check=True, timeout=120)
    assert [int(obsray.get(ref)[-1]) for ref in refs] == list(range(8))
    cluster.shutdown()


def test_only_a_node_that_is_known_to_be_dead_loses_its_spill(home, monkeypatch):
    cluster, _refs = spilling_cluster()
    node, spill = cluster.head_node, cluster.head_node.info.spill_folder
    move_to(ELSEWHERE, node)
    local_disk.sweep(home)
    assert (bool(os.listdir(spill)), layout.running_nodes(), liveness.is_running(node.folder)) == (
        True,
        [],
        True,
    )

    kill_everything(cluster)
    with monkeypatch.context() as patch:
        patch.setattr(hosts, "is_shared", lambda _: True)  # Its lock may just not be visible from here.
        local_disk.sweep(home)
    move_to(None, node)  # As an earlier release wrote it.
    local_disk.sweep(home)
    assert os.listdir(spill)
    move_to(ELSEWHERE, node)  # On a local disk, another boot is an earlier one of this machine.
    local_disk.sweep(home)
    assert not os.path.exists(spill)


@pytest.mark.parametrize("reader", ["here", "elsewhere"])
def test_journals_and_spill_on_a_local_disk_outlive_sigkill(home, tmp_path, monkeypatch, reader):
    monkeypatch.setenv("OBSRAY_LOCAL_DIR", str(local := tmp_path / "local"))
    cluster, _refs = spilling_cluster()
    os.kill(cluster.head_node.pid_of("aggregator"), signal.SIGSTOP)
    obsray.get(obsray.remote(lambda: 1).options(name="unstored").remote())
    assert list(local.glob("*/journals/*.seg"))
    assert list(local.glob("*/spill/*"))
    assert not list(home.glob("*/journals/*"))
    kill_everything(cluster)
    if reader == "elsewhere":
        local_disk.sweep(home)
        assert not list(local.iterdir())
    assert [event["label"] for event in cli_json("events", "--name", "task.finished")] == ["unstored"]
    local_disk.sweep(home)
    assert not list(local.iterdir())


def test_a_home_on_a_network_keeps_journals_elsewhere_and_nothing_is_left_there(home, tmp_path, monkeypatch):
    point = str(home).replace("-", "\\055")
    mounts = f"/dev/sda / ext4 rw 0 0\nserver:/export {point} nfs4 rw 0 0\n"
    with monkeypatch.context() as patch:
        patch.setattr(procfs, "text_of", lambda _: mounts)
        patch.setattr(local_disk, "_LASTING_TEMPORARY", str(tmp_path))
        folder = layout.ClusterFolder(home / "cluster")
        assert local_disk.prepare(folder, "node").parent == tmp_path
    assert folder.journals("node").resolve().is_relative_to(tmp_path)

    monkeypatch.setenv("OBSRAY_LOCAL_DIR", str(local := tmp_path / "local"))
    cluster = Cluster(initialize_head=True, connect=True)
    cluster.add_node(resources={"far": 1})
    obsray.get(obsray.remote(resources={"far": 1})(lambda: 1).remote())
    cluster.shutdown()
    assert not list(local.iterdir())
    assert len(cli_json("events", "--name", "task.finished")) == 1


def test_a_url_as_the_spill_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NodeStartError, match=r"object_spilling_directory .*'s3://bucket/spill' is a URL"):
        launch.start_node(NodeOptions(spill_folder="s3://bucket/spill"))
    monkeypatch.setenv("OBSRAY_SPILL_DIR", "gs://bucket")
    with pytest.raises(NodeStartError, match="OBSRAY_SPILL_DIR"):
        launch.start_node(NodeOptions())
    assert not list(tmp_path.iterdir())
    assert local_disk.chosen_spill_folder(f"file://{tmp_path}", "n").parent == tmp_path
