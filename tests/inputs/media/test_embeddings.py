"""Precomputed embeddings in place of pixels."""

import pytest
import torch

from tests.support.models.oracle import Oracle
from tests.support.samples import chat, noise
from vltrain import Engine, UserError

IMAGE, OTHER = noise(70, 33), noise(20, 40, 1)


def assert_same_answer(engine, part):
    pixels, embedded = engine.chat(
        [chat([image, OTHER, "What?"]) for image in (IMAGE, part)], max_tokens=5, temperature=0, logprobs=True
    )
    assert embedded.token_ids == pixels.token_ids
    assert [e.logprob for e in embedded.logprobs] == pytest.approx([e.logprob for e in pixels.logprobs], abs=1e-5)


@pytest.mark.full_except("idefics3-1", "qwen2_5_vl-1", "minicpmv-1")
@pytest.mark.parametrize(("name", "ranks"), [("idefics3", 1), ("qwen2_5_vl", 1), ("qwen3_vl", 2), ("minicpmv", 1)])
def test_the_engine_s_own_embeddings(tiny, request, name, ranks):
    model = request.getfixturevalue("reference") / "minicpmv26/checkpoint" if name == "minicpmv" else tiny(name)
    with Engine(model, dtype="float32", tensor_parallel_size=ranks) as engine:
        assert_same_answer(engine, engine.encode_image(IMAGE))


def test_embeddings_from_transformers_in_vllm_s_form(tiny):
    oracle = Oracle(tiny("qwen2_vl"))
    inputs = oracle.inputs(chat([IMAGE]))
    (features,) = oracle.model.get_image_features(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    fields = {"image_embeds": features, "image_grid_thw": inputs.image_grid_thw}
    with Engine(tiny("qwen2_vl")) as engine:
        assert_same_answer(engine, {"type": "image_embeds", "image_embeds": fields})
        for changes, message in [
            ({"image_embeds": features[1:]}, r"has shape \[35, 48\], but this model gives \[36, 48\]"),
            ({"image_embeds": features * torch.nan}, "not finite"),
            ({"image_embeds": "gASV"}, "not a safetensors file"),
            ({"image_grid_thw": None}, "needs either image_sizes"),
            ({"image_grid_thw": [1, 3, 4]}, "multiples of 2"),
            ({"image_grid_thw": [1, 10**9, 10**9]}, "image_grid_thw"),
        ]:
            with pytest.raises(UserError, match=message):
                engine.chat([chat([{"type": "image_embeds", "image_embeds": {**fields, **changes}}])])
