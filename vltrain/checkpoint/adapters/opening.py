"""What a command is given as its model: a whole one, an adapter, a checkpoint or a run folder."""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch

from vltrain.checkpoint.adapters.base import ServedBase, TrainedOn
from vltrain.checkpoint.adapters.reading import StoredAdapter, find_adapter
from vltrain.checkpoint.adapters.writing import TENSORS_FILE
from vltrain.checkpoint.folder import ADAPTER_CONFIG_FILE, IsAdapter, ModelFolder, read_json
from vltrain.checkpoint.hub import download, is_folder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.runs.stored import NoBase, StoredRun, find_run, run_around
from vltrain.checkpoint.runs.trained import TrainedFolder, TrainedModel, weights_of
from vltrain.errors import UserError
from vltrain.models.model import Model
from vltrain.platform.paths import typed_path

logger = logging.getLogger(__name__)


class OpenedAdapter:
    """Any adapter, or a LoRA run or its checkpoint, as a folder in PEFT's format. `path` lasts as long as this does."""

    def __init__(self, name: str | Path, base: ModelFolder | None = None) -> None:
        """`base` is tried if the run's own is no longer where it was."""
        self.name = str(name)
        run, self.source = find_run(typed_path(name)) or (None, find_adapter(str(name)))
        if run and not (run.has_adapter and (run.step or self.source.name == "adapter")):
            cause = "has no adapter and no checkpoint left" if run.has_adapter else "was not trained by LoRA"
            raise UserError(f"{name} {cause}. Use its export as the model.")
        self.path = self.source
        if run and run.step:
            self._write(TrainedModel(run.step, run.base(spare=base)))

    @classmethod
    def of_checkpoint(cls, trained: TrainedModel) -> Self:
        adapter = cls.__new__(cls)
        adapter.name, adapter.source = str(trained.step.path), trained.step.path
        adapter._write(trained)
        return adapter

    def _write(self, trained: TrainedModel) -> None:
        """The factors are few, and in a folder of their own they outlast a checkpoint that its run removes."""
        self._scratch = TemporaryDirectory(prefix="vltrain-")
        self.path = Path(self._scratch.name, trained.step.path.name)
        trained.write_adapter(self.path)


class OpenedModel:
    """Open it once: a run that is training stands for another step from time to time. It writes nothing to a run."""

    def __init__(self, model: str | Path, base: str | Path | None = None, revision: str | None = None) -> None:
        """`base` replaces the one that an adapter or a run names."""
        self.name, local = str(model), typed_path(model)
        self.named_base = ModelFolder(base) if base else None
        self.adapter_path: Path | None = None
        self.run: StoredRun | None = None
        self.is_run = False  # as against a result of one
        if revision or not (found := find_run(local)):
            self.run = run_around(local)
            self._open_folder(model, revision)
            if base and not (self.adapter_path or self.run):
                raise UserError(f"{self.name} is a whole model, which needs no base. Name none.")
            return
        (self.run, path), self.is_run = found, True
        try:
            self._open_checkpoint(self.run) if self.run.step else self._open_folder(path)
        except NoBase as fault:
            export = self.run.folder / "export"
            if not (self.run.facts.get("finished") and is_folder(export) and self.run.folder.samefile(local)):
                raise
            logger.warning("Using %s, since %s.", export, str(fault).partition(". ")[0])
            self.adapter_path = None
            self._open_folder(export)

    def _open_folder(self, model: str | Path, revision: str | None = None) -> None:
        try:
            self.base = ModelFolder(model, revision=revision)
            if revision:  # other ranks open it by its name alone
                self.base.weight_files()
                self.base = ModelFolder(self.base.path)
            self.source = self.base.path
        except IsAdapter:
            if revision:
                model = download(str(model), ["*.json", "*.jinja", "*.txt", "*.model", TENSORS_FILE], revision)
            self.source = self.adapter_path = find_adapter(str(model))
            self.base = self.named_base or _base_of(self.name, self.adapter_path, self.run)

    def _open_checkpoint(self, run: StoredRun) -> None:
        assert run.step
        trained, self.source = TrainedModel(run.step, run.base(self.named_base)), run.step.path
        if run.has_adapter:
            self._adapter = OpenedAdapter.of_checkpoint(trained)
            self.base, self.adapter_path = ModelFolder(trained.base.path), self._adapter.path
        else:
            self.base = TrainedFolder(trained)

    @cached_property
    def adapter(self) -> StoredAdapter | None:
        return StoredAdapter(str(self.adapter_path), self.base) if self.adapter_path else None

    @property
    def folder(self) -> ModelFolder:
        """Its config, and the files that prepare its inputs."""
        return self.adapter.folder if self.adapter else self.base

    @property
    def dtype(self) -> str:
        """That of its export, if it had one."""
        return self.run.dtype if self.run and self.is_run and self.adapter_path else self.base.stored_dtype

    def weight_files(self) -> list[Path]:
        if self.run and self.run.step and self.source == self.run.step.path:
            return self.run.step.files  # the base's were compared with their digests
        return [*self.base.weight_files(), *([self.adapter_path / TENSORS_FILE] if self.adapter_path else [])]

    def trained_on(self) -> list[TrainedOn]:
        return [TrainedOn(self.adapter_path.name, str(self.adapter_path))] if self.adapter_path else []

    def base_weights(self, quantisation: str | None = None) -> Weights:
        """An adapter's must be those that it was trained on, and are quantised as they were then."""
        served = ServedBase(self.base, quantisation, trained_on := self.trained_on())
        for adapter in trained_on:
            served.check(adapter)
        return weights_of(self.base, quantisation=served.quantisation)

    def load(self, quantisation: str | None, dtype: torch.dtype, device: torch.device) -> Model:
        model = self.base_weights(quantisation).load(dtype, device)
        return self.adapter.over(model) if self.adapter else model


def _base_of(name: str, adapter: Path, run: StoredRun | None) -> ModelFolder:
    """The one that it names, or else that of the run around it."""
    config = read_json(adapter / ADAPTER_CONFIG_FILE)
    cure = "Name the base yourself, as --base-model."
    fault = f"{name} is an adapter that does not name its base model."
    for folder in run.bases() if run else ():
        with suppress(UserError):
            folder.weight_files()
            if not ServedBase(folder, None).is_other(TrainedOn(name, str(adapter))):
                return ModelFolder(folder.path)  # other ranks open it by its name alone
    if base := config.get("base_model_name_or_path"):
        try:
            revision = None if is_folder(typed_path(str(base))) else config.get("revision")
            folder = ModelFolder(str(base), revision=revision)
            if revision:
                folder.weight_files()
            return ModelFolder(folder.path) if revision else folder
        except UserError as error:
            fault = f"{name} is an adapter whose base model can't be opened: {error}"
    elif run:
        fault = f"{name} was trained from {run.recipe['model']}, which has moved or changed."
    raise NoBase(f"{fault} {cure}")
