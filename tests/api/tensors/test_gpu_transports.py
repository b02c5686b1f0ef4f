import pytest

import obsray
from tests.api.tensors.support import Plain, grouped, made

import torch  # isort: skip


@pytest.mark.parametrize(("transport", "gpus", "share"), [("cuda_ipc", 1, 0.5), ("nccl", 2, 1)])
def test_tensors_move_between_gpu_actors(transport, gpus, share):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPU{'s' * (gpus > 1)}")
    obsray.init(num_gpus=gpus)
    source, reader = grouped(*(Plain.options(num_gpus=share).remote() for _ in range(2)), backend="nccl")
    for _ in range(3):
        ref = made(source, transport, lambda: torch.arange(1000, device="cuda"))
        assert obsray.get(reader.use.remote(lambda t: (t.is_cuda, int(t.sum())), ref)) == (True, 499_500)
    assert int(obsray.get(ref, _use_object_store=True).sum()) == 499_500
    del ref
    obsray.get(source.await_free.remote(30))
