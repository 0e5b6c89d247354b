"""From a checkpoint to an export and an adapter, in one process and a tensor at a time."""

import filecmp
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.writing import make_adapter
from vltrain.checkpoint.export import merged_tensors, write_export
from vltrain.checkpoint.folder import MODEL_FILES, SETTINGS_FILE, ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.model_files import write_files
from vltrain.checkpoint.quantisation.writing import write_quantised
from vltrain.checkpoint.runs.stored import SavedStep
from vltrain.checkpoint.runs.trained import TrainedModel
from vltrain.errors import UserError
from vltrain.inputs.run_settings import RunSettings
from vltrain.layers.linear import LORA_PARAMETERS
from vltrain.platform.device import DTYPES, dtype_name
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.export.model_card import write_adapter_card, write_export_card
from vltrain.training.export.replacing import writing_folder
from vltrain.training.export.self_check import Comparison, SelfCheck, failure
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint
from vltrain.training.run.identity import model_sources, source_changes
from vltrain.training.tuning.parameters import lora_settings

logger = logging.getLogger(__name__)


class Exporter:
    def __init__(self, checkpoint: Checkpoint, model: str | None = None) -> None:
        """`model` is where the run's base model is now, if it has moved."""
        self.manifest = checkpoint.manifest
        self.origin = origin = checkpoint.manifest.origin
        self.recipe = Recipe.model_validate(origin.recipe)
        has_moved = model not in (None, self.recipe.model)
        folder = ModelFolder(model or self.recipe.model, None if has_moved else origin.model_path)
        if changes := source_changes(origin.sources, {"model": model_sources(folder, ONE_PROCESS)}):
            raise UserError(
                f"{folder.name} is not the model that {checkpoint.path} was trained from ({'; '.join(changes)}). "
                "Name that one with vltrain export --model."
            )
        self._trained = trained = TrainedModel(SavedStep(checkpoint.path, self.manifest.model_dump()), folder)
        self.base, self.weights, self.skeleton = trained.folder, trained.weights, trained.skeleton
        settings = {**RunSettings.of_recipe(origin.recipe).stored(), **origin.export_files[SETTINGS_FILE]}
        self._files = {**origin.export_files, SETTINGS_FILE: settings}  # an earlier version's checkpoint lacks some
        self.has_adapter = "lora" in self.recipe.tune.trained().values()

    def _read_base(self, name: str) -> Tensor:
        return self.weights.parameter(name, DTYPES[self.origin.dtype], torch.device("cpu"))  # rounded as in training

    def _read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """For an export in `dtype`. If that is the trainer's, a fully tuned weight is the one it computed with."""
        value, is_factor = self._trained.read(name), name.endswith(LORA_PARAMETERS)
        return value.to(dtype) if dtype == DTYPES[self.origin.dtype] and not is_factor else value

    def write_adapter(self, target: Path, replace: bool = True) -> None:
        with writing_folder(target, replace) as new:
            adapter = make_adapter(self.skeleton, self.weights, lora_settings(self.recipe), self._read)
            adapter.write(new, self._files, self.recipe.tune.quantize)
            write_adapter_card(new, self.manifest, self.base)

    def write_export(
        self,
        target: Path,
        device: torch.device,
        dtype: str = "auto",
        check: bool = True,
        quantize: str | None = None,
        kernels: str = "auto",
        replace: bool = True,
    ) -> None:
        """`auto` is the recipe's export.dtype. The `device` runs the check."""
        asked = next((DTYPES[name] for name in (dtype, self.recipe.export.dtype) if name != "auto"), None)
        chosen = asked or DTYPES[self.origin.dtype]

        def compare(folder: Path) -> Comparison | None:
            probes, base, tuned = self.manifest.progress.probes, self._read_base, partial(self._read, dtype=chosen)
            self_check = SelfCheck(probes, self.recipe, self.origin.dtype, self.skeleton, base, tuned, device, kernels)
            return self_check.compare(folder) if check and probes else None

        with writing_folder(target, replace, self._is_stray_copy) as new:
            plain = new.with_name("plain") if quantize else new
            self._write_plain(plain, chosen)
            comparison = compare(plain)
            may_widen = not asked and chosen != torch.float32
            if may_widen and comparison and comparison.is_close and comparison.loses_update:
                fault = _lost_update(comparison, self.origin.dtype)
                logger.warning("%s. It is written in float32 instead.", fault.capitalize())
                shutil.rmtree(plain)
                chosen = torch.float32
                self._write_plain(plain, chosen)
                comparison = compare(plain)
            if comparison:
                _require(comparison, chosen)
                logger.info("%s", comparison)
            elif check:
                logger.warning("The export is not compared with the trainer: the checkpoint has no record to try.")
            findings = [str(comparison or "The export was not compared with the trainer.")]
            if quantize:
                write_quantised(new, ModelFolder(plain), quantize, chosen)
                findings.append(_quantisation_finding(quantize, compare(new) if comparison else None))
            write_export_card(new, self.manifest, self.base, findings)

    def _write_plain(self, folder: Path, dtype: torch.dtype) -> None:
        files = dict(self._files)
        if scheme := self.recipe.tune.quantize or self.base.settings.get("quantize"):
            files[SETTINGS_FILE] = {**files[SETTINGS_FILE], "quantize": scheme}
        tensors = merged_tensors(self.skeleton, self.weights, partial(self._read, dtype=dtype), dtype)
        write_export(folder, tensors, self.base, dtype, files)
        Weights(ModelFolder(folder))  # all names and shapes, as a server would check them

    def _is_stray_copy(self, path: Path) -> bool:
        """Exports once took every such file that lay beside the base model. Its original is still there."""
        original = self.base.path / path.name
        is_other = path.suffix in (".json", ".jinja", ".txt", ".model", ".py") and path.name not in MODEL_FILES
        if not is_other or not os.access(original, os.R_OK) or original.samefile(path):
            return False
        return filecmp.cmp(path, original, shallow=False)


def _lost_update(comparison: Comparison, stored: str) -> str:
    assert comparison.update
    return f"in {stored} the export keeps {comparison.update.kept:.0%} of what training changed"


def _require(comparison: Comparison, dtype: torch.dtype) -> None:
    if not comparison.is_close:
        error, tolerance = comparison.error, comparison.tolerance
        fault = f"its outputs differ from the trainer's by {error:.2g}, and the limit is {tolerance:g}"
        raise failure(fault, "Try vltrain export with --dtype float32")
    if comparison.loses_update:
        raise failure(
            _lost_update(comparison, dtype_name(dtype)), "Serve the adapter, or try vltrain export with --dtype float32"
        )


def _quantisation_finding(scheme: str, comparison: Comparison | None) -> str:
    if not comparison:
        return f"It was then quantised to {scheme}."
    if comparison.loses_update:
        raise failure(
            _lost_update(comparison, scheme), "Use another scheme, or serve the adapter on the quantised base"
        )
    error = comparison.error
    finding = f"It was then quantised to {scheme}, after which its outputs differ from the trainer's by {error:.1e}."
    finding += f" {comparison.update}" if comparison.update else ""
    if comparison.update and comparison.update.is_drowned:
        finding += " So its answers may differ from the trainer's by more than the base model's do."
    logger.info("%s", finding)
    return finding


def quantise_model(source: ModelFolder, target: Path, scheme: str, dtype: str = "auto") -> None:
    chosen = DTYPES.get(source.stored_dtype if dtype == "auto" else dtype, torch.float32)
    with writing_folder(target, replace=False) as new:
        write_quantised(new, source, scheme, chosen)
        if source.settings:  # an earlier version's export has some only in its card
            write_files(new, {SETTINGS_FILE: {**source.settings, **RunSettings.of(source).stored()}})
