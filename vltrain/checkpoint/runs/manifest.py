"""A checkpoint's manifest, and the files that it vouches for."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from vltrain.checkpoint.hub import reading
from vltrain.errors import UserError
from vltrain.platform.paths import cache_folder, write_whole
from vltrain.platform.terminal import activity

CHECKPOINT_FORMAT = 1
MANIFEST = "checkpoint.json"
_WORTH_REMEMBERING = 1 << 26  # bytes


class DamagedError(UserError):
    pass


def manifest_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / MANIFEST
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version, digest = content["format"], content.pop("sha256", None)
    except OSError as error:
        raise DamagedError(f"{path} can't be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DamagedError(f"{path} is cut off or garbled") from None
    if isinstance(version, int) and version > CHECKPOINT_FORMAT:
        raise UserError(f"{checkpoint} is a checkpoint of format {version}. Upgrade vltrain to open it.")
    if digest != manifest_digest(content):
        raise DamagedError(f"{path} doesn't match its checksum")
    return content


def steps_in(folder: Path) -> list[Path]:
    """The checkpoints in a folder, the newest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def changed_files(folder: Path, digests: dict[str, str]) -> list[str]:
    """Those that are gone, or no longer have their SHA-256."""
    with activity(f"Checking the files of {folder}"), ThreadPoolExecutor(8) as pool:
        found = list(pool.map(_digest, (folder / name for name in digests)))
    return [name for name, own in zip(digests, found, strict=True) if own != digests[name]]


def damage(checkpoint: Path, digests: dict[str, str]) -> str | None:
    """What is wrong with these of its files."""
    for path in (checkpoint / name for name in changed_files(checkpoint, digests)):
        return f"{path} doesn't match its checksum" if path.exists() else f"{path} is missing"
    return None


def _digest(path: Path) -> str | None:
    """A large file is read only once for as long as it stays untouched."""
    with reading(path):
        if not path.is_file():
            return None
        status = path.stat()
        stamp = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        note = cache_folder() / "digests" / hashlib.sha256(ascii(stamp).encode()).hexdigest()
        with suppress(OSError, ValueError):
            return note.read_text("ascii")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        if status.st_size > _WORTH_REMEMBERING:
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(note, digest)
    return digest
