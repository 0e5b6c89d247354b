"""How `vltrain init` finds the folder that a table's media are in."""

import filecmp
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from vltrain.data.formats.files import DataFile
from vltrain.data.formats.splits import word_of
from vltrain.data.formats.streams import is_litter
from vltrain.data.records.reading import media_folder
from vltrain.data.records.remembered import relative_media
from vltrain.errors import UserError
from vltrain.inputs.media.suffixes import find_media

_FOLDERS, _DEPTH = 2000, 4  # that are looked at


def find_media_root(file: DataFile) -> str | None:
    """The one that has most of the media which its first records name, unless its present root has as many."""
    if file.path.is_dir() or not (names := relative_media(file)):
        return None

    count = partial(count_media, names)
    own = file.path.parent
    if (beside := count(media_folder(file.path, file.reading.media_root))) == len(names):
        return None
    for start, depth in ((own, _DEPTH), (Path(), 2), (Path(os.path.normpath(own / "..")), 1)):
        counts = {folder: count(folder) for folder in islice(_below(start, depth), _FOLDERS)}
        if (most := max(counts.values())) > beside:
            return str(_one_of([folder for folder in counts if counts[folder] == most], names, file.path))
        if beside:
            break
    return None


def count_media(names: Sequence[str], folder: Path) -> int:
    return sum(os.path.isfile(find_media(folder, name)) for name in names)  # noqa: PTH113 (never raises)


def _below(top: Path, depth: int) -> Iterator[Path]:
    """The nearer ones first."""
    level = [top]
    yield top
    for _ in range(depth):
        level = [each for folder in level[:_FOLDERS] for each in _folders_in(folder)]
        yield from level


def _folders_in(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / each.name for each in entries if each.is_dir() and not is_litter(each.name))
    return []


def _one_of(folders: Sequence[Path], names: Sequence[str], table: Path) -> Path:
    """Files of the same names may be another split's, or masks, or thumbnails."""
    split = word_of(table.name)
    first, *others = [each for each in folders if split and word_of(str(each))[:3] == split[:3]] or folders
    for other in others:
        pairs = ((find_media(first, name), find_media(other, name)) for name in names)
        if any(all(map(os.path.isfile, pair)) and not filecmp.cmp(*pair, shallow=False) for pair in pairs):
            raise UserError(f"the media of {table} may be those in {first} or in {other}. Name one as --media-root.")
    return first
