"""What an evaluation says beside its scores: how many records it measured, and how many answers fell short."""

from collections.abc import Mapping
from typing import Any

COUNTS = ("records", "records_total", "cut_answers", "failed_answers")
JUDGE_METRIC = "reward"  # what eval.reward_model gives
LOWER_IS_BETTER = frozenset({"loss", "sft_loss", "mse"})


def coverage(metrics: Mapping[str, Any]) -> list[str]:
    """An evaluation's counts, in words."""
    records, total, cut, failed = (int(metrics.get(name, 0)) for name in COUNTS)
    phrases = {
        f"{records} of {total} records": total,
        f"{cut} answer(s) cut at the length limit": cut,
        f"{failed} answer(s) lost to an error, such as an overflow": failed,
    }
    return [phrase for phrase, count in phrases.items() if count]
