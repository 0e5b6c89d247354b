"""Which of a run's checkpoints is the best, which are kept, and which one is exported."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from vltrain.errors import UserError
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import (
    Checkpoint,
    Checkpoints,
    Manifest,
    Plateau,
    Progress,
    open_checkpoint,
    remove,
)

logger = logging.getLogger(__name__)


def _comparable(first: Manifest, second: Manifest, metric: str) -> bool:
    """Whether two scores were measured on the same records in the same way."""
    fingerprints = [each.progress.fingerprints.get(metric) for each in (first, second)]
    if all(fingerprints):
        return fingerprints[0] == fingerprints[1]
    # The first release kept no fingerprint. It measured the first so many records, with a fixed limit to an answer.
    settings = [each.origin.recipe["eval"] for each in (first, second)]
    results = [each.progress.evaluation for each in (first, second)]
    return (
        all(settings[0][key] == settings[1][key] for key in ("max_records", "reward_model"))
        and (metric == "loss" or len({each["max_new_tokens"] for each in settings} - {"auto"}) <= 1)
        and all(each.get("records") == each.get("records_total") for each in results)
    )


def ranked(checkpoints: Sequence[Checkpoint], metric: str, like: Checkpoint | None = None) -> list[Checkpoint]:
    """Those that were scored as `like` was, or else the newest scored one. The best, then the earliest, comes first."""
    scored = [each for each in checkpoints if each.manifest.progress.score(metric) is not None]
    like = like or max(scored, key=lambda each: each.step, default=None)
    rivals = [each for each in scored if like and _comparable(each.manifest, like.manifest, metric)]
    return sorted(rivals, key=lambda each: (-(each.manifest.progress.score(metric) or 0), each.step))


def plateau_after(progress: Progress, metric: str) -> Plateau:
    """With the evaluation that `progress` has just had. The count starts again if that was measured in another way."""
    before, now = (
        progress.plateau,
        Plateau(metric=metric, fingerprint=progress.fingerprints.get(metric, ""), score=progress.score(metric)),
    )
    if not before or before.metric != metric or (now.fingerprint and before.fingerprint != now.fingerprint):
        return now
    if now.score is not None and (before.score is None or now.score > before.score):
        return now
    return before.model_copy(update={"evaluations": before.evaluations + 1})


def is_out_of_patience(progress: Progress, recipe: Recipe) -> bool:
    plateau, settings = progress.plateau, recipe.eval
    return bool(
        settings.patience and plateau and plateau.metric == settings.best and plateau.evaluations >= settings.patience
    )


def prune(checkpoints: Checkpoints, recipe: Recipe) -> None:
    """On rank 0. The best under earlier validation settings stays too, since no later score speaks against it."""
    opened, metric, link = checkpoints.opened(), recipe.eval.best, checkpoints.folder / "best"
    winners = set[Path]()
    if metric:
        winners = {own[0].path for each in opened if (own := ranked(opened, metric, each))}
        if ranking := ranked(opened, metric):
            _link(link, ranking[0].path)
    paths = checkpoints.paths()
    outdated = [each.path for each in opened if each.manifest.progress.is_provisional and each.path != paths[0]]
    surplus = [path for path in paths if path not in outdated][recipe.train.keep_last or len(paths) :]
    for path in (*outdated, *surplus):
        if path not in winners and path.resolve() != link.resolve():
            remove(path.rename(path.with_name(f".{path.name}")))  # no half of one keeps its name


def _link(link: Path, best: Path) -> None:
    try:
        if link.resolve() != best.resolve():
            (fresh := link.with_name(".best")).unlink(missing_ok=True)
            fresh.symlink_to(best.name)
            if link.is_dir() and not link.is_symlink():  # the run was copied by something that follows links
                remove(link)
            fresh.replace(link)
    except OSError as error:
        logger.warning("%s can't be linked (%s). The best checkpoint is %s.", link, error.strerror, best)


def to_export(checkpoints: Checkpoints, newest: Checkpoint, recipe: Recipe) -> Checkpoint:
    """On rank 0. `newest` is known to be whole."""
    if not (metric := recipe.eval.best) or not recipe.exports_best:
        return newest
    for best in ranked(checkpoints.opened(), metric):
        if fault := best.path != newest.path and best.fault(ONE_PROCESS):
            logger.warning("The checkpoint that is best by %s is damaged: %s. Going on to the next.", metric, fault)
            continue
        score = best.manifest.progress.evaluation[metric]
        logger.info("Exporting step %d, the best by %s (%.4f).", best.step, metric, score)
        return replace(best, manifest=best.manifest.model_copy(update={"best_by": metric}))
    raise UserError(
        f"no checkpoint in {checkpoints.folder} has a value of {metric} (eval.best), so none is the best. Name a "
        "checkpoint to vltrain export, or set export.checkpoint to last."
    )


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at a path, or the one that a run folder's recipe would export. All its files are checked."""
    for folder in (path / "checkpoints", path):
        if newest := (checkpoints := Checkpoints(folder, ONE_PROCESS)).newest_whole():
            recipe = Recipe.model_validate(newest.manifest.origin.recipe)
            with suppress(OSError, ValueError, yaml.YAMLError):  # the choice may have changed since it was saved
                recipe = Recipe.model_validate(yaml.safe_load((folder.parent / "recipe.yaml").read_bytes()))
            has_scores = any(each.manifest.progress.evaluation for each in checkpoints.opened())
            return to_export(checkpoints, newest, recipe) if has_scores else newest
    return open_checkpoint(path)
