"""A data file's bytes and text, whether or not it is compressed."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure

ABSENT = "absent"  # a file's state
ZIP_START = b"PK\x03\x04"
IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avif|hei[cx]|mif1)", re.DOTALL
)
_LITTER = re.compile(r"(^|/)(\.|~\$|__MACOSX|(__pycache__|@eaDir|lost\+found|\$RECYCLE\.BIN)(/|$))")
_FAULTS = (
    OSError,
    EOFError,
    UnicodeError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
_STAMP_STRETCHES, _STRETCH_BYTES = 4, 1 << 16


def is_litter(name: str) -> bool:
    """What systems and editors leave behind, by its path within a folder or an archive."""
    return bool(_LITTER.search(name))


def zip_members(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if not name.endswith("/") and not is_litter(name)]


def _unpacking(file: io.BufferedReader, stack: ExitStack) -> Any:
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b\x08"):
        return gzip.open(file)
    if re.match(rb"BZh[1-9]1AY", start):
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(file, compression="zstd"))
    if start.startswith(ZIP_START):
        if len(members := zip_members(archive := stack.enter_context(zipfile.ZipFile(file)))) == 1:
            return archive.open(members[0])
        file.seek(0)
    return file


@contextmanager
def read_faults(path: Path) -> Iterator[None]:
    """zipfile raises a RuntimeError for a password, and for a method that it lacks."""
    try:
        yield
    except _FAULTS as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"{error.filename or path} can't be read {cause_and_cure(error)}.") from None
        raise UserError(f"{path} is damaged, cut off or encrypted ({error}). Write it again.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A zip archive counts as a compressed file if it holds just one."""
    with read_faults(path), ExitStack() as stack:
        yield stack.enter_context(_unpacking(stack.enter_context(path.open("rb")), stack))


def start_of(path: Path, size: int = 512) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


def _is_utf8(path: Path) -> bool:
    """Plain ASCII doesn't count, since some encodings are written in it."""
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, "utf-8")
        try:
            return not min((chunk.isascii() for chunk in iter(lambda: text.read(1 << 20), "")), default=True)
        except UnicodeDecodeError:
            return False


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """`encoding` is for a file that is not Unicode, so that one setting suits a recipe's every file.

    A byte that doesn't decode becomes a lone surrogate, so that only its record fails.
    """
    start = start_of(path, 4)
    found: str = json.detect_encoding(start) if any(start) else "utf-8"  # zeroed bytes are damage, not UTF-32
    if encoding and found == "utf-8" and not _is_utf8(path):
        found = encoding
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, found, errors="surrogateescape")


def stamp(content: Path | bytes) -> bytes:
    """A digest of a small file, or of a large one's size and some stretches, so that all videos needn't be read."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        file.seek(0)
        for index in range(_STAMP_STRETCHES):
            file.seek(max(file.tell(), (size - _STRETCH_BYTES) * index // (_STAMP_STRETCHES - 1)))
            digest.update(file.read(_STRETCH_BYTES))
    return digest.digest()


def file_state(path: Path | str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (quicker, for a million of them)
    except (OSError, ValueError):
        return ABSENT
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
