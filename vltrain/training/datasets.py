"""The records that a recipe trains and validates on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Self

from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.remembered import source_settings
from vltrain.inputs.run_settings import RunSettings
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sources import files_of


@dataclass(frozen=True)
class RunFiles:
    """For each source."""

    parts: list[list[DataFile]]
    held_out: list[list[DataFile]]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(files_of(recipe, "train"), files_of(recipe, "validation"))

    @property
    def train(self) -> list[DataFile]:
        return list(chain(*self.parts))

    @property
    def validation(self) -> list[DataFile]:
        return list(chain(*self.held_out))


def open_datasets(
    recipe: Recipe,
    files: RunFiles,
    reader: ItemReader,
    scope: Scope = Scope(),  # noqa: B008 (frozen)
    on_fault: Callable[[str], None] | None = None,
    defers_faults: bool = False,
) -> tuple[Dataset, Dataset | None]:
    """For training and for validation. The arguments are those of `prepare`."""
    given = [source.weight for source in recipe.data.sources("train")]
    is_mixture = any(given) and scope.only is None
    weights = [(len(own), weight or 1.0) for own, weight in zip(files.parts, given, strict=True)] if is_mixture else []
    skips = recipe.data.on_error == "skip" or bool(on_fault)
    train = Dataset(files.train, reader, skips, scope, on_fault, weights, defers_faults)
    if not files.validation:
        return train, None
    # Validation images are decoded now: damage found at the last evaluation would cost the whole run.
    sample = Scope(recipe.eval.max_records, decode=True)
    return train, Dataset(files.validation, reader, skips, sample, on_fault, defers_faults=defers_faults)


def run_settings(recipe: Recipe, files: RunFiles, train: Dataset) -> RunSettings:
    """What the export remembers of them."""
    pipeline = train.pipeline
    return RunSettings(
        reasoning_parser=pipeline.run_settings.reasoning_parser,
        system=recipe.data.system,
        boxes=recipe.data.boxes,
        sources=source_settings([*files.parts, *files.held_out]),
        max_image_tokens=recipe.media.max_image_tokens or pipeline.run_settings.max_image_tokens,
        bit_depth=pipeline.processor.settings.bit_depth,
        longest_answer=max(train.targets) if recipe.task_class.generates else 0,
    )
