"""The adapter that a run goes on from. The run's result replaces it: one adapter for the same base."""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.base import ServedBase, TrainedOn
from vltrain.checkpoint.adapters.factors import factor_value
from vltrain.checkpoint.adapters.input_files import packed
from vltrain.checkpoint.adapters.opening import OpenedAdapter
from vltrain.checkpoint.adapters.reading import StoredAdapter, adapter_faults
from vltrain.checkpoint.adapters.writing import CONFIG_FILE, TENSORS_FILE
from vltrain.checkpoint.folder import INPUT_FILES, SETTINGS_FILE, ModelFolder, as_bytes
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, SCORE_HEAD, TIED_HEAD
from vltrain.checkpoint.new_tokens import listed_tokens, tokens_beyond, with_new_tokens
from vltrain.errors import UserError, located
from vltrain.layers.linear import LORA_PARAMETERS
from vltrain.layers.token_rows import TokenRows
from vltrain.models.model import Model
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.identity import file_digest
from vltrain.training.tuning.adapter_settings import AdapterSettings, cannot_go_on

logger = logging.getLogger(__name__)


class StartingAdapter:
    """`recipe` has its settings filled in, so nothing that reads the run's checkpoints needs the adapter itself."""

    def __init__(self, recipe: Recipe, base: ModelFolder) -> None:
        self.recipe, self._base, name = recipe, base, str(recipe.adapter)
        with located(recipe.where("adapter")):
            opened = OpenedAdapter(name, base)
            self._stored = stored = StoredAdapter(str(opened.path), base, name)
            self._trained_on = TrainedOn(name, str(opened.path))
            self.sources = {
                TENSORS_FILE: file_digest(opened.path / TENSORS_FILE),
                CONFIG_FILE: _digest({**stored.config, "base_model_name_or_path": None, "revision": None}),
                SETTINGS_FILE: _digest({name: _digest(each) for name, each in stored.folder.overlay.items()}),
            }
        with self._faults():
            self._settings = AdapterSettings(stored)
            own = listed_tokens(stored.folder.settings)
            if not stored.settings:
                own = tokens_beyond(stored.folder, base) if stored.folder.overlay else []
            self._new_tokens = [each for each in own if each not in listed_tokens(base.settings)]
            self._grown = with_new_tokens(base, self._new_tokens)
            self.tokens = sorted({token for rows in stored.rows.values() for token in rows.tokens})
            self._check()
        self.recipe = recipe.model_copy(update={"tune": self._settings.tune_for(recipe)})
        if (dropout := stored.config.get("lora_dropout")) and "dropout" not in recipe.tune.lora.model_fields_set:
            logger.info("The adapter had a dropout of %s. This run has none, unless tune.lora.dropout is set.", dropout)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        with located(self.recipe.where("adapter")), adapter_faults(str(self.recipe.adapter)):
            yield

    def _check(self) -> None:
        recipe, own, grown = self.recipe, self._stored.folder.config.decoder, self._grown.config.decoder
        if own.score and not recipe.scores:
            raise UserError(
                f"it has a score head, and {recipe.task} needs a language head. Name an adapter that writes text."
            )
        if own.score and own.score.bias and not (grown.score and grown.score.bias):
            cannot_go_on("its score head has a bias")
        if own.vocabulary != grown.vocabulary:
            cannot_go_on(f"it has {own.vocabulary} token rows, and its model and tokenizer call for {grown.vocabulary}")
        if recipe.tune.lora.trainable_tokens in (False, []) and set(self.tokens) - self._grown.new_rows.keys():
            raise UserError("it has trained token rows, which can't be dropped. Leave out tune.lora.trainable_tokens.")

    def laid_over(self, base: ModelFolder) -> ModelFolder:
        """With its new tokens, its head, and the files that prepare its inputs, as its export would have them."""
        own = self._stored.folder
        return with_new_tokens(base, self._new_tokens).overlaid(dict(own.overlay), own.config.decoder.score)

    def input_files(self, folder: ModelFolder) -> dict[str, str]:
        """Of the run's `folder`: those that can't be made again from the base and the new tokens."""
        overlay = self._stored.folder.overlay
        own = (
            name for name in INPUT_FILES if name in overlay and as_bytes(overlay[name]) != self._grown.read_bytes(name)
        )
        return packed({name: folder.read_bytes(name) for name in own})

    def as_stored(self, folder: ModelFolder) -> ModelFolder:
        """The run's `folder`, for `Weights`. The adapter's head and settings say nothing of the base's files."""
        plain, head = copy.copy(folder), folder.config.decoder.score
        plain.settings, plain.has_new_head = self._base.settings, bool(head and self._base.with_head(head).has_new_head)
        return plain

    def check_base(self, folder: ModelFolder) -> None:
        """It reads the base's weights."""
        named, model = self._trained_on.base or "its base", self.recipe.model
        with self._faults():
            is_other = ServedBase(ModelFolder(folder.path), None).is_other(self._trained_on)
            if is_other:
                raise UserError(
                    f"it was trained on another base model than {model}: the weights differ. Set model to {named} as "
                    "that was in training, and not to an export that has the adapter merged in."
                )
            for name in self._settings.untrained:
                self._check_untrained(name)
        if is_other is None:
            logger.warning(
                "The adapter %s has no fingerprint of its base, and %s is not on this host, so %s is taken to be it.",
                *(self.recipe.adapter, named, model),
            )

    def _check_untrained(self, parameter: str) -> None:
        """The run keeps only token rows of it, so all the other rows must be the base's."""
        weights, is_tied = Weights(self._grown), self._grown.config.decoder.tied
        base = weights.read(weights.name_of(EMBEDDING if is_tied else parameter))
        own = self._settings.whole_value(parameter)[: len(base)]
        differing = (own.bfloat16() != base.bfloat16()).any(1).nonzero()[:, 0].tolist()
        if set(differing).difference(self.tokens, self._grown.new_rows):
            cannot_go_on("it changes the embedding or the head by LoRA, or in another way than modules_to_save")

    def initial_values(
        self, model: Model, folder: ModelFolder, new: Callable[[str], Tensor]
    ) -> Callable[[str], Tensor]:
        """This rank's share of each trained parameter. What the adapter lacks is `new`, such as further token rows."""
        stored, whole = self._stored, self._stored.whole_in(model)

        def value_of(name: str) -> Tensor:
            path, _, leaf = name.rpartition(".")
            if leaf in LORA_PARAMETERS:
                return factor_value(stored.updates, model, name)
            if isinstance(rows := model.get_submodule(path), TokenRows):
                return self._rows(path.removesuffix(".rows"), list(rows.tokens), new(name).float().cpu())
            if name not in whole or (path == SCORE_HEAD and folder.has_new_head):
                return new(name)
            if name in (EMBEDDING, TIED_HEAD) and folder.new_rows.keys() != self._grown.new_rows.keys():
                with self._faults():
                    cannot_go_on("it holds its embedding or its head whole, without the recipe's new_tokens")
            return stored.whole_value(model, name, whole[name])

        return value_of

    def _rows(self, path: str, tokens: list[int], values: Tensor) -> Tensor:
        stored, known = self._stored, dict[int, Tensor]()
        if (name := f"{path}.weight") in self._settings.untrained:
            whole = self._settings.whole_value(name)
            known = {token: whole[token] for token in self._grown.new_rows}
        if path in stored.rows:
            known |= dict(zip(*stored.rows[path], strict=True))
        return torch.stack([known.get(token, row).float() for token, row in zip(tokens, values, strict=True)])


def _digest(content: str | bytes | dict[str, Any]) -> str:
    return hashlib.sha256(as_bytes(dict(sorted(content.items())) if isinstance(content, dict) else content)).hexdigest()
