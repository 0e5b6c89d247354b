"""Writes the table of keys in recipes.md from the recipe's schema: `make docs`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

from vltrain.training.recipe.schema import Recipe, section_in
from vltrain.training.recipe.values import Section

PAGE = Path(__file__).with_name("recipes.md")


def _rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        key, inner = prefix + name, section_in(field.annotation)
        if field.description:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            others = " or ".join(
                f"`{choice}`"
                for choice in choices
                if choice != field.default and f"`{choice}`" not in field.description
            )
            value = (
                "" if field.is_required() else yaml.safe_dump([field.default], default_flow_style=True).strip()[1:-1]
            )
            default = "required" if field.is_required() else "" if field.default in (None, {}) else f"`{value}`"
            meaning = " ".join(field.description.split())
            if others:
                meaning += f" It may also be {others}."
            yield f"| `{key}` | {default} | {meaning} |"
        elif not inner:
            raise ValueError(f"{key} has no docstring")
        if inner and key != "data.validation":  # its keys are those of data.train
            yield from _rows(inner, f"{key}.")


def current_page() -> str:
    table = "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *_rows(Recipe)])
    return re.sub(
        r"(?s)(?<=<!-- keys -->\n).*(?=<!-- end of keys -->)", lambda _: f"\n{table}\n\n", PAGE.read_text("utf-8")
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
