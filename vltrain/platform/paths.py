"""Paths as users type them, files that survive a crash, and what to say when a file can't be used."""

import errno
import os
from pathlib import Path

_CURES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its permissions and those of its folders"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files"),
    errno.EFBIG: "Raise the limit on a file's size",
    errno.EROFS: "Use a file system that can be written",
    errno.EIO: "Check the disk",
}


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
    """A crash leaves the old content or the new, never a part. Only its owner may read it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600)
    partial.write_text(text, "utf-8", errors="replace")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def cause_and_cure(error: OSError) -> str:
    """The end of a message such as "x can't be written", without its full stop: "(Disk full). Free some space"."""
    return f"({error.strerror or error}). {_CURES.get(error.errno or 0, 'Check that path')}"
