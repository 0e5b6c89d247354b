"""TensorBoard, and Weights & Biases. Each is imported only when a recipe asks for it."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from vltrain.training.callbacks import Ending, numbers
from vltrain.training.monitors.base import Watched
from vltrain.training.report.cards import without_thought
from vltrain.training.report.marking import Marking, reported_names, scores_of
from vltrain.training.report.rows import Row, answer_of, place_of, reference_of, transcript, where_of
from vltrain.training.report.thumbnails import SHOWN_RECORDS, Thumbnails


class TensorBoard:
    def __init__(self, watched: Watched) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # It hides what an interrupted run logged after its checkpoint.
        first = watched.resumed_at and watched.resumed_at + 1
        (folder := watched.folder / "tensorboard").mkdir(0o700, exist_ok=True)
        self._writer = SummaryWriter(str(folder), purge_step=first, flush_secs=20)

    def metrics(self, metrics: Row) -> None:
        for name, value in numbers(metrics).items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])

    def answers(self, step: int, rows: Sequence[Row]) -> None:
        """Left out: it would show users' text as Markdown."""

    def close(self, ending: Ending) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, watched: Watched) -> None:
        import wandb

        assert watched.recipe.log.wandb
        self._wandb: Any = wandb
        thumbnails = Thumbnails(watched.validation)
        self._images = lru_cache(2 * SHOWN_RECORDS)(
            lambda place, count: list(map(wandb.Image, thumbnails.images(place, count)))
        )
        folder, given = watched.folder.resolve(), watched.recipe.log.wandb.model_dump(exclude_none=True)
        (folder / "wandb").mkdir(0o700, exist_ok=True)
        self._sends_answers = given.pop("answers")
        # The same on resume. A branch has the start time of the run that it comes from, and may have its name too.
        is_branch = bool(watched.recipe.train.resume_from)
        identity = (str(folder) if is_branch else folder.name, watched.origin.started)
        self._run = wandb.init(
            **{"name": folder.name, **given},
            id=hashlib.sha256(ascii(identity).encode()).hexdigest()[:16],
            resume="allow",
            reinit="create_new",
            dir=folder,
            config=watched.origin.recipe,
            settings=wandb.Settings(console="off", login_timeout=30),
        )
        # Its own step may never fall, and ours does on resume.
        self._run.define_metric("*", step_metric="step")

    def metrics(self, metrics: Row) -> None:
        self._run.log(numbers(metrics))

    def answers(self, step: int, rows: Sequence[Row]) -> None:
        if not self._sends_answers or all("loss" in row and "answer" not in row for row in rows):  # only their losses
            return
        marking = Marking(rows)
        names = reported_names(rows)
        worst = set(map(id, sorted(rows, key=marking.merit)[:SHOWN_RECORDS]))
        shown = [
            [
                *(step, self._images(place_of(row), len(row["media"])), transcript(row["prompt"])),
                *(without_thought(reference_of(row)), without_thought(answer_of(row))),
                *(where_of({**row, "file": Path(row["file"]).name}), marking.is_right(row)),
                *map(scores_of(row).get, names),
            ]
            for row in rows
            if id(row) in worst
        ]
        columns = ["step", "images", "prompt", "reference", "answer", "record", "right"]
        table = self._wandb.Table([*columns, *(f"eval/{name}" for name in names)], shown, allow_mixed_types=True)
        self._run.log({"step": step, "answers": table})

    def close(self, ending: Ending) -> None:
        self._run.finish()
