"""An export, read back as a server reads it, against what the trainer gave."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.items import ItemReader
from vltrain.engine.media_encoder import FeatureCache, MediaEncoder
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.layers.block import Block
from vltrain.models.model import Model
from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import DTYPES, choose_dtype
from vltrain.platform.host import return_freed_memory
from vltrain.training.micro_batch import Example, MicroBatch
from vltrain.training.objective import Objective, Tally
from vltrain.training.probes import Probe, Probing, media_digests, probe_example, token_digest
from vltrain.training.recipe import Recipe

logger = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
"""The mean difference, as a share of the values' mean size, or of 1 if that is less."""


class Proof(NamedTuple):
    records: int
    error: float
    tolerance: float

    def __str__(self) -> str:
        return (
            f"Read back, the export gives the trainer's tokens for {self.records} record(s), and its outputs to within "
            f"{self.error:.1e}; the limit is {self.tolerance:g}."
        )


def prove(
    export: Path, probes: Sequence[Probe], recipe: Recipe, trained_in: str, device: torch.device, kernels: str = "auto"
) -> Proof | None:
    """None if there is no record to try. `kernels` are the wishes for the training dtype."""
    if (proof := compare(export, probes, recipe, trained_in, device, kernels)) and not proof.error <= proof.tolerance:
        fault = f"its outputs differ from the trainer's by {proof.error:.2g}, and the limit is {proof.tolerance:g}"
        raise _failure(fault, "Try vltrain export with --dtype float32")
    return proof


def compare(
    export: Path, probes: Sequence[Probe], recipe: Recipe, trained_in: str, device: torch.device, kernels: str = "auto"
) -> Proof | None:
    pipeline = Pipeline(folder := ModelFolder(export))
    reader = ItemReader(recipe.task, pipeline, min(recipe.data.max_length, folder.config.decoder.max_length), True)
    examples: list[Example] = []
    expected: list[float] = []
    for probe in probes:
        try:
            with located(probe.record.where):
                example = probe_example(reader.read(probe.record), pipeline)
                if media_digests(example.item) != probe.media:
                    raise UserError("its media have changed.")
        except UserError as error:
            logger.warning("The export is not tried on a record that can't be read now: %s", error)
            continue
        if token_digest(example.item) != probe.tokens:
            raise _failure(
                f"it gives other tokens than training did for {probe.record.where}",
                "Check the model's tokenizer and processor files",
            )
        examples.append(replace(example, index=len(examples)))
        expected += probe.outputs
    if not examples:
        return None
    # A CPU can compute as the trainer did, if slowly, and what was not trained then rounds alike on both sides.
    asked = trained_in if device.type == "cpu" and trained_in == folder.stored_dtype == "bfloat16" else "auto"
    dtype, tally = DTYPES[choose_dtype(asked, DTYPES[folder.stored_dtype], device).name], Tally()
    with torch.no_grad(), using(choose_kernels(device, dtype, kernels if dtype == DTYPES[trained_in] else "auto")):
        encoder = MediaEncoder(_streamed(Weights(folder), dtype, device), FeatureCache(0))
        Objective(encoder, Probing()).sums(replace(MicroBatch.of(examples), indices=[0]), tally)
    found, trained = tally.outputs[0][1].flatten().cpu().double(), torch.tensor(expected, dtype=torch.float64)
    difference = float((found - trained).abs().mean() / trained.abs().mean().clamp(min=1))
    return Proof(len(examples), difference, max(TOLERANCES[trained_in], TOLERANCES[folder.stored_dtype]))


def _failure(fault: str, cure: str) -> UserError:
    return UserError(
        f"the export was not kept, as {fault}. The checkpoints are whole. {cure}, or export without this "
        "check: vltrain export --no-check."
    )


def _streamed(weights: Weights, dtype: torch.dtype, device: torch.device) -> Model:
    """Holds one block's weights at a time, so that a model that took many GPUs to train needs none."""
    model, later = Model(weights.folder.config), set()

    def hold(names: Sequence[str], is_needed: bool, *_: Any) -> None:
        for name in names:
            model.set_parameter(name, weights.parameter(name, dtype, device) if is_needed else torch.empty(0))
        if not is_needed:
            return_freed_memory()  # the next block's aligned tensors may not fit the gaps that these leave

    block: nn.Module
    for path, block in model.named_modules():
        if isinstance(block, Block):
            later.update(names := [name for name, _ in block.named_parameters(path)])
            block.register_forward_pre_hook(partial(hold, names, True))
            block.register_forward_hook(partial(hold, names, False))
    hold([name for name, _ in model.named_parameters() if name not in later], True)
    return model
