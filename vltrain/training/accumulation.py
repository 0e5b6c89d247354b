"""Gradient accumulation: a step's micro-batches, run again until all ranks have come through them."""

import logging
from functools import partial
from typing import NamedTuple

import torch

from vltrain.errors import UserError
from vltrain.models.media_encoder import MediaEncoder
from vltrain.training.batching.cost import model_flops
from vltrain.training.batching.loader import Loader, Step
from vltrain.training.distributed.out_of_memory import OutOfMemoryGuard
from vltrain.training.distributed.world import World
from vltrain.training.distributed.zero import Zero
from vltrain.training.objective import Totals
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan

logger = logging.getLogger(__name__)


class Accumulated(NamedTuple):
    step: Step  # without the records that turned out damaged
    totals: Totals
    flops: float  # of this rank's tensor-parallel group


class Accumulator:
    """Nothing in a step's passes waits for the device, so that the host can queue the next micro-batch meanwhile."""

    def __init__(self, zero: Zero, encoder: MediaEncoder, setting: ExecutionPlan, world: World) -> None:
        self.zero, self.encoder, self.setting = zero, encoder, setting
        self._guard = OutOfMemoryGuard(world)

    def close(self) -> None:
        self._guard.close()

    def run(self, loader: Loader, step: Step, loss_scale: float = 1.0) -> Accumulated:
        """The forward passes, and unless autograd is off the backward ones. The gradients stay with `zero`."""
        if loader.setting is not self.setting:  # another loader's step ran out of memory
            loader.setting = self.setting
            step = loader.again(step)
        while True:
            done: list[Accumulated] = []
            if ranks := self._guard.attempt(partial(self._passes, loader, step, loss_scale, done)):
                self.setting = loader.setting = self._safer(step, ranks)
                self.encoder.cache.clear()  # tensor-parallel peers must hit it alike, and may have stopped apart
            elif not loader.skip_damaged():
                return done[0]
            self.zero.discard_gradients()
            step = loader.again(step)

    def _passes(self, loader: Loader, step: Step, loss_scale: float, done: list[Accumulated]) -> None:
        self.encoder.recompute, self.encoder.patches = self.setting.recomputed_layers, 0
        totals, targets = Totals(), 0
        lengths: list[int] = []
        for micro in loader.micro_batches(step):
            loss = self.zero(micro, step, totals)
            if torch.is_grad_enabled():
                self.zero.backward(loss, loss_scale)
            lengths += micro.record_lengths[: micro.records]
            targets += len(micro.targets)
            del micro, loss  # with its pixels, before the loader starts on another's
        flops = model_flops(self.setting.folder.config, self.setting.recipe, lengths, targets, self.encoder.patches)
        done.append(Accumulated(step, totals, flops))

    def _safer(self, step: Step, ranks: list[int]) -> ExecutionPlan:
        what = f"step {step.number} ran out of memory on rank {', '.join(map(str, ranks))}"
        if not (safer := self.setting.safer()):
            raise UserError(
                f"{what}, with every layer recomputed and one record in each micro-batch. Ask vltrain check for a "
                "layout that fits, or lower data.max_length. With another layout the run resumes from its newest "
                "checkpoint."
            )
        logger.warning(
            "Training %s, and is repeated with safer settings, which don't change the update. %s", what, safer
        )
        return safer
