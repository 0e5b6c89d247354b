"""The report as one file, which needs no network and in which only its own script can run."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from vltrain.data.dataset import Dataset
from vltrain.errors import UserError
from vltrain.models.heads import ScoreConfig
from vltrain.platform.paths import cause_and_cure, write_whole
from vltrain.training.callbacks import numbers
from vltrain.training.evaluation.coverage import COUNTS
from vltrain.training.evaluation.evaluator import Evaluation
from vltrain.training.evaluation.metrics.rows import without_fields
from vltrain.training.report.cards import cards, shared_system
from vltrain.training.report.marking import Marking, reported_names
from vltrain.training.report.rows import Row, shortened, with_class_names
from vltrain.training.report.thumbnails import SHOWN_MEDIA, Thumbnails

if TYPE_CHECKING:
    from vltrain.training.report.charts import Chart

_SHOWN_CLASSES = 40


class Column(NamedTuple):
    """An evaluation that the page shows."""

    title: str
    metrics: Row  # by their names without eval/
    rows: Sequence[Row]


class Status(NamedTuple):
    kind: str  # running, finished, stopped or failed
    text: str


@dataclass(frozen=True)
class Page:
    name: str
    kind: str
    summary: str
    columns: Sequence[Column]  # the last is the one that counts
    head: ScoreConfig | None
    status: Status | None = None
    charts: Sequence["Chart"] = field(default_factory=list)
    recipe: str = ""

    def render(self, thumbnails: Thumbnails) -> str:
        answered = {each.title: with_class_names(each.rows) for each in self.columns if each.rows}
        marking = Marking([row for rows in answered.values() for row in rows])
        return _template().render(
            page=self,
            results=_results(self.columns, answered, marking),
            confusion=_confusion(self.head, self.columns[-1].metrics) if self.columns else None,
            records=_records(answered, marking, thumbnails) if answered else None,
            shown_media=SHOWN_MEDIA,
        )


def write_evaluation_report(path: Path, model: str, evaluation: Evaluation, data: Dataset) -> None:
    """Of a model that is not being trained."""
    summary = f"On {', '.join(str(file.path) for file in data.files[:3])}{' and more' * (len(data.files) > 3)}."
    column, head = Column("this model", evaluation.metrics, evaluation.rows), data.pipeline.folder.config.decoder.score
    content = Page(model, "evaluation", summary, [column], head).render(Thumbnails(data))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise UserError(f"{path} can't be written {cause_and_cure(error)}, or name another --report.") from None


@cache
def _template() -> jinja2.Template:
    page, style, script = (
        files(__package__).joinpath(f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.from_string(page, {"style": style, "script": script, "script_digest": digest})


def _results(
    columns: Sequence[Column], answered: Mapping[str, Sequence[Row]], marking: Marking
) -> list[tuple[str, list[str], str]]:
    """Each line's name, its value in each column, and how many records it finds wrong in the last."""
    if not columns:
        return []
    lines, last = [], columns[-1]
    for name in (name for name, value in last.metrics.items() if name not in COUNTS and not isinstance(value, list)):
        values = [numbers(each.metrics).get(name) for each in columns]
        # Where a group of eval.split_by and a JSON field share a name, the field's has this ending.
        own = "" if f"{name} (field)" in last.metrics else name.removesuffix(" (field)")
        wrong, marked = marking.count(answered.get(last.title, ()), [own]) if own in marking.targets else (0, 0)
        cells = ["no value" if value is None else f"{value:.4f}" for value in values]
        lines.append((name, cells, f"{wrong} of {marked}" if marked else ""))
    counts = [marking.count(answered.get(each.title, ())) for each in columns]
    if counts[-1][1]:
        lines.append(("wrong records", [f"{wrong} of {marked}" if marked else "" for wrong, marked in counts], ""))
    phrases = {
        "records": ("records measured", "{records} of {records_total}"),
        "cut_answers": ("answers cut at the length limit", "{cut_answers}"),
        "failed_answers": ("answers lost to an error", "{failed_answers}"),
    }
    for key, (name, form) in phrases.items():
        if key in last.metrics:
            lines.append((name, [form.format_map(each.metrics) if key in each.metrics else "" for each in columns], ""))
    return lines


def _records(answered: Mapping[str, Sequence[Row]], marking: Marking, thumbnails: Thumbnails) -> dict[str, Any]:
    rows, shown = list(answered.values())[-1], cards(answered, marking, thumbnails)
    wrong, marked = marking.count(rows)
    return {
        "cards": shown,
        "titles": list(answered),
        "total": len(rows),
        "wrong": wrong,
        "marked": marked,
        "wrong_shown": sum(card["attempts"][-1].is_right is False for card in shown),
        "targets": without_fields(marking.targets),
        "metrics": {name: marking.sign(name) for name in reported_names(rows)},
        "system": shortened(shared_system(rows)),
        "has_differences": any(attempt.differences for card in shown for attempt in card["attempts"]),
    }


def _confusion(head: ScoreConfig | None, metrics: Row) -> dict[str, Any] | None:
    if not head or not (matrix := metrics.get("confusion_matrix")):
        return None
    if head.problem == "multi_label":
        rows = [(name, [*own[0], *own[1]]) for name, own in zip(head.labels, matrix, strict=True)]
        return {"columns": ["rightly absent", "wrongly found", "missed", "found"], "rows": rows, "classes": len(rows)}
    kept = sorted(sorted(range(len(matrix)), key=lambda index: -sum(matrix[index]))[:_SHOWN_CLASSES])
    rows = [(head.labels[true], [matrix[true][found] for found in kept]) for true in kept]
    return {"columns": [name for name, _ in rows], "rows": rows, "classes": len(matrix)}
