"""The fake device notices what it is there to notice."""

import pytest
import torch

from tests.support.simulated.fake_device import CUDA, Waited, fake_device


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x + torch.ones(4),
        lambda x: x[torch.arange(2)],
        lambda x: torch.ones(4).to(x.device),
        lambda x: torch.ones(4).to(x.device, non_blocking=True),
    ],
)
def test_the_fake_device_notices(fault):
    with (
        fake_device(),
        pytest.raises(
            (
                Waited,
                torch._subclasses.fake_tensor.DataDependentOutputException,
                torch._subclasses.fake_tensor.DynamicOutputShapeException,
            )
        ),
    ):
        fault(torch.empty(4, device=CUDA))
