"""Whether a run can measure what its `eval` section asks for."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.dataset import Dataset
from vltrain.engine.offline.answer_file import question_and_reference
from vltrain.engine.offline.json_schema import read_schema
from vltrain.errors import UserError, located, suggestion
from vltrain.training.evaluation.answer_metrics import (
    ANSWER_METRICS,
    AnswerMetric,
    Context,
    is_answer_metric,
    is_field,
    metric_name,
    score_answer,
)
from vltrain.training.evaluation.comparison import read_reference
from vltrain.training.evaluation.coverage import COUNTS, JUDGE_METRIC
from vltrain.training.evaluation.judge import open_judge
from vltrain.training.evaluation.metrics.rows import aggregate, whole_of
from vltrain.training.recipe.checks import why_no_answers
from vltrain.training.recipe.schema import Recipe

logger = logging.getLogger(__name__)

MAX_GROUPS = 100


def check_metrics(recipe: Recipe, folder: ModelFolder) -> None:
    task, where = recipe.task_class, recipe.where("eval.metrics")
    own = task.metric_names(folder.config.decoder.score)
    measured = ["loss", *own, *map(metric_name, recipe.answer_metrics())]
    for spelling in (each for each in recipe.answer_metrics() if ":" in each):
        with located(where):
            if [*measured, *COUNTS].count(AnswerMetric(spelling).name) > 1:
                raise UserError(f"two metrics are named {metric_name(spelling)}. Rename the function.")
    if JUDGE_METRIC in measured and recipe.eval.reward_model:
        with located(recipe.where("eval.reward_model")):
            open_judge(recipe.eval.reward_model)
    if schema := recipe.eval.json_schema:
        with located(place := recipe.where("eval.json_schema")):
            read_schema(schema)
        if not recipe.answer_metrics():
            logger.warning("%s: the JSON schema has no effect, since no metric needs a generated answer.", place)
    for name in recipe.eval.metrics or ():
        if is_answer_metric(name) and not task.generates:
            logger.warning("%s: %s has no effect: %s.", where, name, why_no_answers(recipe))
        elif metric_name(name) not in measured:
            choices = [*own, *ANSWER_METRICS] if task.generates else own
            cure = f"Choose from: {', '.join(choices)}." if choices else "Remove it."
            if name == JUDGE_METRIC:
                cure = "Name one under eval.reward_model."
            raise UserError(f"{where}: this run can't measure {name}. {cure}")
    _check_best(recipe, [name for name in measured if name != "confusion_matrix"])


def _check_best(recipe: Recipe, numbers: list[str]) -> None:
    """`numbers` are the metrics by which steps can be ranked."""
    best = recipe.eval.best
    if recipe.export.checkpoint == "best" and not best:
        raise UserError(
            f"{recipe.where('export.checkpoint')}: export.checkpoint is best, but nothing says which step that is. Set "
            f"eval.best to one of: {', '.join(numbers)}."
        )
    may_have_parts = best and (is_field(best) or whole_of(best) in _custom_names(recipe))
    if best and not (recipe.data.validates and (whole_of(best) if may_have_parts else best) in numbers):
        raise UserError(
            f"{recipe.where('eval.best')}: {best} is never measured as one number. Give data.validation, and choose "
            f"from: {', '.join(numbers)}."
        )


def _custom_names(recipe: Recipe) -> list[str]:
    return [metric_name(each) for each in recipe.answer_metrics() if ":" in each]


def check_best_field(dataset: Dataset, recipe: Recipe, groups: Collection[str]) -> None:
    """The references tell which fields there will be, so a slip shows before training."""
    if not (best := recipe.eval.best) or not is_field(best) or whole_of(best) in _custom_names(recipe):
        return
    if best.partition("/")[2] in groups:
        raise UserError(
            f"{recipe.where('eval.best')}: {best} is the name for one value of eval.split_by. Remove eval.split_by, or "
            "choose another metric."
        )
    metrics, rows = [AnswerMetric(whole_of(best))], []
    for record in map(dataset.record, range(len(dataset))):
        text = question_and_reference(dataset.reader.as_written(record))[1] or ""
        reference = read_reference(text, dataset.pipeline.format.response).compared
        rows.append(score_answer(metrics, reference, [reference], Context()))
    if best not in (names := aggregate(rows)):
        raise UserError(f"{recipe.where('eval.best')}: the references give no {best}. {suggestion(best, names)}")


def require_best(recipe: Recipe, metrics: Mapping[str, Any]) -> None:
    """A custom metric's keys are known only once it has run."""
    if not (best := recipe.eval.best) or best in metrics or whole_of(best) not in _custom_names(recipe):
        return
    if own := [name for name, value in metrics.items() if whole_of(name) == whole_of(best) and value is not None]:
        raise UserError(
            f"{recipe.where('eval.best')}: the metric gives no {best}. Choose from: {', '.join(own)}. This step is "
            "saved, so the run goes on from it."
        )


def groups_of(dataset: Dataset, recipe: Recipe) -> dict[str, list[int]]:
    """The records by their value of `eval.split_by`."""
    if not (column := recipe.eval.split_by):
        return {}
    groups, where = defaultdict(list), recipe.where("eval.split_by")
    for index in range(len(dataset)):
        groups[(dataset.record(index).column(column) or "").strip()].append(index)
    if groups.keys() == {""}:
        cure = suggestion(column, dataset.record(0).given)
        raise UserError(f"{where}: no record to evaluate has a column '{column}'. {cure}")
    if len(groups) > MAX_GROUPS:
        raise UserError(
            f"{where}: '{column}' has {len(groups)} values, and the limit is {MAX_GROUPS}. Use another column."
        )
    return {value or "(none)": indices for value, indices in sorted(groups.items())}
