import pytest
import torch

from vltrain.ops.cpp import kernels as cpp
from vltrain.ops.cpp.recording import RecordedStep


def test_a_replay_follows_its_inputs_and_reuses_its_buffers():
    x, weights, places = torch.randn(3, 8), torch.randn(20, 8, 8) / 3, set()

    def run():
        y = x
        for weight in weights:
            y = cpp.matmul(y, weight)
            places.add(y.data_ptr())
        y = cpp.matmul(y.tanh() * 2, weights[0] + 1)  # torch's operators in between, and a temporary
        return cpp.matmul(x, weights[1], into=y).mul_(3)

    recorded = RecordedStep(run)
    assert len(places) == 2
    for _ in range(2):
        expected = torch.linalg.multi_dot([x.normal_(), *weights.normal_(std=0.3)]).tanh() * 2 @ (weights[0] + 1)
        recorded.replay()
        torch.testing.assert_close(recorded.output, (expected + x @ weights[1]) * 3, atol=1e-4, rtol=1e-4)


def test_a_pass_that_reads_a_value_is_refused():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="reads a value"):
        RecordedStep(lambda: x * x.sum().item())
