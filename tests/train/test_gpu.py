import pytest

import obsray
from tests.train.test_torch import fit, loop, one_process, torch, weights_of


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_reach_the_weights_of_one_process(tmp_path):
    obsray.init(num_gpus=2)
    torch.testing.assert_close(weights_of(fit(loop, tmp_path, gpus=True)), one_process(), rtol=0, atol=1e-9)
