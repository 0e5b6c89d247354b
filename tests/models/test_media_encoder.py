import torch

from tests.support.models.ours import pipeline_of, prompt
from tests.support.samples import chat, noise
from vltrain.models.media_encoder import FeatureCache


def test_the_cache_keeps_to_its_bound_and_drops_the_least_recently_used():
    cache, quarter = FeatureCache(megabytes=1), torch.zeros(2**16)
    for key in "abcd":
        cache.put(key, quarter)
    cache.get("a")
    cache.put("e", quarter)
    cache.put("too large", torch.zeros(2**19))
    assert [key for key in [*"abcde", "too large"] if cache.get(key) is not None] == [*"acde"]
    assert cache.bytes == 2**20


def test_keys_follow_content_and_settings_but_not_names(tiny, tmp_path):
    def key(name, seed, **settings):
        noise(30, 30, seed).save(tmp_path / name)
        pipeline = pipeline_of(tiny("idefics3"), **settings)
        return pipeline.media(prompt(pipeline, chat([tmp_path / name])))[0].key

    assert key("a.png", 0) == key("b.png", 0)
    assert len({key("a.png", 0), key("a.png", 1), key("a.png", 0, max_image_tokens=16)}) == 3
