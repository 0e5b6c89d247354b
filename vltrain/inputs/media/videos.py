"""The one video loader: a file through PyAV, or a list of frames. Only the frames asked for are ever kept."""

import hashlib
import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from vltrain.errors import UserError
from vltrain.inputs.media.images import ImageSource

# Named one by one, since a playlist would make FFmpeg open other files and URLs.
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "ogg", "asf", "gif")
_EXACT_SEEKING = {"mp4", "matroska"}
MAX_FRAME_PIXELS = 8192 * 4608
MAX_FILE_FRAMES = 216_000  # two hours at 30 a second
SECONDS_TO_READ = 300


@dataclass(frozen=True)
class Timeline:
    """When each frame is shown."""

    times: np.ndarray  # seconds from the first frame
    fps: float  # on average

    @staticmethod
    def steady(frames: int, fps: float) -> "Timeline":
        return Timeline(np.arange(frames) / fps, fps)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def duration(self) -> float:
        return len(self) / self.fps

    @property
    def is_steady(self) -> bool:
        """Within a frame, since containers round their time stamps."""
        return bool(np.abs(self.times * self.fps - np.arange(len(self))).max() < 1)


@dataclass(frozen=True)
class _Index:
    timeline: Timeline
    size: tuple[int, int]  # as stored
    quarter_turns: int  # anticlockwise
    stamps: np.ndarray | None  # each frame's, where the container seeks exactly
    keyframes: np.ndarray


class VideoFile:
    """A video as a file or as encoded bytes."""

    kind = "video"

    def __init__(self, data: Path | bytes) -> None:
        self.data = data

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else "<inline video>"

    @property
    def timeline(self) -> Timeline:
        return self._index.timeline

    @property
    def size(self) -> tuple[int, int]:
        """Upright width and height."""
        width, height = self._index.size
        return (height, width) if self._index.quarter_turns % 2 else (width, height)

    def check(self) -> None:
        _ = self._index

    def digest(self) -> bytes:
        with self._file() as file:
            return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        """Upright, one at a time. `wanted` never falls."""
        index, position = self._index, -1
        with self._open() as (container, stream):
            decoded = _in_time(container.decode(stream))
            for target in wanted:
                keyframe = index.keyframes[index.keyframes <= target].max(initial=0)
                if index.stamps is not None and keyframe > position + 1:
                    container.seek(int(index.stamps[keyframe]), stream=stream)
                    decoded = _in_time(container.decode(stream))
                while position < target:
                    if (frame := next(decoded, None)) is None:
                        raise ValueError(f"it ends before frame {target}")
                    position = position + 1 if index.stamps is None else int(index.stamps.searchsorted(frame.pts))
                    shown = frame
                pixels = shown.to_ndarray(width=index.size[0], height=index.size[1], format="rgb24")
                yield Image.fromarray(np.rot90(pixels, index.quarter_turns))

    @cached_property
    def _index(self) -> _Index:
        """From the packets, without decoding them: headers often lack the frame count, and never list the times."""
        with self._open() as (container, stream):
            if (first := next(container.decode(stream), None)) is None:
                raise ValueError("it has no frames")
        with self._open() as (container, stream):
            every = ((p.pts, p.is_keyframe, p.is_discard) for p in _in_time(container.demux(stream)) if p.size)
            packets = list(islice(every, MAX_FILE_FRAMES + 1)) if stream.frames <= MAX_FILE_FRAMES else []
            if max(len(packets), stream.frames) > MAX_FILE_FRAMES:
                raise UserError(f"the video {self} has over {MAX_FILE_FRAMES:,} frames. Send a part of it.")
            rate, tick = float(stream.average_rate or stream.guessed_rate or 0), float(stream.time_base)
            seeks = bool(_EXACT_SEEKING & set(container.format.name.split(",")))
            if seeks and _is_cut_off(container, stream):
                raise ValueError("it is cut off")
            shown = [(stamp, is_key) for stamp, is_key, hidden in packets if not hidden]
            timeline, stamps = Timeline.steady(len(shown), rate or 1), None
            if len(shown) > 1 and len({stamp for stamp, _ in shown} - {None}) == len(shown):
                shown.sort()
                stamps = np.array([stamp for stamp, _ in shown])
                times = (stamps - stamps[0]) * tick
                if not rate or not Timeline(times, rate).is_steady:
                    timeline = Timeline(times, (len(times) - 1) / times[-1])
            elif len(shown) > 1 and not rate:
                raise ValueError("it has neither time stamps nor a frame rate")
        keyframes = np.flatnonzero([is_key for _, is_key in shown])
        turns = round(first.rotation / 90) % 4
        return _Index(timeline, (first.width, first.height), turns, stamps if seeks else None, keyframes)

    @contextmanager
    def _file(self, also_damage: type[Exception] = OSError) -> Iterator[BinaryIO]:
        if isinstance(self.data, Path) and not os.path.isfile(self.data):  # noqa: PTH113 (never raises)
            raise UserError(f"the video {str(self)[:300]} does not exist, or is not a file. Correct its path.")
        try:
            with self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data) as file:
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
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise ValueError(f"its frames have over {MAX_FRAME_PIXELS:,} pixels")
            stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            yield container, stream


def _in_time(items: Iterator[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + SECONDS_TO_READ
    for item in items:
        if time.monotonic() > deadline:
            raise ValueError(f"reading it took over {SECONDS_TO_READ} seconds")
        yield item


def _is_cut_off(container: Any, stream: Any) -> bool:
    """Whether the container's own index points past the end of the file."""
    entries = stream.index_entries
    return len(entries) > 0 and entries[-1].pos + entries[-1].size > container.size


class FrameList:
    """A video as images that were already sampled, at `fps` if that is known."""

    kind = "video"

    def __init__(self, images: Sequence[ImageSource], fps: float | None = None) -> None:
        self.images, self.fps = images, fps

    def __str__(self) -> str:
        return f"{self.images[0]} and {len(self.images) - 1} more frame(s)"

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
        return hashlib.sha256(b"frames" + b"".join(image.digest() for image in self.images)).digest()

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        return (self.images[index].load() for index in wanted)


@dataclass(frozen=True)
class Clip:
    """The frames of a video that the model sees."""

    video: VideoFile | FrameList
    timeline: Timeline  # of all frames
    indices: tuple[int, ...]

    @property
    def times(self) -> list[float]:
        return self.timeline.times[list(self.indices)].tolist()

    def frames(self) -> Iterator[Image.Image]:
        return self.video.frames(self.indices)
