"""The metrics of answers by name, a user's own functions beside them, and an answer's scores by them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vltrain.errors import UserError
from vltrain.training.distributed.stopping import Stopped
from vltrain.training.evaluation.metrics.boxes import box_iou
from vltrain.training.evaluation.metrics.choices import multiple_choice
from vltrain.training.evaluation.metrics.json_answers import accuracy_by_field, valid_json
from vltrain.training.evaluation.metrics.json_answers import json_field_accuracy as json_field_accuracy
from vltrain.training.evaluation.metrics.rows import whole_of
from vltrain.training.evaluation.metrics.text import anls, cer, exact_match, relaxed_accuracy, rouge_l, wer, word_count
from vltrain.training.user_code import load_named

_OURS: Sequence[Callable[[str, str], float | None]] = (
    *(exact_match, anls, relaxed_accuracy, json_field_accuracy, valid_json),
    *(rouge_l, cer, wer, box_iou, multiple_choice),
)
ANSWER_METRICS = {each.__name__: each for each in _OURS}
_ERROR_RATES: dict[str, Callable[[str], int]] = {"cer": len, "wer": word_count}  # with what they are divided by
_BY_FIELD = {"json_field_accuracy": accuracy_by_field}

Scores = dict[str, float | None]


def is_answer_metric(spelling: str) -> bool:
    """One of ours, or a user's file.py:function."""
    return spelling in ANSWER_METRICS or ":" in spelling


def metric_name(spelling: str) -> str:
    return spelling.rpartition(":")[2]


def is_field(name: str) -> bool:
    """As in json_field_accuracy/total."""
    return "/" in name and whole_of(name) in _BY_FIELD


class Context(NamedTuple):
    """What a metric may take beside the answer and the reference."""

    question: str = ""  # the text of the last user's turn
    record: Mapping[str, Any] = {}
    reasoning: str = ""
    has_schema: bool = False  # the answer was held to a JSON schema


class AnswerMetric:
    """One of ours by name, or `file.py:function`, or `module:function`."""

    def __init__(self, spelling: str) -> None:
        self.name, self._failure, ours = metric_name(spelling), "", ANSWER_METRICS.get(spelling)
        self._function: Callable[..., Any]
        self._function, self.source_digest = (ours, "") if ours else load_named(spelling, "metric")
        self._length, self._by_field = _ERROR_RATES.get(spelling), _BY_FIELD.get(spelling)
        self.lower_is_better = bool(self._length) or _says_lower_is_better(self._function, spelling)
        try:
            signature = inspect.signature(self._function)
            others = signature.parameters.keys() - signature.bind_partial("", "").arguments.keys()
            self._takes = others.intersection(Context._fields)
            signature.bind("", "", **dict.fromkeys(self._takes))
        except (TypeError, ValueError):
            raise UserError(
                f"{spelling} must take (answer, reference), and may take record, question and reasoning. Correct it."
            ) from None

    def __call__(
        self, answer: str, references: Sequence[str], context: Context, where: str
    ) -> tuple[Scores, int | None]:
        """Against the reference that suits it best, and with that one's length if the metric is an error rate.

        NaN if the function fails, which must not cost the run.
        """
        extras = {name: getattr(context, name) for name in self._takes}
        try:
            scored = [(self._named(self._function(answer, each, **extras)), each) for each in references]
        except Stopped:
            raise
        except SystemExit as error:
            raise UserError(
                f"{where}: the metric {self.name} called sys.exit({error.code!r}). Have it return a number, or None to "
                "leave the record out."
            ) from None
        except Exception as error:  # it is the user's code
            self._failure = self._failure or f"{where}: the metric {self.name} failed ({error!r}), and so has no value."
            return {self.name: math.nan}, None
        scores, reference = max(scored, key=lambda each: self._rank(each[0]), default=(self._named(None), ""))
        if self._by_field:
            scores |= self._named(self._by_field(answer, reference))
        return scores, self._length(reference) if self._length else None

    def _named(self, result: Any) -> Scores:
        given = {self.name: result}
        if isinstance(result, Mapping):
            given = {f"{self.name}/{key}": value for key, value in result.items()}
        scores = {name: None if value is None else float(value) for name, value in given.items()}
        if bad := [score for score in scores.values() if score is not None and not math.isfinite(score)]:
            raise ValueError(f"it returned {bad[0]}")
        return scores

    def _rank(self, scores: Scores) -> float:
        given = [score for score in scores.values() if score is not None]
        return fmean(given) * (-1 if self.lower_is_better else 1) if given else -math.inf

    def take_failure(self) -> str:
        """The first since this was last asked, if any."""
        failure, self._failure = self._failure, ""
        return failure


def _says_lower_is_better(function: Any, spelling: str) -> bool:
    """By our attribute, or by that of transformers or torchmetrics."""
    names = ("lower_is_better", "greater_is_better", "higher_is_better")
    given = {name: value for name in names if (value := getattr(function, name, None)) is not None}
    directions = {value == (name == "lower_is_better") for name, value in given.items() if isinstance(value, bool)}
    if len(directions) > 1 or not all(isinstance(value, bool) for value in given.values()):
        stated = " and ".join(f"{name} = {value!r}" for name, value in given.items())
        raise UserError(f"{spelling} has {stated}. Set only lower_is_better, to True or False.")
    return True in directions


def score_answer(
    metrics: Sequence[AnswerMetric], answer: str, references: Sequence[str], context: Context, where: str = ""
) -> dict[str, Any]:
    """The fields that the answer's row gains, as `metrics.rows` reads them. The texts come without their thoughts."""
    results = {metric.name: metric(answer, references, context, where) for metric in metrics}
    optional = {
        "metric_weights": {name: length for name, (_, length) in results.items() if length is not None},
        "lower_is_better": [metric.name for metric in metrics if metric.lower_is_better],
    }
    scores = {name: score for own, _ in results.values() for name, score in own.items()}
    return {"metrics": scores, **{key: value for key, value in optional.items() if value}}
