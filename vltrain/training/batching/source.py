"""Where a step's examples come from."""

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol

from vltrain.data.dataset import Dataset
from vltrain.data.transform import NO_RECORD
from vltrain.errors import UserError
from vltrain.parallel.mesh import Group
from vltrain.training.batching.cost import own_share
from vltrain.training.batching.example import Example, load_example
from vltrain.training.recipe.schema import Recipe

Faults = dict[int, str]
"""By record."""


class ExampleSource(Protocol):
    """An example holds all that packing and the loss need, so nothing after the source reads a record again."""

    def records_of(self, step: int) -> list[int]:
        """Over all ranks."""

    def examples(self, step: int, without: Collection[int], workers: Executor) -> tuple[list[Example], Faults]:
        """This rank's share of a step. It is called ahead of that step, on another thread."""

    def where(self, index: int) -> str:
        """A record's file and line, for a message."""

    def report(self, fault: str) -> None:
        """Stop at a bad record, or note that it is skipped."""


@dataclass(frozen=True)
class DatasetSource:
    """A dataset's records, shared out so that the data-parallel `ranks` get equal work."""

    dataset: Dataset
    records_of: Callable[[int], list[int]]  # by the step's number
    recipe: Recipe
    ranks: Group

    def examples(self, step: int, without: Collection[int], workers: Executor) -> tuple[list[Example], Faults]:
        share = own_share(self.dataset, self.records_of(step), self.recipe, self.ranks)
        wanted = [index for index in share if index not in without and index not in self.dataset.lost]
        loading = [(index, workers.submit(load_example, self.dataset, index, step)) for index in wanted]
        examples, faults = [], {}
        for index, future in loading:
            try:
                examples.append(future.result())
            except UserError as fault:
                faults[index] = str(fault)
        return examples, faults

    def where(self, index: int) -> str:
        return self.dataset.record(index).where

    def report(self, fault: str) -> None:
        if fault.endswith(NO_RECORD):  # the function is at fault, so skipping would go on for every record
            raise UserError(fault)
        self.dataset.report(fault)
