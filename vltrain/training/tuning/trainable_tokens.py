"""Which tokens' rows a LoRA run trains.

A base model has never seen the chat template's markers. Their rows of the head are zero or copies of one another, so
no change to the layers below can make the end of a turn likelier than the other unused tokens.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.adapter import StartingAdapter

logger = logging.getLogger(__name__)

_KEY = "tune.lora.trainable_tokens"
_NEARLY = 0.05  # of a row's length
_RECORDS, _ORDINARY_ROWS, _SPELT = 128, 1024, 16


def choose_trainable_tokens(
    recipe: Recipe, data: Dataset, reads_weights: bool = True, adapter: StartingAdapter | None = None
) -> list[int]:
    """Their ids. Without the weights, `auto` can go only by the model's stop tokens."""
    pipeline = data.pipeline
    new = {_id_of(token.text, pipeline) for token in pipeline.folder.new_tokens if recipe.tune.language == "lora"}
    tokens, reason = _by_recipe(recipe, data, reads_weights)
    kept = set(adapter.tokens if adapter else ())
    for own, why in ((kept, "the adapter has them"), (new - kept, "they are new"), (tokens - new - kept, reason)):
        if own:
            logger.info(
                "Training the rows of %s beside LoRA, as %s. vLLM loads no such adapter, so give it the export.",
                *(_spelt(own, pipeline), why),
            )
    return sorted(kept | new | tokens)


def _by_recipe(recipe: Recipe, data: Dataset, reads_weights: bool) -> tuple[set[int], str]:
    asked, pipeline = recipe.tune.lora.trainable_tokens, data.pipeline
    if recipe.tune.language == "frozen" and asked and asked != "auto":
        raise UserError(f"{recipe.where(_KEY)}: {_KEY} are part of the language model. Set tune.language to lora.")
    if recipe.tune.language != "lora" or not asked or (asked == "auto" and not recipe.task_class.generates):
        return set(), ""
    if isinstance(asked, list):
        with located(recipe.where(_KEY)):
            return {_id_of(token, pipeline) for token in asked}, f"{_KEY} names them"
    if asked is True:
        return _markers(data), f"{_KEY} is true"
    with located(recipe.where("model")):
        return _unlearned(data, reads_weights)


def _id_of(token: str, pipeline: Pipeline) -> int:
    ids = pipeline.ids_of(token, add_special_tokens=False)
    if len(ids) != 1 or ids[0] >= pipeline.folder.config.decoder.vocabulary:
        raise UserError(f"{token!r} is not one token of {pipeline.folder.name}. List it under new_tokens to add it.")
    return ids[0]


def _spelt(tokens: Collection[int], pipeline: Pipeline) -> str:
    texts = [pipeline.vocabulary.decode([token], False) for token in sorted(tokens)[:_SPELT]]
    return ", ".join(texts) + (f" and {len(tokens) - _SPELT} more" if len(tokens) > _SPELT else "")


def _unlearned(data: Dataset, reads_weights: bool) -> tuple[set[int], str]:
    """Only what the model must write decides. It can do without the markers that it merely reads."""
    pipeline = data.pipeline
    end = pipeline.format.end_of_turn
    if (end_id := pipeline.vocabulary.id_of(end)) not in _own_ids(pipeline, "eos"):
        return _markers(data), f"the template ends a turn with {end}, which is none of the model's own stop tokens"
    unused = _unused(pipeline) if reads_weights else set()
    if end_id in unused:
        return _markers(data), f"the head's row for {end} is nearly zero or a copy of an unused token's"
    written = unused and unused & _sampled_tokens(data)[1]
    return written, "the answers hold them, and their rows of the head are nearly zero or copies of unused tokens'"


def _own_ids(pipeline: Pipeline, role: str) -> set[int]:
    """What the model's own configs name as its `bos` or `eos`. Its tokenizer is often that of the chat model."""
    folder, vocabulary = pipeline.folder, pipeline.vocabulary
    configs = (folder.generation_config, folder.raw_config, folder.raw_config.get("text_config") or {})
    listed = [config.get(f"{role}_token_id") for config in configs]
    ids = {each for own in listed for each in (own if isinstance(own, list) else [own]) if isinstance(each, int)}
    named = vocabulary.named.get(f"{role}_token")
    return ids or ({vocabulary.id_of(named)} if named else set())


def _added(pipeline: Pipeline) -> dict[int, str]:
    """Without the media's markers, which a model learns together with its vision tower."""
    vocabulary, size = pipeline.vocabulary, pipeline.folder.config.decoder.vocabulary
    tokens = (token for token in vocabulary.added if token.strip() and token not in pipeline.processor.markers)
    return {number: token for token in tokens if (number := vocabulary.id_of(token)) < size}


def _markers(data: Dataset) -> set[int]:
    """The added tokens that the template or the records use, but for the one that opens any text."""
    pipeline, seen = data.pipeline, _sampled_tokens(data)[0]
    source, added = pipeline.format.template.source, _added(pipeline)
    used = {number for number, token in added.items() if number in seen or token in source}
    ends = {number for number, token in added.items() if token == pipeline.format.end_of_turn}
    return (used - _own_ids(pipeline, "bos")) | ends


def _sampled_tokens(data: Dataset) -> tuple[set[int], set[int]]:
    """All tokens of some evenly spaced records, and the trained ones."""
    seen, trained = set[int](), set[int]()
    for _, item in sampled_records(data):
        for encoded in item.sequences:
            seen.update(encoded.tokens.tolist())
            trained.update(encoded.tokens[encoded.trained].tolist())
    return seen, trained


def sampled_records(data: Dataset) -> Iterator[tuple[int, Item]]:
    for index in np.linspace(0, len(data) - 1, min(len(data), _RECORDS), dtype=int).tolist():
        with suppress(UserError):  # its own step reports it
            yield index, data.item(index)


def _unused(pipeline: Pipeline) -> set[int]:
    """The added tokens whose row of the head is nearly zero, or nearly that of another added token or of padding."""
    config, weights = pipeline.folder.config.decoder, Weights(pipeline.folder)
    head, added = weights.name_of(EMBEDDING if config.tied else TIED_HEAD), sorted(_added(pipeline))
    spare = [*added, *range(pipeline.vocabulary.size, config.vocabulary)]
    rows = weights.read(head, (slice(min(spare), max(spare) + 1),))[torch.tensor(spare) - min(spare)].float()
    ordinary = weights.read(head, (slice(0, min(_ORDINARY_ROWS, config.vocabulary)),)).float().norm(dim=1).median()
    lengths = rows[: len(added)].norm(dim=1)
    is_unused = (lengths <= _NEARLY * ordinary) | (_nearest(rows, len(added)) <= _NEARLY * lengths)
    return {token for token, own in zip(added, is_unused.tolist(), strict=True) if own}


def _nearest(rows: Tensor, count: int) -> Tensor:
    """For each of the first `count` rows, the distance to the nearest other one."""
    distances = torch.cdist(rows[:count], rows)
    distances.diagonal().fill_(torch.inf)
    return distances.amin(1)
