"""The names that mark a file in a folder, or a text in a cell, as media. The format still comes from the content."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vltrain.platform.paths import find_path

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .mpo .png .apng .webp .gif .bmp .dib .tif .tiff .avif .heic .heif .hif "
    ".ppm .pgm .pbm .pnm .jp2 .j2k .jpx .jpf .pdf".split()
)
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .qt .3gp .3g2 .webm .mkv .avi .mpg .mpeg .vob .ts .mts .m2ts .flv .f4v .ogv .wmv .asf".split()
)
# No reader takes these. Passed over as other files are, they would leave a folder's examples out in silence.
UNREAD_IMAGE_SUFFIXES = frozenset(".jxl .svg .psd .tga .ico .exr .hdr .dcm .dng .cr2 .cr3 .nef .arw .orf .raf".split())
_SUFFIXES = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, None: IMAGE_SUFFIXES | VIDEO_SUFFIXES}


def find_media(folder: Path, name: str, kind: str | None = None) -> Path:
    """A name may lack its suffix, as the id 113 does beside 113.jpg."""
    path = find_path(folder, name)
    return found[0] if len(found := _with_suffixes(path, kind)) == 1 else path


def cure_for_absent(path: Path, kind: str) -> str:
    found = _with_suffixes(path, kind)
    return f"It may be {' or '.join(each.name for each in found)}. Add its suffix." if found else "Correct its path."


def _with_suffixes(path: Path, kind: str | None) -> list[Path]:
    if path.suffix.lower() not in _SUFFIXES[None] and not os.path.isfile(path):  # noqa: PTH113 (never raises)
        with suppress(OSError, ValueError):
            suffixes = _suffixes_by_stem(path.parent.absolute(), path.parent.stat().st_mtime_ns).get(path.name, ())
            return [path.with_name(path.name + each) for each in suffixes if each.lower() in _SUFFIXES[kind]]
    return []


@lru_cache(maxsize=32)
def _suffixes_by_stem(folder: Path, modified: int) -> dict[str, list[str]]:
    """One listing serves all records. Trying each suffix would take a network drive 50 lookups for every one."""
    found: dict[str, list[str]] = {}
    for stem, suffix in map(os.path.splitext, sorted(os.listdir(folder))):  # noqa: PTH208 (quicker)
        found.setdefault(stem, []).append(suffix)
    return found
