"""How a run learns what the runs before it trained on and held out, and hands that on."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vltrain.checkpoint.adapters.reading import find_adapter
from vltrain.checkpoint.folder import SETTINGS_FILE, Files, read_json
from vltrain.checkpoint.runs.stored import find_run, run_around
from vltrain.data.dataset import Dataset
from vltrain.data.split import SplitHistory
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.run_settings import KEY
from vltrain.platform.paths import typed_path
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.folder import SPLIT_HISTORY

logger = logging.getLogger(__name__)


def earlier_history(recipe: Recipe, pipeline: Pipeline, earlier_files: Files | None, is_begun: bool) -> SplitHistory:
    """`earlier_files` are the export's, of the run that is resumed or branched from."""
    stored, is_known = is_begun and stored_in_run(typed_path(recipe.output)), True
    for name in filter(None, (recipe.train.resume_from, recipe.adapter)):
        stored = stored or _stored_for(name)
        if name == recipe.train.resume_from:  # which may be gone by now
            stored = stored or _handed_on((earlier_files or {}).get(SETTINGS_FILE))
        is_known &= bool(stored)
    run = run_around(pipeline.folder.path)
    stored = stored or (run and stored_in_run(run.folder)) or _handed_on(pipeline.folder.settings)
    if recipe.data.validation_split and not (is_known and (stored or not pipeline.run_settings.sources)):
        logger.warning(
            "%s: the model has been trained by a run whose list of records is not at hand. If it trained on these, the "
            "held-out ones may be among them, and their scores too good. Then give new records as data.validation.",
            recipe.where("data.validation_split"),
        )
    return SplitHistory.of(stored) if stored else SplitHistory.first(recipe.train.seed)


def _stored_for(name: str) -> Any:
    """Of an adapter, a checkpoint or a run folder."""
    run, path, settings = None, typed_path(name), None
    with suppress(UserError):  # it is reported where its weights are opened
        run, path = find_run(path, checks_files=False) or (run_around(path), find_adapter(name))
        settings = run.step.origin["export_files"] if run and run.step else {}
        settings = settings.get(SETTINGS_FILE) or read_json(path / SETTINGS_FILE)
    return (run and stored_in_run(run.folder)) or _handed_on(settings)


def stored_in_run(folder: Path) -> dict[str, Any]:
    """Empty if it has none."""
    return read_json(folder / SPLIT_HISTORY)


def _handed_on(settings: Any) -> Any:
    """An adapter's settings hold those of its export."""
    with suppress(LookupError, TypeError):
        return (settings["files"][SETTINGS_FILE] if "files" in settings else settings)[KEY]["split"]
    return None


def history_after(train: Dataset) -> SplitHistory:
    held_out = np.zeros(0, np.int64)
    if train.split:
        keys = train.whole.keys()
        held_out = keys.values[np.isin(keys.records, train.split.held_out)]
    return train.split_history.after(train.keys().values, held_out)


def split_to_export(train: Dataset) -> dict[str, Any] | None:
    return history_after(train).handed_on() if train.split or train.split_history.has_held_out else None


def update_split(export_files: Files, train: Dataset) -> None:
    """Once a resumed run's records are split as they were at its start."""
    if stored := split_to_export(train):
        settings: Any = export_files[SETTINGS_FILE]
        settings[KEY]["split"] = stored
