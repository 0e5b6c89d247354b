"""Trained token rows in an adapter's files, where PEFT calls them trainable tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD, published_name
from vltrain.errors import UserError
from vltrain.models.decoder import DecoderConfig
from vltrain.models.family import Names
from vltrain.models.model import Model
from vltrain.ops.linear import Weight

INDICES = "trainable_token_indices"
VALUES = "token_adapter.trainable_tokens_delta"  # whole rows, whatever the name says
_EMBEDDING, _HEAD = (name.removesuffix(".weight") for name in (EMBEDDING, TIED_HEAD))


class StoredRows(NamedTuple):
    tokens: Sequence[int]
    values: Tensor  # [tokens, width]


def published_rows(weights: Weights, parameter: str, tokens: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Of the embedding or the head, on the host, and rounded as the whole is."""
    first, last = min(tokens), max(tokens)
    span = weights.read_as(dtype, weights.name_of(parameter), (slice(first, last + 1),))
    return span[torch.tensor(tokens) - first].to(dtype)


def take_rows(
    tensors: dict[str, Tensor], config: dict[str, Any], base: DecoderConfig, names: Names
) -> dict[str, StoredRows]:
    """Removes them from an adapter's `tensors`, and gives them by our layer. A tied head follows the embedding."""
    found: dict[str, StoredRows] = {}
    indices = config.get(INDICES) or {}
    embedding, head = (published_name(names, f"{path}.weight").removesuffix(".weight") for path in (_EMBEDDING, _HEAD))
    by_suffix = indices if isinstance(indices, dict) else {embedding: indices}
    for path, module in ((_EMBEDDING, embedding), *[(_HEAD, head)] * (not base.score)):
        tokens = next((own for suffix, own in by_suffix.items() if f".{module}".endswith(f".{suffix}")), None)
        tied = found.get(_EMBEDDING) if base.tied else None
        if tied and tokens in (None, tied.tokens):
            tensors.pop(f"{module}.{VALUES}", None)  # a copy, if the whole embedding was saved too
            found[path] = tied
        elif tokens and f"{module}.{VALUES}" in tensors:
            found[path] = StoredRows(tokens, tensors.pop(f"{module}.{VALUES}"))
    return found


def check_rows(found: dict[str, StoredRows], config: dict[str, Any], base: DecoderConfig) -> None:
    indices = config.get(INDICES) or {}
    listed = indices.values() if isinstance(indices, dict) else [indices]
    if sum(map(bool, listed)) > len(found):
        raise UserError(f"it lacks the rows that its {INDICES} lists. Save the adapter again.")
    for tokens, values in found.values():
        are_ids = all(type(token) is int and 0 <= token < base.vocabulary for token in tokens)
        if not are_ids or values.shape != (len(set(tokens)), base.width) or len(values) != len(tokens):
            raise UserError(
                f"its {INDICES} must list one token of the model's {base.vocabulary} for each of its trained rows, "
                f"which must be {base.width} wide. Serve the model that it was trained on."
            )


def base_value(base: Model, view: Model, name: str) -> Weight:
    """The base's own storage, unless the view has more tokens: their rows are left to `set_rows`.

    Tensor-parallel ranks then divide the vocabulary elsewhere, so all of them must call this.
    """
    ours, theirs = view.decoder.embedding.vocabulary, base.decoder.embedding.vocabulary
    if name not in (EMBEDDING, TIED_HEAD) or ours.size == theirs.size:
        return base.value_of(name)
    if name == TIED_HEAD and base.config.decoder.tied and not view.get_parameter(EMBEDDING).is_meta:
        return view.get_parameter(EMBEDDING)
    whole = theirs.gather(base.get_parameter(name), 0)
    return ours.take(F.pad(whole, (0, 0, 0, ours.size - theirs.size)), 0)


def set_rows(view: Model, found: dict[str, StoredRows], like: Tensor) -> None:
    """On a view whose head is not tied."""
    view.decoder.add_token_rows(*(found[path].tokens if path in found else () for path in (_EMBEDDING, _HEAD)))
    for path, rows in found.items():
        if view.holds(name := f"{path}.rows.weight"):
            view.set_parameter(name, rows.values.to(like))
