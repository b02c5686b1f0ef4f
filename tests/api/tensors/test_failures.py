"""Dead and stalled peers, other nodes, and users' own transports."""

import os
import pickle
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import obsray
from obsray import experimental
from obsray.exceptions import RayDirectTransportError
from tests.api.tensors.support import Plain, grouped, made, total
from tests.support.clusters import on
from tests.support.runtime import Gate, events, stored_objects
from tests.support.waiting import wait_until

import torch  # isort: skip

IMPATIENT = {"env_vars": {"OBSRAY_TENSOR_TIMEOUT": "2s"}}


def test_dead_and_stalled_sources_are_typed_errors_and_the_group_goes_on(cluster):
    cluster.add_node(num_cpus=1)
    far = cluster.add_node(num_cpus=1)
    cluster.connect()
    source, reader = grouped(Plain.options(max_restarts=1).remote(), Plain.remote())
    refs = [made(source, transport, torch.ones, 3) for transport in ("gloo", "shm")]
    assert obsray.get(reader.use.remote(total, refs[0])) == 3

    pid = obsray.get(source.pid.remote())
    obsray.get(reader.use.remote(lambda: os.environ.update(OBSRAY_TENSOR_TIMEOUT="1.5s")))
    os.kill(pid, signal.SIGSTOP)
    stalled = reader.use.remote(total, refs[0])
    with pytest.raises(RayDirectTransportError, match=r"did not end in 1\.5 s"):
        obsray.get(stalled)
    assert "bytes of tensors from worker" in events("task.blocked")[-1].message
    obsray.get(reader.use.remote(lambda: os.environ.pop("OBSRAY_TENSOR_TIMEOUT")))
    os.kill(pid, signal.SIGCONT)
    assert obsray.get(reader.use.remote(total, refs[0])) == 3

    distant = Plain.options(scheduling_strategy=on(far)).remote()
    if obsray.get(source.use.remote(lambda: obsray.get_runtime_context().get_node_id())) == far.node_id:
        distant = Plain.options(scheduling_strategy=on(cluster.head_node)).remote()
    with pytest.raises(ValueError, match="within one node"):
        obsray.get(distant.use.remote(total, refs[1]))
    by_store = distant.use.remote(lambda r: total(*obsray.get(r, _use_object_store=True)), refs)
    assert obsray.get(by_store) == 6

    neighbour = obsray.get(source.use.remote(lambda: obsray.get_runtime_context().get_node_id()))
    strategy = obsray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(neighbour, soft=False)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not stored_objects())
    for actor, ref in zip((reader, Plain.options(scheduling_strategy=strategy).remote()), refs, strict=True):
        with pytest.raises(RayDirectTransportError, match="did not come from worker"):
            obsray.get(actor.use.remote(total, ref), timeout=30)
    assert obsray.get(reader.use.remote(total, made(source, "gloo", torch.ones, 4))) == 4


@dataclass
class InFile(experimental.TensorTransportMetadata):
    path: str = ""


def test_a_users_own_transports(tmp_path):
    gate = Gate(tmp_path)

    class Files(experimental.TensorTransportManager):
        def tensor_transport_backend(self):
            return "FILES"

        @staticmethod
        def is_one_sided():
            return True

        def extract_tensor_transport_metadata(self, obj_id, rdt_object):
            (tmp_path / obj_id).write_bytes(pickle.dumps(rdt_object))
            return InFile(path=str(tmp_path / obj_id))

        def recv_multiple_tensors(self, obj_id, meta, comm, target_buffers=None):
            return pickle.loads(Path(meta.path).read_bytes())

        def garbage_collect(self, obj_id, meta, tensors):
            os.remove(meta.path)

    class Stalls(Files):
        @staticmethod
        def is_one_sided():
            return False

        @staticmethod
        def can_abort_transport():
            return True

        def get_communicator_metadata(self, src_actor, dst_actor, backend=None):
            return (src_actor, dst_actor, backend)

        def send_multiple_tensors(self, tensors, meta, comm):
            gate.wait()

        def recv_multiple_tensors(self, obj_id, meta, comm, target_buffers=None):
            gate.wait()

        def abort_transport(self, obj_id, comm):
            (tmp_path / "aborted").write_text(repr(comm))

    experimental.register_tensor_transport("files", ["cpu"], Files, np.ndarray)
    obsray.init(num_cpus=1)
    source, reader = Plain.remote(), Plain.options(runtime_env=IMPATIENT).remote()
    ref = made(source, "files", np.ones, 3)
    assert obsray.get(reader.use.remote(total, ref)) == 3
    assert (tmp_path / ref.hex()).exists()
    put = obsray.get(source.use.remote(lambda: [obsray.put(np.ones(2), _tensor_transport="files")]))
    assert total(*obsray.get(put)) == 2

    experimental.register_tensor_transport("stalls", ["cpu"], Stalls, np.ndarray)
    ref = made(source, "stalls", np.ones, 3)
    with pytest.raises(RayDirectTransportError, match="did not end in 2 s"):
        obsray.get(reader.use.remote(total, ref))
    assert (tmp_path / "aborted").read_text() == repr((source, reader, "STALLS"))
    last = ref.hex()
    del ref, put
    wait_until(lambda: stored_objects() == {last}, what="only the value that is being sent to be held")
    gate.open()
    wait_until(lambda: not (tmp_path / last).exists())

    for name, kind in (("FILES", Files), ("gloo", Files), ("other", dict)):
        with pytest.raises(ValueError, match=r"already registered|must be a subclass"):
            experimental.register_tensor_transport(name, ["cpu"], kind, np.ndarray)
