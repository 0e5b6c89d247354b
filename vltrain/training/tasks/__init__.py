"""What a run can learn: a file for each task, and their registry.

The names alone cost no import, so that `--help` and reading a recipe stay quick.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from vltrain.errors import UserError

if TYPE_CHECKING:
    from vltrain.data.dataset import Dataset
    from vltrain.data.records.record import Record
    from vltrain.models.heads import ScoreConfig
    from vltrain.training.recipe.schema import Recipe
    from vltrain.training.tasks.base import Task

TASKS = {
    "sft": "sft:Supervised",
    "reward": "reward:Reward",
    "classify": "classify:Classify",
    "dpo": "dpo:Dpo",
    "pretrain": "pretrain:Pretrain",
}
"""Each task's file and class. A recipe's section of the same name holds its settings."""
DEFAULT_TASK = "sft"

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]  # so that the recipe and the commands offer them as choices


@cache
def task_named(name: str) -> type["Task"]:
    found: type[Task] = resolve_name(f"{__name__}.{TASKS[name]}")
    return found


def make_task(recipe: "Recipe", train: "Dataset") -> "Task":
    return task_named(recipe.task).of(recipe, train)


def task_for_head(head: "ScoreConfig") -> str:
    """The task that trains such a head."""
    return next(name for name in TASKS if task_named(name).trains(head))


def task_for_records(records: Iterable["Record"]) -> str:
    """The task that most of those that can be read look made for."""
    votes: Counter[str] = Counter()
    for record in records:
        with suppress(UserError):
            record.conversation()
            votes[next((name for name in TASKS if task_named(name).suits(record)), DEFAULT_TASK)] += 1
    return max(votes, key=votes.__getitem__, default=DEFAULT_TASK)


def metrics_of_tasks() -> Iterable[str]:
    """All that some task reports."""
    return dict.fromkeys(metric for name in TASKS for metric in task_named(name).metric_names(None))
