"""The flags that say how records are read."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from vltrain.data.records.reading import Reading


Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        help="Names a column, as in question=ask, or those of a JSON answer, as in answer=company,total. It may be "
        "repeated. Default: as trained.",
    ),
]
Question = Annotated[
    str | None,
    typer.Option(help="Asked in the records of a table or image folder that have none. Default: as trained."),
]
System = Annotated[
    str | None, typer.Option(help="The system prompt, where there is none. Default: as trained; '' gives none.")
]
MediaRoot = Annotated[
    str | None, typer.Option(help="The folder that the records' relative media paths start from. Default: as trained.")
]
Encoding = Annotated[str | None, typer.Option(help="Of data files that are not Unicode, such as cp1252.")]
BoxesInText = Annotated[
    Literal["pixels", "fractions", "thousandths", "as_written"] | None,
    typer.Option("--boxes", help="The unit of the boxes in the records' text. Default: as trained."),
]


def reading_of(flags: Mapping[str, Any]) -> "Reading":
    """From a command's arguments."""
    from vltrain.data.records.fields import given_columns
    from vltrain.data.records.reading import Reading, known_encoding

    named = given_columns(flags["columns"])
    encoding = flags["encoding"] and known_encoding(flags["encoding"])
    return Reading(
        tuple(named),
        (),
        flags["question"],
        flags["boxes"],
        flags["system"],
        encoding=encoding,
        media_root=flags["media_root"],
    )
