"""A reward model: a score head, trained on pairs by the Bradley-Terry loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.base import Decode, LearningRates, Outcome
from vltrain.training.tasks.preference import Pairs, Preference


def reward_loss(chosen: Tensor, rejected: Tensor, margins: Tensor, center: float) -> Tensor:
    """Summed over pairs. `center` weighs a pull of each pair's rewards towards a sum of 0."""
    return (center * (chosen + rejected) ** 2 - F.logsigmoid(chosen - rejected - margins)).sum()


@dataclass(frozen=True)
class ScoredPairs(Pairs):
    is_scored = True
    margin: float = 0.0  # for a pair that has none of its own

    def label(self, record: Record) -> np.ndarray:
        own = record.margin()
        return np.array([self.margin if own is None else own], np.float32)


@dataclass(frozen=True)
class Reward(Preference):
    records = ScoredPairs()
    learning_rates = LearningRates(lora=1e-4, full=1e-5)
    head = ScoreConfig(("LABEL_0",), "reward")

    center: float

    @classmethod
    def records_for(cls, recipe: Recipe, files: Sequence[DataFile], stored_head: ScoreConfig | None) -> RecordSpec:
        return ScoredPairs(margin=recipe.reward.margin)

    @classmethod
    def of(cls, recipe: Recipe, train: Dataset) -> Self:
        return cls(recipe.reward.center)

    @classmethod
    def suits(cls, record: Record) -> bool:
        return bool(record.margin()) and record.is_pair

    @classmethod
    def trains(cls, head: ScoreConfig) -> bool:
        return head.is_reward

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        rewards = model.decoder.score(decoded.hidden).view(-1, 2)
        chosen, rejected = rewards.unbind(1)
        return Outcome(reward_loss(chosen, rejected, micro.labels, self.center), decoded, rewards)
