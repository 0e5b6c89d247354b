"""Which media a client of the server may name, and how much of them it may send."""

import asyncio
import os
import re
import ssl
import stat
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx

from vltrain.errors import UserError
from vltrain.inputs.media.images import MAX_PIXELS

MAX_LISTED_FRAMES = 1024
DEFAULT_COUNTS = {"image": 256, "video": 16}
MAX_REDIRECTS = 5
SECONDS_TO_FETCH = 30
_LONGEST_PATH = 4096


class MustFetch(Exception):
    """A URL was named where the caller isn't ready to wait."""


@dataclass
class MediaAccess:
    """By default a client can name nothing, and sends its media in the request. Each request has its own copy."""

    folders: Sequence[Path] = ()
    hosts: Sequence[str] = ()  # each a name or an address, with or without a port
    counts: Mapping[str, int] = field(default_factory=dict)
    max_pixels: int = MAX_PIXELS
    max_bytes: int = 128 << 20  # of all that a request names
    taken: int = 0
    abandoned: threading.Event | None = None  # ends a fetch; without one, none begins

    def check(self) -> None:
        """That the flags make sense."""
        for folder in self.folders:
            if not folder.is_dir():
                raise UserError(f"--allowed-local-media-path names {folder}, which is not a folder. Correct it.")
        for host in self.hosts:
            _host_and_port(host)
        for kind, count in self.counts.items():
            if kind not in (*DEFAULT_COUNTS, "audio") or type(count) is not int or count < 0:
                raise UserError(f"--limit-mm-per-prompt sets {kind} to {count!r}. Give image or video a count.")

    def check_counts(self, counts: Mapping[str, int]) -> None:
        for kind, limit in {**DEFAULT_COUNTS, **self.counts}.items():
            if counts.get(kind, 0) > limit:
                raise UserError(
                    f"the messages have {counts[kind]} {kind}(s), and the limit is {limit}. Send fewer, or raise the "
                    "server's --limit-mm-per-prompt."
                )

    def read(self, name: str) -> bytes:
        """The content is taken at once, so that what was checked is what is decoded."""
        room = self.max_bytes - self.taken
        is_url = name.lower().startswith(("http://", "https://"))
        content = self._fetch(name, room) if is_url else self._read_file(name, room)
        if len(content) > room:
            raise UserError(f"the media named in the messages are over {self.max_bytes >> 20} MB. Use smaller ones.")
        self.taken += len(content)
        return content

    def _read_file(self, name: str, room: int) -> bytes:
        # One message, whether or not the file exists: a client learns nothing about other folders.
        refusal = UserError(
            f"{name[:80]} is not fetched. Send it as a base64 data URL, or keep it in a folder that the server's "
            "--allowed-local-media-path names."
        )
        if not self.folders or len(name) > _LONGEST_PATH:
            raise refusal
        path = unquote(re.sub("^file:(//(localhost(?=/))?)?", "", name)) if name.startswith("file:") else name
        try:
            real = Path(os.path.realpath(self.folders[0] / path))
        except ValueError:
            raise refusal from None
        if not self._is_inside(real):
            raise refusal
        try:
            with open(real, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK)) as file:
                # A link may have been put in its way since, so what was really opened is checked again.
                if not self._is_inside(Path(f"/proc/self/fd/{file.fileno()}").readlink()):
                    raise refusal
                if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    raise UserError(f"{name[:80]} is not a plain file. Name one.")
                return file.read(min(room, status.st_size) + 1)
        except OSError as error:
            raise UserError(f"{name[:80]} can't be read ({error.strerror}). Correct its path.") from None

    def _is_inside(self, real: Path) -> bool:
        return any(real.is_relative_to(folder.resolve()) for folder in self.folders)

    def _fetch(self, name: str, room: int) -> bytes:
        try:
            url = self._allowed(httpx.URL(name))
            if self.abandoned is None:
                raise MustFetch
            return asyncio.run(_in_time(self._follow(url, room), self.abandoned))
        except UserError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
            raise UserError(f"{name[:80]} could not be fetched ({error}). Correct the URL.") from None

    async def _follow(self, url: httpx.URL, room: int) -> bytes:
        # The environment's proxies and stored passwords are the operator's, not the client's.
        settings: dict[str, Any] = {"trust_env": False, "verify": _certificates(), "timeout": None}
        async with httpx.AsyncClient(headers={"Accept-Encoding": "identity"}, **settings) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request:
                        url = self._allowed(response.next_request.url)
                        continue
                    if response.status_code != 200:
                        raise httpx.HTTPError(f"its server answered {response.status_code}")
                    content = bytearray()
                    async for chunk in response.aiter_raw():
                        content += chunk
                        if len(content) > room:
                            break
                    return bytes(content)
        raise httpx.HTTPError(f"it redirects more than {MAX_REDIRECTS} times")

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
        allowed = set(map(_host_and_port, self.hosts))
        if url.scheme not in ("http", "https") or not allowed & {(url.host, None), (url.host, port)}:
            raise UserError(
                f"{str(url)[:80]} is not fetched. Send it as a base64 data URL, or add its host to the server's "
                "--allowed-media-domains."
            )
        return url


async def _in_time(fetch: Coroutine[Any, Any, bytes], abandoned: threading.Event) -> bytes:
    """httpx's own timeouts are for each read, so a host that sends a byte at a time would never meet them."""
    task, deadline = asyncio.create_task(fetch), time.monotonic() + SECONDS_TO_FETCH
    while not (await asyncio.wait([task], timeout=0.1))[0]:
        if abandoned.is_set() or time.monotonic() > deadline:
            raise httpx.HTTPError(f"it took over {SECONDS_TO_FETCH} seconds")
    return task.result()


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"any://{f'[{entry}]' if entry.count(':') > 1 and '[' not in entry else entry}")
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    if not url.host or set(entry) & set("/*@?#, "):
        raise UserError(
            f"--allowed-media-domains names '{entry}'. Give a host such as images.example.com, or host:port."
        )
    return url.host, url.port
