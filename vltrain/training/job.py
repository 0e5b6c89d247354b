"""A job from start to end: whether it begins, resumes or is done already, and its export."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.index import BadRecord, Scope
from vltrain.data.plan import Position
from vltrain.errors import UserError, located
from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import DTYPES, choose_dtype, describe, release_memory
from vltrain.platform.paths import typed_path
from vltrain.platform.terminal import activity
from vltrain.training.assembly import Assembly
from vltrain.training.callbacks import Callback
from vltrain.training.distributed.world import World, join_world, launched_ranks
from vltrain.training.export.exporter import Exporter
from vltrain.training.recipe.checks import check_ranks
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin
from vltrain.training.run.earlier import EarlierRun
from vltrain.training.run.folder import Finished, Run, RunFolder
from vltrain.training.run.identity import (
    Sources,
    model_settings,
    model_weights,
    refuse_changes,
    refuse_other_recipe,
    source_changes,
    template_sources,
)
from vltrain.training.run.record_list import continued_sources
from vltrain.training.run.requests import PATIENCE
from vltrain.training.run.retention import to_export
from vltrain.training.starting.branch import check_branch, refuse_own_output, start_of
from vltrain.training.starting.point import StartingPoint
from vltrain.training.starting.preparation import RunInputs, prepare
from vltrain.training.tuning.trainable_tokens import choose_trainable_tokens

logger = logging.getLogger(__name__)


@contextmanager
def open_job(recipe: Recipe, model: ModelFolder | None = None, only: Collection[str] | None = None) -> Iterator["Job"]:
    """`model` stands in for the recipe's, and `only` narrows its training records."""
    check_ranks(recipe, launched_ranks())
    refuse_own_output(recipe)
    with ExitStack() as stack:
        with activity("Joining the ranks"):
            world = stack.enter_context(join_world(recipe.parallel, typed_path(recipe.output)))
        yield Job(recipe, world, stack, model, only)


def _exported_by(recipe: Recipe) -> str | None:
    """The metric that chooses the checkpoint to export, unless it is the last."""
    return recipe.eval.best if recipe.exports_best else None


class Job:
    """Making one checks all that can be checked before weights are loaded, and changes no result."""

    def __init__(
        self, recipe: Recipe, world: World, stack: ExitStack, model: ModelFolder | None, only: Collection[str] | None
    ) -> None:
        self.stopped_by: str | None = None
        self.recipe, self.world, self.run = recipe, world, Run(typed_path(recipe.output))
        self.folder = stack.enter_context(closing(RunFolder(self.run.folder)))
        self.checkpoints = Checkpoints(self.run.folder / "checkpoints", world)
        with located(recipe.where("output")):
            finished = world.on_first(self.folder.open)
            self._check_shared()
            is_as_asked = bool(finished and world.on_first(lambda: self._is_as_asked(finished)))
            with activity("Checking the newest checkpoint"):
                self.resumed = None if is_as_asked else self.checkpoints.newest_whole()
        earlier = self.resumed.manifest.origin if self.resumed else None
        is_new = not (earlier or is_as_asked)
        self.start = StartingPoint.open(recipe, world, earlier or finished, is_new, model)
        recipe, adapter, parent = self.start.recipe, self.start.adapter, self.start.parent
        with located(recipe.where("output")):
            if finished:
                refuse_other_recipe(recipe, finished.recipe, "a finished run")
            if earlier:
                refuse_other_recipe(recipe, earlier.recipe, "checkpoints")
            begun = world.on_first(lambda: self._earlier_run(finished if is_as_asked else None))
            self.recipe = recipe = begun.continued(recipe) if begun else recipe

        with located(recipe.where("train.dtype")):
            self._dtype = world.on_first(lambda: choose_dtype(recipe.train.dtype, torch.bfloat16, world.device))
        with located(recipe.where("train.kernels")):
            self._kernels = world.together(
                lambda: choose_kernels(world.device, DTYPES[self._dtype.name], recipe.train.kernels)
            )
        before = parent.manifest.origin if parent else earlier  # of the weights that go on
        started = before.started if before else world.on_first(lambda: datetime.now().isoformat())
        folder = world.together(self.start.model)
        if adapter:
            with activity("Checking that the adapter is of this model"):
                world.on_first(lambda: adapter.check_base(folder))
        # These are read before the data's check, which may take hours.
        settings, template = world.on_first(lambda: (model_settings(folder), template_sources(recipe)))
        with activity("Checking the records"):
            self.inputs = world.together(lambda: self._prepare(folder, started, only, before, bool(begun)))
            stack.callback(self.inputs.close)
            self._trainable_tokens = before.trainable_tokens if before else []
            if is_new and not parent:
                choose = partial(choose_trainable_tokens, recipe, self.inputs.train, adapter=adapter)
                self._trainable_tokens = world.on_first(choose)
        for rank, fingerprint in enumerate(fingerprints := world.gather(self.inputs.fingerprint)):
            if fingerprint != fingerprints[0]:
                raise UserError(f"ranks 0 and {rank} read different records. Give every host the same data files.")
        data = continued_sources(self.inputs, begun, recipe, self.folder, world)
        with located(recipe.where("model")), activity("Fetching and checking the model's weights"):
            sources = {"model": model_weights(folder, world) | settings, "chat_template": template, **data}
            sources["adapter"] = self.start.adapter_sources
        if parent:
            start = start_of(parent, recipe, sources, len(self.inputs.train))
        else:
            start = Position(*(earlier.start if earlier else finished.facts.get("start", ()) if finished else ()))
        self.origin = self._origin(sources, started, start)
        if parent:
            check_branch(parent, recipe, self.origin)
        with located(recipe.where("output")):
            if earlier:
                self._compare_with_checkpoints(earlier)
            elif finished:
                self._compare_with_finished(finished)
        self.is_done = bool(is_as_asked and finished and finished.facts["steps"] == self.origin.steps)

    def _earlier_run(self, finished: Finished | None) -> EarlierRun | None:
        """None for a finished run that is trained again. That replaces its results, so no image may have changed."""
        if finished:
            return EarlierRun.of_finished(finished, self.run.folder)
        return EarlierRun.of_checkpoint(self.resumed.manifest, self.run.folder) if self.resumed else None

    def _is_as_asked(self, finished: Finished) -> bool:
        """Whether the export is there, of a run of this length, and of the checkpoint that this recipe would choose."""
        now, before = self.recipe, Recipe.model_validate(finished.recipe)
        is_as_long = (now.train.steps, now.train.epochs) == (before.train.steps, before.train.epochs)
        has_export = bool(finished.facts["finished"]) and self.run.export.exists()
        if finished.facts.get("stopped_by"):
            is_as_long &= (now.eval.patience, now.eval.best) == (before.eval.patience, before.eval.best)
        return has_export and is_as_long and _exported_by(now) == _exported_by(before)

    def _prepare(
        self, folder: ModelFolder, started: str, only: Collection[str] | None, earlier: Origin | None, goes_on: bool
    ) -> RunInputs:
        with self._noting_faults():
            files = earlier.export_files if earlier else None
            moment, scope = datetime.fromisoformat(started), Scope(only=only)
            return prepare(self.recipe, folder, moment, scope, earlier_files=files, defers_faults=goes_on)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            self.folder.note_faults([error.fault])
            raise

    def _check_shared(self) -> None:
        if self.world.size > 1:
            marker = self.world.on_first(self.folder.create_marker)
            sees_it = self.world.gather(marker.exists())
            self.world.on_first(marker.unlink)
            if not all(sees_it):
                raise UserError(
                    f"rank {sees_it.index(False)} doesn't see rank 0's {self.folder.path}, so their checkpoints would "
                    "not be whole. Put the output on a file system that all hosts share."
                )

    def _origin(self, sources: Sources, started: str, start: Position) -> Origin:
        recipe, inputs, folder = self.recipe, self.inputs, self.inputs.pipeline.folder
        return Origin(
            recipe=recipe.filled_in(),
            steps=recipe.total_steps(len(inputs.train), start),
            start=start,
            started=started,
            dtype=self._dtype.name,
            model_path=str(folder.path.resolve()),
            sources=sources,
            export_files=dict(inputs.export_files),
            head=folder.config.decoder.score,
            trainable_tokens=self._trainable_tokens,
            adapter_files=self.start.adapter.input_files(folder) if self.start.adapter else {},
        )

    def _compare_with_finished(self, finished: Finished) -> None:
        """Of a run that won't resume. If its export is gone, it is trained again, to the same result."""
        recipe, facts, before = self.recipe, finished.facts, Recipe.model_validate(finished.recipe)
        changes = source_changes(facts["sources"], self.origin.sources)
        refuse_changes(recipe, changes, "a finished run of this recipe on different data or another model")
        changes = []
        if facts["steps"] != self.origin.steps:
            changes.append(f"{facts['steps']} steps, not {self.origin.steps}")
        if _exported_by(before) != _exported_by(recipe):
            changes.append("eval.best or export.checkpoint now chooses another step")
        refuse_changes(recipe, changes, "a finished run with no checkpoint")

    def _compare_with_checkpoints(self, earlier: Origin) -> None:
        origin = self.origin
        refuse_changes(
            self.recipe,
            source_changes(earlier.sources, origin.sources),
            "checkpoints of different data or another model",
        )
        if earlier.head and origin.head and earlier.head.labels != origin.head.labels:
            change = f"the classes were {', '.join(earlier.head.labels[:20])}"
            refuse_changes(self.recipe, [change], "checkpoints of a classifier of other classes")
        if origin.steps < earlier.steps:
            change = f"it had {earlier.steps} steps, and train.steps or train.epochs now gives {origin.steps}"
            refuse_changes(self.recipe, [change], "a longer run")
        if origin.dtype != earlier.dtype:
            logger.warning("The run began in %s, and goes on in %s on this device.", earlier.dtype, origin.dtype)

    def fit(self, callbacks: Sequence[Callback] = (), deadline: float = math.inf) -> Checkpoint:
        """Gives the checkpoint of the last step that it ran. The `deadline` is by the monotonic clock."""
        logger.info("%s. Dtype: %s. Kernels: %s.", describe(self.world.device), self._dtype, self._kernels.summary())
        self.inputs.log_unused_fields()
        run = (self.recipe, self.origin, self.inputs, self.folder, self.checkpoints, self.resumed, self.world)
        parts = Assembly(*run, self.start, callbacks, deadline)
        try:
            with using(self._kernels), self._noting_faults(), parts.open_trainer() as trainer:
                last, self.stopped_by = trainer.run(), trainer.stopped_by
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{str(error).split('.')[0]}. Ask vltrain check for a layout that fits. The run then resumes from its "
                "newest checkpoint."
            ) from None
        del trainer
        release_memory()  # for the export, and for an engine that the caller may open next
        return last

    def export(self, last: Checkpoint) -> None:
        def write() -> None:
            chosen = to_export(self.checkpoints, last, self.recipe)
            # The base model may have moved since that step.
            origin = self.origin.model_copy(update={"dtype": chosen.manifest.origin.dtype})
            exporter = Exporter(replace(chosen, manifest=chosen.manifest.model_copy(update={"origin": origin})))
            if exporter.has_adapter:
                exporter.write_adapter(self.run.folder / "adapter")
            exporter.write_export(
                self.run.export, self.world.device, check=self.recipe.export.check, kernels=self.recipe.train.kernels
            )
            release_memory()
            # What a callback has stopped goes on when it is started again.
            stop = {"stopped_by": self.stopped_by} if self.stopped_by else {}
            self.folder.mark(finished=self.stopped_by in (None, PATIENCE), exported_step=chosen.step, **stop)

        with activity("Writing and checking the export"):
            self.world.on_first(write)
