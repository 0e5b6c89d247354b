"""Answers to validation records, from the serving engine on the weights at hand."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from vltrain.data.dataset import Dataset
from vltrain.engine.core.grammar import GrammarCompiler
from vltrain.engine.frontend.output_processor import RequestState
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.offline.answer_file import question_and_reference
from vltrain.engine.offline.json_schema import held_to, read_schema
from vltrain.engine.options import EngineOptions
from vltrain.engine.sync_engine import SyncEngine
from vltrain.engine.worker.worker import Worker
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.media_encoder import FeatureCache
from vltrain.models.model import Model
from vltrain.platform.chunks import fill_in_order
from vltrain.platform.device import Collectives
from vltrain.training.evaluation.readable import Readable
from vltrain.training.recipe.schema import Recipe

FAILED = Answer("", finish_reason="error")


class Question(NamedTuple):
    turns: Conversation
    reference: str | None
    prompt: Encoded


def question_of(dataset: Dataset, index: int) -> Question:
    """For the last trained answer that begins within `data.max_length`."""
    item = dataset.item(index)
    place = max(place for sequence in item.sequences_of(0) for place, _ in sequence.answers)
    asked, reference = question_and_reference(item.conversations[0][: place + 1])
    with located(dataset.record(index).where):
        return Question(asked, reference, dataset.pipeline.encode_prompt(asked))


def answer_format(recipe: Recipe, pipeline: Pipeline) -> dict[str, Any]:
    """The sampling fields for `eval.json_schema`. One that can't be enforced is refused now, before any training."""
    if not recipe.eval.json_schema:
        return {}
    with located(recipe.where("eval.json_schema")):
        fields = held_to(read_schema(recipe.eval.json_schema))
        served = ServedModel.of(pipeline, GrammarCompiler(), pipeline.folder.config.decoder.max_length)
        served.compile(served.sampling(fields))
    return fields


class Answerer:
    def __init__(
        self, dataset: Dataset, limit: int, pass_tokens: int, collectives: Collectives, fields: Mapping[str, Any] = {}
    ) -> None:
        """`limit` is the longest answer, in tokens, and the `fields` are those of `answer_format`."""
        self.dataset, self.limit, self._pass_tokens = dataset, limit, pass_tokens
        self._collectives, self._format = collectives, fields

    @property
    def settings(self) -> tuple[Any, ...]:
        """What the answers depend on, beside the model and the records."""
        return (self.limit, self._format) if self._format else (self.limit,)

    def __call__(
        self, model: Model, questions: dict[int, Question], cache: FeatureCache, readable: Readable
    ) -> dict[int, Answer]:
        """A request that fails, as it would when served, gives `FAILED`."""
        if not questions:
            return {}
        indices, lengths = list(questions), [len(each.prompt) for each in questions.values()]
        engine = self._engine(model, cache, max(lengths))
        served = engine.served
        pieces: dict[int, list[Any]] = {index: [] for index in indices}

        def requests(index: int) -> list[RequestState]:
            prompt = questions[index].prompt
            room = min(self.limit, served.max_length - len(prompt))
            with located(self.dataset.record(index).where):
                sampling = served.sampling({"temperature": 0, "max_tokens": room, **self._format})
                return engine.prepare(served, prompt, sampling, [pieces[index].append])

        # Pixels are large, so only about two steps' worth of prompts wait at a time.
        groups = deque(fill_in_order(lengths, self._pass_tokens))
        while groups or engine.busy:
            if groups and engine.stats().waiting_tokens < self._pass_tokens:
                for own in readable.read(indices[groups.popleft()], requests).values():
                    engine.submit(own)
            else:
                engine.step()
        return {
            index: Answer.from_pieces(own) if isinstance(own[-1], Answer) else FAILED
            for index, own in pieces.items()
            if own
        }

    def _engine(self, model: Model, cache: FeatureCache, longest_prompt: int) -> SyncEngine:
        pipeline = self.dataset.pipeline
        max_length = min(longest_prompt + self.limit, pipeline.folder.config.decoder.max_length)
        options = EngineOptions(
            max_model_len=max_length, max_num_batched_tokens=self._pass_tokens, collectives=self._collectives
        )
        engine = SyncEngine(Worker(model, options), pipeline, cache)
        if (pool_tokens := engine.served.max_length) < max_length:
            raise UserError(
                f"evaluation needs room for {max_length} tokens of prompt and answer, but memory holds {pool_tokens}. "
                "Lower eval.max_new_tokens, or raise parallel.tensor."
            )
        return engine
