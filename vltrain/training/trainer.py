"""The training loop: take a step's batches, run them, update, save, evaluate, and tell the callbacks."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from vltrain.errors import UserError
from vltrain.platform.gpus import peak_flops
from vltrain.training import guards
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.batching.loader import Step
from vltrain.training.batching.source import ExampleSource
from vltrain.training.batching.step_metrics import StepSums, model_metrics, speed_metrics, update_metrics
from vltrain.training.callbacks import Callback, Ending, numbers
from vltrain.training.distributed.stopping import StopRequest, catch_signals
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.evaluator import Evaluation, Evaluator
from vltrain.training.model import TrainingModel
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Progress
from vltrain.training.run.requests import PATIENCE, TIME_LIMIT, Requests
from vltrain.training.run.retention import is_out_of_patience
from vltrain.training.run.saver import Saver
from vltrain.training.tasks.base import Task
from vltrain.training.tuning.schedule import learning_rate_factor


@dataclass(frozen=True)
class Validation:
    evaluator: Evaluator
    task: Task


@dataclass
class Trainer:
    """`Assembly.open_trainer` makes one."""

    recipe: Recipe
    steps: int
    progress: Progress
    model: TrainingModel
    source: ExampleSource
    task: Task
    accumulator: Accumulator
    validation: Validation | None
    saver: Saver
    callbacks: Sequence[Callback]  # none but on rank 0
    showing: Callable[[str], AbstractContextManager[None]]  # tells the user of work that may take a while
    epochs_after: Callable[[int], float]  # a step
    deadline: float  # by the monotonic clock
    profiled: Callable[[int], AbstractContextManager[None]]  # by the step's number
    world: World
    stopped_by: str | None = None  # why it ends before its last step

    def run(self) -> Checkpoint:
        """Gives the checkpoint of the last step that it ran."""
        progress = self.progress
        with ExitStack() as ending:
            ending.push(lambda _, error, __: self._end(error))
            stop = ending.enter_context(catch_signals())
            if resumed := self.saver.newest:
                stop.saved(resumed.path)
            if progress.awaits_evaluation:
                self._validate(stop)
            self._obey(self._requests(stop))
            first, last = progress.step + 1, progress.step if self.stopped_by else self.steps
            self._started = time.perf_counter()
            for step in self.accumulator.loader.steps(self.source, self.task, first, last):
                warming_up = self.showing("Running the first step") if step.number == first else nullcontext()
                with warming_up, self.profiled(step.number):
                    metrics = self._step(step)
                self._end_step(step.number, metrics, stop)
                if self.stopped_by:
                    break
                self._started = time.perf_counter()
        if not self.stopped_by:
            guards.check_all_learned(progress.awaiting_gradient)
        if not self.saver.newest:
            raise UserError(f"{self.stopped_by} stopped the run before its first step, so there is nothing to export.")
        return self.saver.newest

    def _end(self, error: BaseException | None) -> None:
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(callback.on_end, Ending(self.progress.step, self.stopped_by).after(error))

    def _step(self, step: Step) -> dict[str, Any]:
        """Gives its metrics, or none if all its records turned out damaged, and were skipped."""
        recipe, progress, scales_loss = self.recipe, self.progress, self.model.dtype == torch.float16
        factor = learning_rate_factor(recipe.train, step.number, self.steps)
        learning_rates = {component: rate * factor for component, rate in recipe.learning_rates().items()}
        while True:
            loss_scale = progress.loss_scale
            accumulated = self.accumulator.run(step, self.task, loss_scale)
            step = accumulated.step
            if not step.records:
                return {}
            result = self.model.zero.step(learning_rates)
            sums = StepSums.gather(accumulated, self.world)
            if not (scales_loss and guards.must_repeat(progress, sums.loss, result)):
                break
            step = self.accumulator.loader.again(step)
        guards.check_finite(step, sums.loss, result, self.source)
        progress.awaiting_gradient = guards.still_awaiting(progress.awaiting_gradient, step, sums.loss, result, recipe)
        progress.updates += 1
        return {
            **update_metrics(step, sums, result, learning_rates),
            "epoch": round(self.epochs_after(step.number), 6),
            **({"loss_scale": loss_scale} if scales_loss else {}),
            **numbers(self.task.measure(sums.results)),
            **model_metrics(step, sums, self.model),
            **speed_metrics(step, sums, time.perf_counter() - self._started, self._peak_flops),
        }

    @cached_property
    def _peak_flops(self) -> float | None:
        peak = peak_flops(self.world.device, self.model.dtype)
        return peak and peak * self.world.size

    def _end_step(self, number: int, metrics: dict[str, Any], stop: StopRequest) -> None:
        """An evaluation runs the user's code and takes more memory, so the step is saved before it."""
        recipe, progress, is_last = self.recipe, self.progress, number == self.steps
        progress.step, progress.evaluation, progress.fingerprints = number, {}, {}
        if metrics:
            for callback in self.callbacks:
                callback.on_step(metrics)
        asked = self._requests(stop)
        is_due = is_last or number % recipe.train.save_every == 0
        progress.is_provisional = not (is_due or any(asked))
        progress.awaits_evaluation = bool(self.validation) and (is_last or number % recipe.eval.every == 0)
        if progress.is_saved:
            stop.saved(self._save().path)
            asked = Requests.joined([asked, self._requests(stop)])
        if asked.signal:
            raise stop.stopped(asked.signal)
        self._obey(asked)
        if asked.is_late and not (is_last or asked.stop):
            self.stopped_by = TIME_LIMIT  # an evaluation that is due comes when the run resumes
        elif progress.awaits_evaluation or asked.stop:
            self._validate(stop, is_kept=asked.save)

    def _requests(self, stop: StopRequest) -> Requests:
        own = Requests.of(self.callbacks, stop.signal, time.monotonic() >= self.deadline)
        return Requests.joined(self.world.gather(own))

    def _obey(self, asked: Requests) -> None:
        """Once the step is saved."""
        if asked.failure:
            kept = f"The run resumes from {self.saver.newest.path}" if self.saver.newest else "Nothing was trained"
            raise UserError(f"{asked.failure} Correct it, and run the same command again. {kept}.")
        if self.progress.step < self.steps:
            self.stopped_by = asked.stop or (PATIENCE if is_out_of_patience(self.progress, self.recipe) else None)

    def _save(self) -> Checkpoint:
        with self.showing("Saving"):
            checkpoint = self.saver.save(self.progress)
        for callback in self.callbacks:
            callback.on_save(checkpoint.path)
        return checkpoint

    def _validate(self, stop: StopRequest, is_kept: bool = False) -> None:
        """Every finished step is saved by now, so a signal needn't wait for this."""
        if not (validation := self.validation):
            return
        progress = self.progress
        with stop.at_once():
            evaluation = self._evaluate(validation)
        self.saver.add_evaluation(progress, evaluation, validation.evaluator.fingerprint)
        asked = self._requests(stop)
        if is_kept or asked.save or asked.stop or is_out_of_patience(progress, self.recipe):
            progress.is_provisional = False
        if self.saver.newest:
            self.saver.amend(progress)
        self._obey(asked)

    def _evaluate(self, validation: Validation) -> Evaluation:
        with self.showing("Evaluating"):
            evaluation = validation.evaluator(self.model.inference_view(), validation.task)
        metrics = {"step": self.progress.step, **{f"eval/{name}": each for name, each in evaluation.metrics.items()}}
        for callback in self.callbacks:
            callback.on_evaluation(metrics, evaluation.rows)
        return evaluation
