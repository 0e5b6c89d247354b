"""Checkpoint folders: written under a hidden name, renamed when whole, and checked before they are trusted."""

import errno
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from vltrain.checkpoint.runs.manifest import (
    CHECKPOINT_FORMAT,
    MANIFEST,
    DamagedError,
    damage,
    manifest_digest,
    read_manifest,
    steps_in,
)
from vltrain.checkpoint.runs.ranking import score
from vltrain.checkpoint.runs.state import SavedState
from vltrain.errors import UserError
from vltrain.models.heads import ScoreConfig
from vltrain.platform.paths import cause_and_cure, sync, write_whole
from vltrain.training.distributed.world import ONE_PROCESS, World
from vltrain.training.evaluation.coverage import LOWER_IS_BETTER
from vltrain.training.export.probes import Probe
from vltrain.training.run.identity import Sources

logger = logging.getLogger(__name__)


class Origin(BaseModel):
    """What all checkpoints of a run share. The seed in the recipe and the step are the run's only random state."""

    recipe: dict[str, Any]
    steps: int  # the schedule's length
    started: str  # the date that the template shows
    dtype: str
    model_path: str
    sources: Sources
    export_files: dict[str, Any]
    head: ScoreConfig | None = None
    trainable_tokens: list[int] = []  # chosen when the run began
    adapter_files: dict[str, str] = {}  # the starting adapter's tokenizer and the like, compressed
    start: tuple[int, int] = (0, 0)  # under train.resume_from, the steps and the records that came before the run


class Plateau(BaseModel):
    """The best score by `eval.best` so far, and how many evaluations have not beaten it since."""

    metric: str
    fingerprint: str  # of how it was measured
    score: float | None  # higher is better
    evaluations: int = 0


class Progress(BaseModel):
    step: int = 0  # also the position in the data and in the schedule
    updates: int = 0  # Adam's count
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    awaiting_gradient: list[str] = []
    skipped: list[str] = []
    evaluation: dict[str, float] = {}  # at this step, if there was one
    fingerprints: dict[str, str] = {}  # by metric: of the records and the settings that it was measured with
    lower_is_better: list[str] = sorted(LOWER_IS_BETTER)
    plateau: Plateau | None = None
    awaits_evaluation: bool = False
    is_provisional: bool = False  # saved only in case the evaluation fails, and removed once there is a newer one
    probes: list[Probe] = []

    def score(self, metric: str) -> float | None:
        return score(vars(self), metric)

    @property
    def is_saved(self) -> bool:
        """Whether this step gets a checkpoint."""
        return self.awaits_evaluation or not self.is_provisional


class Manifest(BaseModel, ser_json_inf_nan="constants"):
    origin: Origin
    progress: Progress
    files: dict[str, str]  # SHA-256 by name
    best_by: str | None = Field(default=None, exclude=True)  # the metric, when it is chosen for an export as the best


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format": CHECKPOINT_FORMAT, **manifest.model_dump()}
    write_whole(folder / MANIFEST, json.dumps({**content, "sha256": manifest_digest(content)}, indent=1) + "\n")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @staticmethod
    def open(path: Path) -> "Checkpoint":
        """Checks the manifest alone."""
        try:
            return Checkpoint(path, Manifest.model_validate(read_manifest(path)))
        except ValidationError:
            raise DamagedError(f"{path / MANIFEST} is cut off or garbled") from None

    def fault(self, world: World) -> str | None:
        """What is wrong with its files. The ranks share the reading."""

        def fault_of(name: str) -> str | None:
            try:
                return damage(self.path, {name: self.manifest.files[name]})
            except UserError as error:
                return str(error).removesuffix(".")

        return next(filter(None, world.in_shares(list(self.manifest.files), fault_of)), None)

    def state(self) -> SavedState:
        return SavedState(self.path / name for name in self.manifest.files)


class Checkpoints:
    """A run's checkpoints. Every rank makes the same calls, and all see the same folder."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.world = folder, world
        self._damaged: list[Path] = []

    def paths(self) -> list[Path]:
        """The newest first."""
        return steps_in(self.folder)

    def opened(self) -> list[Checkpoint]:
        """Those whose manifest is whole, the newest first."""
        return [each for each in map(_open_or_fault, self.paths()) if isinstance(each, Checkpoint)]

    def newest_whole(self) -> Checkpoint | None:
        faults: list[str] = []
        for path in self.world.on_first(self.paths):
            opened = _checked(path, self.world)
            if isinstance(opened, Checkpoint):
                for fault in faults:
                    logger.warning("A checkpoint is damaged: %s. Going back to %s.", fault, path.name)
                return opened
            self._damaged.append(path)
            faults.append(opened)
        if faults:
            raise UserError(
                f"every checkpoint is damaged: {'; '.join(faults)}. Restore one from a copy, or move {self.folder} "
                "elsewhere to start again."
            )
        return None

    def tidy(self) -> None:
        """On rank 0. Remove what a killed run left half written, and keep what is damaged under another name."""
        for path in self.folder.glob(".step-*"):
            remove(path)
        for path in self._damaged:
            earlier = len(list(self.folder.glob(f"damaged-{path.name}-*")))
            path.rename(path.with_name(f"damaged-{path.name}-{earlier + 1}"))

    def save(self, origin: Origin, progress: Progress, write: Callable[[Path], str]) -> Checkpoint:
        """`write` stores this rank's state in a file, and gives its digest."""
        world, target = self.world, self.folder / f"step-{progress.step}"
        partial, own = target.with_name(f".{target.name}"), f"state-{world.rank:05}.safetensors"

        @self._writing(target)
        def write_own() -> str:
            for folder in (self.folder, partial):
                folder.mkdir(mode=0o700, exist_ok=True)
            return write(partial / own)

        @self._writing(target)
        def commit() -> None:
            _write_manifest(partial, manifest)
            partial.rename(target)
            sync(self.folder)

        try:
            files = dict(world.gather((own, world.together(write_own))))
            manifest = Manifest(origin=origin, progress=progress, files=files)
            world.on_first(commit)
        except UserError:
            world.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
            raise
        return Checkpoint(target, manifest)

    def amend(self, checkpoint: Checkpoint, origin: Origin, progress: Progress) -> Checkpoint:
        """With what is known only after its evaluation."""
        manifest = Manifest(origin=origin, progress=progress, files=checkpoint.manifest.files)

        @self._writing(checkpoint.path)
        def write() -> None:
            _write_manifest(checkpoint.path, manifest)

        self.world.on_first(write)
        return Checkpoint(checkpoint.path, manifest)

    @contextmanager
    def _writing(self, target: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = f"it resumes from {paths[0].name}" if (paths := self.paths()) else "it starts from the beginning"
            fewer = ", or set train.keep_last" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            raise UserError(
                f"the checkpoint {target} can't be written {cause_and_cure(error)}{fewer}, and run the same command "
                f"again: {kept}."
            ) from None


def remove(path: Path) -> None:
    """A link goes, but not what it leads to."""
    try:
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path)
    except OSError as error:
        logger.warning("%s can't be removed (%s).", path, error.strerror)


def _open_or_fault(path: Path) -> Checkpoint | str:
    try:
        return Checkpoint.open(path)
    except DamagedError as fault:
        return str(fault)


def open_checkpoint(path: Path, world: World = ONE_PROCESS) -> Checkpoint:
    """All its files are checked."""
    if not (path / MANIFEST).exists() and not any(path.glob("state-*")):
        raise UserError(f"{path} holds no checkpoint. Name a folder such as runs/mine/checkpoints/step-100.")
    opened = _checked(path, world)
    if isinstance(opened, str):
        raise UserError(f"the checkpoint is damaged: {opened}. Use another, or restore it from a copy.")
    return opened


def _checked(path: Path, world: World) -> Checkpoint | str:
    opened = world.on_first(lambda: _open_or_fault(path))
    return opened if isinstance(opened, str) else opened.fault(world) or opened
