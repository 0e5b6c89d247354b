"""Answers to validation records, from the serving engine on the weights at hand."""

from collections import deque
from typing import Any, NamedTuple

from vltrain.data.dataset import Dataset
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.core.engine_core import Core
from vltrain.engine.core.request import Request
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.offline.answer_file import question_and_reference
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.graphs import reason_to_stay_eager
from vltrain.engine.worker.pool_size import least_of_ranks, pool_blocks
from vltrain.engine.worker.runner import Runner
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.models.media_encoder import FeatureCache
from vltrain.models.model import Model
from vltrain.platform.chunks import fill_in_order
from vltrain.platform.device import Collectives, choose_collectives, memory
from vltrain.training.evaluation.readable import Readable

FAILED = Answer("", finish_reason="error")


class Question(NamedTuple):
    turns: Conversation
    reference: str | None
    prompt: Encoded


def question_of(dataset: Dataset, index: int) -> Question:
    """For the last trained answer that begins within `data.max_length`."""
    item = dataset.item(index)
    turns, trained = item.conversations[0], item.sequences[0].trained
    answers = [number for number, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    begun = int((trained[1:] & ~trained[:-1]).sum())
    asked, reference = question_and_reference(turns[: answers[begun - 1] + 1])
    with located(dataset.record(index).where):
        return Question(asked, reference, dataset.pipeline.encode_prompt(asked))


class Answerer:
    def __init__(self, dataset: Dataset, limit: int, pass_tokens: int, collectives: Collectives) -> None:
        """`limit` is the longest answer, in tokens."""
        self.dataset, self.limit, self._pass_tokens, self._collectives = dataset, limit, pass_tokens, collectives

    def __call__(
        self, twin: Model, questions: dict[int, Question], cache: FeatureCache, readable: Readable
    ) -> dict[int, Answer]:
        """A request that fails, as it would when served, gives `FAILED`."""
        if not questions:
            return {}
        indices, lengths = list(questions), [len(each.prompt) for each in questions.values()]
        core, served = self._engine(twin, cache, max(lengths))
        pieces: dict[int, list[Any]] = {index: [] for index in indices}

        def requests(index: int) -> list[Request]:
            prompt = questions[index].prompt
            room = min(self.limit, served.max_length - len(prompt))
            with located(self.dataset.record(index).where):
                sampling = served.sampling({"temperature": 0, "max_tokens": room})
                made = served.requests(prompt, sampling, [pieces[index].append])
                for item in made[0].media:  # here, since a fault inside a step would stop the engine
                    cache.supply(item)
                    item.load()
            return made

        # Pixels are large, so only about two steps' worth of prompts wait at a time.
        groups = deque(fill_in_order(lengths, self._pass_tokens))
        while groups or core.busy:
            if groups and sum(len(each.prompt) for each in core.scheduler.waiting) < self._pass_tokens:
                for own in readable.read(indices[groups.popleft()], requests).values():
                    core.add(own)
            else:
                core.step()
        return {
            index: Answer.from_pieces(own) if isinstance(own[-1], Answer) else FAILED
            for index, own in pieces.items()
            if own
        }

    def _engine(self, twin: Model, cache: FeatureCache, longest_prompt: int) -> tuple[Core, ServedModel]:
        pipeline = self.dataset.pipeline
        max_length = min(longest_prompt + self.limit, pipeline.folder.config.decoder.max_length)
        options = EngineOptions(max_model_len=max_length, max_num_batched_tokens=self._pass_tokens)
        runner = Runner(twin)
        runner.make_pool(pool_blocks(runner, options, working_bytes=memory(runner.device)[0] // 5))
        if (pool_tokens := runner.blocks * BLOCK_TOKENS) < max_length:
            raise UserError(
                f"evaluation needs room for {max_length} tokens of prompt and answer, but memory holds {pool_tokens}. "
                "Lower eval.max_new_tokens, or raise parallel.tensor."
            )
        collectives = choose_collectives(self._collectives, runner.device).name
        if least_of_ranks(runner, not reason_to_stay_eager(runner.kernels, twin.mesh, collectives)):
            runner.replay_decoding(max_length)
        core = Core(runner.start, runner.blocks, cache, options, options.overlaps(runner.device))
        return core, ServedModel.alone(pipeline, runner.device, max_length, pool_tokens)
