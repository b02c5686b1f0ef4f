"""The real nvidia-ml-py, over a stand-in for NVIDIA's library."""

import subprocess

import pytest

import obsray
from obsray.cluster_utils import Cluster
from obsray.runtime.node.accelerators import type_of
from obsray.runtime.scheduling import labels
from tests.support.clusters import here
from tests.support.programs import require_program

LIBRARY = r"""
#include <string.h>
static char *names[] = {"Tesla T4", "NVIDIA A100-SXM4-40GB"};
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **device) {
    return index < 2 ? (*device = names[index], 0) : 2;
}
int nvmlDeviceGetHandleByUUID(char *uuid, char **device) { *device = names[0]; return strcmp(uuid, "GPU-ab") ? 6 : 0; }
int nvmlDeviceGetName(char *device, char *name, unsigned size) { strncpy(name, device, size); return 0; }
"""


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Tesla V100-PCIE-16GB", "V100"), ("NVIDIA A10G", "A10G"), ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA L40S", "L40S"), ("NVIDIA GH200 480GB", "GH200"), ("NVIDIA GeForce RTX 4090", "GeForce-RTX-4090"),
    ],
)  # fmt: skip
def test_a_device_name_gives_a_type_that_is_a_valid_label(name, kind):
    assert labels.check({labels.ACCELERATOR_TYPE: type_of(name)}, selector=False) == {
        labels.ACCELERATOR_TYPE: kind
    }


def test_a_node_is_labelled_by_the_gpu_that_it_was_given(tmp_path, monkeypatch):
    compile_it = [require_program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compile_it, input=LIBRARY, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    cluster, kinds = Cluster(), {}
    for visible, given, kind in [
        ("1", None, "A100"),
        ("GPU-ab", None, "T4"),
        ("7", None, None),
        ("0", "L4", "L4"),
    ]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        node = cluster.add_node(num_gpus=1, labels={labels.ACCELERATOR_TYPE: given} if given else {})
        kinds[node.node_id] = kind
    cluster.connect()
    assert {node["NodeID"]: node["Labels"].get(labels.ACCELERATOR_TYPE) for node in obsray.nodes()} == kinds
    for options in ({"accelerator_type": "T4"}, {"resources": {"accelerator_type:T4": 0.001}}):
        assert kinds[obsray.get(obsray.remote(here).options(**options).remote())] == "T4"
    cluster.shutdown()
