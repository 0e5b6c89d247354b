"""The back ends that can run on this host, and a way to hold an operation against plain float64 torch."""

import os

import pytest
import torch

from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import claim_device, dtype_name

if os.environ.get("TRITON_INTERPRET") == "1":  # it computes bfloat16 wrongly
    _SETTINGS = [("cpu", "reference,triton", torch.float32), ("cpu", "reference,triton", torch.float16)]
else:
    _SETTINGS = [("cpu", "reference", torch.float32), ("cpu", "cpp", torch.float32), ("cpu", "cpp", torch.bfloat16)]
    _SETTINGS += [("cuda", "triton", torch.float32), ("cuda", "triton", torch.bfloat16)]
    _SETTINGS += [("cuda", "auto", torch.bfloat16), ("cuda", "auto", torch.float16)]

BACKENDS = [
    pytest.param(each, id=f"{each[0]}-{each[1]}-{dtype_name(each[2])}", marks=[pytest.mark.gpu] * (each[0] == "cuda"))
    for each in _SETTINGS
]


class Trial:
    def __init__(self, device, overrides, dtype):
        self.device, self.dtype = claim_device() if device == "cuda" else torch.device(device), dtype
        self.kernels = choose_kernels(self.device, dtype, overrides)
        assert not any(pick.failed for pick in self.kernels.picks.values()), self.kernels.summary()
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def assert_close(self, actual, exact, scale=1.0):
        """Relative to the result's norm, or where that cancels, to that of values of size `scale`."""
        assert actual.shape == exact.shape
        allowed = max(2 * torch.finfo(self.dtype).eps, 1e-5) * max(exact.norm(), 0.1 * scale * exact.numel() ** 0.5)
        assert (actual.cpu().double() - exact).norm() <= allowed

    def check(self, ours, plain, *inputs):
        """The outputs of both functions with and without autograd, and the gradients of all inputs."""
        leaves = [each.detach().requires_grad_() for each in inputs]
        exact_leaves = [each.detach().cpu().double().requires_grad_() for each in inputs]
        with using(self.kernels):
            outputs, exact = _listed(ours(*leaves)), _listed(plain(*exact_leaves))
            with torch.no_grad():
                inferred = _listed(ours(*inputs))
        grads = [self.draw(*each.shape).to(each.dtype) for each in outputs]
        found = torch.autograd.grad(outputs, leaves, grads)
        expected = torch.autograd.grad(exact, exact_leaves, [each.cpu().double() for each in grads])
        for pair in zip([*outputs, *inferred, *found], [*exact, *exact, *expected], strict=True):
            self.assert_close(*pair)


def _listed(outputs):
    return [outputs] if torch.is_tensor(outputs) else list(outputs)
