"""A reward model as a metric for another run's answers."""

import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.engine.frontend.outputs import Overflow
from vltrain.engine.frontend.scoring import Pooled, pool
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.worker.runner import Runner, Work
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation, Turn
from vltrain.inputs.pipeline import Pipeline
from vltrain.parallel.mesh import Mesh
from vltrain.platform.device import DTYPES, choose_dtype
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.readable import Readable
from vltrain.training.run.identity import file_digest

logger = logging.getLogger(__name__)

_ANSWERS_AT_ONCE = 16  # each holds its pixels


def open_judge(model: str) -> ModelFolder:
    folder = ModelFolder(model)
    if not (head := folder.config.decoder.score) or not head.is_reward:
        raise UserError(f"{model} is not a reward model. Name the export of a run with task: reward.")
    return folder


class Judge:
    """It takes its inputs as its own server would, and holds its weights only while it scores."""

    def __init__(self, model: str, world: World, max_tokens: int) -> None:
        folder, self._device, self._max_tokens = open_judge(model), world.device, max_tokens
        peers = world.mesh.tensor
        is_divided = folder.config.decoder.blocks[0].attention.splits_over(peers.size)
        self._weights, self._pipeline = Weights(folder, Mesh(peers) if is_divided else Mesh()), Pipeline(folder)
        self._dtype = DTYPES[choose_dtype("auto", DTYPES.get(folder.stored_dtype, torch.float32), world.device).name]
        self.bytes = self._dtype.itemsize * sum(each.numel() for each in self._weights.skeleton.parameters())
        self.max_length = folder.config.decoder.max_length

    @cached_property
    def fingerprint(self) -> str:
        folder = self._pipeline.folder
        return ascii((self._pipeline.fingerprint, folder.settings, list(map(file_digest, folder.weight_files()))))

    def check(self, question: Conversation, answer_tokens: int) -> None:
        """Before training: the question, with room for an answer of about that length."""
        self._pooled(question, "", self.max_length - answer_tokens)

    def __call__(self, answered: Mapping[int, tuple[str, Conversation, str]], readable: Readable) -> dict[int, float]:
        """For each record's place, question and answer."""

        def load(index: int) -> Pooled:
            where, question, answer = answered[index]
            with located(where):
                # An answer is held to the limit already, and one that runs on is no reason to lose the run.
                pooled = self._pooled(question, answer, sys.maxsize)
                for item in pooled.media:
                    item.load()
            return pooled

        runner = Runner(self._weights.load(self._dtype, self._device))
        indices, rewards = list(answered), dict[int, float]()
        for start in range(0, len(indices), _ANSWERS_AT_ONCE):
            if some := readable.read(indices[start : start + _ANSWERS_AT_ONCE], load):
                rewards |= zip(some, self._rewards(runner, list(some.values())), strict=True)
        return rewards

    def _rewards(self, runner: Runner, sequences: list[Pooled]) -> list[float]:
        try:
            return list(
                map(float, pool(sequences, self._max_tokens, lambda own: runner.run(Work(own, wanted="scores"))))
            )
        except Overflow:
            logger.warning("The reward model's scores are not finite, so eval/reward has no value.")
            return [math.nan] * len(sequences)

    def _pooled(self, question: Conversation, answer: str, max_length: int) -> Pooled:
        served = ServedModel.alone(self._pipeline, self._device, max_length)
        first = replace(question[0], is_from_record=False)  # so that it gets the judge's own system prompt
        return Pooled.of([first, *question[1:], Turn("assistant", (answer,))], served, is_scored=True)
