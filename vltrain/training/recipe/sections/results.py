"""What a run measures, exports and logs."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vltrain.training.recipe.values import (
    Dtype,
    Metric,
    Name,
    Place,
    PositiveCount,
    Section,
    as_list,
)


class Eval(Section):
    every: PositiveCount = 50
    """The number of steps between evaluations. The last step is always evaluated."""
    at_start: bool = False
    """Also evaluates before training, as step 0."""
    max_records: PositiveCount = 200
    """If there are more validation records than this, a fixed random sample of this size is evaluated."""
    max_new_tokens: PositiveCount | Literal["auto"] = "auto"
    """The maximum length of a generated answer. `auto` [derives it from the reference
    answers](evaluation.md#long-answers)."""
    metrics: Annotated[list[Metric], BeforeValidator(as_list)] | None = None
    """The [metrics](metrics.md) for generated answers. The default for `sft` is `[exact_match]`, and `[]`
    computes only the loss, without generating. Reward models, classifiers and DPO always report [their own
    metrics](scoring.md#metrics)."""
    json_schema: Place | None = None
    """A file with a JSON schema that [the generated answers are held to](evaluation.md#a-json-schema)."""
    split_by: Name | None = None
    """The name of a column. Each metric is also reported for each value in that column."""
    reward_model: Place | None = None
    """A reward model (an export, a finished run or a checkpoint) that scores the answers as `eval/reward`."""
    best: Name | None = None
    """`loss` or the name of a metric. The [best checkpoint](checkpoints.md#the-best-step) by that measure is kept and
    exported."""
    patience: PositiveCount | None = None
    """[Stops early](continuing.md#stopping-early) after this many evaluations in a row that don't improve on the best
    by `eval.best`, or else by the loss."""


class Export(Section):
    checkpoint: Literal["auto", "last", "best"] = "auto"
    """The checkpoint to export. `auto` means `best` if `eval.best` is set, and otherwise `last`."""
    dtype: Dtype = "auto"
    """The dtype of the exported weights: `float32`, `bfloat16` or `float16`. `auto` is the training dtype."""
    base_model: Place | None = None
    """What the adapter names as its base model, for `AutoPeftModel` and other tools: a hub id or a path. By default a
    hub model is named and a local one is not, since the adapter is meant to be shared."""
    check: bool = True
    """Whether the export must pass its [self-check](exports.md#the-self-check)."""


class Wandb(Section):
    project: Name = "vltrain"
    """The [Weights & Biases](evaluation.md#loggers) project. Setting `log.wandb: true`, or any key under `log.wandb`,
    turns that logger on."""
    entity: Name | None = None
    """The team or user that owns the run."""
    name: Name | None = None
    """The run's name. The default is the name of the run folder."""
    group: Name | None = None
    """The group that the run belongs to."""
    tags: list[Name] | None = None
    """The run's tags."""
    mode: Literal["online", "offline"] | None = None
    """`online` or `offline`. The default follows `WANDB_MODE`."""
    answers: bool = True
    """Uploads a table of validation records with their images and answers. With `false`, only numbers and the recipe
    are uploaded."""


def _switched(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Log(Section):
    report: bool = True
    """Writes [`report.html`](report.md) in the run folder."""
    tensorboard: bool = False
    """Writes TensorBoard's event files to `tensorboard/` in the run folder."""
    wandb: Annotated[Wandb | None, BeforeValidator(_switched)] = None
