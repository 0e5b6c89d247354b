"""The prefix and encoder caches: hits happen, and never change an answer."""

import base64

import pytest
from PIL import Image

from tests.support.samples import chat, noise, turn, video, write_video
from tests.support.server import image_part, png, refusal, running


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_told_apart(server, uncached, conversations):
    expected = [uncached.logprobs(messages) for messages in conversations]
    assert len({round(own[0], 4) for own in expected}) == len(expected)
    for messages, own in zip(conversations * 2, expected * 2, strict=True):
        assert server.logprobs(messages) == pytest.approx(own, abs=1e-5)
    for reply in map(server.chat, conversations):
        assert cached_tokens(reply) == (reply.json()["usage"]["prompt_tokens"] - 1) // 16 * 16


def test_another_image_of_the_same_size(server, uncached):
    assert_told_apart(server, uncached, [chat([Image.new("RGB", (64, 64), hue), "Colour?"]) for hue in ("red", "blue")])


def test_the_same_pixels_in_another_shape_or_detail(server, uncached):
    whites = [Image.new("RGB", size, "white") for size in ((56, 112), (112, 56))]
    details = [image_part(png(noise(1100, 1100)), detail=detail) for detail in ("low", "high")]
    assert_told_apart(server, uncached, [chat([part, "What is it?"]) for part in (*whites, *details)])


def test_videos_by_content_and_by_time(server, uncached, tmp_path):
    files = [write_video(tmp_path / f"{n}.mp4", [noise(48, 32, n + seed) for seed in range(20)]) for n in (0, 50)]
    frames = "data:video/png;base64," + ",".join(base64.b64encode(png(noise(48, 32, n))).decode() for n in range(4))
    rates = [{"type": "video_url", "video_url": {"url": frames, "fps": fps}} for fps in (1, 4)]
    assert_told_apart(server, uncached, [chat([part, "What happens?"]) for part in (*map(video, files), *rates)])


def test_a_chunked_image_is_encoded_once_even_without_a_cache(tiny, uncached):
    messages = chat([noise(448, 448), "What?"])
    with running(tiny("qwen2_5_vl"), max_num_batched_tokens=7, encoder_cache_mb=0) as chunked:
        assert chunked.logprobs(messages) == pytest.approx(uncached.logprobs(messages), abs=1e-5)
        assert chunked.metric("vltrain:encoded_media_total") == 1


def test_the_encoder_cache_serves_another_prompt(server):
    server.chat(chat(["First", noise(40, 40, 77)]))
    encoded = server.metric("vltrain:encoded_media_total")
    assert cached_tokens(server.chat(chat(["Other words", noise(40, 40, 77)]))) == 0
    assert server.metric("vltrain:encoded_media_total") == encoded


def test_a_refused_request_leaves_no_trace(server, uncached):
    assert "exceed the limit" in refusal(server.chat(chat([noise(50, 50, 17), "word " * 500])))
    assert server.logprobs(chat([noise(50, 50, 17)])) == pytest.approx(uncached.logprobs(chat([noise(50, 50, 17)])))


def test_a_later_turn_finds_the_earlier_answer(server, saying):
    question, answer = chat([noise(40, 40, 5), "Tell me."]), "a long answer, " * 4
    with saying(answer):
        usage = server.chat(question, max_tokens=99).json()["usage"]
    again = server.chat([*question, turn("assistant", answer), turn("user", "And?")])
    assert cached_tokens(again) == (usage["total_tokens"] - 1) // 16 * 16 > usage["prompt_tokens"]


def test_a_salt_keeps_prefixes_apart(server):
    replies = [server.chat(chat(["Something private. " * 3]), cache_salt=salt) for salt in ("a", "b", "a")]
    assert [cached_tokens(reply) > 0 for reply in replies] == [False, False, True]


def test_choices_share_their_prompt_with_the_cache_off(uncached):
    hits, encoded = map(uncached.metric, ("vllm:prefix_cache_hits_total", "vltrain:encoded_media_total"))
    for _ in range(2):
        usage = uncached.chat(chat([noise(64, 64), "Which?"]), n=3, ignore_eos=True).json()["usage"]
        assert (usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]) == (0, 18)
    assert uncached.metric("vllm:prefix_cache_hits_total") - hits == 2 * 2 * ((usage["prompt_tokens"] - 1) // 16 * 16)
    assert uncached.metric("vltrain:encoded_media_total") - encoded == 2
