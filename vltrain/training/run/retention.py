"""Which of a run's checkpoints is the best, which are kept, and which one is exported."""

import logging
import math
from pathlib import Path

from vltrain.checkpoint.runs.ranking import export_order, manifests_in, ranked
from vltrain.checkpoint.runs.stored import SavedStep, find_step, first_whole
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Manifest, Origin, Plateau, Progress, remove

logger = logging.getLogger(__name__)


def is_best_so_far(path: Path, origin: Origin, progress: Progress, metric: str) -> bool:
    """On rank 0, of a checkpoint whose manifest doesn't have this evaluation yet."""
    manifests = manifests_in(path.parent) | {path: {"origin": vars(origin), "progress": vars(progress)}}
    return ranked(manifests, metric, path)[:1] == [path]


def plateau_after(progress: Progress, metric: str) -> Plateau:
    """With the evaluation that `progress` has just had. The count starts again if that was measured in another way."""
    before, fingerprint = progress.plateau, progress.fingerprints.get(metric, "")
    now = Plateau(metric=metric, fingerprint=fingerprint, score=progress.score(metric))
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
    manifests, metric, link = manifests_in(checkpoints.folder), recipe.eval.best, checkpoints.folder / "best"
    winners = set[Path]()
    if metric:
        winners = {own[0] for path in manifests if (own := ranked(manifests, metric, path))}
        if ranking := ranked(manifests, metric):
            _link(link, ranking[0])
    paths = checkpoints.paths()
    outdated = [path for path, each in manifests.items() if each["progress"].get("is_provisional") and path != paths[0]]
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
    order, metric = export_order(checkpoints.folder, recipe.filled_in())
    return _chosen(first_whole(order, metric, checks_files=order[0] != newest.path)) if metric else newest


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at a path, or the one that a run folder stands for. All its files are checked."""
    return _chosen(find_step(path))


def _chosen(step: SavedStep) -> Checkpoint:
    chosen = Checkpoint(step.path, Manifest.model_validate(step.manifest | {"best_by": step.best_by}))
    if metric := step.best_by:
        value = chosen.manifest.progress.evaluation.get(metric, math.nan)
        logger.info("Exporting step %d, the best by %s (%.4f).", chosen.step, metric, value)
    return chosen
