"""A checkpoint's weights over those of its base, as an adapter or as a whole model."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.writing import make_adapter
from vltrain.checkpoint.export import merged_tensors
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.checkpoint.narrowing import narrowed
from vltrain.checkpoint.runs.skeleton import as_trained, lora_of, skeleton_of
from vltrain.checkpoint.runs.state import SavedState
from vltrain.checkpoint.runs.stored import SavedStep
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.device import DTYPES
from vltrain.platform.host import on_huge_pages

_CPU = torch.device("cpu")


class TrainedModel:
    def __init__(self, step: SavedStep, base: ModelFolder) -> None:
        self.step, origin = step, step.origin
        self.base, self.folder = base, as_trained(base, origin)
        self.quantize: str | None = origin["recipe"]["tune"].get("quantize")
        self.skeleton = skeleton_of(self.folder, origin["recipe"], origin.get("trainable_tokens", ()))

    @cached_property
    def weights(self) -> Weights:
        """The base's."""
        return Weights(self.folder, quantisation=self.quantize)

    @cached_property
    def state(self) -> SavedState:
        return SavedState(self.step.files)

    def read(self, name: str) -> Tensor:
        """A whole parameter. A frozen one is rounded as it was in training."""
        if not self.skeleton.get_parameter(name).requires_grad:
            return self.weights.parameter(name, DTYPES[self.step.origin["dtype"]], _CPU)
        is_tied = name == TIED_HEAD and self.skeleton.config.decoder.tied
        return self.state.weight(self.skeleton, EMBEDDING if is_tied else name)

    def write_adapter(self, target: Path) -> None:
        adapter = make_adapter(self.skeleton, self.weights, lora_of(self.step.origin["recipe"]), self.read)
        adapter.write(target, self.step.origin["export_files"], self.quantize)


class TrainedFolder(ModelFolder):
    """What a checkpoint's export would be, without writing one. `weights_of` reads it."""

    def __init__(self, trained: TrainedModel) -> None:
        folder = trained.folder
        vars(self).update(vars(folder.overlaid(trained.step.origin["export_files"], folder.config.decoder.score)))
        self.name, self.trained = str(trained.step.path), trained

    @property
    def stored_dtype(self) -> str:
        return str(self.trained.step.origin["dtype"])

    def weight_files(self) -> list[Path]:
        return self.trained.step.files


class _TrainedWeights(Weights):
    def __init__(self, folder: TrainedFolder, mesh: Mesh, quantisation: str | None) -> None:
        self._trained, self._changed = folder.trained, {}
        trained, skeleton = folder.trained, folder.trained.skeleton
        merged = {f"{path}.weight" for path, linear in skeleton.linears() if linear.lora}
        merged |= {f"{path}.weight" for path, _ in skeleton.token_rows()}
        # Quantising a merged weight again would lose the update.
        is_dequantised = not merged.isdisjoint(trained.weights.quantised)
        super().__init__(trained.folder, mesh, quantisation or (None if is_dequantised else trained.quantize))
        if is_dequantised and not quantisation:
            merged, self.quantised = merged | trained.weights.quantised, set()
        self._saved = {name for name, parameter in skeleton.named_parameters() if parameter.requires_grad}
        changed = self._saved | merged
        tensors = merged_tensors(skeleton, trained.weights, trained.read)
        self._changed = {name: tensors[name] for name, own in self.stored.items() if own.pieces[0].parameter in changed}

    def parameter(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Only this rank's share is read, and it is rounded as the trainer rounded it."""
        if name not in self._saved or name in self.quantised:
            return super().parameter(name, dtype, device)
        value = self._trained.state.weight(self.skeleton, name)
        return on_huge_pages(torch.empty_like(value, dtype=dtype, device=device)).copy_(value)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        return self._changed[name].make()[index] if name in self._changed else super().read(name, index)

    def read_as(self, dtype: torch.dtype, name: str, index: tuple[slice, ...]) -> Tensor:
        """A merged update survives 16 bits as it does in the export."""
        if name in self._changed:
            return narrowed(self.read(name), dtype, name, True)[index]
        return super().read_as(dtype, name, index)


def weights_of(folder: ModelFolder, mesh: Mesh = SINGLE, quantisation: str | None = None) -> Weights:
    if isinstance(folder, TrainedFolder):
        return _TrainedWeights(folder, mesh, quantisation)
    return Weights(folder, mesh, quantisation)
