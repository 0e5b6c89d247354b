"""Each task's loss on a micro-batch. A step's loss is their sum, over the sum of the records' weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.errors import UserError, suggestion
from vltrain.models.decoder import Decoded
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.platform.transfer import send
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.recipe.schema import Recipe

Decode = Callable[[], Decoded]


class Outcome(NamedTuple):
    loss: Tensor
    decoded: Decoded
    outputs: Tensor | None = None  # [records, k]: a pair's two rewards, or a classifier's logits


class Task(Protocol):
    def weight(self, item: Item) -> float:
        return 1.0

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome: ...


class Supervised(Task):
    def weight(self, item: Item) -> float:
        return len(item.rows[0])

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        return Outcome(model.decoder.head(decoded.hidden, micro.targets), decoded)


@dataclass(frozen=True)
class Reward(Task):
    """Bradley-Terry."""

    center: float

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        rewards = model.decoder.score(decoded.hidden).view(-1, 2)
        chosen, rejected = rewards.unbind(1)
        losses = self.center * (chosen + rejected) ** 2 - F.logsigmoid(chosen - rejected - micro.labels)
        return Outcome(losses.sum(), decoded, rewards)


@dataclass(frozen=True)
class Classify(Task):
    """torch's losses, and its meaning of class weights for each."""

    head: ScoreConfig
    class_weights: np.ndarray

    def weight(self, item: Item) -> float:
        return float(self.class_weights @ item.label) if self.head.problem == "single_label" else len(item.label)

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        logits = model.decoder.score(decoded.hidden)
        labels, weights = micro.labels.view_as(logits), send(self.class_weights, logits.device)
        if self.head.problem == "single_label":
            loss = -(logits.log_softmax(1) * labels * weights).sum()
        elif self.head.problem == "multi_label":
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum", pos_weight=weights)
        else:
            loss = F.mse_loss(logits, labels, reduction="sum")
        return Outcome(loss, decoded, logits)


class AnswerLogprobs(Task):
    """No loss: only the log-probabilities of a pair's two answers."""

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        each = model.decoder.head(decoded.hidden, micro.targets, each=True)
        sums = [answer.sum() for answer in each.split(list(micro.row_counts))] if micro.records else []
        return Outcome(each.sum() * 0, decoded, (torch.stack(sums) if sums else each).view(-1, 2))


@dataclass(frozen=True)
class Preference(Task):
    """DPO. Without `references` [records, 2], the reference is the model with its adapters off."""

    beta: float
    references: np.ndarray | None

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        if self.references is None:
            with torch.no_grad(), model.without_lora():
                reference = AnswerLogprobs()(model, micro, decode).outputs
        else:
            reference = torch.from_numpy(self.references[list(micro.indices)])
        _, decoded, logprobs = AnswerLogprobs()(model, micro, decode)
        assert logprobs is not None and reference is not None
        rewards = self.beta * (logprobs - send(reference, logprobs.device))
        return Outcome(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum(), decoded, rewards)


def make_task(recipe: Recipe, train: Dataset, references: np.ndarray | None = None) -> Task:
    if recipe.task == "reward":
        return Reward(recipe.reward.center)
    if recipe.task == "dpo":
        return Preference(recipe.dpo.beta, references)
    if labels := train.reader.labels:
        return Classify(labels.head, class_weights(recipe, labels.head, train))
    return Supervised()


def class_weights(recipe: Recipe, head: ScoreConfig, train: Dataset) -> np.ndarray:
    given, where, count = recipe.classify.class_weights, recipe.where("classify.class_weights"), len(head.labels)
    if given is None:
        return np.ones(count, np.float32)
    if head.problem == "regression":
        raise UserError(f"{where}: a regression has no classes to weigh. Remove classify.class_weights.")
    if given == "balanced":
        members = np.maximum(train.facts.label_sum, 1)
        others = len(train) / count if head.problem == "single_label" else np.maximum(len(train) - members, 1)
        return np.asarray(others / members, np.float32)
    if isinstance(given, list) and len(given) != count:
        raise UserError(f"{where}: there are {len(given)} weights for {count} classes. Give one for each.")
    named = dict(zip(head.labels, given, strict=True)) if isinstance(given, list) else given
    for name in named.keys() - head.labels:
        raise UserError(f"{where}: there is no class '{name}'. {suggestion(name, head.labels)}")
    return np.array([named.get(name, 1) for name in head.labels], np.float32)
