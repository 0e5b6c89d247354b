"""The kinds of value that a recipe holds."""

import json
import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vltrain.data.records.fields import COLUMNS, checked_column
from vltrain.errors import suggestion
from vltrain.training.evaluation.answer_metrics import ANSWER_METRICS, is_answer_metric
from vltrain.training.evaluation.coverage import JUDGE_METRIC
from vltrain.training.recipe.kinds import number_in
from vltrain.training.tasks import metrics_of_tasks


def _as_number(value: Any) -> Any:
    """PyYAML gives 1e3 as text, to a caller who reads a recipe with it."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return number if isinstance(value, str) and (number := number_in(value)) is not None else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("Input should name each class once")
    return names


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _as_name(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int) else value


def _known_metric(name: str) -> str:
    if name == JUDGE_METRIC or is_answer_metric(name):  # first, since asking the tasks imports them all
        return name
    known = [*ANSWER_METRICS, JUDGE_METRIC, *metrics_of_tasks()]
    if name not in known:
        raise ValueError(f"{suggestion(name, known)} Name a function of your own as file.py:function")
    return name


def _known_columns(columns: dict[str, str | list[str]]) -> dict[str, str | list[str]]:
    for ours, theirs in columns.items():
        if ours not in COLUMNS:
            cure = f"Did you mean {{{theirs}: {ours}}}?" if theirs in COLUMNS else suggestion(ours, COLUMNS)
            raise ValueError(f"'{ours}' is no field of a record. {cure} The file's column comes second")
        checked_column(ours, theirs)
    return columns


NUMBER = BeforeValidator(_as_number)
Count = Annotated[int, NUMBER, Field(ge=0)]
PositiveCount = Annotated[int, NUMBER, Field(gt=0)]
Amount = Annotated[float, NUMBER, Field(ge=0)]
PositiveAmount = Annotated[float, NUMBER, Field(gt=0)]
Beta = Annotated[float, NUMBER, Field(ge=0, lt=1)]
Place = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Component = Literal["vision", "connector", "language", "head"]
Metric = Annotated[str, AfterValidator(_known_metric)]
Name = Annotated[str, BeforeValidator(_as_name)]
Columns = Annotated[dict[str, Name | list[Name]], AfterValidator(_known_columns)]
Mode = Literal["frozen", "lora", "full"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, validate_assignment=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value
