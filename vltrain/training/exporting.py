"""From a checkpoint to an export and an adapter, in one process and a tensor at a time."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from vltrain.checkpoint.adapter import make_adapter
from vltrain.checkpoint.export import merged_tensors, write_export
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.checkpoint.quantisation.writing import write_quantised
from vltrain.errors import UserError
from vltrain.parallel.mesh import SINGLE
from vltrain.platform.device import DTYPES
from vltrain.platform.paths import sync
from vltrain.training.checkpoints import Checkpoint
from vltrain.training.identity import model_sources, source_changes
from vltrain.training.model_card import model_card
from vltrain.training.proof import compare, prove
from vltrain.training.recipe import Recipe
from vltrain.training.tuning import lora_settings, trainable_skeleton
from vltrain.training.world import ONE_PROCESS

logger = logging.getLogger(__name__)


class Exporter:
    def __init__(self, checkpoint: Checkpoint, model: str | None = None) -> None:
        """`model` is where the run's base model is now, if it has moved."""
        self.manifest = checkpoint.manifest
        self.origin = origin = checkpoint.manifest.origin
        self.recipe = Recipe.model_validate(origin.recipe)
        folder = ModelFolder(model) if model else ModelFolder(self.recipe.model, origin.model_path)
        if changes := source_changes(origin.sources, {"model": model_sources(folder, ONE_PROCESS)}):
            raise UserError(
                f"{folder.name} is not the model that {checkpoint.path} was trained from ({'; '.join(changes)}). "
                "Name that one with vltrain export --model."
            )
        folder = folder.with_head(origin.head) if origin.head else folder
        self.weights, self.state = Weights(folder, quantisation=self.recipe.tune.quantize), checkpoint.state()
        self.skeleton = trainable_skeleton(folder, self.recipe, SINGLE)
        self.has_adapter = "lora" in self.recipe.tune.trained().values()

    def _read(self, name: str) -> Tensor:
        if self.skeleton.get_parameter(name).requires_grad:
            is_tied = name == TIED_HEAD and self.skeleton.config.decoder.tied
            return self.state.weight(self.skeleton, EMBEDDING if is_tied else name)
        return self.weights.parameter(name, DTYPES[self.origin.dtype], torch.device("cpu"))  # rounded as in training

    def write_adapter(self, target: Path) -> None:
        with _appearing(target) as partial:
            settings = lora_settings(self.recipe)
            adapter = make_adapter(self.skeleton, self.weights, settings, self._read, self.recipe.model)
            adapter.write(partial, self.origin.export_files, self.recipe.tune.quantize)

    def write_export(
        self,
        target: Path,
        device: torch.device,
        dtype: str = "auto",
        check: bool = True,
        quantize: str | None = None,
        kernels: str = "auto",
    ) -> None:
        """`auto` is the recipe's export.dtype. The `device` runs the check."""
        chosen = next(DTYPES[name] for name in (dtype, self.recipe.export.dtype, self.origin.dtype) if name != "auto")
        probes, rounding = self.manifest.progress.probes if check else (), None
        with _appearing(target) as partial, ExitStack() as stack:
            plain = partial.with_name(f"{partial.name}-plain") if quantize else partial
            if quantize:
                shutil.rmtree(plain, ignore_errors=True)
                stack.callback(shutil.rmtree, plain, ignore_errors=True)
            tensors = merged_tensors(self.skeleton, self.weights, self._read)
            write_export(plain, tensors, self.weights.folder, chosen, self.origin.export_files)
            Weights(ModelFolder(plain))  # all names and shapes, as a server would check them
            if proof := prove(plain, probes, self.recipe, self.origin.dtype, device, kernels) if probes else None:
                logger.info("%s", proof)
            elif check:
                logger.warning("The export is not compared with the trainer: the checkpoint has no record to try.")
            if quantize:
                write_quantised(partial, ModelFolder(plain), quantize, chosen)
                moved = compare(partial, probes, self.recipe, self.origin.dtype, device) if proof else None
                rounding = f"It was then rounded to {quantize}"
                rounding += (
                    f", after which its outputs differ from the trainer's by {moved.error:.1e}." if moved else "."
                )
                logger.info("%s", rounding)
            (partial / "README.md").write_text(model_card(self.manifest, proof, rounding), "utf-8", errors="replace")


def quantise_model(model: str, target: Path, scheme: str, dtype: str = "auto") -> None:
    source = ModelFolder(model)
    with _appearing(target) as partial:
        write_quantised(
            partial, source, scheme, DTYPES.get(source.stored_dtype if dtype == "auto" else dtype, torch.float32)
        )


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    """A hidden folder, which takes the target's place once it is whole."""
    is_empty = target.is_dir() and not any(target.iterdir())  # it may be a mount, or a shell's working directory
    partial, old = ((target if is_empty else target.parent) / f".{target.name}.{stage}" for stage in ("partial", "old"))
    try:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        yield partial
        for path in partial.iterdir():
            sync(path)
        if is_empty:
            for path in sorted(partial.iterdir(), key=lambda path: path.name.endswith("config.json")):
                path.rename(target / path.name)
        else:
            if target.exists():
                target.rename(old)
            partial.rename(target)
        sync(target.parent)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"{target} can't be written ({error.strerror}). Free some space, and run the same command again."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
