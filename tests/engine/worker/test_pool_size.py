"""The room for the largest input is measured at the start, and kept out of the pool."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.models.adapters import tuned
from tests.support.models.ours import Ours, pipeline_of
from tests.support.models.tiny import VISION_MODELS, edited_copy
from tests.support.samples import noise
from vltrain import Engine, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.packing import Segment
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker import pool_size
from vltrain.engine.worker.largest_pass import dry_run, largest_image, run_largest
from vltrain.engine.worker.runner import ModelInput, Runner
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media
from vltrain.models.model import Model
from vltrain.platform.allocations import PeakBytes
from vltrain.platform.device import _container_memory

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the pass itself")


@pytest.mark.parametrize("name", VISION_MODELS)
def test_no_image_has_more_patches_than_the_one_measured(tiny, name):
    processor = Ours(tiny(name)).pipeline.processor

    def patches(arrangement):
        return sum(rows * columns for rows, columns in arrangement.grids)

    most = patches(largest_image([processor], 2048))
    assert all(patches(processor.arrange_image(*size)) <= most for size in [(4000, 3000), (64, 64), (9, 700), (99, 51)])


@pytest.mark.full_except("qwen3_vl_moe")
@on_cpu
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_pass_without_storage_needs_what_a_real_one_does(tiny, name):
    ours, options = Ours(tiny(name)), EngineOptions(max_num_batched_tokens=300)
    runner, image = Runner(ours.model), largest_image([ours.pipeline.processor], 2048)
    with PeakBytes() as real:
        run_largest(runner, options, image, 2048)
    # The kernel turns the mask into numbers where this count can't see it.
    assert real.peak <= pool_size.working_bytes(runner, options, image) <= 1.1 * real.peak + 300 * 2048 * 4


@on_cpu
def test_the_pool_leaves_that_room(tiny):
    def engine_with(free, **options):
        with patch.object(pool_size, "memory", lambda device: (free, 2 * free)):
            return Engine(tiny("qwen2_5_vl"), **options)

    with engine_with(64 << 20) as engine:
        rank = engine._service.ranks.first
        assert 0 < rank.runner.kv_cache.nbytes <= (64 << 20) - rank.worker.working_bytes
        assert engine.encode_image(noise(1, 1).resize((4000, 3000)))["image_embeds"].shape[0] <= 64
    with pytest.raises(UserError, match="largest pass needs"):
        engine_with(rank.worker.working_bytes)
    with pytest.raises(UserError, match="memory holds"):
        engine_with(64 << 20, kv_cache_tokens=10**6)


@on_cpu
def test_an_embedding_too_long_for_the_memory_is_refused(tiny):
    with patch.object(pool_size, "memory", lambda device: (2 << 20, 2 << 20)):
        engine = Engine(tiny("llama"), kv_cache_tokens=64, max_num_batched_tokens=16)
    with engine:
        limit = engine._service.catalog.base.max_input
        with pytest.raises(UserError, match=f"limit of {limit}"):
            engine.embed(["x" * (limit + 1)])
        runner, tokens = engine._service.ranks.first.runner, np.zeros(limit, np.int64)
        with PeakBytes() as real:
            runner.run(ModelInput([Segment(tokens, np.stack([tokens] * 3), np.arange(1))], wanted="hidden"))
    assert 64 < limit < 2048 and 1 << 20 < real.peak < 2 << 20


def test_a_chunk_moves_only_the_features_that_it_shows(tiny):
    runner, tokens = Runner(Ours(tiny("qwen2_5_vl")).model), np.zeros(2, np.int64)
    media = [Media(str(index), (), 5000, torch.zeros(5000, 48), encoded=True) for index in range(4)]
    segments = [
        Segment(tokens, np.stack([tokens] * 3), np.arange(1), 0, [Span(0, 4998, 0, 2)], [item]) for item in media
    ]
    with PeakBytes() as real:
        runner.run(ModelInput(segments, wanted="hidden"))
    assert real.peak < media[0].values.nbytes / 10


def test_an_adapter_s_larger_images_are_measured_too(tiny, tmp_path):
    files = pipeline_of(tiny("qwen2_5_vl"), max_image_tokens=900).export_files()
    larger = edited_copy(
        tuned(tiny("qwen2_5_vl"), tmp_path, 0).adapter, tmp_path / "larger", "vltrain.json", files=files
    )
    options = {"max_num_batched_tokens": 16, "kv_cache_tokens": 1024}
    with (
        Engine(tiny("qwen2_5_vl"), **options) as plain,
        Engine(tiny("qwen2_5_vl"), lora_modules={"x": larger}, **options) as adapted,
    ):
        assert adapted._service.ranks.first.worker.working_bytes > 2 * plain._service.ranks.first.worker.working_bytes


def test_a_container_s_limit_is_read(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    for limit, expected in [("1000\n", (1000, 300)), ("max\n", None)]:
        (tmp_path / "memory.max").write_text(limit)
        assert _container_memory(tmp_path) == expected


@pytest.mark.full_except("Qwen3-VL-30B-A3B-Instruct-dtype0")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["Qwen1.5-MoE-A2.7B", "Qwen3-VL-30B-A3B-Instruct"])
def test_published_sizes_can_be_measured(reference, name, dtype):
    runner = Runner(Model(ModelFolder(reference / "published" / name).config).to(dtype))
    needed = dry_run(runner, lambda dry: run_largest(dry, EngineOptions(), None, 8192))
    assert 576 * 151936 * 4 < needed < 2 << 30  # the logits at least, and none of the weights
