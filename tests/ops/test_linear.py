import pytest
import torch
import torch.nn.functional as F

from vltrain.ops.linear import linear


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_pytorch_tanh", "tanh")])
def test_each_cpu_s_gelu_is_torch_s(monkeypatch, capability, activation, approximate):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    x, weight, bias = torch.linspace(-40, 40, 801)[:, None], torch.tensor([[1.0], [0.1]]), torch.tensor([0.0, 0.3])
    with torch.no_grad():
        ours = linear(x, weight, bias, activation)
    torch.testing.assert_close(ours, F.gelu(F.linear(x, weight, bias), approximate=approximate))
