"""The files that a recipe's sources name."""

from itertools import starmap

from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources import find_files
from vltrain.data.records.fields import checked_column
from vltrain.data.records.reading import Reading
from vltrain.errors import UserError, located
from vltrain.inputs.run_settings import RunSettings
from vltrain.training.recipe.schema import Recipe


def files_of(recipe: Recipe, key: str, omits_options: bool = False) -> list[list[DataFile]]:
    """For each of the key's sources."""
    data, found, run = recipe.data, [], RunSettings(omits_options=True) if omits_options else None
    with located(recipe.where(f"data.{key}")):
        for source in data.sources(key):
            if source.weight and key == "validation":
                raise UserError("validation records are each evaluated once. Remove the weight.")
            columns = tuple(
                starmap(checked_column, (data.columns if source.columns is None else source.columns).items())
            )
            question, encoding = source.question or data.question, source.encoding or data.encoding
            root = source.media_root or data.media_root
            reading = Reading(columns, (), question, data.boxes, data.system, encoding=encoding, media_root=root)
            found.append(find_files(source.path, key, reading, source.split, source.config, run, source.revision))
    return found


def data_files(recipe: Recipe, key: str, omits_options: bool = False) -> list[DataFile]:
    return [file for own in files_of(recipe, key, omits_options) for file in own]
