"""Keys, media that a client names, and limits. Every URL here is a mock of this file's own, on loopback."""

import base64
import json
import os
import struct
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFile

from tests.support.samples import chat, noise, video, write_video
from tests.support.server import eventually, image_part, png, refusal, running, unread
from vltrain import UserError
from vltrain.inputs.bounded_json import MAX_DEPTH, parse_json
from vltrain.inputs.media.access import MediaAccess
from vltrain.serve.app import create_app

IMAGE = png(noise(40, 30))


def test_every_route_but_two_needs_the_key(tiny):
    with running(tiny("llama"), api_key="secret", allows_updates=True) as client:
        table = [(method, route.path) for route in create_app(client.state).routes for method in route.methods]
        assert len(table) > 15
        for method, path in table:
            for key in (None, "Bearer wrong", "Bearer secre", "secret", "Bearer secret"):
                status = client.http.request(method, path, headers={"Authorization": key} if key else {}).status_code
                assert (status == 401) == (key != "Bearer secret" and path not in ("/", "/health")), (path, key)


@contextmanager
def mock_host():
    """`/image`, `/large`, `/loop`, `/drip`, and `/to/URL`. Gives its host:port, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            with suppress(OSError):
                while self.path == "/drip":  # until the other side hangs up
                    self.wfile.write(b"H")
                    time.sleep(0.02)
            if self.path == "/drip":
                return asked.append("hung up")
            target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            content = {"/image": IMAGE, "/large": bytes(2 << 20)}.get(self.path)
            self.send_response(302 if target else 200 if content else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(content or b"")
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()


def ask(client, url):
    return client.chat(chat([image_part(url)]))


def assert_shows_the_image(client, url):
    assert client.logprobs(chat([image_part(url)])) == pytest.approx(
        client.logprobs(chat([image_part(IMAGE)])), abs=1e-5
    )


def test_nothing_is_fetched_or_read_by_default(server, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    with mock_host() as (host, asked):
        for url in (f"http://{host}/image", f"HTTP://{host}/image", f"file://{tmp_path}/a.png", f"{tmp_path}/a.png"):
            assert "is not fetched" in refusal(ask(server, url))
            assert "is not fetched" in refusal(server.chat(chat([{"type": "video_url", "video_url": {"url": url}}])))
    assert not asked


def test_hosts_are_checked_at_every_redirect(tiny):
    with mock_host() as (allowed, _), mock_host() as (other, asked):
        with running(tiny("qwen2_5_vl"), access=MediaAccess(hosts=[allowed]), max_body_bytes=1 << 20) as client:
            for path in ("/image", "/to//image", f"/to/http://{allowed}/image"):
                assert_shows_the_image(client, f"http://{allowed}{path}")
            for url in (
                other,
                f"{allowed}@{other}",
                f"{other}#@{allowed}",
                f"{allowed}/to/http://{other}",
                f"{allowed}/to///{other}",
            ):
                assert "is not fetched" in refusal(ask(client, f"http://{url}/image"))
            for path, message in {"/loop": "redirects", "/gone": "404", "/large": "over 1 MB"}.items():
                assert message in refusal(ask(client, f"http://{allowed}{path}"))
        assert not asked


def test_a_slow_host_holds_up_nothing(tiny):
    with mock_host() as (host, asked), running(tiny("qwen2_5_vl"), access=MediaAccess(hosts=[host])) as client:
        with ExitStack() as requests:
            for _ in range(33):
                requests.enter_context(
                    unread(client, "/v1/chat/completions", messages=chat([image_part(f"http://{host}/drip")]))
                )
            eventually(lambda: len(asked) == 32)
            assert ask(client, IMAGE).status_code == 200 and "hung up" not in asked
        eventually(lambda: asked.count("hung up") >= 32)
        with patch("vltrain.inputs.media.access.SECONDS_TO_FETCH", 0.2):
            assert "took over" in refusal(ask(client, f"http://{host}/drip"))


def test_files_are_checked_after_their_links(tiny, tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(IMAGE)
    (inside / "link.png").symlink_to(outside / "a b.png")
    (inside / "folder").symlink_to(outside)
    (inside / "alias.png").symlink_to("a b.png")
    os.mkfifo(inside / "pipe")
    with running(tiny("qwen2_5_vl"), access=MediaAccess(folders=[inside])) as client:
        for url in (f"file://{inside}/a%20b.png", f"file:{inside}/a b.png", f"{inside}/a b.png", "alias.png"):
            assert_shows_the_image(client, url)
        for name in ("link.png", "folder/a b.png", "../media-private/a b.png", "%2e%2e/media-private/none.png", "\0"):
            assert "is not fetched" in refusal(ask(client, f"file://{inside}/{name}"))
        assert "not a plain file" in refusal(ask(client, "pipe"))
        with patch("vltrain.inputs.media.access.os.path.realpath", lambda path, **_: path):  # as if the link came later
            assert "is not fetched" in refusal(ask(client, "link.png"))


@pytest.mark.parametrize("fields", [{"hosts": ["http://a"]}, {"hosts": ["*"]}, {"counts": {"images": 1}}])
def test_a_flag_that_would_match_nothing_is_refused(fields):
    with pytest.raises(UserError, match="--"):
        MediaAccess(**fields).check()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + IMAGE[24:29]
    return IMAGE[:12] + header + struct.pack(">I", zlib.crc32(header)) + IMAGE[33:]


def frames(content, count):
    url = "data:video/png;base64," + ",".join([base64.b64encode(content).decode()] * count)
    return {"type": "video_url", "video_url": {"url": url}}


def test_limits_refuse_before_any_decoding(tiny, tmp_path):
    access, clip = MediaAccess(counts={"image": 2}), write_video(tmp_path / "a.mp4", [noise(16, 16)] * 12)
    with running(tiny("qwen2_5_vl"), access=access, max_body_bytes=6 << 20) as client:
        assert client.chat(chat([image_part(IMAGE)] * 2)).status_code == 200
        with (
            patch.object(ImageFile.ImageFile, "load") as load,
            patch("vltrain.inputs.media.videos.MAX_FILE_FRAMES", 11),
        ):
            for parts, message in [
                ([image_part(IMAGE)] * 3, "--limit-mm-per-prompt"),
                ([image_part(claiming(9000, 9000))], "80,000,000"),
                ([image_part(claiming(90000, 90000))], "too large"),
                ([frames(claiming(9000, 9000), 2)], "80,000,000"),
                ([frames(png(noise(2, 2)), 1025)], "1024"),
                ([video(clip)], "over 11 frames"),
                (["word " * 10**6], "or more tokens"),
            ]:
                assert message in refusal(client.chat(chat(parts)))
        assert not load.called
        for arguments, message in [("[" * 984 + "]" * 984, "nested"), (" " * (2 << 20), "characters")]:
            call = {"function": {"name": "f", "arguments": arguments}}
            assert message in refusal(client.chat([{"role": "assistant", "content": None, "tool_calls": [call]}]))
        assert "logprobs" in refusal(client.post("/v1/completions", prompt=[1] * 2000, n=128, echo=True, logprobs=20))
        assert "2048" in refusal(client.post("/v1/completions", prompt=["a"] * 17, n=128))
        for content in (bytes(7 << 20), iter([bytes(1 << 20)] * 7)):
            assert "6 MB" in refusal(client.http.post("/v1/chat/completions", content=content), 413)
        for content, message in [(b"[" * 10**5, "nested"), (b"[" + b"0," * 2_100_000 + b"0]", "values")]:
            assert message in refusal(client.http.post("/v1/chat/completions", content=content))


STRINGS = st.text('"\\[]{},é', max_size=5)


@given(st.recursive(STRINGS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3)))
def test_depth_is_measured_outside_the_strings(value):
    def depth(each):
        return (
            0
            if isinstance(each, str)
            else 1 + max(map(depth, each.values() if isinstance(each, dict) else each), default=0)
        )

    def wrapped(levels):
        return b"[" * levels + json.dumps(value, ensure_ascii=False).encode() + b"]" * levels

    assert parse_json(fitting := wrapped(MAX_DEPTH - depth(value)), "it") == json.loads(fitting)
    with pytest.raises(UserError, match="nested"):
        parse_json(wrapped(MAX_DEPTH + 1 - depth(value)), "it")
