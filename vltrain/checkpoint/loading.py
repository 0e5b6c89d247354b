"""Check a checkpoint against its config, and read each rank's slices of it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD, Piece, Stored, closest_layout
from vltrain.errors import UserError
from vltrain.models.model import Model
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.host import on_huge_pages

logger = logging.getLogger(__name__)

_FLOATS = ("F64", "F32", "F16", "BF16")


class Weights:
    """A folder's tensors, known from their headers to be exactly those that its config calls for."""

    def __init__(self, folder: ModelFolder, mesh: Mesh = SINGLE) -> None:
        self.folder, self.mesh = folder, mesh
        self.skeleton = Model(folder.config, mesh)
        self.files, shapes, dtypes = _read_headers(folder.weight_files())
        self.shapes = shapes
        self.stored = closest_layout(self.skeleton, folder.family.layouts, shapes)
        self.tied_copy: str | None = None  # the head's name, when a tied checkpoint stores it all the same
        if folder.config.decoder.tied:
            head = self.stored.pop(self.name_of(TIED_HEAD))
            self.tied_copy = head.name if head.name in shapes else None
        self.dropped: list[str] = []  # by a score head, and so not exported either
        if folder.config.decoder.score:
            heads = ("lm_head.", "llm.lm_head.", *["score."] * folder.has_new_head)
            self.dropped = [name for name in shapes if name.startswith(heads)]
        expected = [name for name in self.stored if not (folder.has_new_head and name.startswith("score."))]
        prefixes = folder.family.unused(folder.raw_config)
        self.unused = [name for name in shapes if name.endswith("rotary_emb.inv_freq") or name.startswith(prefixes)]

        self._refuse("the checkpoint lacks", [name for name in expected if name not in shapes])
        self._refuse(
            "the model has no use for",
            sorted(shapes.keys() - {*self.stored, *self.unused, *self.dropped, self.tied_copy}),
        )
        for name in expected:
            tensor = self.stored[name]
            if shapes[name] != tensor.shape:
                raise UserError(
                    f"{self.files[name]}: {name} has shape {list(shapes[name])}, but config.json calls for "
                    f"{list(tensor.shape)}. Use the config that belongs to these weights."
                )
            if dtypes[name] not in _FLOATS:
                raise UserError(f"{self.files[name]}: {name} is stored as {dtypes[name]}. Use unquantised weights.")
        self._sources: dict[str, list[tuple[Stored, Piece]]] = defaultdict(list)
        for tensor in self.stored.values():
            for piece in tensor.pieces:
                self._sources[piece.parameter].append((tensor, piece))
        if self.tied_copy:
            self._check_tie(self.tied_copy)

    def name_of(self, parameter: str) -> str:
        return next(name for name, tensor in self.stored.items() if tensor.pieces[0].parameter == parameter)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        # The file is mapped anew each time, so that the pages of earlier tensors don't stay resident.
        with safe_open(self.files[name], "pt") as file:
            return file.get_slice(name)[index] if index else file.get_tensor(name)

    def load(self, dtype: torch.dtype, device: torch.device) -> Model:
        """This rank's share of the model, frozen."""
        self.log_skipped()
        model = Model(self.folder.config, self.mesh)
        for name, _ in self.skeleton.named_parameters():
            if model.holds(name):
                model.set_parameter(name, self.parameter(name, dtype, device))
        return model

    def load_into(self, model: Model) -> None:
        """In place, a parameter at a time, so that there need be no room for two models."""
        for name, parameter in model.named_parameters():
            if model.holds(name):
                parameter.copy_(self.parameter(name, parameter.dtype, parameter.device))

    def log_skipped(self) -> None:
        if skipped := [*self.unused, *self.dropped, *([self.tied_copy] if self.tied_copy else [])]:
            logger.info("Not loading %s: the model doesn't use them.", some_of(skipped))

    def parameter(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """This rank's share of one parameter. Nothing else is read."""
        value = on_huge_pages(torch.empty(self.skeleton.get_parameter(name).shape, dtype=dtype, device=device)).zero_()
        for tensor, piece in self._sources[name]:
            read_piece(value, tensor, piece, self.read)
        return value

    def _check_tie(self, head: str) -> None:
        embedding = self.name_of(EMBEDDING)
        rows, step = self.stored[embedding].shape[0], 8192
        for chunk in (slice(start, min(start + step, rows)) for start in range(0, rows, step)):
            if not torch.equal(self.read(head, (chunk,)).float(), self.read(embedding, (chunk,)).float()):
                raise UserError(
                    f"{self.folder.name}: config.json ties {head} to {embedding}, but the stored tensors differ. "
                    "Set tie_word_embeddings to false."
                )

    def _refuse(self, fault: str, names: list[str]) -> None:
        if names:
            raise UserError(
                f"{self.folder.name}: {fault} {some_of(names)}. Use weights and a config.json that belong together."
            )


def read_piece(value: Tensor, tensor: Stored, piece: Piece, read: Callable[[str, tuple[slice, ...]], Tensor]) -> None:
    """Fill in what this rank's `value` holds of one piece of a stored tensor."""
    target, index = value[piece.placement.in_local.slices], list(piece.placement.in_whole.slices)
    if tensor.expert is not None:
        held = index.pop(0)
        if not held.start <= tensor.expert < held.stop:
            return
        target = target[tensor.expert - held.start]
    index[piece.dim] = slice(index[piece.dim].start + piece.offset, index[piece.dim].stop + piece.offset)
    if not target.numel():
        return
    if tensor.kernel:
        target.copy_(read(tensor.name, ()).flatten(1))
    elif tensor.transposed:
        target.copy_(read(tensor.name, (*index[:-2], index[-1], index[-2])).mT)
    else:
        target.copy_(read(tensor.name, tuple(index)))


def _read_headers(paths: Sequence[Path]) -> tuple[dict[str, Path], dict[str, tuple[int, ...]], dict[str, str]]:
    files: dict[str, Path] = {}
    shapes, dtypes = {}, {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name in files:
                        raise UserError(f"{name} is in both {files[name]} and {path}. Fetch the model again.")
                    header = file.get_slice(name)
                    files[name], shapes[name], dtypes[name] = path, tuple(header.get_shape()), header.get_dtype()
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None
    return files, shapes, dtypes


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
