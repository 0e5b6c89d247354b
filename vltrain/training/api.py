"""`vltrain.train`: a job from its recipe to its last message."""

import logging
import math
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vltrain.data.formats.sources.in_memory import store_records
from vltrain.platform.paths import typed_path
from vltrain.platform.terminal import lossy_output
from vltrain.training.callbacks import Callback
from vltrain.training.distributed.stopping import stop_on_signals
from vltrain.training.job import Job, joined_ranks
from vltrain.training.recipe.file import Overrides
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint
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
    callbacks: Callback | Iterable[Callback] | None = None,
) -> Run:
    """Run a recipe to its export, alone or as one of a launcher's ranks.

    The overrides are a mapping such as `{"train.lr": 1e-4}`. `data` and `validation` replace the recipe's: each is a
    list of records, a `datasets.Dataset` or a path. An interrupted run resumes from its newest whole checkpoint, and
    a finished one is returned as it is.
    """
    began = time.monotonic()
    recipe = _recipe(recipe, overrides or (), {"train": data, "validation": validation})
    with lossy_output(), stop_on_signals(), joined_ranks(recipe) as world, ExitStack() as stack:
        own = world.together(lambda: user_callbacks(recipe, callbacks) if world.rank == 0 else [])
        job = Job(recipe, world, stack)
        if job.is_done:
            logger.warning("%s already holds this run, finished. Nothing to do.", job.run.folder)
            return job.run
        _carry_out(job, own, began + 3600 * (recipe.train.max_hours or math.inf))
    return job.run


def _recipe(given: Any, overrides: Overrides, data: Mapping[str, Any]) -> Recipe:
    """Records are stored in the run's folder, so that it can be resumed and evaluated like any other."""
    data = {key: each for key, each in data.items() if each is not None}
    if not data and not overrides and isinstance(given, Recipe):
        return given
    unsplit = {"data.validation_split": None} if "validation" in data else {}
    paths = {f"data.{key}": each if isinstance(each, str | Path) else GIVEN_DATA for key, each in data.items()}
    folder = typed_path(Recipe.of(given, unsplit, overrides, paths).output).absolute() / GIVEN_DATA
    for key, records in data.items():
        if not isinstance(records, str | Path):
            paths[f"data.{key}"] = store_records(records, folder, key)
    return Recipe.of(given, unsplit, overrides, paths)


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
    if job.world.rank == 0:
        _log_stop(job, last)
        _log_results(job)


def _log_stop(job: Job, last: Checkpoint) -> None:
    settings, step = job.recipe.eval, f"step {last.step} of {job.origin.steps}"
    if job.stopped_by == PATIENCE:
        cause = f"{settings.best} has not improved in {settings.patience} evaluation(s)"
        logger.warning("Stopped early at %s: %s.", step, cause)
    elif job.stopped_by:
        cure = f"Run the same command again to resume from {last.path}"
        logger.warning("Stopped by %s at %s. %s.", job.stopped_by, step, cure)


def _log_results(job: Job) -> None:
    run = job.run
    if run.report and job.recipe.log.report:
        logger.info("Report: %s", run.report)
    if job.stopped_by != TIME_LIMIT:
        if run.adapter:
            logger.info("Adapter: %s", run.adapter)
        logger.info("Export: %s", run.export)
        logger.info("Done. Serve the model with: python %s", shlex.quote(str(run.export / "server.py")))
    elif run.export.exists():
        logger.warning("%s is still that of an earlier step, until the run finishes.", run.export)
