"""Check a checkpoint against its config, and read each rank's slices of it."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD, Piece, SliceReader, Stored, closest_layout
from vltrain.checkpoint.narrowing import narrowed
from vltrain.checkpoint.quantisation import choose_scheme, refuse_requantising
from vltrain.checkpoint.quantisation.matrix import Placed, QuantisedMatrix, assemble
from vltrain.checkpoint.quantisation.published import Published
from vltrain.checkpoint.tensor_file import DTYPE_CODES, TensorFiles
from vltrain.errors import UserError, located
from vltrain.models.model import Model
from vltrain.ops import reference
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.device import dtype_name
from vltrain.platform.host import on_huge_pages

logger = logging.getLogger(__name__)

_files_with_equal_ties: set[Hashable] = set()


class Weights:
    """A folder's tensors, known from their headers to be exactly those that its config calls for."""

    def __init__(self, folder: ModelFolder, mesh: Mesh = SINGLE, quantisation: str | None = None) -> None:
        self.folder, self.mesh = folder, mesh
        self._scheme = choose_scheme(quantisation, folder.quantisation)
        refuse_requantising(self._scheme, folder.settings.get("quantize"))
        self.skeleton = Model(folder.config, mesh)
        self._files = TensorFiles(folder.weight_files())
        with located(folder.name):
            self._published = published = Published(folder.quantisation, self._files)
        self.shapes = self._files.shapes
        shapes = {**self.shapes, **dict.fromkeys(published.names, ())}
        self.stored = closest_layout(self.skeleton, folder.family.layouts, shapes)
        with located(folder.name):
            claimed = published.claim(self.stored)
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
        known = {*self.stored, *self.unused, *self.dropped, *claimed, self.tied_copy}
        self._refuse("the model has no use for", sorted(shapes.keys() - known))
        by_token = [name for name, own in self.stored.items() if own.pieces[0].parameter in (EMBEDDING, TIED_HEAD)]
        self._with_new_rows = {*by_token, self.tied_copy} if folder.new_rows else set()
        for name in (each for each in expected if each not in published.names):
            shape = self.stored[name].shape
            self._files.check(name, (folder.stored_rows, *shape[1:]) if name in self._with_new_rows else shape)
        self._sources: dict[str, list[tuple[Stored, Piece]]] = defaultdict(list)
        for tensor in self.stored.values():
            for piece in tensor.pieces:
                self._sources[piece.parameter].append((tensor, piece))
        if self.tied_copy:
            self._check_tie(self.tied_copy)
        # Those that stay quantised in memory.
        self.quantised = self.skeleton.quantisable() if self._scheme else self._published_alike()

    def _published_alike(self) -> set[str]:
        linears = (f"{path}.weight" for path, _ in self.skeleton.linears())
        kinds = {name: {self._published.kind(tensor.name) for tensor, _ in self._sources[name]} for name in linears}
        return {name for name, own in kinds.items() if len(own) == 1 and None not in own}

    def name_of(self, parameter: str) -> str:
        return next(name for name, tensor in self.stored.items() if tensor.pieces[0].parameter == parameter)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        if name not in self._with_new_rows:
            return self._read_stored(name, index)
        rows, *columns = index or (slice(None),)
        return self._rows(name, range(self.folder.config.decoder.vocabulary)[rows])[(slice(None), *columns)]

    def _rows(self, name: str, tokens: range) -> Tensor:
        """A new token's is the mean of its pieces'. So is its logit, which then takes little from theirs."""
        new_rows, stored = self.folder.new_rows, range(self.folder.stored_rows)[tokens.start : tokens.stop]

        @cache
        def row_of(token: int) -> Tensor:
            if token in new_rows:
                return torch.stack(list(map(row_of, new_rows[token]))).mean(0)
            return self._read_stored(name, (slice(token, token + 1),))[0].float()

        values = self._read_stored(name, (slice(stored.start, stored.stop) if stored else slice(0, 1),))[: len(stored)]
        if own := [token for token in new_rows if token in tokens]:
            values = F.pad(values, (0, 0, 0, len(tokens) - len(stored)))  # a copy, so the mapped file stays as it is
            values[torch.tensor(own) - tokens.start] = torch.stack(list(map(row_of, own))).to(values.dtype)
        return values

    def _read_stored(self, name: str, index: tuple[slice, ...]) -> Tensor:
        is_quantised = name in self._published.names
        return self._published.read(name).values()[index] if is_quantised else self._files.read(name, index)

    def matrix(self, tensor: Stored, expert: int = 0) -> QuantisedMatrix:
        """A whole stored matrix, or one of a stack."""
        if not self._scheme:
            return self._published.read(tensor.name)
        is_stacked = len(tensor.shape) == 3
        values = self.read(tensor.name, (slice(expert, expert + 1),))[0] if is_stacked else self.read(tensor.name)
        with located(tensor.name):
            return self._scheme.quantise(values.T if tensor.transposed else values)

    def load(self, dtype: torch.dtype, device: torch.device) -> Model:
        """This rank's share of the model, frozen."""
        self.log_skipped()
        model = Model(self.folder.config, self.mesh)
        for name, _ in self.skeleton.named_parameters():
            if model.holds(name):
                model.set_parameter(name, self.held(name, dtype, device))
        return model

    def checked(self, name: str, dtype: torch.dtype) -> Weight:
        """As `held` on the host, but refused unless every value is finite in `dtype`."""
        value = self.held(name, dtype, torch.device("cpu"))
        if all(map(is_finite, _dequantised(value, dtype))):
            return value
        names = list(dict.fromkeys(tensor.name for tensor, _ in self._sources[name]))
        faulty = next((each for each in names if not is_finite(self.read(each).to(dtype))), names[0])
        raise UserError(
            f"{faulty} holds values that are not finite in {dtype_name(dtype)}: NaN, inf or an overflow. Use the "
            "weights of an earlier step, or for an overflow a wider --dtype."
        )

    def log_skipped(self) -> None:
        if skipped := [*self.unused, *self.dropped, *([self.tied_copy] if self.tied_copy else [])]:
            logger.info("Not loading %s: the model doesn't use them.", some_of(skipped))
        dequantised = [
            name
            for name in sorted(self._published.names)
            if name in self.stored and self.stored[name].pieces[0].parameter not in self.quantised
        ]
        if dequantised:
            logger.warning(
                "Holding %s dequantised: only a linear layer whose projections are quantised alike stays so.",
                some_of(dequantised),
            )

    def held(self, name: str, dtype: torch.dtype, device: torch.device) -> Weight:
        """This rank's share of one parameter, as a frozen layer holds it."""
        if name not in self.quantised:
            return self.parameter(name, dtype, device)
        return self._quantised(name).changed(lambda tensor: tensor.to(device))

    def _quantised(self, name: str) -> Quantised:
        *stack, rows, columns = self.skeleton.get_parameter(name).shape
        parts, matrices = [], {}
        for tensor, piece in self._sources[name]:
            *held, own_rows, own_columns = piece.placement.in_whole.slices
            stored_rows = slice(own_rows.start + piece.offset, own_rows.stop + piece.offset)
            experts = range(held[0].start, held[0].stop) if held else range(1)
            for expert in (each for each in experts if tensor.expert in (None, each)):
                if (tensor.name, expert) not in matrices:  # fused pieces share theirs
                    matrices[tensor.name, expert] = self.matrix(tensor, expert)
                part = matrices[tensor.name, expert].part(stored_rows, own_columns)
                parts.append(Placed(expert - experts.start, piece.placement.in_local.slices[-2].start, part))
        if not parts:  # its experts are all padding, but must be of the others' form
            parts = [Placed(0, 0, self.matrix(tensor).part(slice(0, 0), own_columns))]
        with located(tensor.name):
            return assemble((stack[0] if stack else 1, rows, columns), parts)

    def parameter(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """This rank's share of one parameter, dequantised if it is quantised. Nothing else is read."""
        shape = self.skeleton.get_parameter(name).shape
        if name in self.quantised:
            return reference.dequantise(self._quantised(name), dtype).view(shape).to(device)
        value = on_huge_pages(torch.empty(shape, dtype=dtype, device=device)).zero_()
        for tensor, piece in self._sources[name]:
            read_piece(value, tensor, piece, partial(self.read_as, dtype))
        return value

    def read_as(self, dtype: torch.dtype, name: str, index: tuple[slice, ...]) -> Tensor:
        """An export's update must survive a cast to 16 bits. That takes the whole tensor, to be alike on any layout."""
        if self.folder.settings and dtype.itemsize == 2 and self._files.dtypes.get(name) != DTYPE_CODES[dtype]:
            return narrowed(self.read(name), dtype, name)[index]
        return self.read(name, index)

    def _check_tie(self, head: str) -> None:
        """Once for the same files, since it reads both tensors whole and a command opens one model many times."""
        if (files := self._files.version) in _files_with_equal_ties:
            return
        embedding = self.name_of(EMBEDDING)
        rows, step = self.stored[embedding].shape[0], 8192
        for chunk in (slice(start, min(start + step, rows)) for start in range(0, rows, step)):
            if not torch.equal(self.read(head, (chunk,)).float(), self.read(embedding, (chunk,)).float()):
                raise UserError(
                    f"{self.folder.name}: config.json ties {head} to {embedding}, but the stored tensors differ. "
                    "Set tie_word_embeddings to false."
                )
        _files_with_equal_ties.add(files)

    def _refuse(self, fault: str, names: list[str]) -> None:
        if names:
            raise UserError(
                f"{self.folder.name}: {fault} {some_of(names)}. Use weights and a config.json that belong together."
            )


def is_finite(tensor: Tensor) -> bool:
    """Without a mask of the tensor's size. A NaN shows in both bounds."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def _dequantised(value: Weight, dtype: torch.dtype) -> Iterator[Tensor]:
    """All that it computes with, an expert at a time."""
    if isinstance(value, Tensor):
        yield value
        return
    for expert in range(value.shape[0]):
        yield reference.dequantise(value.of_experts(itemgetter(slice(expert, expert + 1))), dtype)
    if value.input_scales is not None:
        yield value.input_scales


def read_piece(value: Tensor, tensor: Stored, piece: Piece, read: SliceReader) -> None:
    """Fill in what this rank's `value` holds of one piece of a stored tensor."""
    target, index = value[piece.placement.in_local.slices], list(piece.placement.in_whole.slices)
    if tensor.expert is not None:
        held = index.pop(0)
        if not held.start <= tensor.expert < held.stop:
            return
        target = target[tensor.expert - held.start]
    if target.numel():
        target.copy_(tensor.read_part(piece, index, read))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
