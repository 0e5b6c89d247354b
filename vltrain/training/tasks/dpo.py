"""Direct preference optimisation: a pair's rewards are how much likelier its answers are than under the reference."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.data.dataset import Dataset
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.model import Model
from vltrain.platform.transfer import send
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.folder import REFERENCES
from vltrain.training.tasks.base import Decode, LearningRates, Outcome, Task
from vltrain.training.tasks.preference import Pairs, Preference

if TYPE_CHECKING:
    from vltrain.training.batching.starting_model import StartingModel


def dpo_loss(logprobs: Tensor, reference_logprobs: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The loss, summed over pairs, and the rewards. The other tensors are [pairs, 2], with the chosen answer first."""
    rewards = beta * (logprobs - reference_logprobs)
    return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum(), rewards


class AnswerPairs(Pairs):
    def label(self, record: Record) -> np.ndarray:
        if record.margin():
            raise UserError("a margin has no use in dpo. Remove it.")
        return super().label(record)

    def encode(self, conversation: Conversation, pipeline: Pipeline) -> Encoded:
        encoded = super().encode(conversation, pipeline)
        # As in TRL, the line break that may follow the closing answer counts too.
        if encoded.answers[-1][0] == len(conversation) - 1 and conversation[-1].weight:
            encoded.trained[np.flatnonzero(encoded.trained)[-1] :] = True
        return encoded


class AnswerLogprobs(Task):
    """No loss: only the log-probabilities of a pair's two answers."""

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        each = model.decoder.head(decoded.hidden, micro.targets, each=True)
        sums = [answer.sum() for answer in each.split(list(micro.row_counts))] if micro.records else []
        return Outcome(each.sum() * 0, decoded, (torch.stack(sums) if sums else each).view(-1, 2))


@dataclass
class Dpo(Preference):
    records = AnswerPairs()
    learning_rates = LearningRates(lora=2e-5, full=1e-6)
    generates = True
    needs_logprobs = True
    has_reference = True

    beta: float
    stores_references: bool  # since the model without its adapters is not the one that the run started from
    references: np.ndarray | None = None  # [records, 2]. Without them, the reference is the model without its adapters

    @classmethod
    def of(cls, recipe: Recipe, train: Dataset) -> Self:
        return cls(recipe.dpo.beta, bool(recipe.adapter) or "full" in recipe.tune.trained().values())

    @classmethod
    def suits(cls, record: Record) -> bool:
        return record.is_pair and not record.margin()

    def start(self, model: "StartingModel") -> None:
        if self.stores_references:
            self.references = model.outputs(AnswerLogprobs(), REFERENCES)

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        if self.references is None:
            with torch.no_grad(), model.without_lora():
                reference = AnswerLogprobs()(model, micro, decode).outputs
        else:
            reference = torch.from_numpy(self.references[list(micro.indices)])
        _, decoded, logprobs = AnswerLogprobs()(model, micro, decode)
        assert logprobs is not None and reference is not None
        loss, rewards = dpo_loss(logprobs, send(reference, logprobs.device), self.beta)
        return Outcome(loss, decoded, rewards)
