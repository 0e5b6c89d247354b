"""YAML and command-line overrides, with the place that each key came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vltrain.errors import UserError

_MAX_DEPTH = 8


@dataclass
class Origins:
    file: str = "the recipe"
    places: dict[str, str] = field(default_factory=dict)

    def of(self, key: str) -> str:
        """For a key that was left out, the place of its section."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, self.file)


def read_recipe(path: Path, overrides: Sequence[str], is_text: Callable[[str], bool]) -> tuple[dict[str, Any], Origins]:
    """The values of keys for which `is_text` holds stay as typed, so that a folder named 007 doesn't become 7."""
    origins = Origins(str(path))
    try:
        content = path.read_bytes()  # PyYAML tells UTF-8 from UTF-16 by the byte-order mark
    except OSError as error:
        raise UserError(f"the recipe {path} can't be read ({error.strerror}). Correct its path.") from None
    values = _Parser(origins, is_text, lambda line: f"{path}:{line + 1}").parse(content, "")
    if not isinstance(values, dict):
        raise UserError(f"{path}:1: a recipe is a set of keys. Give it at least model, output and data.train.")
    for override in overrides:
        key, equals, text = override.partition("=")
        place = f"the argument '{override}'"
        if not equals or not key:
            raise UserError(f"{place} is not an override. Write it as key.path=value.")
        *sections, leaf = key.split(".")
        target = values
        for depth, name in enumerate(sections, 1):
            if target.get(name) is None:
                target[name] = {}
                origins.places[".".join(sections[:depth])] = place
            if not isinstance(target := target[name], dict):
                raise UserError(f"{place}: '{'.'.join(sections[:depth])}' holds a single value. Override all of it.")
        target[leaf] = _Parser(origins, is_text, lambda line, place=place: place).parse(text, key)  # type: ignore[misc]
        origins.places[key] = place
    return values, origins


@dataclass
class _Parser:
    origins: Origins
    is_text: Callable[[str], bool]
    place: Callable[[int], str]

    def parse(self, content: str | bytes, key: str) -> Any:
        try:
            loader = yaml.SafeLoader(content)
            node = loader.get_single_node()
            return None if node is None else self._value(loader, node, key, 0)
        except UserError:
            raise
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            cure = "Check its indentation, brackets and quotes." if mark else "Save it as UTF-8, with plain values."
            reason = problem or str(error).split("\n")[0]
            raise UserError(f"{self.place(mark.line if mark else 0)}: not valid YAML ({reason}). {cure}") from None

    def _value(self, loader: yaml.SafeLoader, node: yaml.Node, key: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise UserError(f"{self.place(node.start_mark.line)}: '{key}' is nested too deeply. Give it a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(loader, item, key, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            keep = (self.is_text(key) and not node.tag.endswith(":null")) or node.tag.endswith(":timestamp")
            return node.value if keep else loader.construct_object(node)
        values: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, place = str(name_node.value), self.place(name_node.start_mark.line)
            inner = f"{key}.{name}" if key else name
            if name in values:
                raise UserError(f"{place}: '{inner}' is set twice, first at {self.origins.of(inner)}. Keep one.")
            self.origins.places[inner] = place
            values[name] = self._value(loader, value_node, inner, depth + 1)
        return values
