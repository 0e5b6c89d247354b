"""S21: the room for the largest input is measured at the start, and kept out of the pool."""

from unittest.mock import patch

import pytest
import torch

from tests.support.ours import Ours
from tests.support.samples import noise
from tests.support.tiny import VISION_MODELS
from vltrain import Engine, UserError
from vltrain.engine import pool_size
from vltrain.engine.options import EngineOptions
from vltrain.engine.runner import Runner
from vltrain.platform.allocations import PeakBytes

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the pass itself")


@pytest.mark.parametrize("name", VISION_MODELS)
def test_no_image_has_more_patches_than_the_one_measured(tiny, name):
    processor = Ours(tiny(name)).pipeline.processor

    def patches(arrangement):
        return sum(rows * columns for rows, columns in arrangement.grids)

    most = patches(pool_size.largest_image(processor, 2048))
    assert all(patches(processor.arrange_image(*size)) <= most for size in [(4000, 3000), (64, 64), (9, 700), (99, 51)])


@on_cpu
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_pass_without_storage_needs_what_a_real_one_does(tiny, name):
    ours, options = Ours(tiny(name)), EngineOptions(max_num_batched_tokens=300)
    runner, image = Runner(ours.model), pool_size.largest_image(ours.pipeline.processor, 2048)
    with PeakBytes() as real:
        pool_size._run_largest(runner, options, image, 2048)
    # The kernel turns the mask into numbers where this count can't see it.
    assert real.peak <= pool_size.working_bytes(runner, options, image) <= 1.1 * real.peak + 300 * 2048 * 4


@on_cpu
def test_the_pool_leaves_that_room(tiny):
    def engine_with(free, **options):
        with patch.object(pool_size, "memory", lambda device: (free, 2 * free)):
            return Engine(tiny("qwen2_5_vl"), **options)

    with engine_with(64 << 20) as engine:
        rank = engine._service.ranks.first
        assert 0 < rank.runner.pool.nbytes <= (64 << 20) - rank.working_bytes
        assert engine.encode_image(noise(1, 1).resize((4000, 3000)))["image_embeds"].shape[0] <= 64
    with pytest.raises(UserError, match="largest pass needs"):
        engine_with(rank.working_bytes)
    with pytest.raises(UserError, match="memory holds"):
        engine_with(64 << 20, kv_cache_tokens=10**6)
