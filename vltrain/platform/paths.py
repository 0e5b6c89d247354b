"""Paths as users type them, and files that survive a crash."""

import os
from pathlib import Path


def typed_path(text: str | Path) -> Path:
    """`~` is the home folder. Unlike with `Path.expanduser`, a name such as `~draft.png` stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def find_path(folder: Path, text: str) -> Path:
    """As typed if that exists, and otherwise as if typed on Windows or with stray spaces around it."""
    typed, tidy = folder / typed_path(text), text.strip().replace("\\", "/")
    return typed if tidy == text or os.path.lexists(typed) else folder / typed_path(tidy)


def cache_folder() -> Path:
    return typed_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vltrain"


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    """A crash leaves the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8", errors="replace")
    sync(partial)
    partial.replace(path)
    sync(path.parent)
