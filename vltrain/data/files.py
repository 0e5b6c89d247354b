"""Find data files, and read JSON Lines with their line numbers."""

import codecs
import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from vltrain.errors import UserError
from vltrain.platform.paths import typed_path

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


_STAMP_STRETCHES, _STRETCH_BYTES = 4, 1 << 16


def stamp(path: Path) -> bytes:
    """A digest of a small file, or of a large one's size and some stretches, so that all videos needn't be read."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for index in range(_STAMP_STRETCHES):
            file.seek(max(file.tell(), (size - _STRETCH_BYTES) * index // (_STAMP_STRETCHES - 1)))
            digest.update(file.read(_STRETCH_BYTES))
    return digest.digest()


def find_files(entries: Sequence[str]) -> list[Path]:
    """Each entry is a file, a folder of .jsonl files, or a glob."""
    files = []
    for entry in entries:
        path = typed_path(entry)
        if path.is_file():
            found = [path]
        elif path.is_dir():
            found = sorted(path.glob("*.jsonl"))
        else:
            found = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207 (absolute)
        if not found:
            raise UserError(
                f"there is no JSON Lines file at '{entry}'. Give a file, a folder of .jsonl files or a glob; "
                f"relative paths start from {Path.cwd()}."
            )
        files += found
    return files


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank. A byte that doesn't decode becomes a lone surrogate, so that only its line fails."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                # Files joined end to end have byte-order marks in the middle too.
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path} can't be read ({error}). Save it as JSON Lines in UTF-8.") from None
