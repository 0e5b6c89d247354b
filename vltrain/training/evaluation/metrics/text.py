"""Metrics that compare an answer with its reference as text."""

import re
from contextlib import suppress
from decimal import Decimal
from functools import cache
from types import SimpleNamespace
from typing import Any

from rapidfuzz.distance import Levenshtein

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


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second

    # Its own tokenizer keeps only a to z and digits.
    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower())))


def rouge_l(answer: str, reference: str) -> float:
    return float(_rouge().score(reference, answer)["rougeL"].fmeasure)


def cer(answer: str, reference: str) -> float:
    return Levenshtein.distance(answer, reference) / max(len(reference), 1)


def wer(answer: str, reference: str) -> float:
    return Levenshtein.distance(answer.split(), reference.split()) / max(word_count(reference), 1)


def word_count(text: str) -> int:
    return len(text.split())
