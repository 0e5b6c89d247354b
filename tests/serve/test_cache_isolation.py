"""A cache hit shows what was sent before, so it must come only from a caller's own requests."""

from itertools import product

import pytest

from tests.support.samples import chat, noise
from tests.support.server import on_the_wire

# The callers of one list share with each other, and with no others.
GROUPS = [
    [{}, {"user": None}, {"cache_salt": ""}],
    [{"user": "a"}, {"user": "a", "cache_salt": ""}],
    [{"user": "b"}],
    [{"safety_identifier": "a"}],
    [{"safety_identifier": "b"}],
    [{"prompt_cache_key": "a"}],
    [{"user": "b", "prompt_cache_key": "a"}],
    [{"cache_salt": "a", "user": "a"}, {"cache_salt": "a", "user": "b"}, {"cache_salt": "a"}],
    [{"cache_salt": "b", "user": "a"}],
    *([{"cache_salt": salt}] for salt in ("user:a", "('a', '', '')", "a', '', '")),
]
CALLERS = [caller for group in GROUPS for caller in group]
FOLLOWS = [index > 0 for group in GROUPS for index in range(len(group))]


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_blocks_are_shared_only_within_a_caller_or_a_salt(server, route):
    text = f"A secret for {route}. " * 3
    body = {"prompt": text} if route == "completions" else {"messages": chat([text])}
    server.service.loop.call(server.service.engine.core.scheduler.blocks.forget)

    def hits(caller):
        usage = server.post(f"/v1/{route}", max_tokens=1, **body, **caller).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert list(map(hits, CALLERS)) == FOLLOWS
    assert all(map(hits, CALLERS))


@pytest.mark.parametrize(("seed", "route"), [(0, "chat/completions"), (1, "embeddings")])
def test_an_image_s_features_are_a_caller_s_own(server, seed, route):
    body = {"messages": on_the_wire(chat([noise(32, 32, seed)]))}
    body |= {} if route == "embeddings" else {"max_tokens": 1}

    def hits(caller):
        before = server.metric("vltrain:encoded_media_total")
        assert server.post(f"/v1/{route}", **body, **caller).is_success
        return server.metric("vltrain:encoded_media_total") == before

    assert list(map(hits, CALLERS)) == FOLLOWS


def test_routes_without_a_cache_take_a_user_too(server):
    for (path, body), name in product(
        [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})], ["user", "safety_identifier"]
    ):
        assert server.post(path, **body, **{name: "a"}).is_success
