"""The run that a path belongs to, and which of its results the path stands for."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import yaml

from vltrain.checkpoint.folder import ADAPTER_CONFIG_FILE, ModelFolder, read_bytes, read_json
from vltrain.checkpoint.hub import is_folder, reading
from vltrain.checkpoint.loading import some_of
from vltrain.checkpoint.runs.manifest import MANIFEST, DamagedError, changed_files, damage, read_manifest, steps_in
from vltrain.checkpoint.runs.ranking import export_order
from vltrain.errors import UserError
from vltrain.platform.paths import typed_path

logger = logging.getLogger(__name__)

RUN_FORMAT = 1
_SECTIONS = ("model", "task", "output", "data", "tune", "train", "eval", "export")


class NoBase(UserError):
    """A run's base model has moved or changed."""


@dataclass(frozen=True)
class SavedStep:
    """A checkpoint whose manifest is whole."""

    path: Path
    manifest: dict[str, Any]
    best_by: str | None = None  # the metric, if it stands for its run as the best

    @property
    def origin(self) -> dict[str, Any]:
        origin: dict[str, Any] = self.manifest["origin"]
        return origin

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.manifest["files"]]


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    recipe: dict[str, Any]  # with its defaults filled in
    facts: dict[str, Any]  # those of run.json, or of a checkpoint's origin
    step: SavedStep | None = None

    @classmethod
    def of_step(cls, step: SavedStep, named: Path) -> Self:
        """It may have been copied out of its run, or be reached by a link in it. `named` is the path before links."""
        for path in (step.path, named.absolute()):
            if path.parent.name == "checkpoints" and (path.parents[1] / "run.json").is_file():
                with suppress(UserError):
                    facts = read_json(path.parents[1] / "run.json")
                    return cls(path.parents[1].resolve(), step.origin["recipe"], facts | step.origin, step)
        return cls(step.path, step.origin["recipe"], step.origin, step)

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        facts = read_json(folder / "run.json")
        if facts.get("format", RUN_FORMAT) != RUN_FORMAT:
            raise UserError(f"{folder} holds a run of format {facts['format']}. Upgrade vltrain to open it.")
        with suppress(ValueError, LookupError, TypeError, yaml.YAMLError):
            recipe = yaml.safe_load(read_bytes(folder / "recipe.yaml"))
            if facts["dtype"] and all(key in recipe for key in _SECTIONS):
                return cls(Path(os.path.realpath(folder)), recipe, facts)
        raise DamagedError(f"the run.json or the recipe.yaml of {folder} is missing or garbled. Restore it.")

    @property
    def dtype(self) -> str:
        return str(self.facts["dtype"])

    @property
    def has_adapter(self) -> bool:
        """Whether its language model is the base's, but for what an adapter holds."""
        tune = self.recipe["tune"]
        return tune["language"] != "full" and "lora" in (tune["vision"], tune["connector"], tune["language"])

    def sources(self, key: str) -> list[dict[str, Any]]:
        """Of `data.train` or `data.validation`, each with its keys."""
        given = self.recipe["data"].get(key) or []
        listed = given if isinstance(given, list) else [given]
        return [each if isinstance(each, dict) else {"path": each} for each in listed]

    @property
    def was_trained_here(self) -> bool:
        """Rather than unpacked or downloaded. Nobody elsewhere can know the inode that its folder would get."""
        with suppress(UserError, LookupError, TypeError):
            # The second is the original, if this is a copy. A checkpoint may have been brought in from elsewhere.
            for folder in (self.folder, Path(self.facts["directory"], typed_path(self.recipe["output"]))):
                with suppress(OSError):
                    if (folder.stat().st_ino, folder.stat().st_uid) == (self.facts["inode"], os.getuid()):
                        own = self.of_folder(folder)
                        is_same = own.recipe["eval"].get("metrics") == self.recipe["eval"].get("metrics")
                        return is_same and own.facts["directory"] == self.facts["directory"]
        return False

    def place(self, text: str) -> str:
        """A path or a glob of the recipe's, as it is reached from here. Anything else, such as a hub id, stays."""
        path = typed_path(text)
        found = (start / path for start in self._starts if _leads_somewhere(start, path))
        return text if path.is_absolute() else str(next(found, text))

    @cached_property
    def _starts(self) -> list[Path]:
        """Where the run was started, and where that is now if the whole project has moved."""
        starts = [Path(directory)] if (directory := self.facts.get("directory")) else []
        output = typed_path(self.recipe["output"]).parts
        if self.folder.parts[-len(output) :] == output and len(output) < len(self.folder.parts):
            starts.append(self.folder.parents[len(output) - 1])
        return starts

    def base(self, named: ModelFolder | None = None, spare: ModelFolder | None = None) -> ModelFolder:
        """With the very files that the run began with. `named` replaces its own places, and `spare` follows them."""
        faults = []
        for base in [named] if named else chain(self.bases(), filter(None, [spare])):
            base.weight_files()  # fetches them
            if not (changed := changed_files(base.path, self.facts["sources"]["model"])):
                return base
            faults.append(f"{base.name} has changed since ({some_of(changed)})")
        raise NoBase(
            f"{self.step.path if self.step else self.folder} was trained from {self.recipe['model']}, but "
            f"{faults[0] if faults else 'that is not there now'}. Put it back, or name its new place as "
            "--base-model."
        )

    def bases(self) -> Iterator[ModelFolder]:
        """The places where its base model may be, the likeliest first."""
        model, earlier = self.recipe["model"], self.facts.get("model_path")
        for path in [] if earlier else steps_in(self.folder / "checkpoints")[:1]:
            with suppress(UserError):
                earlier = read_manifest(path)["origin"]["model_path"]
        if earlier and os.path.isdir(earlier) and Path(earlier).parent.name != "snapshots":  # noqa: PTH112
            with suppress(UserError):
                yield ModelFolder(earlier)
        with suppress(UserError):  # the caller says what is missing
            yield ModelFolder(self.place(model), earlier, self.recipe.get("revision"))


def _leads_somewhere(start: Path, path: Path) -> bool:
    with suppress(OSError, ValueError):
        return (start / path).exists() or any(start.glob(str(path)))
    return False


def find_run(path: Path, checks_files: bool = True) -> tuple[StoredRun, Path] | None:
    """For a checkpoint or a run folder: the run, and the checkpoint, the adapter or the export that stands for it."""
    if not (checkpoints := _checkpoints_of(path)):
        step = first_whole([path], checks_files=checks_files) if _is_checkpoint(path) else None
        return (StoredRun.of_step(step, path), step.path) if step else None
    run = _run_of(checkpoints)
    result = checkpoints.with_name("adapter" if run.has_adapter else "export")
    if run.facts.get("finished") and is_folder(result):
        # It holds the very weights of its step, unless it was exported in another dtype.
        config = read_json(result / "config.json")
        if run.has_adapter or run.dtype in (config.get("dtype"), config.get("torch_dtype")):
            return run, result
    if not any(map(is_folder, _candidates(run, checkpoints)[0])):
        for left in filter(is_folder, (result, result.with_name("export"))):
            return run, left
    step = find_step(path, checks_files)
    logger.info("Using %s.", step.path)
    return StoredRun.of_step(step, checkpoints / step.path.name), step.path


def find_step(path: Path, checks_files: bool = True) -> SavedStep:
    """The checkpoint at a path, or the one that a run folder stands for."""
    if checkpoints := _checkpoints_of(path):
        steps, metric = _candidates(_run_of(checkpoints), checkpoints)
        if not steps:
            raise UserError(f"the run {path} has no checkpoint yet. Wait for its first, which train.save_every sets.")
        if not is_folder(steps[0]):
            raise UserError(f"{steps[0]}, which the run exported, is gone. Name a checkpoint, or use the export.")
        return first_whole(steps, metric, checks_files)
    if not _is_checkpoint(path):
        raise UserError(f"{path} holds no checkpoint. Name a folder such as runs/mine/checkpoints/step-100.")
    return first_whole([path], checks_files=checks_files)


def run_around(result: Path) -> StoredRun | None:
    """Of an export/ or an adapter/ that lies in its run folder."""
    with suppress(UserError):
        if (path := Path(os.path.realpath(result))).name in ("export", "adapter"):
            return StoredRun.of_folder(path.parent)
    return None


def _is_checkpoint(path: Path) -> bool:
    with reading(path):
        return is_folder(path) and ((path / MANIFEST).exists() or any(path.glob("state-*.safetensors")))


def _checkpoints_of(path: Path) -> Path | None:
    """Of a run folder, or of that folder itself."""
    with reading(path):
        if not is_folder(path) or any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG_FILE)):
            return None
        if steps_in(path):
            return path.absolute()
        return path / "checkpoints" if (path / "run.json").is_file() or steps_in(path / "checkpoints") else None


def _run_of(checkpoints: Path) -> StoredRun:
    """The folder's recipe comes first, since the choice of step may have changed after the last checkpoint."""
    steps = steps_in(checkpoints)
    try:
        if checkpoints.name == "checkpoints":  # and not some that were put aside
            return StoredRun.of_folder(checkpoints.parent)
    except DamagedError:
        if not steps:
            raise
    return StoredRun.of_step(first_whole(steps, checks_files=False), steps[0])


def _candidates(run: StoredRun, checkpoints: Path) -> tuple[list[Path], str | None]:
    """No other step stands in for the one that a finished run exported."""
    order, metric = export_order(checkpoints, run.recipe)
    if run.facts.get("finished") and "exported_step" in run.facts:
        return [checkpoints / f"step-{run.facts['exported_step']}"], metric
    return order, metric


def first_whole(paths: list[Path], best_by: str | None = None, checks_files: bool = True) -> SavedStep:
    faults: list[str] = []
    for path in (Path(os.path.realpath(each)) for each in paths):  # a run that is training moves the link to its best
        try:
            manifest = read_manifest(path)
            if checks_files and (fault := damage(path, manifest["files"])):
                raise DamagedError(fault)
        except DamagedError as error:
            faults.append(str(error))
            continue
        for each in faults:
            logger.warning("A checkpoint is damaged: %s. Going back to %s.", each, path.name)
        return SavedStep(path, manifest, best_by)
    raise UserError(f"the checkpoint is damaged: {'; '.join(faults)}. Name another, or restore it from a copy.")
