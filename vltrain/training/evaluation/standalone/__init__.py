"""`vltrain eval` and `vltrain.evaluate`: the trainer's evaluation, of a model that is not being trained."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from vltrain.data.formats.sources.in_memory import store_records
from vltrain.data.records.fields import checked_column, given_columns
from vltrain.data.records.reading import Reading, known_encoding
from vltrain.engine.offline.json_schema import is_pydantic, schema_of
from vltrain.engine.options import EngineOptions
from vltrain.errors import UserError, suggestion
from vltrain.inputs.boxes import BoxUnit
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.standalone.measuring import Request, evaluate_model
from vltrain.training.run.folder import Run


def evaluate(
    model: Run | str | Path,
    data: Any = None,
    *,
    metrics: str | Sequence[str] | None = None,
    split_by: str | None = None,
    max_records: int | None = None,
    max_new_tokens: int | str | None = None,
    json_schema: str | Path | Mapping[str, Any] | type | None = None,
    reward_model: str | Path | None = None,
    task: str | None = None,
    output: str | Path | None = None,
    report: str | Path | None = None,
    split: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
    question: str | None = None,
    system: str | None = None,
    boxes: str | None = None,
    media_root: str | Path | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    base_model: str | Path | None = None,
    dtype: str = "auto",
    quantization: str | None = None,
    kernels: str = "auto",
    max_image_tokens: int | None = None,
    chat_template: str | Path | None = None,
) -> dict[str, Any]:
    """The metrics of a run, a checkpoint, an adapter or a model, under their names in metrics.jsonl.

    `data` is a path, a list of records or a `datasets.Dataset`, and by default the run's own validation records. The
    keywords are the flags of `vltrain eval`, and `json_schema` may also be a mapping or a pydantic class.
    """
    options = EngineOptions.of({name: value for name, value in locals().items() if name in EngineOptions.model_fields})
    named = given_columns(columns)
    if boxes not in (None, *(units := get_args(BoxUnit))):
        raise UserError(f"boxes is '{boxes}'. {suggestion(str(boxes), units)}")
    reading = Reading(
        tuple(starmap(checked_column, named)),
        question=question,
        boxes=boxes,
        system=system,
        encoding=encoding and known_encoding(encoding),
        media_root=_text(media_root),
    )
    with TemporaryDirectory(prefix="vltrain-") as scratch:
        if not isinstance(data, str | os.PathLike | None):
            data = store_records(data, Path(scratch), "validation")
        if not isinstance(json_schema, str | Path | None):
            content = schema_of(json_schema) if is_pydantic(json_schema) else json_schema
            (json_schema := Path(scratch, "json_schema")).write_text(json.dumps(content))
        settings = {
            "metrics": None if metrics is None else _names([metrics] if isinstance(metrics, str) else metrics),
            "split_by": split_by,
            "max_records": max_records,
            "max_new_tokens": max_new_tokens,
            "json_schema": _text(json_schema),
            "reward_model": _text(reward_model),
        }
        output, report = (typed_path(path) if path else None for path in (output, report))
        request = Request(_text(data), split, reading, settings, task, output, report)
        return evaluate_model(os.fspath(model), request, options)


def _names(lists: Sequence[str]) -> list[str]:
    if not all(isinstance(each, str) for each in lists):
        raise UserError("metrics takes names. Put a function of your own in a file, and name it as file.py:function.")
    return [name.strip() for each in lists for name in each.split(",") if name.strip()]


def _text(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.fspath(path)
