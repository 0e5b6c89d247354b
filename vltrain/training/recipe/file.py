"""YAML and command-line overrides, with the place that each key came from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vltrain.errors import UserError
from vltrain.training.recipe.kinds import Kind, number_in

_MAX_DEPTH, _MAX_VALUES = 8, 100_000  # aliases can make a short file endless
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")}
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_SENTENCES = (".question", ".system")

Overrides = Mapping[str, Any] | Sequence[str]
_Entry = tuple[yaml.Node, yaml.Node]


@dataclass
class Origins:
    file: str = "the recipe"
    places: dict[str, str] = field(default_factory=dict)

    def of(self, key: str) -> str:
        """For a key that was left out, the place of its section."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, self.file)


def read_recipe(path: Path, recipe: Kind) -> tuple[dict[str, Any], Origins]:
    """A value is read as what its key holds, so that a folder named 007 doesn't become 7."""
    origins = Origins(str(path))
    try:
        content = path.read_bytes()  # PyYAML tells UTF-8 from UTF-16 by the byte-order mark
    except OSError as error:
        raise UserError(f"the recipe {path} can't be read ({error.strerror}). Correct its path.") from None
    values = _Parser(origins, lambda line: f"{path}:{line + 1}").parse(content, "", recipe)
    if not isinstance(values, dict):
        raise UserError(f"{path}:1: a recipe is a set of keys. Give it at least model, output and data.train.")
    return values, origins


def override(values: dict[str, Any], origins: Origins, overrides: Overrides, recipe: Kind) -> None:
    if isinstance(overrides, Mapping):
        for key, value in _flattened(overrides, recipe):
            _put(values, origins, key, deepcopy(value), f"the override {key}", recipe)
        return
    for each in overrides if isinstance(overrides, Iterable) and not isinstance(overrides, str) else [overrides]:
        if not isinstance(each, str):
            raise UserError(
                f"the overrides hold a {type(each).__name__}. Give a mapping such as {{'train.lr': 1e-4}}, or a list "
                "such as ['train.lr=1e-4']. Records are given as data=."
            )
        key, equals, text = each.partition("=")
        place = f"the argument '{each}'"
        if not equals or not key:
            raise UserError(f"{place} is not an override. Write it as key.path=value.")
        kind = recipe.follow(key)[1]
        # The shell has taken the quotes that would have kept YAML from reading a colon, a # or a * in a text.
        if kind.is_text and not (text := text.strip()).startswith(tuple("'\"" if kind.is_single else "'\"[{")):
            value = None if text in _NULLS else text
        else:
            value = _Parser(origins, lambda line, place=place: place).parse(text, key, kind)  # type: ignore[misc]
        _put(values, origins, key, value, place, recipe)


def _flattened(given: Mapping[str, Any], section: Kind, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """So that `{"train": {"lr": 0.1}}` leaves the section's other keys as they are."""
    for name, value in given.items():
        inner = section.follow(str(name))[1]
        if isinstance(value, Mapping) and inner.fields and len(inner.types) == 1:
            yield from _flattened(value, inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _put(values: dict[str, Any], origins: Origins, key: str, value: Any, place: str, recipe: Kind) -> None:
    *sections, leaf = recipe.follow(key)[0]
    for depth, name in enumerate(sections, 1):
        if values.get(name) is None:
            values[name] = {}
            origins.places[".".join(sections[:depth])] = place
        if not isinstance(values := values[name], dict):
            raise UserError(f"{place}: '{'.'.join(sections[:depth])}' holds a single value. Override all of it.")
    values[leaf], origins.places[key] = value, place


class _Loader(yaml.SafeLoader):
    """Notes the nodes that have an anchor, and those that an alias stands for."""

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        self.anchored: set[yaml.Node] = set()
        self.aliased: set[yaml.Node] = set()
        text = content.decode(self.encoding or "utf-8") if isinstance(content, bytes) else content
        self.lines = text.removeprefix("\ufeff").splitlines()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, node = self.peek_event(), super().compose_node(parent, index)
        if node and event.anchor:
            (self.aliased if isinstance(event, yaml.AliasEvent) else self.anchored).add(node)
        return node

    def holds_only_anchors(self, name: str, node: yaml.Node) -> bool:
        """Unless its name says so, one of them must be used, or else it may be a misspelt key."""
        inner = [each[1] if isinstance(each, tuple) else each for each in node.value if not isinstance(each, str)]
        held = [node, *inner] if node in self.anchored else inner if self.anchored.issuperset(inner) else []
        return name.startswith("x-") or any(name.startswith((".", "_")) or each in self.aliased for each in held)


class _Parser:
    def __init__(self, origins: Origins, place: Callable[[int], str]) -> None:
        self._origins, self._place, self._count = origins, place, 0

    def parse(self, content: str | bytes, key: str, kind: Kind) -> Any:
        try:
            self._loader = _Loader(content)
            node = self._loader.get_single_node()
            return None if node is None else self._value(node, key, kind, 0)
        except UserError:
            raise
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            cure = "Check its indentation, brackets and quotes." if mark else "Save it as UTF-8, with plain values."
            reason = problem or str(error).split("\n")[0]
            raise UserError(f"{self._place(mark.line if mark else 0)}: not valid YAML ({reason}). {cure}") from None

    def _at(self, node: yaml.Node) -> str:
        return self._place(node.start_mark.line)

    def _visit(self, node: yaml.Node, key: str, depth: int) -> None:
        self._count += 1
        if depth > _MAX_DEPTH or self._count > _MAX_VALUES:
            raise UserError(f"{self._at(node)}: '{key}' is nested too deeply, or too large. Give it a plain value.")
        if node.tag not in _PLAIN_TAGS:
            raise UserError(
                f"{self._at(node)}: '{key}' has the tag {node.tag}. Write its value, in quotes if it is text."
            )

    def _value(self, node: yaml.Node, key: str, kind: Kind, depth: int, is_item: bool = False) -> Any:
        self._visit(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, key, kind, depth + 1, is_item=True) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, key, kind, is_item)
        values: dict[str, Any] = {}
        for entries in reversed(list(self._merged(node, key, depth, set()))):
            values = _laid_over(values, self._mapping(entries, key, kind, depth))
        return values

    def _scalar(self, node: yaml.ScalarNode, key: str, kind: Kind, is_item: bool) -> Any:
        text: str = node.value
        is_name = kind.is_text and is_item and text  # a class may be called None
        if not node.style and text in _NULLS and not is_name:
            return {} if kind.fields and len(kind.types) == 1 else None  # dotted keys may fill an empty section
        if kind.is_text:
            if not node.style and key.endswith(_SENTENCES):
                self._refuse_cut_sentence(node, key)
            return text
        if (number := number_in(text)) is not None:
            return number
        is_time = ":" in text or node.tag.endswith(":timestamp")  # YAML would read 1:30 as 90
        return text if is_time else self._loader.construct_object(node)

    def _refuse_cut_sentence(self, node: yaml.ScalarNode, key: str) -> None:
        rest = "".join(self._loader.lines[node.end_mark.line :][:1])[node.end_mark.column :].rstrip()
        if re.fullmatch(r" #(\S.*|.*\?)", rest) and not node.value.endswith(tuple(".?!。？！")):  # noqa: RUF001
            raise UserError(
                f"{self._at(node)}: YAML takes '{rest.strip()}' for a comment, and not for a part of '{key}'. Put the "
                "text in quotes."
            )

    def _merged(self, node: yaml.Node, key: str, depth: int, taken: set[str]) -> Iterator[list[_Entry]]:
        """A mapping's own entries, and then those that each of its merges adds."""
        self._visit(node, key, depth)
        if not isinstance(node, yaml.MappingNode):
            raise UserError(f"{self._at(node)}: << merges keys, and this is a single value. Use it as `key: *name`.")
        merges = [value for name, value in node.value if name.tag == f"{_TAG}merge"]
        own = [(name, value) for name, value in node.value if name.tag != f"{_TAG}merge"]
        if odd := next((name for name, _ in own if not isinstance(name, yaml.ScalarNode)), None):
            raise UserError(f"{self._at(odd)}: a key must be a name. Put text with brackets or braces in quotes.")
        yield [(name, value) for name, value in own if name.value not in taken]
        taken.update(name.value for name, _ in own)
        for merge in reversed(merges):  # as in PyYAML, the last << wins, and the first of a list
            for source in merge.value if isinstance(merge, yaml.SequenceNode) else [merge]:
                yield from self._merged(source, key, depth + 1, taken)

    def _mapping(self, entries: list[_Entry], key: str, kind: Kind, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        places, written = self._origins.places, dict[str, str]()
        for name_node, value_node in entries:
            name, place = name_node.value, self._at(name_node)
            names, inner = kind.follow(name)
            if not key and names[0] not in kind.fields and self._loader.holds_only_anchors(name, value_node):
                continue
            keys = [_joined(key, *names[:length]) for length in range(1, len(names) + 1)]
            if name in written:
                raise UserError(f"{place}: '{keys[-1]}' is set twice, first at {written[name]}. Keep one.")
            written[name] = place
            before = Origins(place, dict(places) if names[0] in values else {})
            places.update(dict.fromkeys(keys, place))
            value = self._value(value_node, keys[-1], inner, depth + 1)
            for outer in reversed(names):
                value = {outer: value}
            if clash := _clash(values, value, key):
                raise UserError(
                    f"{self._origins.of(clash)}: '{clash}' is set twice, first at {before.of(clash)}. Keep one."
                )
            values |= _laid_over({names[0]: values.get(names[0])}, value)
        return values


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _clash(old: Any, new: Any, key: str) -> str | None:
    """The first key to which the two give different values."""
    if isinstance(old, dict) and isinstance(new, dict):
        return next(
            filter(None, (_clash(old[name], new[name], _joined(key, name)) for name in new if name in old)), None
        )
    return None if old == new else key


def _laid_over(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _laid_over(old.get(name), value) for name, value in new.items()}
    return new
