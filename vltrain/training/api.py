"""`vltrain.train`: a job from its recipe to its last message."""

import logging
import math
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vltrain.data.formats.sources.in_memory import store_records
from vltrain.platform.paths import typed_path
from vltrain.platform.terminal import lossy_output
from vltrain.training.callbacks import Callback
from vltrain.training.distributed.stopping import stop_on_signals
from vltrain.training.job import Job, open_job
from vltrain.training.recipe.file import Overrides
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.folder import GIVEN_DATA, Run
from vltrain.training.run.requests import PATIENCE, TIME_LIMIT
from vltrain.training.run.user_callbacks import UserCallback, user_callbacks

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe | Mapping[str, Any] | str | Path,
    overrides: Overrides | None = None,
    *,
    data: Any = None,
    validation: Any = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Run a recipe to its export, alone or as one of a launcher's ranks.

    The overrides are a mapping such as `{"train.lr": 1e-4}`. `data` and `validation` replace the recipe's: each is a
    list of records, a `datasets.Dataset` or a path. An interrupted run resumes from its newest whole checkpoint, and
    a finished one is returned as it is.
    """
    began = time.monotonic()
    recipe = _recipe(recipe, overrides or (), {"train": data, "validation": validation})
    given = [callbacks] if isinstance(callbacks, Callback) else callbacks
    with lossy_output(), stop_on_signals(), open_job(recipe) as job:
        if job.is_done:
            logger.warning("%s already holds this run, finished. Nothing to do.", job.run.folder)
            return job.run
        own = job.world.together(lambda: user_callbacks(recipe, given) if job.world.rank == 0 else [])
        _carry_out(job, own, began + 3600 * (recipe.train.max_hours or math.inf))
    return job.run


def _recipe(given: Any, overrides: Overrides, data: Mapping[str, Any]) -> Recipe:
    """Records are stored in the run's folder, so that it can be resumed and evaluated like any other."""
    data = {key: each for key, each in data.items() if each is not None}
    if not data and not overrides and isinstance(given, Recipe):
        return given
    paths = {f"data.{key}": each if isinstance(each, str | Path) else GIVEN_DATA for key, each in data.items()}
    recipe = Recipe.of(given, overrides, paths)
    folder = typed_path(recipe.output).absolute() / GIVEN_DATA
    for key, records in data.items():
        if not isinstance(records, str | Path):
            paths[f"data.{key}"] = store_records(records, folder, key)
    return Recipe.of(given, overrides, paths)


def _carry_out(job: Job, callbacks: Sequence[UserCallback], deadline: float) -> None:
    error = None
    try:
        last = job.fit(callbacks, deadline)
        if job.stopped_by != TIME_LIMIT:
            job.export(last)
    except BaseException as caught:
        error = caught
        raise
    finally:
        for callback in callbacks:
            callback.finish(error)
    for line in _last_words(job, last.path, last.step):
        logger.info("%s", line)


def _last_words(job: Job, checkpoint: Path, step: int) -> Iterable[str]:
    run, settings, of_all = job.run, job.recipe.eval, f"step {step} of {job.origin.steps}"
    if job.stopped_by == PATIENCE:
        yield f"Stopped early at {of_all}: {settings.best} has not improved in {settings.patience} evaluation(s)."
    elif job.stopped_by:
        yield f"Stopped by {job.stopped_by} at {of_all}. Run the same command again to resume from {checkpoint}."
    is_exported = job.stopped_by != TIME_LIMIT
    results = {"Report": run.report, "Adapter": is_exported and run.adapter, "Export": is_exported and run.export}
    yield from (f"{name}: {path}" for name, path in results.items() if path)
    if is_exported:
        yield f"Done. Serve the model with: python {shlex.quote(str(run.export / 'server.py'))}"
