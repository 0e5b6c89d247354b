"""From what a user names to data files: a file, a folder, a glob or a hub dataset."""

import glob
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vltrain.data.formats.choices import FORMS
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.hub import Repository, as_saved
from vltrain.data.formats.sources.columns import first_columns, with_answer_form, without_options
from vltrain.data.formats.sources.dataset import DatasetFolder, of_path, once
from vltrain.data.formats.sources.tables import ABOUT_THE_DATA, FORMATS, is_table
from vltrain.data.formats.splits import Wanted
from vltrain.data.formats.streams import open_text
from vltrain.data.records.fields import LISTABLE, UNUSED, checked_column, field_name
from vltrain.data.records.reading import Column, Reading, folded
from vltrain.data.records.remembered import as_in_run
from vltrain.errors import UserError
from vltrain.inputs.run_settings import RunSettings
from vltrain.platform.paths import find_path, typed_path

_FACTORY_COLUMNS = {"prompt": "question", "query": "input", "response": "answer"}


def find_files(
    name: str,
    purpose: str = "train",
    reading: Reading | None = None,
    split: str | None = None,
    config: str | None = None,
    run: RunSettings | None = None,
    revision: str | None = None,
) -> list[DataFile]:
    """Of a folder, a workbook or a hub dataset with several splits, the one for this `purpose`, unless one is named.

    What `reading` leaves open is as in the `run` that trained the model.
    """
    path, wanted, given = find_path(Path(), name), Wanted(purpose, split, config), reading or Reading()
    of_run = (pair for source in (run.sources if run else ()) for pair in source.columns.items())
    listed = _with_lists(given.columns)
    named = replace(given, columns=(*given.columns, *listed.values(), *of_run))  # any of these may tell a header
    is_local = glob.has_magic(name) or _exists(path)
    if not is_local and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and not _is_a_slip(path):
        repository = Repository(name, revision)
        files = DatasetFolder(repository.folder, repository.names, name, named, repository).files(wanted)
    elif revision and is_local:
        raise UserError(f"'{name}' is on this machine, and only a hub dataset has a revision. Remove that key.")
    elif _exists(path):
        files = of_path(path, wanted, named) if path.is_dir() or path.is_file() else []
    else:
        files = [file for each in _matches(path) for file in of_path(each, wanted, named)]
    if not files:
        raise UserError(f"there is no data at '{name}'. {FORMATS} Relative paths start from {Path.cwd()}.")
    _require_media_root(given.media_root, files[0].path)
    if listed:
        names = set(map(folded, first_columns(files[0])))
        columns = (each if folded(str(each[1])) in names else listed.get(each, each) for each in given.columns)
        given = replace(given, columns=tuple(columns))
    files = [
        replace(file, reading=_as_described(file.path, replace(given, encoding=file.reading.encoding)))
        for file in files
    ]
    if run:
        files = [as_in_run(file, given, run) for file in files]
        files = list(map(without_options, files)) if run.omits_options else files
    return with_answer_form(files)


def _with_lists(columns: Sequence[Column]) -> dict[Column, Column]:
    """What `a,b`, `a,` and `[a]` stand for, unless the file has one column of that very name."""
    return {
        (ours, theirs): checked_column(ours, list(filter(str.strip, re.sub(r"^\[(.*)]$", r"\1", theirs).split(","))))
        for ours, theirs in columns
        if isinstance(theirs, str) and ours not in (UNUSED, *FORMS) and field_name(ours) in LISTABLE
        if "," in theirs or re.fullmatch(r"\[.*]", theirs)
    }


def _require_media_root(root: str | None, file: Path) -> None:
    if root and not os.path.isdir(typed_path(root)):  # noqa: PTH112 (false where it may not be read)
        beside = file.parent / root
        cure = f"Did you mean {beside}?" if _exists(beside) else "Correct data.media_root or --media-root."
        raise UserError(f"the media root '{root}' is no folder. Relative paths start from {Path.cwd()}. {cure}")


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def _is_a_slip(path: Path) -> bool:
    """A mistyped local path is not looked for on the hub."""
    return is_table(path.name) or _exists(path.parent)


def _matches(pattern: Path) -> list[Path]:
    paths = sorted(filter(Path.is_file, map(Path, glob.glob(str(pattern), recursive=True))))  # noqa: PTH207 (absolute)
    names = [str(path) for path in paths if path.name not in ABOUT_THE_DATA]
    return list(map(Path, once(Path(), as_saved(Path(), names, is_whole=False))))


def _as_described(path: Path, reading: Reading) -> Reading:
    """LLaMA-Factory keeps a file's names for columns and roles beside it."""
    if not (info := path.parent / "dataset_info.json").is_file():
        return reading
    try:
        with open_text(info, reading.encoding) as file:
            entries = [each for each in json.load(file).values() if isinstance(each, dict)]
        own = next((each for each in entries if each.get("file_name") == path.name), {})
        columns = {_FACTORY_COLUMNS.get(key, key): name for key, name in own.get("columns", {}).items() if name}
        tags = tuple((key, str(name)) for key, name in own.get("tags", {}).items())
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{info} can't be read ({error}), and may rename columns. Correct or remove it.") from None
    named = {**{key: str(name) for key, name in columns.items()}, **dict(reading.columns)}
    return replace(reading, columns=tuple(named.items()), tags=tags)
