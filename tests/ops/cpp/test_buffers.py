"""The kernels' large outputs, which lie in NumPy's memory. A tiny model's are too small to come there."""

from unittest.mock import patch

import pytest
import torch

from tests.support.runs import FULL, assert_same_update, outcome, recipe_for, run
from tests.support.samples import conversations, write_records
from vltrain.platform.allocations import PeakBytes
from vltrain.platform.host import reusable_empty


def test_they_are_aligned_counted_and_no_views():
    with PeakBytes() as counted:
        for rows in range(700, 716):
            tensor = reusable_empty((rows, 301), torch.bfloat16)
            assert (tensor.shape, tensor.stride(), tensor.dtype) == ((rows, 301), (301, 1), torch.bfloat16)
            assert tensor.data_ptr() % 64 == 0 and tensor._base is None
            del tensor
    assert counted.peak == 715 * 301 * 2


@pytest.mark.full_except("3")
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_deepspeed_trains_on_them_alike(tiny, tmp_path, zero):
    model, data = tiny("qwen3_vl_moe"), write_records(tmp_path / "train.jsonl", conversations(with_images=True))
    usual, reusing = (recipe_for(model, data, tmp_path / name, tune=FULL, parallel={"zero": zero}) for name in "ab")
    expected = outcome(run(usual))
    with patch("vltrain.platform.host._WORTH_REUSING", 1):
        assert_same_update(run(reusing), model, expected)
