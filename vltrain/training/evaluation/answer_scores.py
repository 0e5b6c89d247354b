"""Generated answers to validation records, and how the metrics and the reward model rate them."""

import re
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from vltrain.data.answer_length import answer_limit, reference_tokens
from vltrain.data.dataset import Dataset
from vltrain.engine.frontend.generation_config import GenerationConfig
from vltrain.engine.offline.answer_file import answer_row, as_served
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Turn
from vltrain.models.media_encoder import FeatureCache
from vltrain.models.model import Model
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.answer_metrics import AnswerMetric, Context, score_answer
from vltrain.training.evaluation.answering import Answerer, answer_format, question_of
from vltrain.training.evaluation.comparison import Functions, Response, read_answer, read_reference
from vltrain.training.evaluation.coverage import JUDGE_METRIC
from vltrain.training.evaluation.judge import Judge
from vltrain.training.evaluation.metrics.rows import aggregate, finite, question_in, whole_of
from vltrain.training.evaluation.readable import Readable
from vltrain.training.recipe.schema import Recipe

Row = dict[str, Any]
"""A record's line in a file of generations."""


class AnswerScores:
    """For one rank's `share` of the records."""

    def __init__(self, dataset: Dataset, share: Sequence[int], recipe: Recipe, world: World, pass_tokens: int) -> None:
        self._dataset, self._share, pipeline = dataset, share, dataset.pipeline
        self._metrics = [AnswerMetric(each) for each in recipe.answer_metrics() if each != JUDGE_METRIC]
        self._response = pipeline.format.response.with_parsers(pipeline.run_settings.reasoning_parser, None)
        self._functions: dict[int, Functions] = {}
        GenerationConfig.read(pipeline.folder)  # it refuses before any training
        added, markers = pipeline.vocabulary.added, pipeline.format.tokenizer.aliases
        special = [token for token, entry in added.items() if entry.special and token not in markers]  # those are text
        self._special = re.compile("|".join(map(re.escape, special)))
        if recipe.eval.max_new_tokens == "auto":
            needed = max(map(self._reference_tokens, range(len(dataset))))
            limit = answer_limit(needed, pipeline)
        else:
            needed = limit = recipe.eval.max_new_tokens
        self.judge: Judge | None = None
        if recipe.eval.reward_model:
            with located(recipe.where("eval.reward_model")):
                self.judge = Judge(recipe.eval.reward_model, world, pass_tokens)
                self._check_judge(self.judge, needed)
            limit = min(limit, self.judge.max_length)
        fields, self._has_schema = answer_format(recipe, pipeline), bool(recipe.eval.json_schema)
        self._answerer = Answerer(dataset, limit, pass_tokens, recipe.parallel.collectives, fields)

    @property
    def lower_is_better(self) -> set[str]:
        return {metric.name for metric in self._metrics if metric.lower_is_better}

    def _reference_tokens(self, index: int) -> int:
        record = self._dataset.record(index)
        return reference_tokens(record, self._dataset.reader.as_written(record), self._dataset.pipeline)

    def _check_judge(self, judge: Judge, answer_tokens: int) -> None:
        for index in self._share:
            try:
                question = question_of(self._dataset, index)
            except UserError:  # the evaluation reports it
                continue
            with located(self._dataset.record(index).where):
                judge.check(question.turns, answer_tokens)

    def generate(self, view: Model, cache: FeatureCache, readable: Readable) -> dict[int, Row]:
        """Each record's answer, with the reward model's score."""
        questions = readable.read(self._share, partial(question_of, self._dataset))
        answers, rows = self._answerer(view, questions, cache, readable), {}
        for index, answer in answers.items():
            question = questions[index]
            self._functions[index] = [tool["function"] for tool in question.turns[0].tools]
            reference = as_served(question.reference, self._response)
            rows[index] = answer_row(self._dataset.record(index), question.turns, reference, answer)
        if self.judge and rows:
            judged = {
                index: (self._dataset.record(index).where, questions[index].turns, self._judged(index, row))
                for index, row in rows.items()
            }
            for index, reward in self.judge(judged, readable).items():
                rows[index][JUDGE_METRIC] = reward
        return rows

    def _answer(self, index: int, row: Row) -> Response:
        return read_answer(row["answer"], self._response, self._functions[index])

    def _judged(self, index: int, row: Row) -> Turn:
        """The judge's own template writes the calls."""
        answer = self._answer(index, row)
        return Turn("assistant", (answer.text,), fields={"tool_calls": answer.calls} if answer.calls else {})

    def score(self, rows: dict[int, Row]) -> dict[str, str]:
        """Add the metrics to each row. Gives what went wrong in a user's functions, by metric."""
        if not self._metrics:
            return {}
        for index, row in rows.items():
            record, answer = self._dataset.record(index), self._answer(index, row)
            given, functions = (row["reference"], *record.references()), self._functions[index]
            references = sorted({self._bare(read_reference(text, self._response, functions)) for text in given})
            if len(references) > 1 or self._special.search(row["reference"]):  # a reader has no tokenizer to drop them
                row["references"] = references
            context = Context(question_in(row), record.given, row.get("reasoning", answer.reasoning), self._has_schema)
            row |= score_answer(self._metrics, self._bare(answer), references, context, record.where)
        return {metric.name: failure for metric in self._metrics if (failure := metric.take_failure())}

    def _bare(self, response: Response) -> str:
        """Without the special tokens, which no answer shows."""
        return self._special.sub("", response.compared).strip()

    def means(self, rows: Sequence[Row]) -> dict[str, float | None]:
        totals, means = aggregate(rows), dict[str, float | None]()
        for metric in self._metrics:
            own = {name: total for name, total in totals.items() if whole_of(name) == metric.name}
            means |= own or {metric.name: None}
        if self.judge:
            means[JUDGE_METRIC] = finite(fmean(row[JUDGE_METRIC] for row in rows)) if rows else None
        return means

    def unused(self, rows: Sequence[Row]) -> list[str]:
        """The metrics that apply to none of these records."""
        scored = {whole_of(name) for row in rows for name, score in row.get("metrics", {}).items() if score is not None}
        return [metric.name for metric in self._metrics if rows and metric.name not in scored]

    def blank_failed_scores(self, row: Row) -> None:
        if self.judge:
            row[JUDGE_METRIC] = finite(row[JUDGE_METRIC])
        if self._metrics:
            row["metrics"] = {name: finite(score) for name, score in row["metrics"].items()}

    def fingerprint(self, metric: str) -> tuple[Any, ...]:
        """Of how it is measured, beside the records. Empty for a metric that needs no answers."""
        scorers = {each.name: each.source_digest for each in self._metrics}
        if self.judge and metric == JUDGE_METRIC:
            scorers[metric] = self.judge.fingerprint
        return (*self._answerer.settings, scorers[whole]) if (whole := whole_of(metric)) in scorers else ()
