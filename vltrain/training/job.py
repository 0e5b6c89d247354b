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
from vltrain.errors import UserError, located
from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import DTYPES, choose_dtype, describe, release_memory
from vltrain.platform.paths import typed_path
from vltrain.platform.terminal import activity
from vltrain.training.assembly import Assembly
from vltrain.training.callbacks import Callback, Ending
from vltrain.training.distributed.world import World, join_world, launched_ranks
from vltrain.training.export.exporter import Exporter
from vltrain.training.monitors import report_failure
from vltrain.training.monitors.base import Watched
from vltrain.training.recipe.checks import check_ranks
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin
from vltrain.training.run.earlier import EarlierRun
from vltrain.training.run.folder import Run, RunFolder
from vltrain.training.run.identity import Sources, model_settings, model_weights, template_sources
from vltrain.training.run.record_list import continued_sources
from vltrain.training.run.requests import PATIENCE
from vltrain.training.run.retention import to_export
from vltrain.training.starting.branch import check_branch, refuse_own_output, start_of
from vltrain.training.starting.output import ExistingRun
from vltrain.training.starting.point import StartingPoint
from vltrain.training.starting.preparation import RunInputs, prepare
from vltrain.training.tuning.trainable_tokens import choose_trainable_tokens

logger = logging.getLogger(__name__)


@contextmanager
def joined_ranks(recipe: Recipe) -> Iterator[World]:
    check_ranks(recipe, launched_ranks())
    refuse_own_output(recipe)
    with ExitStack() as stack:
        with activity("Joining the ranks"):
            world = stack.enter_context(join_world(recipe.parallel, typed_path(recipe.output)))
        yield world


@contextmanager
def open_job(recipe: Recipe, model: ModelFolder | None = None, only: Collection[str] | None = None) -> Iterator["Job"]:
    with joined_ranks(recipe) as world, ExitStack() as stack:
        yield Job(recipe, world, stack, model, only)


class Job:
    """Making one checks all that can be checked before weights are loaded, and changes no result."""

    def __init__(
        self,
        recipe: Recipe,
        world: World,
        stack: ExitStack,
        model: ModelFolder | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """`model` stands in for the recipe's, and `only` narrows its training records."""
        self.world, self.run, self._stack = world, Run(recipe.output), stack
        self.folder = stack.enter_context(closing(RunFolder(self.run.folder)))
        self.checkpoints = Checkpoints(self.run.folder / "checkpoints", world)
        self.existing = existing = ExistingRun.open(recipe, self.folder, self.checkpoints, world)
        self.start = StartingPoint.open(recipe, world, existing, model)
        existing.check_recipe(self.start.recipe)
        begun = world.on_first(existing.earlier)
        self.recipe = recipe = begun.continued(self.start.recipe) if begun else self.start.recipe

        with located(recipe.where("train.dtype")):
            self._dtype = world.on_first(lambda: choose_dtype(recipe.train.dtype, torch.bfloat16, world.device))
        with located(recipe.where("train.kernels")):
            dtype = DTYPES[self._dtype.name]
            self._kernels = world.together(lambda: choose_kernels(world.device, dtype, recipe.train.kernels))
        before = self.start.origin
        started = before.started if before else world.on_first(lambda: datetime.now().isoformat())
        self.inputs, sources = self._open_inputs(started, Scope(only=only), begun)
        self.origin = self._origin(started, sources)
        if self.start.parent:
            check_branch(self.start.parent, recipe, self.origin)
        existing.check_origin(recipe, self.origin)
        self.is_done = existing.is_done(self.origin.steps)
        self.stopped_by: str | None = None

    def _open_inputs(self, started: str, scope: Scope, begun: EarlierRun | None) -> tuple[RunInputs, Sources]:
        """With the digests of all the files that decide the result."""
        recipe, world, start = self.recipe, self.world, self.start
        folder = world.together(start.model)
        if adapter := start.adapter:
            with activity("Checking that the adapter is of this model"):
                world.on_first(lambda: adapter.check_base(folder))
        # These are read before the data's check, which may take hours.
        settings, template = world.on_first(lambda: (model_settings(folder), template_sources(recipe)))

        @self._noting_faults()
        def prepared() -> RunInputs:
            moment, files = datetime.fromisoformat(started), start.origin.export_files if start.origin else None
            return prepare(recipe, folder, moment, scope, earlier_files=files, defers_faults=bool(begun))

        with activity("Checking the records"):
            inputs = self._stack.enter_context(closing(world.together(prepared)))
        for rank, fingerprint in enumerate(fingerprints := world.gather(inputs.fingerprint)):
            if fingerprint != fingerprints[0]:
                raise UserError(f"ranks 0 and {rank} read different records. Give every host the same data files.")
        data = continued_sources(inputs, begun, recipe, self.folder, world)
        with located(recipe.where("model")), activity("Fetching and checking the model's weights"):
            model = model_weights(folder, world) | settings
        return inputs, {"model": model, "chat_template": template, **data, "adapter": start.adapter_sources}

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            self.folder.note_faults([error.fault])
            raise

    def _origin(self, started: str, sources: Sources) -> Origin:
        recipe, inputs, folder, parent = self.recipe, self.inputs, self.inputs.pipeline.folder, self.start.parent
        position = start_of(parent, recipe, sources, len(inputs.train)) if parent else self.existing.start
        return Origin(
            recipe=recipe.filled_in(),
            steps=recipe.total_steps(len(inputs.train), position),
            start=position,
            started=started,
            dtype=self._dtype.name,
            model_path=str(folder.path.resolve()),
            sources=sources,
            export_files=dict(inputs.export_files),
            head=folder.config.decoder.score,
            trainable_tokens=self._trainable_tokens(),
            adapter_files=self.start.adapter.input_files(folder) if self.start.adapter else {},
        )

    def _trainable_tokens(self) -> list[int]:
        if self.start.origin:
            return self.start.origin.trainable_tokens
        if self.existing.is_as_asked:
            return []
        choose = partial(choose_trainable_tokens, self.recipe, self.inputs.train, adapter=self.start.adapter)
        with activity("Choosing the tokens to train"):
            return self.world.on_first(choose)

    def fit(self, callbacks: Sequence[Callback] = (), deadline: float = math.inf) -> Checkpoint:
        """Gives the checkpoint of the last step that it ran. The `deadline` is by the monotonic clock."""
        logger.info("%s. Dtype: %s. Kernels: %s.", describe(self.world.device), self._dtype, self._kernels.summary())
        self.inputs.log_unused_fields()
        parts = Assembly(
            recipe=self.recipe,
            origin=self.origin,
            inputs=self.inputs,
            folder=self.folder,
            checkpoints=self.checkpoints,
            resumed=self.existing.resumed,
            world=self.world,
            start=self.start,
            callbacks=callbacks,
            deadline=deadline,
        )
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
        if self.stopped_by:
            self.world.on_first(lambda: self.folder.mark(finished=False, stopped_by=self.stopped_by))
        return last

    def export(self, last: Checkpoint) -> None:
        def write() -> None:
            chosen = to_export(self.checkpoints, last, self.recipe)
            self._warn_if_worse_than_start(chosen, last)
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
            self.folder.mark(finished=self.stopped_by in (None, PATIENCE), exported_step=chosen.step)

        try:
            with activity("Writing and checking the export"):
                self.world.on_first(write)
        except Exception as error:
            if self.world.rank == 0:
                watched = Watched(self.recipe, self.origin, self.inputs.validation, self.run.folder, last.step)
                report_failure(watched, Ending(last.step).after(error))
            raise

    def _warn_if_worse_than_start(self, chosen: Checkpoint, last: Checkpoint) -> None:
        """The evaluation before the first step may be the best, but it has no checkpoint."""
        plateau = last.manifest.progress.plateau
        if plateau and plateau.score is not None and self.recipe.eval.at_start and self.recipe.exports_best:
            score = chosen.manifest.progress.score(plateau.metric)
            if score is not None and score < plateau.score:
                logger.warning("By %s, the export is worse than the model that this run began with.", plateau.metric)
