"""The one video loader: a file through PyAV, or a list of frames. Only the frames asked for are ever kept."""

import hashlib
import io
import math
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from vltrain.errors import UserError
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.media.suffixes import cure_for_absent
from vltrain.inputs.media.timeline import WHOLE, Timeline, TimeSpan
from vltrain.inputs.media.video_index import Packets, VideoIndex, index_of
from vltrain.platform.file_cache import FileCache
from vltrain.platform.lfs import POINTER_START, refuse_lfs_pointer

# Named one by one, since a playlist would make FFmpeg open other files and URLs.
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "ogg", "asf", "gif")
MAX_FRAME_PIXELS = 8192 * 4608
MAX_FILE_FRAMES = 216_000  # two hours at 30 a second
SECONDS_TO_READ = 300

INDEXES = FileCache[VideoIndex](128 << 20, lambda index: index.bytes)
_DIGESTS = FileCache[bytes](32 << 20, len)


class VideoFile:
    """A video as a file or as encoded bytes, or a span of one."""

    kind = "video"

    def __init__(self, data: Path | bytes, span: TimeSpan = WHOLE) -> None:
        self.data, self.span = data, span
        self._key: Hashable = None

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else "<inline video>"

    @property
    def selection(self) -> str:
        """Which part of the file this is. Empty for all of it."""
        return str(self.span)

    @property
    def timeline(self) -> Timeline:
        return self._index().timeline.within(self.span, self)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, as a player shows it."""
        return self._index().display.size

    def check(self) -> None:
        _ = self.timeline

    def digest(self) -> bytes:
        key = self._content_key()
        return _with_span(key if isinstance(key, bytes) else _DIGESTS.get(key, self._read_digest), self.span)

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        """Those at the timeline's `wanted` moments, which never fall. One at a time, as a player shows them."""
        index = self._index()
        with ExitStack() as files:
            opened, keyframes, position = files.enter_context(self._open()), index.keyframes, -1
            decoded, shown = _decoded(*opened, index), None
            for target in self.timeline.frames(wanted):
                nearest = keyframes[keyframes <= target][:-3:-1]
                if len(nearest) and nearest[0] > position + 1:
                    # A seek may land late, and a stream without whole keyframes gives its first picture late.
                    for keyframe in nearest:
                        decoded = _decoded(*opened, index, keyframe)
                        position, shown = next(decoded, (target + 1, None))
                        if position <= target:
                            break
                    else:
                        keyframes, position = keyframes[:0], -1
                        decoded = _decoded(*files.enter_context(self._open()), index)
                while position < target:
                    if (following := next(decoded, None)) is None:
                        raise ValueError(f"it ends before frame {target}")
                    position, shown = following
                yield index.display.image_of(shown)

    def _content_key(self) -> Hashable:
        """Differs once the file has changed."""
        if self._key is None:
            if isinstance(self.data, bytes):
                self._key = hashlib.sha256(self.data).digest()
            else:
                with self._file() as file:
                    state = os.fstat(file.fileno())
                self._key = self.data, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns
        return self._key

    def _read_digest(self) -> bytes:
        with self._file() as file:
            return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]

    def _index(self) -> VideoIndex:
        return INDEXES.get(self._content_key(), self._read_index)

    def _read_index(self) -> VideoIndex:
        """From the packets, without decoding them: headers often lack the frame count, and never list the times."""
        with self._open() as (container, stream):
            every = _in_time(packet for packet in container.demux(stream) if packet.size)
            packets = Packets.of(islice(every, MAX_FILE_FRAMES + 1 if stream.frames <= MAX_FILE_FRAMES else 0))
            if max(len(packets), stream.frames) > MAX_FILE_FRAMES:
                raise UserError(f"the video {self} has over {MAX_FILE_FRAMES:,} frames. Send a part of it.")
        with self._open() as (container, stream):
            index = index_of(packets, container, stream, _frames(stream, container.demux(stream), packets.skipped))
            _check_pixels(index.display.size)
            return index

    @contextmanager
    def _file(self, also_damage: type[Exception] = OSError) -> Iterator[BinaryIO]:
        if isinstance(self.data, Path) and not os.path.isfile(self.data):  # noqa: PTH113 (never raises)
            cure = cure_for_absent(self.data, "video")
            raise UserError(f"the video {str(self)[:300]} does not exist, or is not a file. {cure}")
        try:
            with self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data) as file:
                refuse_lfs_pointer(file.read(len(POINTER_START)), str(self))
                file.seek(0)
                yield file
        except UserError:
            raise
        except (also_damage, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(
                f"the video {self} is damaged or unreadable ({reason}). Replace it with one of "
                f"{', '.join(_CONTAINERS)}."
            ) from None

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError as error:
            raise UserError(
                f"the video {self} needs PyAV, which can't be imported ({error}). Run `pip install av`, or give the "
                "video as a list of frames."
            ) from None
        options = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
        with (
            self._file(av.FFmpegError) as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError("it has no pictures that can be decoded")
            _check_pixels((stream.width, stream.height))
            stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            yield container, stream


def _decoded(container: Any, stream: Any, index: VideoIndex, keyframe: int | None = None) -> Iterator[tuple[int, Any]]:
    """Frames with their numbers, from that keyframe on, or from the start of a container that was just opened."""
    import av

    if index.stamps is None:
        yield from enumerate(_frames(stream, container.demux(stream), index.skipped))
        return
    packets, skipped = container.demux(stream), index.skipped
    if keyframe is not None:
        stamp = int(index.stamps[keyframe])
        try:
            container.seek(stamp - index.lead, stream=stream)
        except av.FFmpegError:  # such as a file without an index
            return
        packets, skipped = dropwhile(lambda each: not each.is_keyframe or (each.pts or 0) < stamp, packets), 0
    for frame in _frames(stream, packets, skipped):
        if frame.pts is not None and frame.pts >= index.stamps[0]:
            yield int(index.stamps.searchsorted(frame.pts)), frame


def _frames(stream: Any, packets: Iterator[Any], skipped: int) -> Iterator[Any]:
    for packet in islice(_in_time(packets), skipped, None):
        yield from stream.decode(packet)


def _in_time(items: Iterator[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + SECONDS_TO_READ
    for item in items:
        if time.monotonic() > deadline:
            raise ValueError(f"reading it took over {SECONDS_TO_READ} seconds")
        yield item


def _check_pixels(size: tuple[int, int]) -> None:
    if math.prod(size) > MAX_FRAME_PIXELS:
        raise ValueError(f"its frames have over {MAX_FRAME_PIXELS:,} pixels")


def _with_span(digest: bytes, span: TimeSpan) -> bytes:
    return digest if span == WHOLE else hashlib.sha256(digest + str(span).encode()).digest()


class FrameList:
    """A video as images that were already sampled, at `fps` if that is known."""

    kind = "video"

    def __init__(self, images: Sequence[ImageSource], fps: float | None = None, span: TimeSpan = WHOLE) -> None:
        self.images, self.fps, self.span = images, fps, span

    def __str__(self) -> str:
        return f"{self.images[0]} and {len(self.images) - 1} more frame(s)"

    @property
    def selection(self) -> str:
        return str(self.span)

    @cached_property
    def size(self) -> tuple[int, int]:
        first = self.images[0]
        if other := next((image for image in self.images if image.size != first.size), None):
            raise UserError(f"the frames {first} and {other} differ in size. Give a video's frames one size.")
        return first.size

    def check(self) -> None:
        for image in self.images:
            image.check()

    def digest(self) -> bytes:
        whole = hashlib.sha256(b"frames" + b"".join(image.digest() for image in self.images)).digest()
        return _with_span(whole, self.span)

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        return (self.images[index].load() for index in wanted)


@dataclass(frozen=True)
class Clip:
    """The frames of a video that the model sees."""

    video: VideoFile | FrameList
    timeline: Timeline
    indices: tuple[int, ...]  # of the timeline's moments

    @property
    def times(self) -> list[float]:
        return self.timeline.times(self.indices)

    def frames(self) -> Iterator[Image.Image]:
        return self.video.frames(self.indices)
