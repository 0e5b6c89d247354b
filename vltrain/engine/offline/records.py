"""A user's records, read as the model's run read its own."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.hub import is_folder
from vltrain.checkpoint.runs.stored import StoredRun
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources import find_files
from vltrain.data.formats.sources.in_memory import store_records
from vltrain.data.records.reading import Reading
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.run_settings import KEY, RunSettings
from vltrain.platform.paths import typed_path


def run_settings_of(folder: ModelFolder, run: StoredRun | None) -> RunSettings:
    """With what only the run's own folder knows: its paths, and all that an earlier version's adapter leaves out."""
    if not run:
        return RunSettings.of(folder)
    settings = RunSettings.of(folder) if KEY in folder.settings else RunSettings.of_recipe(run.recipe)
    parts = (run.recipe["data"], *run.sources("validation"), *run.sources("train"))
    roots = dict.fromkeys(run.place(root) for part in parts if (root := part.get("media_root")))
    return settings.model_copy(update={"media_roots": list(roots)})


def files_for(opened: OpenedModel, source: str, reading: Reading, split: str | None = None) -> list[DataFile]:
    """What `reading` leaves open is as in the model's run."""
    own: dict[str, Any] = {}
    if run := opened.run:
        same = [each for each in run.sources("validation") if _is_same(run.place(each["path"]), source)]
        own = same[0] if len(same) == 1 else {}
        if encoding := reading.encoding or own.get("encoding") or run.recipe["data"].get("encoding"):
            reading = replace(reading, encoding=encoding)
        # Another source's root may have files of the same names.
        root = own and not reading.media_root and (own.get("media_root") or run.recipe["data"].get("media_root"))
        if root and is_folder(typed_path(run.place(root))):
            reading = replace(reading, media_root=run.place(root))
    settings, split = run_settings_of(opened.folder, run), split or own.get("split")
    return find_files(source, "validation", reading, split, own.get("config"), settings, own.get("revision"))


def _is_same(first: str, second: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(typed_path(first), typed_path(second))  # noqa: PTH121
    return first == second


def read_records(opened: OpenedModel, source: Path, reading: Reading) -> list[Record]:
    return [record for file in files_for(opened, str(source), reading) for record in file.records()]


def as_records(given: Sequence[Any], run: RunSettings) -> list[Record]:
    """A Python caller's, by way of a file, so that every shape is read as it is in training."""
    with TemporaryDirectory(prefix="vltrain-") as folder:
        files = find_files(str(store_records(given, Path(folder))), run=run)
        records = [record for file in files for record in file.records()]
    if len(records) != len(given):
        raise UserError("a record holds several others. Give those themselves, in one list.")
    return records
