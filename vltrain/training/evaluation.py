"""Evaluation during training: the loss, and answers from the serving engine, on the live weights."""

from dataclasses import dataclass
from typing import Any

import torch

from vltrain.data.dataset import Dataset
from vltrain.data.plan import fill_in_order
from vltrain.engine.answer_file import answer_row, question_and_reference
from vltrain.engine.core import Core
from vltrain.engine.media_encoder import FeatureCache, MediaEncoder
from vltrain.engine.options import EngineOptions
from vltrain.engine.outputs import Answer
from vltrain.engine.runner import Runner
from vltrain.inputs.conversation import Conversation
from vltrain.models.model import Model
from vltrain.training.loader import MicroBatch, load_example, own_share
from vltrain.training.objective import Objective, Tally
from vltrain.training.recipe import Recipe
from vltrain.training.world import World

Row = dict[str, Any]

METRICS = {"exact_match": lambda answer, reference: answer.strip() == reference.strip()}


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    rows: list[Row]  # in the order of the records


class Evaluator:
    """Ranks take their shares without talking to each other, and meet once at the end."""

    def __init__(self, dataset: Dataset, recipe: Recipe, world: World, frozen_cache: FeatureCache | None) -> None:
        """`frozen_cache` is the trainer's, when neither tower nor connector trains and so its features stay true."""
        self.dataset, self.recipe, self.world, self.frozen_cache = dataset, recipe, world, frozen_cache
        self.share = sorted(own_share(dataset, range(len(dataset)), recipe, world))
        self._turns_asked = [_turns_to_ask(dataset, index) for index in range(len(dataset))]
        longest = max(len(dataset.pipeline.encode_prompt(self._question(index)[0])) for index in range(len(dataset)))
        self.max_length = min(longest + recipe.eval.max_new_tokens, dataset.pipeline.folder.config.decoder.max_length)

    @torch.no_grad()
    def __call__(self, twin: Model) -> Evaluation:
        cache = self.frozen_cache or FeatureCache(self.recipe.media.feature_cache_mb)
        loss, targets = self._loss(twin, cache)
        rows = self._answers(twin, cache) if self.recipe.eval.metrics else {}
        shares = self.world.gather_shares((loss, targets, rows))
        ordered = [row for _, row in sorted(item for share in shares for item in share[2].items())]
        metrics = {"loss": sum(share[0] for share in shares) / sum(share[1] for share in shares)}
        opening = self.dataset.pipeline.format.answer_opening
        pairs = [[row[key].strip().removeprefix(opening) for key in ("answer", "reference")] for row in ordered]
        for name in self.recipe.eval.metrics:
            metrics[name] = sum(METRICS[name](*pair) for pair in pairs) / len(pairs)
        return Evaluation(metrics, ordered)

    def _loss(self, twin: Model, cache: FeatureCache) -> tuple[float, int]:
        objective, tally, targets = Objective(MediaEncoder(twin, cache)), Tally(), 0
        for group in fill_in_order(
            [self.dataset.lengths[index] for index in self.share], self.recipe.train.micro_batch_tokens
        ):
            micro = MicroBatch.of([load_example(self.dataset, index, cache) for index in self.share[group]])
            objective.sums(micro, tally)
            targets += len(micro.targets)
        return float(tally.loss), targets

    def _answers(self, twin: Model, cache: FeatureCache) -> dict[int, Row]:
        pipeline = self.dataset.pipeline
        options = EngineOptions(
            max_model_len=self.max_length, max_num_batched_tokens=self.recipe.train.micro_batch_tokens
        )
        core = Core(Runner(twin, cache, options), pipeline, options)
        pieces: dict[int, list[Any]] = {index: [] for index in self.share}
        for index in self.share:
            prompt = pipeline.encode_prompt(self._question(index)[0])
            room = min(self.recipe.eval.max_new_tokens, self.max_length - len(prompt))
            sampling = core.sampling({"temperature": 0, "max_tokens": room})
            core.scheduler.add(core.request(prompt, sampling, pieces[index].append, pipeline.media(prompt)))
        while core.scheduler.busy:
            core.step()
        return {
            index: answer_row(self.dataset.record(index), *self._question(index), Answer.from_pieces(own).text)
            for index, own in pieces.items()
        }

    def _question(self, index: int) -> tuple[Conversation, str | None]:
        return question_and_reference(self.dataset.record(index).conversation()[: self._turns_asked[index]])


def _turns_to_ask(dataset: Dataset, index: int) -> int:
    """Up to and including the last trained answer that begins within `data.max_length`."""
    record = dataset.record(index)
    turns, trained = record.conversation(), dataset.encode(record).trained
    answers = [number for number, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    begun = int((trained[1:] & ~trained[:-1]).sum())
    return answers[begun - 1] + 1
