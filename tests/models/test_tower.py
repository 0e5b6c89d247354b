import pytest
import torch
from torch.profiler import profile

from tests.support.models.ours import Ours, prompt
from tests.support.models.tiny import VIDEO_MODELS
from tests.support.samples import chat, noise, video
from vltrain.models.media_encoder import MediaEncoder


def features(ours, *parts):
    # With no frozen stage, all views go through the tower in one pass.
    return MediaEncoder(ours.model, ours.cache, frozen_stages=0)(
        ours.pipeline.media(prompt(ours.pipeline, chat(parts)))
    )


@pytest.mark.parametrize("name", VIDEO_MODELS)
def test_a_group_of_frames_attends_only_within_itself(tiny, name):
    ours = Ours(tiny(name))
    first, second = (
        features(ours, video([noise(40, 40, seed) for seed in seeds])).chunk(2)
        for seeds in ((0, 1, 2, 3), (0, 1, 4, 5))
    )
    assert torch.equal(first[0], second[0]) and not torch.allclose(first[1], second[1], atol=1e-2)


def test_patches_are_embedded_without_a_convolution(tiny):
    ours = Ours(tiny("qwen2_5_vl"))
    with profile() as trace:
        features(ours, noise(40, 40))
    operators = {event.name for event in trace.events()}
    assert "_Linear" in operators and not any("conv" in name for name in operators)
