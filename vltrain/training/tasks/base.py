"""What a task tells the rest of training. It overrides only what differs from these defaults."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.items import Item
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec
from vltrain.models.decoder import Decoded
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.recipe.schema import Recipe

if TYPE_CHECKING:
    from vltrain.training.batching.starting_model import StartingModel

Decode = Callable[[], Decoded]


class LearningRates(NamedTuple):
    """By how a component is tuned."""

    lora: float
    full: float


class Outcome(NamedTuple):
    loss: Tensor  # summed over the micro-batch
    decoded: Decoded
    outputs: Tensor | None = None  # [records, k], for the task's metrics


class Result(NamedTuple):
    """Of one record."""

    outputs: np.ndarray
    label: np.ndarray


class Task:
    """The class says what is known before any weight is read. An instance computes the loss and the metrics."""

    records: ClassVar[RecordSpec] = RecordSpec()
    """What a record must hold, and how it becomes tokens."""
    learning_rates: ClassVar[LearningRates] = LearningRates(lora=2e-4, full=2e-5)
    head: ClassVar[ScoreConfig | None] = None
    """The score head that it trains, unless that comes from the records' labels."""
    generates: ClassVar[bool] = False
    """Whether its records hold questions, to which an evaluation can generate answers."""
    answer_metrics: ClassVar[Sequence[str]] = ()
    """The default for `eval.metrics`."""
    needs_logprobs: ClassVar[bool] = False
    """Whether the model must give each token's log-probability, which costs more than their sum."""
    has_reference: ClassVar[bool] = False
    """Whether the loss compares the model with the one that the run started from."""

    @classmethod
    def records_for(cls, recipe: Recipe, files: Sequence[DataFile], stored_head: ScoreConfig | None) -> RecordSpec:
        """`records`, with what the recipe and the training files add to them."""
        return cls.records

    @classmethod
    def of(cls, recipe: Recipe, train: Dataset) -> Self:
        """It refuses settings that don't fit the data, so `vltrain check` calls it too."""
        return cls()

    @classmethod
    def suits(cls, record: Record) -> bool:
        """Whether the record looks made for this task, for a command that is told of none."""
        return False

    @classmethod
    def trains(cls, head: ScoreConfig) -> bool:
        """Whether a model's stored score head is of this task's kind."""
        return False

    @classmethod
    def settings_to_continue(cls, head: ScoreConfig) -> dict[str, str]:
        """What the task's section of a recipe must say for such a head to be trained further."""
        return {}

    @classmethod
    def metric_names(cls, head: ScoreConfig | None) -> list[str]:
        """What `metrics` gives under that head. With none, all that it can ever give."""
        return []

    def start(self, model: "StartingModel") -> None:
        """Before the first step, and before a checkpoint is restored. The validation data has a task of its own."""

    def weight(self, item: Item) -> float:
        """A step's loss is the sum of its micro-batches' losses, over the sum of its records' weights."""
        return 1.0

    def loss_tokens(self, item: Item) -> int:
        """For a loss with a second term, which is a mean over these tokens of a step's records."""
        return 0

    def by_record(self) -> "Task":
        """The task that evaluates this one, with outputs for each record."""
        return self

    def for_step(self, weight: float, loss_tokens: int) -> "Task":
        """The task of a step whose records have these sums, over all ranks."""
        return self

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        """`decode` runs the model up to its head, on the rows that the records learn from."""
        raise NotImplementedError

    def metrics(self, outputs: np.ndarray, labels: np.ndarray, with_tables: bool) -> dict[str, Any]:
        """Both arrays have a row for each record. Without `with_tables`, each metric is one number.

        A `loss` among them replaces the mean by `weight`, which an evaluation can't form for a second term.
        """
        return {}

    def measure(self, results: Mapping[int, Result], with_tables: bool = False) -> dict[str, Any]:
        """The metrics of these records, as JSON can hold them."""
        if not results:
            return {}
        in_order = [results[index] for index in sorted(results)]
        outputs = np.array([each.outputs for each in in_order], np.float64)
        labels = np.array([each.label for each in in_order], np.float64)
        if not np.isfinite(outputs).all():  # no metric has a value, though an accuracy would still look like one
            return dict.fromkeys(self.metrics(np.zeros_like(outputs), labels, False))
        return {name: np.array(value).tolist() for name, value in self.metrics(outputs, labels, with_tables).items()}
