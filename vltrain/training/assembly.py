"""Putting a trainer together: its model, its examples, its callbacks and its place in the run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import vltrain
from vltrain.data.plan import Position
from vltrain.errors import UserError, located
from vltrain.models.media_encoder import FeatureCache
from vltrain.parallel.mesh import SINGLE
from vltrain.platform.device import DTYPES
from vltrain.platform.gpus import gpu_of
from vltrain.platform.terminal import activity
from vltrain.training import guards
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.batching.loader import Loader
from vltrain.training.batching.source import DatasetSource
from vltrain.training.batching.starting_model import StartingModel
from vltrain.training.callbacks import Callback
from vltrain.training.distributed.out_of_memory import OutOfMemoryGuard
from vltrain.training.distributed.world import World, ranks_on_host
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.evaluation.judge import judge_of
from vltrain.training.model import TrainingModel
from vltrain.training.monitors import Monitors
from vltrain.training.monitors.base import Watched
from vltrain.training.monitors.terminal import ProgressDisplay
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import gathered_bytes
from vltrain.training.profiling import capacity_of, free_memory, traced
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin, Progress
from vltrain.training.run.folder import RECORD_LIST, RunFolder
from vltrain.training.run.log import RunLog
from vltrain.training.run.record_list import is_list_of, list_lines
from vltrain.training.run.saver import Saver
from vltrain.training.run.split_history import history_after
from vltrain.training.starting.point import StartingPoint
from vltrain.training.starting.preparation import RunInputs
from vltrain.training.tasks import make_task
from vltrain.training.trainer import Trainer, Validation
from vltrain.training.tuning.parameters import frozen_stages, trainable_skeleton

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe
    origin: Origin
    inputs: RunInputs
    folder: RunFolder
    checkpoints: Checkpoints
    resumed: Checkpoint | None
    world: World
    start: StartingPoint
    callbacks: Sequence[Callback]
    deadline: float

    @contextmanager
    def open_trainer(self) -> Iterator[Trainer]:
        """What can be refused comes first, before the weights are loaded and the run folder is changed."""
        recipe, inputs, world = self.recipe, self.inputs, self.world
        with activity("Planning memory"):
            execution, cache = self._execution(), FeatureCache(recipe.media.feature_cache_mb)
            task, validation = make_task(recipe, inputs.train), self._validation(cache)
        with ExitStack() as stack:
            with activity("Loading the weights"):
                model = TrainingModel(
                    recipe,
                    inputs.pipeline.folder,
                    execution.dtype,
                    cache,
                    world,
                    self.origin.trainable_tokens,
                    self.start.adapter,
                )
            stack.callback(model.zero.close)
            guard = stack.enter_context(closing(OutOfMemoryGuard(world)))
            accumulator = Accumulator(model, Loader(execution, cache, world), guard)
            if validation:
                world.together(lambda: self._check_room(validation.evaluator, model))

            progress = self._progress()
            saver = Saver(recipe, self.origin, model, inputs.train, self.folder, self.checkpoints, self.resumed, world)
            with located(recipe.where("output")):
                world.on_first(lambda: self._start_folder(model, progress))
            saver.prune()
            self._describe(execution)

            plan = inputs.train.plan(recipe.train.batch_size, recipe.train.seed)
            plan = replace(plan, start=Position(*self.origin.start))
            task.start(StartingModel(inputs.train, accumulator, self.origin, self.folder, plan, progress.step))
            if validation and inputs.validation:
                validation.task.start(StartingModel(inputs.validation, accumulator, self.origin, self.folder))
            if source := self.resumed or self.start.parent:
                with activity("Reading the checkpoint"):
                    model.restore(source)
                logger.info("%s from %s.", "Resuming" if self.resumed else "Branching", source.path)

            display = ProgressDisplay(progress.step, self.origin.steps, visible=world.rank == 0)
            yield Trainer(
                recipe=recipe,
                steps=self.origin.steps,
                progress=progress,
                model=model,
                source=DatasetSource(inputs.train, plan.records_of, recipe, world.mesh.data),
                task=task,
                accumulator=accumulator,
                validation=validation,
                saver=saver,
                callbacks=self._callbacks(progress, display) if world.rank == 0 else [],
                showing=display.showing,
                epochs_after=plan.epochs_after,
                deadline=self.deadline,
                profiled=self._profiled,
                world=world,
            )

    def _execution(self) -> ExecutionPlan:
        world, folder, dtype = self.world, self.inputs.pipeline.folder, DTYPES[self.origin.dtype]
        capacity = min(world.gather(capacity_of(world.device)))
        gpu, nodes = world.on_first(lambda: (gpu_of(world.device), max(1, world.size // ranks_on_host())))
        judge = world.together(lambda: judge_of(self.recipe))
        return ExecutionPlan(
            self.recipe,
            folder,
            world.size,
            world.device,
            dtype,
            self.inputs.train,
            capacity,
            gpu,
            nodes,
            judge,
            self.origin.trainable_tokens,
        )

    def _validation(self, cache: FeatureCache) -> Validation | None:
        if not (data := self.inputs.validation):
            return None
        shared_cache = cache if frozen_stages(self.recipe) == 2 else None
        evaluator = self.world.together(lambda: Evaluator(data, self.recipe, self.world, shared_cache))
        return Validation(evaluator, make_task(self.recipe, self.inputs.train))

    def _check_room(self, evaluator: Evaluator, model: TrainingModel) -> None:
        needed = int(gathered_bytes(model.skeleton, self.recipe, model.folder, model.dtype))
        needed += evaluator.judge.bytes if evaluator.judge else 0
        if needed > (free := free_memory(self.world.device)):
            raise UserError(
                f"{self.recipe.where('data.validation')}: evaluation gathers {needed >> 20} MB of weights on each "
                f"rank, but {free >> 20} MB are free. Raise parallel.tensor, or start a run without validation."
            )

    def _progress(self) -> Progress:
        recipe, resumed = self.recipe, self.resumed
        evaluates_first = recipe.eval.at_start and bool(self.inputs.validation)
        # A starting adapter's vision LoRA stays as it is on records without media.
        reached = [name for name in recipe.tune.trained() if name == "language" or any(self.inputs.train.patches)]
        progress = Progress(awaiting_gradient=reached, awaits_evaluation=evaluates_first)
        if resumed:
            progress = resumed.manifest.progress.model_copy()
            self.inputs.train.skipped.update(dict.fromkeys(progress.skipped))
            if progress.step == self.origin.steps and recipe.eval.best and recipe.eval.best not in progress.evaluation:
                progress.awaits_evaluation = True
        elif self.start.parent:
            kept = {"step", "updates", "loss_scale", "steps_at_scale"}
            progress = progress.model_copy(update=self.start.parent.manifest.progress.model_dump(include=kept))
        if DTYPES[self.origin.dtype] != torch.float16:
            progress.loss_scale = 1.0
        elif not (source := resumed or self.start.parent) or source.manifest.origin.dtype != self.origin.dtype:
            progress.loss_scale = guards.FIRST_LOSS_SCALE
        return progress

    def _start_folder(self, model: TrainingModel, progress: Progress) -> None:
        train, sources = self.inputs.train, self.origin.sources
        kept = progress.step if self.resumed else 0
        self.folder.start(self.origin.recipe, self._facts(model), kept, not progress.awaits_evaluation)
        self.folder.write_split(history_after(train).stored())
        if any(train.patches) and not is_list_of(self.folder.path / RECORD_LIST, sources):
            self.folder.write_record_list(list_lines(train, sources))
        self.checkpoints.tidy()

    def _facts(self, model: TrainingModel) -> dict[str, Any]:
        versions = {package: version(package) for package in ("torch", "deepspeed", "transformers")}
        return {
            "versions": {"vltrain": vltrain.__version__, **versions},
            "directory": str(Path.cwd()),  # where the recipe's relative paths start
            "model_path": self.origin.model_path,
            "ranks": self.world.size,
            "device": self.world.device.type,
            "dtype": self.origin.dtype,
            "weight_bytes": model.weight_bytes(),
            "records": len(self.inputs.train),
            "steps": self.origin.steps,
            "start": self.origin.start,
            "label_sum": self.inputs.train.facts.label_sum,
            "data_fingerprint": self.inputs.fingerprint,
            "sources": self.origin.sources,
        }

    def _describe(self, execution: ExecutionPlan) -> None:
        recipe, world, steps, layout = self.recipe, self.world, self.origin.steps, self.recipe.parallel
        whole = trainable_skeleton(self.inputs.pipeline.folder, recipe, SINGLE, self.origin.trainable_tokens)
        trained = sum(each.numel() for each in whole.parameters() if each.requires_grad)
        logger.info(
            "Training %s parameters on %d records for %d steps: %d %s rank(s), %s, tensor %d, expert %d, ZeRO %d.",
            *(f"{trained:,}", len(self.inputs.train), steps, world.size, world.device.type.upper()),
            *(self.origin.dtype, layout.tensor, layout.expert, layout.zero),
        )
        logger.info("%s", execution)
        if late := [number for number in recipe.train.profile if number > steps]:
            logger.warning("%s: the run has no step %d to profile.", recipe.where("train.profile"), late[0])
        if warning := execution.small_batch_warning():
            logger.warning("%s", warning)

    def _callbacks(self, progress: Progress, display: ProgressDisplay) -> list[Callback]:
        """The log comes first, since the report is drawn from its files."""
        return [
            RunLog(self.folder, self.inputs.datasets),
            display,
            Monitors(Watched(self.recipe, self.origin, self.inputs.validation, self.folder.path, progress.step)),
            *self.callbacks,
        ]

    def _profiled(self, step: int) -> AbstractContextManager[None]:
        if step in self.recipe.train.profile and self.world.rank == 0:
            return traced(self.folder.trace_path(step), self.world.device)
        return nullcontext()
