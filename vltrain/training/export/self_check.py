"""An export, read back as a server reads it, against what the trainer gave and against what training changed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vltrain.checkpoint.export import Reader
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import SCORE_HEAD, TIED_HEAD
from vltrain.data.items import ItemReader
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.layers.block import Block
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import DTYPES, choose_dtype
from vltrain.platform.host import return_freed_memory
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.export.probes import Probe, Probing, media_digests, probe_example, token_digest
from vltrain.training.objective import Objective, Totals
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.base import Decode, Outcome, Task

logger = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
"""The mean difference, as a share of the values' mean size, or of 1 if that is less."""
_MAY_LOSE = 0.1
_FEWEST_TOKENS = 5  # one or two may have gone to other experts by chance
_SMALLEST_CHANGE = 2e-5  # of a hidden state's length: float32 arithmetic alone moves it by some 1e-6


class Update(NamedTuple):
    """The export's change to the base's hidden states, in units of training's. Both are medians over tokens."""

    kept: float  # along training's change
    noise: float  # across it

    @staticmethod
    def of(base: Tensor, tuned: Tensor, exported: Tensor) -> "Update | None":
        """From [tokens, width] each. None if training changed nothing that can be measured."""
        wanted, found = tuned - base, exported - base
        is_changed = wanted.norm(dim=1) > _SMALLEST_CHANGE * base.norm(dim=1)
        if is_changed.sum() < _FEWEST_TOKENS:
            return None
        wanted, found = wanted[is_changed], found[is_changed]
        kept = (found * wanted).sum(1) / wanted.square().sum(1)
        noise = (found - kept[:, None] * wanted).norm(dim=1) / wanted.norm(dim=1)
        return Update(float(kept.median()), float(noise.median()))

    @property
    def is_lost(self) -> bool:
        """Noise has no preferred direction, so far less of it falls along training's change than across it."""
        return not abs(self.kept - 1) <= _MAY_LOSE + self.noise / 2

    @property
    def is_drowned(self) -> bool:
        return self.noise > 2

    def __str__(self) -> str:
        if self.is_drowned:
            return f"Rounding moves their hidden states {self.noise:,.0f} times as far as training did."
        return (
            f"It keeps {self.kept:.0%} of what training changed in their hidden states, and rounding adds noise of "
            f"{self.noise:.0%} of that change."
        )


class Comparison(NamedTuple):
    records: int
    error: float
    tolerance: float
    update: Update | None

    @property
    def is_close(self) -> bool:
        return self.error <= self.tolerance

    @property
    def loses_update(self) -> bool:
        return bool(self.update and self.update.is_lost)

    def __str__(self) -> str:
        return (
            f"Read back, the export gives the trainer's tokens for {self.records} record(s), and its outputs to within "
            f"{self.error:.1e}; the limit is {self.tolerance:g}. "
            f"{self.update or 'Training changed their hidden states too little to measure.'}"
        )


class SelfCheck:
    """A checkpoint's probes, and the models that an export is held to."""

    def __init__(
        self,
        probes: Sequence[Probe],
        recipe: Recipe,
        trained_in: str,
        skeleton: Model,
        base: Reader,
        tuned: Reader,
        device: torch.device,
        kernels: str = "auto",
    ) -> None:
        """`tuned` gives the `skeleton`'s parameters, with LoRA unmerged. `kernels` are for the training dtype."""
        self._probes, self._recipe, self._trained_in = probes, recipe, trained_in
        self._skeleton, self._base, self._tuned, self._device, self._kernels = skeleton, base, tuned, device, kernels

    def compare(self, export: Path) -> Comparison | None:
        """None if there is no record to try."""
        folder = ModelFolder(export)
        examples, expected = self._examples(folder)
        if not examples:
            return None
        trained_in, stored, device = self._trained_in, folder.stored_dtype, self._device
        # A CPU can compute as the trainer did, if slowly, and what was not trained then rounds alike on both sides.
        asked = trained_in if device.type == "cpu" and trained_in == stored == "bfloat16" else "auto"
        dtype, weights = DTYPES[choose_dtype(asked, DTYPES[stored], device).name], Weights(folder)
        read = partial(weights.parameter, dtype=DTYPES[stored], device=device)
        batch = replace(MicroBatch.of(examples), indices=[0])
        found = self._run(Model(folder.config), read, dtype, Probing(), batch).flatten()
        trained = torch.tensor(expected, dtype=torch.float64)
        error = float((found - trained).abs().mean() / trained.abs().mean().clamp(min=1))
        # 16-bit arithmetic can move the outputs further than a short run does, so all three compute in float32.
        models = (
            (Model(self._skeleton.config), self._base),
            (self._skeleton.copy(), self._tuned),
            (Model(folder.config), read),
        )
        update = Update.of(*(self._hidden_states(model, own, batch) for model, own in models))
        return Comparison(len(examples), error, max(TOLERANCES[trained_in], TOLERANCES[stored]), update)

    def _examples(self, folder: ModelFolder) -> tuple[list[Example], list[float]]:
        """As the export prepares them, and what the trainer gave for them."""
        pipeline, recipe = Pipeline(folder), self._recipe
        max_length = min(recipe.data.max_length, folder.config.decoder.max_length)
        reader = ItemReader(recipe.task_class.records, pipeline, max_length, truncates=True)
        examples: list[Example] = []
        expected: list[float] = []
        for probe in self._probes:
            try:
                with located(probe.record.where):
                    example = probe_example(reader.read(probe.record), pipeline)
                    if media_digests(example.item) != probe.media:
                        raise UserError("its media have changed.")
            except UserError as error:
                logger.warning("The export is not tried on a record that can't be read now: %s", error)
                continue
            if token_digest(example.item) != probe.tokens:
                raise failure(
                    f"it gives other tokens than training did for {probe.record.where}",
                    "Check the model's tokenizer and processor files",
                )
            examples.append(replace(example, index=len(examples)))
            expected += probe.outputs
        return examples, expected

    def _hidden_states(self, model: Model, read: Reader, batch: MicroBatch) -> Tensor:
        def backbone(name: str) -> Tensor:
            """The base may have no such head. A tied one is the embedding, whatever is set here."""
            return torch.empty(0) if name.startswith((TIED_HEAD, SCORE_HEAD)) else read(name)

        return self._run(model, backbone, torch.float32, _HiddenStates(), batch)

    @torch.no_grad()
    def _run(self, model: Model, read: Reader, dtype: torch.dtype, task: Task, batch: MicroBatch) -> Tensor:
        overrides, totals = self._kernels if dtype == DTYPES[self._trained_in] else "auto", Totals()
        with using(choose_kernels(self._device, dtype, overrides)):
            _stream(model, lambda name: read(name).to(self._device, dtype))
            Objective(MediaEncoder(model, FeatureCache(0))).sums(batch, task, totals)
        for name, _ in list(model.named_parameters()):  # its hooks make a cycle, which would hold the embeddings
            model.set_parameter(name, torch.empty(0))
        return totals.outputs[0][1].cpu().double()


class _HiddenStates(Task):
    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        return Outcome(decoded.hidden.sum() * 0, decoded, decoded.hidden)


def failure(fault: str, cure: str) -> UserError:
    return UserError(
        f"the export was not kept, as {fault}. The checkpoints are whole. {cure}, or export without this "
        "check: vltrain export --no-check."
    )


def _stream(model: Model, read: Callable[[str], Tensor]) -> None:
    """Hold one block's weights at a time, so that a model that took many GPUs to train needs none."""
    later = set()

    def hold(names: Sequence[str], is_needed: bool, *_: Any) -> None:
        for name in names:
            model.set_parameter(name, read(name) if is_needed else torch.empty(0))
        if not is_needed:
            return_freed_memory()  # the next block's aligned tensors may not fit the gaps that these leave

    block: nn.Module
    for path, block in model.named_modules():
        if isinstance(block, Block):
            names = [name for name, _ in block.named_parameters(path)]
            later.update(names)
            block.register_forward_pre_hook(partial(hold, names, True))
            block.register_forward_hook(partial(hold, names, False))
    hold([name for name, _ in model.named_parameters() if name not in later], True)
