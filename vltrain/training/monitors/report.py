"""report.html: one file, made from the run folder's own results."""

import base64
import io
import time
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import jinja2
import yaml

from vltrain.platform.paths import write_whole
from vltrain.training.callbacks import Ending, numbers
from vltrain.training.evaluation.coverage import COUNTS
from vltrain.training.monitors.base import (
    SHOWN_RECORDS,
    Place,
    Row,
    Watched,
    answer_of,
    is_cut,
    place_of,
    prompt_of,
    reference_of,
)
from vltrain.training.run.folder import METRICS, json_lines

_SECONDS_BETWEEN_WRITES = 60
_SHOWN_CLASSES = 40


def _summary(evaluation: Row) -> dict[str, Any]:
    metrics = {name.removeprefix("eval/"): value for name, value in numbers(evaluation).items() if name != "step"}
    values = {name: f"{value:.4f}" for name, value in metrics.items() if name not in COUNTS}
    if "records" in metrics:
        values["records measured"] = f"{metrics['records']} of {metrics['records_total']}"
    if "cut_answers" in metrics:
        values["answers cut at the length limit"] = str(metrics["cut_answers"])
    if "failed_answers" in metrics:
        values["answers lost to an error"] = str(metrics["failed_answers"])
    return {"step": evaluation["step"], "values": values}


class Report:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._due = watched, time.monotonic() + _SECONDS_BETWEEN_WRITES
        self._pictures = cache(self._pictures_of)
        source = files(__package__).joinpath("report.html").read_text("utf-8")
        self._template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)

    def metrics(self, metrics: Row) -> None:
        if (began := time.monotonic()) > self._due:
            self._write()
            # A long run's report takes longer, and may cost it no more than a hundredth of a core.
            self._due = began + max(_SECONDS_BETWEEN_WRITES, 100 * (time.monotonic() - began))

    def answers(self, step: int, rows: Sequence[Row]) -> None:
        """They are read from their file."""

    def close(self, ending: Ending) -> None:
        self._write()

    def _write(self) -> None:
        from vltrain.training.monitors.charts import charts  # matplotlib takes a moment

        folder, origin = self._watched.folder, self._watched.origin
        rows = list(json_lines(folder / METRICS))
        evaluations = [row for row in rows if "eval/loss" in row]
        page = self._template.render(
            name=folder.resolve().name,
            origin=origin,
            step=rows[-1]["step"] if rows else 0,
            ends=[_summary(row) for row in evaluations[:-1][:1] + evaluations[-1:]],
            charts=list(charts(rows)),
            confusion=self._confusion(evaluations[-1]) if evaluations else None,
            gallery=self._gallery([row["step"] for row in evaluations]),
            recipe=yaml.safe_dump(origin.recipe, sort_keys=False, allow_unicode=True),
        )
        write_whole(folder / "report.html", page)

    def _confusion(self, evaluation: Row) -> dict[str, Any] | None:
        head, matrix = self._watched.origin.head, evaluation.get("eval/confusion_matrix")
        if not head or not matrix:
            return None
        if head.problem == "multi_label":
            columns = ["rightly absent", "wrongly found", "missed", "found"]
            return {
                "columns": columns,
                "rows": [(name, [*own[0], *own[1]]) for name, own in zip(head.labels, matrix, strict=True)],
            }
        kept = sorted(sorted(range(len(matrix)), key=lambda index: -sum(matrix[index]))[:_SHOWN_CLASSES])
        rows = [(head.labels[true], [matrix[true][found] for found in kept]) for true in kept]
        return {"columns": [name for name, _ in rows], "rows": rows}

    def _gallery(self, steps: Sequence[int]) -> list[dict[str, Any]]:
        paths = {step: self._watched.folder / "generations" / f"step-{step}.jsonl" for step in steps}
        by_step = {
            step: {place_of(row): row for row in islice(json_lines(path), SHOWN_RECORDS)}
            for step, path in paths.items()
            if path.is_file()
        }
        cards = []
        for place, last in list(by_step.values())[-1].items() if by_step else ():
            own = [(step, answer_of(row), is_cut(row)) for step, rows in by_step.items() if (row := rows.get(place))]
            answers = [([each[0] for each in alike], *said) for said, alike in groupby(own, lambda each: each[1:])]
            texts = {"prompt": prompt_of(last), "reference": reference_of(last), "answers": answers}
            cards.append(
                {"where": f"{Path(last['file']).name}:{last['line']}", "pictures": self._pictures(place), **texts}
            )
        return cards

    def _pictures_of(self, place: Place) -> list[str]:
        urls = []
        for image in self._watched.thumbnails(place):
            image.save(content := io.BytesIO(), "JPEG", quality=75)
            urls.append(f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}")
        return urls
