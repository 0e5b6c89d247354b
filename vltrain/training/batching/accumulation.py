"""Gradient accumulation: a step's micro-batches, run again until all ranks have come through them."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from vltrain.errors import UserError
from vltrain.training.batching.cost import model_flops
from vltrain.training.batching.loader import Loader, Step
from vltrain.training.distributed.out_of_memory import OutOfMemoryGuard
from vltrain.training.model import TrainingModel
from vltrain.training.objective import Totals
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.tasks.base import Task

logger = logging.getLogger(__name__)


class Accumulated(NamedTuple):
    step: Step  # without the records that turned out damaged
    totals: Totals
    flops: float  # of this rank's tensor-parallel group


class Accumulator:
    """Nothing in a step's passes waits for the device, so that the host can queue the next micro-batch meanwhile."""

    def __init__(self, model: TrainingModel, loader: Loader, guard: OutOfMemoryGuard) -> None:
        self.zero, self.encoder, self.loader, self._guard = model.zero, model.encoder, loader, guard
        self._has_dropout = any(linear.lora and linear.lora.dropout for _, linear in self.encoder.model.linears())

    def run(self, step: Step, task: Task, loss_scale: float = 1.0) -> Accumulated:
        """The forward passes, and unless autograd is off the backward ones. The gradients stay with `zero`."""
        while True:
            accumulated, ran_out = self._guard.attempt(partial(self._passes, step, task, loss_scale))
            if ran_out:
                self.loader.execution = self._safer(step, ran_out)
                self.encoder.cache.clear()  # tensor-parallel peers must hit it alike, and may have stopped apart
            elif not self.loader.skip_damaged():
                assert accumulated
                return accumulated
            del accumulated  # its tensors may be what the next attempt lacks
            self.zero.discard_gradients()
            step = self.loader.again(step)

    def _passes(self, step: Step, task: Task, loss_scale: float) -> Accumulated:
        execution = self.loader.execution
        self.encoder.recompute, self.encoder.patches = execution.recomputed_layers, 0
        totals, targets = Totals(), 0
        lengths: list[int] = []
        seed = f"{execution.recipe.train.seed}:{step.number}" if self._has_dropout else None
        for micro in self.loader.micro_batches(step):
            loss = self.zero(replace(micro, dropout_seed=seed), task, step, totals)
            if torch.is_grad_enabled():
                self.zero.backward(loss, loss_scale)
            lengths += micro.record_lengths[: micro.records]
            targets += len(micro.targets)
            del micro, loss  # with its pixels, before the loader starts on another's
        flops = model_flops(execution.folder.config, execution.recipe, lengths, targets, self.encoder.patches)
        return Accumulated(step, totals, flops)

    def _safer(self, step: Step, ranks: list[int]) -> ExecutionPlan:
        what = f"step {step.number} ran out of memory on rank {', '.join(map(str, ranks))}"
        if not (safer := self.loader.execution.safer()):
            raise UserError(
                f"{what}, with every layer recomputed and one record in each micro-batch. Ask vltrain check for a "
                "layout that fits, or lower data.max_length. With another layout the run resumes from its newest "
                "checkpoint."
            )
        logger.warning(
            "Training %s, and is repeated with safer settings, which don't change the update. %s", what, safer
        )
        return safer
