"""From what a user names to data files: a file, a folder, a glob or a hub dataset."""

import glob
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vltrain.data.formats.files import SUFFIXES, DataFile, visible_files
from vltrain.data.formats.json import open_text
from vltrain.data.records.fields import MEDIA_SUFFIXES
from vltrain.data.records.reading import Reading
from vltrain.data.records.remembered import as_in_run
from vltrain.errors import UserError, suggestion
from vltrain.inputs.run_settings import RunSettings
from vltrain.platform.paths import find_path

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing"),
}
_SPLIT_NAMES = [name for names in _SPLITS.values() for name in names]
_ABOUT_THE_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_FACTORY_COLUMNS = {"prompt": "question", "query": "input", "response": "answer", "kto_tag": "label"}


def find_files(
    name: str,
    purpose: str = "train",
    reading: Reading | None = None,
    split: str | None = None,
    config: str | None = None,
    run: RunSettings | None = None,
) -> list[DataFile]:
    """Of a folder or a hub dataset with several splits, the one for this `purpose`, unless a `split` is named.

    What `reading` leaves open is as in the `run` that trained the model.
    """
    path = find_path(Path(), name)
    is_local = glob.has_magic(name) or _exists(path)
    if not is_local and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and not _is_a_slip(path):
        from vltrain.data.formats.arrow import hub_splits

        paths = _of_split(hub_splits(name, config), name, purpose, split)
    elif config or (split and not path.is_dir()):
        raise UserError(f"'{name}' has no {'configs' if config else 'splits'} to choose from. Remove that key.")
    elif is_local and path.is_dir():
        paths = _in_folder(path, purpose, split)
    elif _exists(path):
        paths = [path] * path.is_file()
    else:
        paths = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207 (absolute)
    paths = [each for each in paths if each.name not in _ABOUT_THE_DATA or each == path]
    if not paths:
        raise UserError(
            f"there is no data at '{name}'. Give a file ({', '.join(SUFFIXES)}), a folder of such files or of images, "
            f"a glob, or a hub dataset; relative paths start from {Path.cwd()}."
        )
    given = reading or Reading()
    files = [DataFile(each, _as_described(each, given)) for each in paths]
    return [as_in_run(file, given, run) for file in files] if run else files


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def _is_a_slip(path: Path) -> bool:
    """A mistyped local path is not looked for on the hub."""
    return path.suffix.lower() in SUFFIXES or _exists(path.parent)


def _in_folder(folder: Path, purpose: str, split: str | None) -> list[Path]:
    everything = visible_files(folder)
    tables = [path for path in everything if path.suffix.lower() in SUFFIXES and path.name not in _ABOUT_THE_DATA]
    tables = [path for path in tables if path.parent == folder] or tables
    if not tables:
        if not any(path.suffix.lower() in MEDIA_SUFFIXES for path in everything):
            return []
        parts = {each.name.lower(): [each] for each in folder.iterdir() if each.is_dir() and each.name[0] != "."}
        return _of_split(parts, str(folder), purpose, split) if split or parts.keys() & _SPLITS["train"] else [folder]
    splits: dict[str, list[Path]] = {}
    for path in tables:
        words = re.split(r"[^a-z]+", str(path.relative_to(folder)).lower())
        is_named = split and split in (path.stem, path.stem.partition("-")[0], path.parent.name)
        own = split if is_named else next((word for word in words if word in _SPLIT_NAMES), "")
        splits.setdefault(own or "", []).append(path)
    if not split and splits.keys() == {""}:
        return tables
    if others := splits.pop("", None):
        if not split:
            raise UserError(f"{folder} holds splits, and {others[0].name} belongs to none. Name the files to read.")
        logger.info("Not reading %d file(s) of no split, such as %s.", len(others), others[0])
    return _of_split(splits, str(folder), purpose, split)


def _of_split(splits: Mapping[str, T], name: str, purpose: str, split: str | None) -> T:
    for wanted in [split] if split else _SPLITS[purpose]:
        if wanted in splits:
            logger.info("Taking the split '%s' of %s.", wanted, name)
            return splits[wanted]
    cure = suggestion(split, splits) if split else f"Name one of {', '.join(splits)}, as in {{path: ..., split: ...}}."
    raise UserError(f"{name} has no split '{split or purpose}'. {cure}")


def _as_described(path: Path, reading: Reading) -> Reading:
    """LLaMA-Factory keeps a file's names for columns and roles beside it."""
    if not (info := path.parent / "dataset_info.json").is_file():
        return reading
    try:
        with open_text(info) as file:
            entries = [each for each in json.load(file).values() if isinstance(each, dict)]
        own = next((each for each in entries if each.get("file_name") == path.name), {})
        columns = {_FACTORY_COLUMNS.get(key, key): name for key, name in own.get("columns", {}).items() if name}
        tags = tuple((key, str(name)) for key, name in own.get("tags", {}).items())
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{info} can't be read ({error}), and may rename columns. Correct or remove it.") from None
    named = {**{key: str(name) for key, name in columns.items()}, **dict(reading.columns)}
    return replace(reading, columns=tuple(named.items()), tags=tags)
