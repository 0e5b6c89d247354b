"""Which of a run's checkpoints is the best, and which one it stands for when it is exported, served or measured."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vltrain.checkpoint.runs.manifest import DamagedError, read_manifest, steps_in
from vltrain.errors import UserError

Stored = Mapping[str, Any]
"""A manifest or a part of one, as its file has it."""

_LOWER_IN_FIRST_RELEASE = ("loss", "mse")


def manifests_in(folder: Path) -> dict[Path, Stored]:
    """Those that are whole, the newest first."""
    found: dict[Path, Stored] = {}
    for path in steps_in(folder):
        with suppress(DamagedError):
            found[path] = read_manifest(path)
    return found


def score(progress: Stored, metric: str) -> float | None:
    """In a step's evaluation, with the sign that makes higher better."""
    value: float = progress["evaluation"].get(metric, math.nan)
    lower = progress.get("lower_is_better", _LOWER_IN_FIRST_RELEASE)
    return None if math.isnan(value) else value if {metric, metric.partition("/")[0]}.isdisjoint(lower) else -value


def _comparable(first: Stored, second: Stored, metric: str) -> bool:
    """Whether two scores were measured on the same records in the same way."""
    fingerprints = [each["progress"].get("fingerprints", {}).get(metric) for each in (first, second)]
    if all(fingerprints):
        return bool(fingerprints[0] == fingerprints[1])
    # The first release kept no fingerprint. It measured the first so many records, with a fixed limit to an answer.
    settings = [each["origin"]["recipe"]["eval"] for each in (first, second)]
    results = [each["progress"]["evaluation"] for each in (first, second)]
    return (
        all(settings[0][key] == settings[1][key] for key in ("max_records", "reward_model"))
        and (metric == "loss" or len({each["max_new_tokens"] for each in settings} - {"auto"}) <= 1)
        and all(each.get("records") == each.get("records_total") for each in results)
    )


def ranked(manifests: Mapping[Path, Stored], metric: str, like: Path | None = None) -> list[Path]:
    """Those that were scored as `like` was, or else the newest scored one. The best, then the earliest, comes first."""
    keys = {
        path: (-value, each["progress"]["step"])
        for path, each in manifests.items()
        if (value := score(each["progress"], metric)) is not None
    }
    like = like or max(keys, key=lambda path: keys[path][1], default=None)
    rivals = [path for path in keys if like and _comparable(manifests[path], manifests[like], metric)]
    return sorted(rivals, key=keys.__getitem__)


def export_order(folder: Path, recipe: Stored) -> tuple[list[Path], str | None]:
    """A run's checkpoints, of which the first that is whole stands for it, and the metric if that is as the best."""
    metric = None if recipe["export"].get("checkpoint") == "last" else recipe["eval"].get("best")
    manifests = manifests_in(folder) if metric else {}
    if not (metric and any(each["progress"]["evaluation"] for each in manifests.values())):
        return steps_in(folder), None
    if order := ranked(manifests, metric):
        return order, metric
    raise UserError(
        f"no checkpoint in {folder} has a value of {metric} (eval.best), so none is the best. Name a checkpoint, or "
        "set export.checkpoint to last."
    )
