"""Writing an export's or an adapter's folder: one writer at a time, whole, and without losing a user's files."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from vltrain.checkpoint.folder import SETTINGS_FILE, read_json
from vltrain.checkpoint.hub import reading
from vltrain.checkpoint.model_files import without_local_paths, write_files
from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure, sync
from vltrain.training.export.model_card import CARD_FILE, is_card, is_unedited_card
from vltrain.training.run.identity import file_digest

logger = logging.getLogger(__name__)

WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "adapter_config.json")  # a folder opens only once it has its own
SECOND_CARD = "MODEL_CARD.md"


@contextmanager
def writing_folder(target: Path, replace: bool, is_stale: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """A path to make the folder at, with room for scratch beside it. Its files move to `target` once all are whole.

    Unless an earlier one is to be replaced, the target must be new or empty. Of the files that are not written again,
    the earlier weights go, and those that `is_stale` names.
    """
    try:
        target = target.resolve()
        with _claimed(target) as work:
            if not replace:
                require_empty(target)
            new = work / "new"
            yield new
            _note_digests(new)
            for path in (*new.iterdir(), new):
                sync(path)
            if target.exists():
                _move_in(new, target, work / "old", is_stale)
            else:
                sync(new.rename(target).parent)
    except OSError as error:
        raise UserError(f"{target} can't be written {cause_and_cure(error)}, and run the same command again.") from None


def require_empty(target: Path) -> None:
    """What is there may be an input, so the cure is never to remove it."""
    with reading(target):
        if target.exists() and (not target.is_dir() or set(target.iterdir()) - {_work_folder(target)}):
            raise UserError(f"{target} already exists. Name a new or an empty folder.")


def _work_folder(target: Path) -> Path:
    """Inside a target that exists, since that may be a mount."""
    return (target if target.is_dir() else target.parent) / f".{target.name}.partial"


@contextmanager
def _claimed(target: Path) -> Iterator[Path]:
    """A hidden folder, emptied of what a killed writer left."""
    (work := _work_folder(target)).mkdir(parents=True, exist_ok=True)
    lock_file = work / ".lock"

    def clear() -> None:
        for path in set(work.iterdir()) - {lock_file}:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except (Timeout, FileNotFoundError):  # its holder is at work, or has just removed it
        raise UserError(f"another export is being written to {target}. Wait for it, or name another folder.") from None
    try:
        clear()
        yield work
    finally:
        with suppress(OSError):
            clear()
            lock_file.unlink()
        lock.release()  # first, since NFS keeps an open file in its folder
        with suppress(OSError):
            work.rmdir()


def _digest(path: Path) -> str:
    return file_digest(path)[:16]


def _note_digests(folder: Path) -> None:
    """So that the next writer can tell which files were edited. The card holds its own."""
    if settings := read_json(folder / SETTINGS_FILE):
        small = (path for path in sorted(folder.iterdir()) if not WEIGHTS.fullmatch(path.name))
        digests = {path.name: _digest(path) for path in small if path.name not in (SETTINGS_FILE, CARD_FILE)}
        write_files(folder, {SETTINGS_FILE: {**settings, "digests": digests}})


def _move_in(new: Path, target: Path, old: Path, is_stale: Callable[[Path], bool]) -> None:
    """File by file, so that a user's own are never touched. A crash leaves no mix of old and new that would open."""
    if (target / CARD_FILE).is_file() and (new / CARD_FILE).exists() and not is_card(target / CARD_FILE):
        (new / CARD_FILE).rename(new / SECOND_CARD)
        logger.info("%s is not ours, so the model card is %s.", target / CARD_FILE, SECOND_CARD)
    incoming = {path.name for path in new.iterdir()}
    present = sorted((path for path in target.iterdir() if path.is_file()), key=lambda path: path.name not in _CONFIGS)
    kinds = {found[1] for name in incoming if (found := WEIGHTS.fullmatch(name))}  # a model's, or an adapter's
    weights = [path for path in present if (found := WEIGHTS.fullmatch(path.name)) and found[1] in kinds]
    outgoing = [path for path in present if path.name in incoming or path in weights or is_stale(path)]
    edited = _edited([path for path in outgoing if path.name in incoming], new, target)
    old.mkdir()
    for path in outgoing:
        if path in edited:
            names = (f"{path.stem}.edited-{number}{path.suffix}" for number in count(1))
            kept = path.rename(next(target / name for name in names if not os.path.lexists(target / name)))
            logger.warning("%s had been edited, and is written anew. Your version is now %s.", path, kept.name)
        elif path.name != SETTINGS_FILE:  # its digests are needed until all others have gone
            path.rename(old / path.name)
    for name in sorted(incoming, key=lambda name: (name in _CONFIGS, name != SETTINGS_FILE)):
        if name in _CONFIGS:
            sync(target)
        (new / name).replace(target / name)
    sync(target)


def _edited(paths: list[Path], new: Path, target: Path) -> list[Path]:
    digests = {}
    with suppress(UserError):
        digests = read_json(target / SETTINGS_FILE).get("digests", {})

    def is_edited(path: Path) -> bool:
        if path.name in (CARD_FILE, SECOND_CARD):
            return not is_unedited_card(path)
        if path.name in digests:
            return _digest(path) not in (digests[path.name], _digest(new / path.name))
        # The first release noted no digests, and wrote these differently. Any other that differs is a user's.
        is_ours = path.name in (*_CONFIGS, SETTINGS_FILE, "server.py") or WEIGHTS.fullmatch(path.name)
        return not is_ours and not _says_the_same(path, new / path.name)

    return list(filter(is_edited, paths))


def _says_the_same(old: Path, new: Path) -> bool:
    with suppress(UserError):  # one is no JSON
        return without_local_paths({old.name: read_json(old)}) == {old.name: read_json(new)}
    return old.read_bytes() == new.read_bytes()
