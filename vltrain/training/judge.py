"""A reward model as a metric for another run's answers."""

from collections.abc import Sequence

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.engine.runner import Runner, Work
from vltrain.engine.scoring import Pooled, pool
from vltrain.engine.served import Served
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, Turn
from vltrain.inputs.pipeline import Pipeline
from vltrain.parallel.mesh import Mesh
from vltrain.platform.device import DTYPES, choose_dtype
from vltrain.training.world import World

_ANSWERS_AT_ONCE = 16  # each holds its pixels


def open_judge(model: str) -> ModelFolder:
    folder = ModelFolder(model)
    if not (head := folder.config.decoder.score) or head.problem != "reward":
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

    def check(self, question: Conversation, answer_tokens: int) -> None:
        """Before training: the question, with room for an answer of about that length."""
        self._pooled(question, "", self._pipeline.folder.config.decoder.max_length - answer_tokens)

    def __call__(self, answered: Sequence[tuple[Conversation, str]]) -> list[float]:
        runner = Runner(self._weights.load(self._dtype, self._device))
        max_length = self._pipeline.folder.config.decoder.max_length
        rewards: list[float] = []
        for start in range(0, len(answered), _ANSWERS_AT_ONCE):
            # Two tokenizers count differently, and a little past the limit is no reason to lose the run.
            sequences = [self._pooled(*each, 2 * max_length) for each in answered[start : start + _ANSWERS_AT_ONCE]]
            rewards += map(float, pool(sequences, self._max_tokens, lambda own: runner.run(Work(own, wanted="scores"))))
        return rewards

    def _pooled(self, question: Conversation, answer: str, max_length: int) -> Pooled:
        served = Served.alone(self._pipeline, self._device, max_length)
        return Pooled.of([*question, Turn("assistant", (answer,))], served, is_scored=True)
