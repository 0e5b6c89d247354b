"""Archives, which are unpacked into the cache, and the media that a dataset's tables name in them."""

import errno
import logging
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from vltrain.data.cache import cache_root
from vltrain.data.formats.folders import is_media, visible_files
from vltrain.data.formats.splits import without_suffixes, word_of
from vltrain.data.formats.streams import is_litter, read_faults, stamp, start_of
from vltrain.data.formats.table import names_for
from vltrain.data.records.fields import SPARE_NAMES, structured
from vltrain.data.records.reading import Reading, folded, media_folder
from vltrain.errors import UserError
from vltrain.platform.lfs import refuse_lfs_pointer
from vltrain.platform.paths import cause_and_cure, find_path

logger = logging.getLogger(__name__)

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_UTF8_FLAG = 0x800
_DATASETS_URL = re.compile(r"zip://(.+?)::.*|hf://datasets/[^/]+/[^/]+/(.+)")


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename.replace("\\", "/")
    with suppress(UnicodeError):
        return name if member.flag_bits & _UTF8_FLAG else name.encode("cp437").decode()
    return name


def members_of(archive: Path) -> list[str]:
    refuse_lfs_pointer(start_of(archive), archive)
    with read_faults(archive):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                names = list(map(_name_of, zipped.infolist()))
        else:
            with tarfile.open(archive) as tarred:
                names = [each.name for each in tarred if each.isfile()]
    names = [name.removeprefix("./") for name in names if not name.endswith("/")]
    return [name for name in names if not is_litter(name)]


def _extract(archive: Path, folder: Path) -> None:
    def leads_out(name: str) -> UserError:
        return UserError(f"{archive} holds {name}, which leads out of the archive. Pack it again, without such paths.")

    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for member in zipped.infolist():
                member.filename = _name_of(member)
                if ".." in member.filename.split("/"):
                    raise leads_out(member.filename)
                zipped.extract(member, folder)
        return
    with tarfile.open(archive) as tarred:
        try:
            tarred.extractall(folder, filter="data")
        except tarfile.FilterError as error:
            raise leads_out(error.tarinfo.name) from None


def unpacked(archive: Path) -> Path:
    """It is kept until the user deletes it, since a run reads its images for as long as it lasts."""
    refuse_lfs_pointer(start_of(archive), archive)
    own = cache_root().absolute() / f"archives-{os.geteuid()}"
    with read_faults(archive):
        # A stamp alone misses a change in the middle, such as to a table among the images.
        folder = own / f"{without_suffixes(archive.name)}-{stamp(archive).hex()[:16]}-{archive.stat().st_mtime_ns:x}"
        partial = folder.with_name(f"{folder.name}.partial")
        try:
            own.mkdir(0o700, parents=True, exist_ok=True)
            if own.lstat().st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, "it is another user's")
            with FileLock(f"{folder}.lock"), ExitStack() as stack:
                if not folder.is_dir():
                    logger.info("Unpacking %s into %s.", archive, folder)
                    shutil.rmtree(partial, ignore_errors=True)
                    stack.callback(shutil.rmtree, partial, ignore_errors=True)
                    partial.mkdir(mode=0o700)
                    _extract(archive, partial)
                    partial.rename(folder)
        except OSError as error:
            if not error.errno:
                raise
            raise UserError(
                f"{archive} can't be unpacked into {own} {cause_and_cure(error)}, or name another folder in "
                "VLTRAIN_DATA_CACHE."
            ) from None
    return folder


class MediaFinder:
    """Looks in the dataset's other `places`, folders and archives, for media that are not where their table is."""

    def __init__(self, table: Path, places: Sequence[Path], reading: Reading) -> None:
        self._table, self._places, self._start = table, places, media_folder(table, reading.media_root)
        fields = names_for(reading, "images", "videos", "rejected_images", "rejected_videos")
        self._keys = {*fields, *SPARE_NAMES["images"], "url"}

    @cached_property
    def _zipped(self) -> dict[str, list[tuple[Path, str, Path]]]:
        """By file name: the archive, the path within it, and where it now is."""
        found: dict[str, list[tuple[Path, str, Path]]] = {}
        for archive in (place for place in self._places if not place.is_dir()):
            for name in visible_files(folder := unpacked(archive)):
                found.setdefault(name.rpartition("/")[2], []).append((archive, name, folder))
        return found

    def _find(self, text: str) -> str:
        name = (url[1] or url[2]) if (url := _DATASETS_URL.fullmatch(text)) else text
        if "://" in name or not is_media(name.strip()) or os.path.lexists(find_path(self._start, text)):
            return text
        for place in self._places:
            if place.is_dir() and os.path.lexists(path := find_path(place, name)):
                return str(path.absolute())
        ending = "/" + name.strip().replace("\\", "/").removeprefix("./")
        found = [
            (archive, folder / member)
            for archive, member, folder in self._zipped.get(ending.rpartition("/")[2], ())
            if any(f"{start}/{member}".endswith(ending) for start in (archive.parent, without_suffixes(str(archive))))
        ]
        split = word_of(self._table.name) or word_of(self._table.parent.name)
        found = [each for each in found if split and word_of(each[0].name) == split] or found
        if len(found) > 1:
            raise UserError(f"{text} could be {found[0][1]} or {found[1][1]}. Give its path with its folder.")
        return str(found[0][1]) if found else text

    def found_in(self, value: Any, names_media: bool = False) -> Any:
        """A record or a part of one, with the paths where its media are."""
        if names_media:
            value = structured(value)
        if isinstance(value, dict):
            return {key: self.found_in(each, names_media or folded(key) in self._keys) for key, each in value.items()}
        if isinstance(value, list):
            return [self.found_in(each, names_media) for each in value]
        return self._find(value) if names_media and isinstance(value, str) else value
