"""Copies to and from a simulated GPU, where a missing wait between streams is an error."""

import numpy as np
import pytest
import torch

from tests.support.simulated.host import simulated_gpu
from vltrain.models.media_encoder import FeatureCache
from vltrain.platform.transfer import fetch, send

SIZES = [5, 1 << 19]  # the second takes the stream for copies


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("size", SIZES)
def test_what_is_sent_can_be_used_at_once_and_the_host_does_not_wait(size, dtype):
    values = np.arange(size, dtype=np.float32)
    with simulated_gpu() as card:
        doubled = send(values, card.device, dtype) * 2
        assert not card.logged("wait")
        assert (doubled.device, doubled.dtype) == (card.device, dtype or torch.float32)
        assert np.array_equal(doubled.cpu().numpy(), 2 * values)


def test_an_expanded_tensor_can_be_sent():
    with simulated_gpu() as card:
        assert send(torch.ones(1, 2).expand(3, 2), card.device).tolist() == [[1, 1]] * 3


def test_a_large_copy_does_not_queue_behind_earlier_kernels():
    with simulated_gpu() as card:
        torch.ones(3, device=card.device)
        send(torch.ones(SIZES[-1]), card.device)
    computing, copying = card.streams
    assert copying.behind[copying] == 1 and computing not in copying.behind


def test_a_fetch_waits_for_its_own_copy_and_for_nothing_later():
    with simulated_gpu() as card:
        values = torch.arange(4, device=card.device)
        arrived = fetch(values)
        values += 1
        assert not card.logged("wait")
        assert arrived().tolist() == [0, 1, 2, 3]
        assert card.host.behind[card.stream] < card.stream.behind[card.stream]


def test_features_that_were_just_cached_come_back_without_a_wait():
    """As in DPO, whose second pass meets the images of its first."""
    with simulated_gpu() as card:
        (cache := FeatureCache()).put("image", torch.arange(3.0, device=card.device))
        features = cache.get("image", card.device)
        assert not card.logged("wait") and features.tolist() == [0, 1, 2]
    assert cache.bytes == 16  # torch pins memory in powers of two
