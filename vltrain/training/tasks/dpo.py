"""Direct preference optimisation: a pair's rewards are how much likelier its answers are than under the reference."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.platform.transfer import send
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sections import tasks as sections
from vltrain.training.run.folder import REFERENCES
from vltrain.training.tasks.base import Decode, LearningRates, Outcome, Task
from vltrain.training.tasks.preference import Pairs, Preference

if TYPE_CHECKING:
    from vltrain.training.batching.starting_model import StartingModel

_MEANS = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")  # of the first outputs


def dpo_loss(rewards: Tensor, lengths: Tensor, beta: float, kind: str) -> Tensor:
    """Summed over pairs. The tensors are [pairs, 2], with the chosen answer first."""
    if kind == "ipo":  # on log-ratios per token, as in TRL
        chosen, rejected = (rewards / (beta * lengths)).unbind(1)
        return (chosen - rejected - 1 / (2 * beta)).square().sum()
    margins = rewards[:, 0] - rewards[:, 1]
    return (F.relu(1 - margins) if kind == "hinge" else -F.logsigmoid(margins)).sum()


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
    """Its outputs are each pair's two rewards, two log-probabilities and two lengths."""

    records = AnswerPairs()
    learning_rates = LearningRates(lora=2e-5, full=1e-6)
    generates = True
    needs_logprobs = True
    has_reference = True

    settings: sections.Dpo
    stores_references: bool  # since the model without its adapters is not the one that the run started from
    references: np.ndarray | None = None  # [records, 2]. Without them, the reference is the model without its adapters
    sft_scale: float = 0.0  # for the chosen answers' summed cross-entropy, in a loss that is divided by the pairs

    @classmethod
    def of(cls, recipe: Recipe, train: Dataset) -> Self:
        stores_references = bool(recipe.adapter) or recipe.tune.changes_base
        if stores_references and recipe.data.transform:
            raise UserError(
                f"{recipe.where('data.transform')}: the reference's log-probabilities are computed once before the "
                "first step, so they would not be those of the transformed records. Remove data.transform, or train "
                "with LoRA alone, from an export rather than an adapter."
            )
        return cls(recipe.dpo, stores_references)

    @classmethod
    def suits(cls, record: Record) -> bool:
        return record.is_pair and not record.margin()

    @classmethod
    def metric_names(cls, head: ScoreConfig | None) -> list[str]:
        return [*super().metric_names(head), *_MEANS]

    def loss_tokens(self, item: Item) -> int:
        return item.row_counts[0]

    def for_step(self, weight: float, loss_tokens: int) -> Self:
        return replace(self, sft_scale=self.settings.sft_weight * weight / max(1, loss_tokens))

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
        rewards = self.settings.beta * (logprobs - send(reference, logprobs.device))
        lengths = send(np.array(micro.row_counts, np.float32).reshape(-1, 2), logprobs.device)
        loss = dpo_loss(rewards, lengths, self.settings.beta, self.settings.loss)
        return Outcome(
            loss - self.sft_scale * logprobs[:, 0].sum(), decoded, torch.cat([rewards, logprobs, lengths], 1)
        )

    def metrics(self, outputs: np.ndarray, labels: np.ndarray, with_tables: bool) -> dict[str, Any]:
        metrics = super().metrics(outputs, labels, with_tables) | dict(zip(_MEANS, outputs.mean(0), strict=False))
        if self.settings.sft_weight:
            rewards, logprobs, lengths = torch.from_numpy(outputs).split(2, 1)
            by_pair = float(dpo_loss(rewards, lengths, self.settings.beta, self.settings.loss)) / len(outputs)
            by_token = float(-logprobs[:, 0].sum() / lengths[:, 0].sum())
            metrics |= {"loss": by_pair + self.settings.sft_weight * by_token, "sft_loss": by_token}
        return metrics
