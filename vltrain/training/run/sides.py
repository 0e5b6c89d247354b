"""How a run learns what the runs before it trained on and held out, and hands that on."""

import logging
from contextlib import suppress
from typing import Any

import numpy as np

from vltrain.checkpoint.adapters.reading import find_adapter
from vltrain.checkpoint.folder import SETTINGS_FILE, Files, read_json
from vltrain.checkpoint.runs.stored import StoredRun, find_run, run_around
from vltrain.data.dataset import Dataset
from vltrain.data.split import Sides
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.run_settings import KEY
from vltrain.platform.paths import typed_path
from vltrain.training.recipe.schema import Recipe

logger = logging.getLogger(__name__)

SIDES = "sides.json"  # in the run folder


def earlier_sides(recipe: Recipe, pipeline: Pipeline, earlier_files: Files | None) -> Sides | None:
    """`earlier_files` are the export's, of the run that is resumed or branched from."""
    if stored := _stored_in((earlier_files or {}).get(SETTINGS_FILE)):
        return Sides.of(stored)
    is_known = True
    for name in filter(None, (recipe.train.resume_from, recipe.adapter)):
        with suppress(UserError):  # it is reported where its weights are opened
            run, path = find_run(typed_path(name)) or (run_around(typed_path(name)), find_adapter(name))
            settings = run.step.origin["export_files"][SETTINGS_FILE] if run and run.step else None
            stored = _stored_in(settings or read_json(path / SETTINGS_FILE)) or _stored_by(run)
        if stored:
            break
        is_known = False
    stored = stored or _stored_in(pipeline.folder.settings) or _stored_by(run_around(pipeline.folder.path))
    if recipe.data.validation_split and not (is_known and (stored or not pipeline.run_settings.sources)):
        logger.warning(
            "%s: the model has been trained by a run that left no list of its records. If these are among them, the "
            "held-out ones may be too, and their scores too good. Then give new records as data.validation.",
            recipe.where("data.validation_split"),
        )
    return Sides.of(stored) if stored else None


def _stored_in(settings: Any) -> Any:
    """An adapter's settings hold those of its export."""
    with suppress(LookupError, TypeError):
        return (settings["files"][SETTINGS_FILE] if "files" in settings else settings)[KEY]["split"]
    return None


def _stored_by(run: StoredRun | None) -> Any:
    with suppress(UserError):
        return read_json(run.folder / SIDES) if run else None
    return None


def sides_after(train: Dataset) -> Sides:
    held_out = np.zeros(0, np.int64)
    if train.split:
        keys = train.whole.keys()
        held_out = keys.values[np.isin(keys.records, train.split.held_out)]
    return (train.earlier_sides or Sides()).after(train.keys().values, held_out)


def sides_to_export(train: Dataset) -> dict[str, str] | None:
    """Digests of private records go with a model only once some are held out. Otherwise they stay in the run folder."""
    has_held_out = train.split or (train.earlier_sides and len(train.earlier_sides.held_out))
    return sides_after(train).stored() if has_held_out else None


def update_sides(export_files: Files, train: Dataset) -> None:
    """Once a resumed run's records are back on the sides that they began on."""
    if stored := sides_to_export(train):
        settings: Any = export_files[SETTINGS_FILE]
        settings[KEY]["split"] = stored
