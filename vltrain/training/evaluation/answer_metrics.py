"""How well an answer matches its reference, from 0 to 1, and a user's own functions for that."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from types import SimpleNamespace
from typing import Any

from rapidfuzz.distance import Levenshtein

from vltrain.errors import UserError
from vltrain.inputs.response_format import ResponseFormat
from vltrain.training.distributed.stopping import Stopped
from vltrain.training.evaluation.comparison import read_answer
from vltrain.training.user_code import load_named

JUDGE_METRIC = "reward"  # what eval.reward_model gives
_ANLS_THRESHOLD, _RELAXED_SHARE = 0.5, Decimal("0.05")
_NUMBER = re.compile(
    r"[$€£¥]?\s*([-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]*)(?:\.[0-9]+)?(?:e[-+]?[0-9]{1,3})?)\s*(%?)\.?"
)
# Scripts without spaces count by the character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def exact_match(answer: str, reference: str) -> float:
    return float(answer == reference)


def anls(answer: str, reference: str) -> float:
    distance = Levenshtein.normalized_distance(_tidy(answer), _tidy(reference))
    return 1 - distance if distance < _ANLS_THRESHOLD else 0.0


def _number(text: str) -> Decimal | None:
    """Decimal, so that 1.05 is within 5% of 1."""
    with suppress(ArithmeticError):
        if found := _NUMBER.fullmatch(_tidy(text)):
            return Decimal(found[1].replace(",", "")) / (100 if found[2] else 1)
    return None


def relaxed_accuracy(answer: str, reference: str) -> float:
    if (given := _number(answer)) is not None and (right := _number(reference)) is not None:
        return float(abs(given - right) <= _RELAXED_SHARE * abs(right))
    return float(_tidy(answer) == _tidy(reference))


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if value and isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(member, (*path, key))
    else:
        yield path, (isinstance(value, bool), value.strip() if isinstance(value, str) else value)


def _json_fields(text: str) -> dict[tuple[Any, ...], Any] | None:
    """Of the calls, or else of the first object or list, which may stand in a code fence or after some words."""
    if calls := read_answer(text, ResponseFormat()).calls:
        return dict(_leaves([call["function"] for call in calls]))
    with suppress(ValueError, RecursionError):
        if start := re.search(r"[{\[]", text):
            return dict(_leaves(json.JSONDecoder().raw_decode(text, start.start())[0]))
    return None


def json_field_accuracy(answer: str, reference: str) -> float | None:
    """None for a reference that is no JSON."""
    if (right := _json_fields(reference)) is None:
        return None
    given = _json_fields(answer) or {}
    return sum(given.get(path) == value for path, value in right.items()) / len(right)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second

    # Its own tokenizer keeps only a to z and digits.
    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower())))


def rouge_l(answer: str, reference: str) -> float:
    return float(_rouge().score(reference, answer)["rougeL"].fmeasure)


ANSWER_METRICS: dict[str, Callable[[str, str], float | None]] = {
    each.__name__: each for each in (exact_match, anls, relaxed_accuracy, json_field_accuracy, rouge_l)
}


def is_answer_metric(spelling: str) -> bool:
    """One of ours, or a user's file.py:function."""
    return spelling in ANSWER_METRICS or ":" in spelling


def metric_name(spelling: str) -> str:
    return spelling.rpartition(":")[2]


class AnswerMetric:
    """One of ours by name, or `file.py:function`, or `module:function`."""

    def __init__(self, spelling: str) -> None:
        self.name, self._failure, ours = metric_name(spelling), "", ANSWER_METRICS.get(spelling)
        self._function: Callable[..., Any]
        self._function, self.source_digest = (ours, "") if ours else load_named(spelling, "metric")
        try:
            signature = inspect.signature(self._function)
            self._takes = signature.parameters.keys() & {"record", "reasoning"}
            signature.bind("", "", **dict.fromkeys(self._takes))
        except (TypeError, ValueError):
            raise UserError(
                f"{spelling} must take (answer, reference), and may take record and reasoning too. Correct it."
            ) from None

    def __call__(
        self, answer: str, references: Sequence[str], record: Mapping[str, Any], where: str, reasoning: str = ""
    ) -> float | None:
        """Against the reference that suits it best. NaN if the function fails, which must not cost the run."""
        extras = {name: {"record": record, "reasoning": reasoning}[name] for name in self._takes}
        try:
            given = [self._function(answer, each, **extras) for each in references]
            scores = [float(score) for score in given if score is not None]
            if not all(map(math.isfinite, scores)):
                raise ValueError(f"it returned {next(score for score in scores if not math.isfinite(score))}")
            return max(scores, default=None)
        except Stopped:
            raise
        except SystemExit as error:
            raise UserError(
                f"{where}: the metric {self.name} called sys.exit({error.code!r}). Have it return a number, or None to "
                "leave the record out."
            ) from None
        except Exception as error:  # it is the user's code
            self._failure = self._failure or f"{where}: the metric {self.name} failed ({error!r}), and so has no value."
            return math.nan

    def take_failure(self) -> str:
        """The first since this was last asked, if any."""
        failure, self._failure = self._failure, ""
        return failure
