"""A line of an answer or score file, as a reader sees it. No torch, so that `vltrain compare` starts fast."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Place = tuple[str, int, int]

SYSTEM_ROLES = ("system", "developer")
_LONGEST_TEXT = 4000
_FLAGS_SHARE = 0.7  # as when the labels were read


def place_of(row: Row) -> Place:
    """Rows are matched by this, since a record may be skipped in one evaluation and not in the next."""
    return row["file"], row["line"], row.get("record", 0)


def where_of(row: Row) -> str:
    file, line, entry = place_of(row)
    return f"{file}:{line}{f' (record {entry})' if entry else ''}"


def has_failed(row: Row) -> bool:
    return row.get("finish_reason") == "error"


def is_generated(row: Row) -> bool:
    """Whether its `answer` is the model's own. One that was scored is the record's."""
    return "answer" in row and "logits" not in row


def system_of(row: Row) -> str:
    return "\n".join(turn["content"] for turn in row["prompt"] if turn["role"] in SYSTEM_ROLES)


def turns_of(row: Row) -> tuple[list[Row], list[Row]]:
    """What comes before the question, and the turns from the question on."""
    turns = row["prompt"]
    start = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=len(turns) - 1)
    return turns[:start], turns[start:]


def shortened(text: str, limit: int = _LONGEST_TEXT) -> str:
    """Both ends stay, since a question often follows a long document."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"


def transcript(turns: Sequence[Row]) -> str:
    is_bare = [turn["role"] for turn in turns] == ["user"]
    return "\n".join(turn["content"] if is_bare else f"{turn['role']}: {turn['content']}" for turn in turns)


def reference_of(row: Row) -> str:
    reference = row.get("reference_labels", row.get("reference"))
    if isinstance(reference, list):
        return ", ".join(map(str, reference)) or "(none)"
    if reference is None and "chosen" in row:
        return f"Chosen: {row['chosen']['answer']}\nRejected: {row['rejected']['answer']}"
    return "" if reference is None else str(reference)


def answer_of(row: Row) -> str:
    """What the model wrote, or how it scored."""
    if "labels" in row and (row.get("probs") or "reference_labels" in row):
        return ", ".join(row["labels"]) or "(none)"
    if "logits" in row:
        return ", ".join(f"{logit:.3f}" for logit in row["logits"])
    if "chosen" in row and "answer" not in row:
        return f"{row['chosen']['score']:.3f} for the chosen, {row['rejected']['score']:.3f} for the rejected"
    return row.get("answer") or ""


def with_class_names(rows: Sequence[Row]) -> list[Row]:
    """A classifier's rows with `reference_labels`, where they have only the label as the record wrote it.

    That may be a class's number, or a flag for each class. A class's name is known once the model has said it.
    """
    bare = [row for row in rows if row.get("probs") and "reference" in row and "reference_labels" not in row]
    names = {row["logits"].index(max(row["logits"])): row["label"] for row in bare}
    for row in (row for row in bare if isinstance(row["reference"], list)):
        names |= dict(zip((place for place, x in enumerate(row["logits"]) if x > 0), row["labels"], strict=False))
    are_numerals = all(name.removeprefix("-").isdecimal() for name in names.values())

    def is_flags(row: Row) -> bool:
        given = row["reference"]
        return isinstance(given, list) and len(given) == len(row["logits"]) and all(item in (0, 1) for item in given)

    def name(item: Any) -> str:
        if type(item) is int and not are_numerals and str(item) not in names.values():
            return str(names.get(item, f"class {item}"))
        return item if isinstance(item, str) else json.dumps(item)

    are_flags = sum(map(is_flags, bare)) > _FLAGS_SHARE * len(bare)

    def named(row: Row) -> Row:
        if are_flags and is_flags(row):
            labels = [names.get(place) or name(place) for place, flag in enumerate(row["reference"]) if flag]
        else:
            labels = list(map(name, row["reference"] if isinstance(row["reference"], list) else [row["reference"]]))
        return {**row, "reference_labels": labels}

    replaced = {id(row): named(row) for row in bare}
    return [replaced.get(id(row), row) for row in rows]
