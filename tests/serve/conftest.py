from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.support.server import running


@pytest.fixture(scope="module")
def server(tiny):
    with running(tiny("qwen2_5_vl"), max_num_batched_tokens=40) as client:
        yield client


@pytest.fixture(scope="module")
def uncached(tiny):
    with running(tiny("qwen2_5_vl"), enable_prefix_caching=False, encoder_cache_mb=0) as client:
        yield client


@pytest.fixture
def saying(server):
    """Inside `saying(text)` the sampler picks that text's tokens, which random weights would never write."""

    @contextmanager
    def script(text):
        tokens = server.service.catalog.base.pipeline.vocabulary.ids_of(f"{text}<|im_end|>")

        def sample(logits, requests):
            return logits.new_tensor([tokens[len(each.output)] for each in requests]).long(), logits.amax(1)

        with patch("vltrain.engine.core.engine_core.sample", sample):
            yield

    return script
