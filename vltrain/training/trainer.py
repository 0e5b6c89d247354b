"""The training loop: take a step's batches, run them, update, save, evaluate, and tell the callbacks."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from signal import Signals
from typing import Any

import torch

from vltrain.platform.gpus import peak_flops
from vltrain.training import guards
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.batching.loader import Step
from vltrain.training.batching.source import ExampleSource
from vltrain.training.batching.step_metrics import StepSums, model_metrics, speed_metrics, update_metrics
from vltrain.training.callbacks import Callback, Ending, numbers
from vltrain.training.distributed.stopping import Stopped, StopRequest, catch_signals
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.model import TrainingModel
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Progress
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
    profiled: Callable[[int], AbstractContextManager[None]]  # by the step's number
    world: World

    def run(self) -> Checkpoint:
        """Gives the last step's checkpoint."""
        progress = self.progress
        with ExitStack() as ending:
            ending.push(lambda _, error, __: self._end(error))
            stop = ending.enter_context(catch_signals())
            if resumed := self.saver.newest:
                stop.saved(resumed.path)
            if progress.awaits_evaluation:
                self._validate(stop)
            self._started = time.perf_counter()
            for step in self.accumulator.loader.steps(self.source, self.task, progress.step + 1, self.steps):
                with self.profiled(step.number):
                    metrics = self._step(step)
                self._end_step(step.number, metrics, stop)
                self._started = time.perf_counter()
        guards.check_all_learned(progress.awaiting_gradient)
        assert self.saver.newest
        return self.saver.newest

    def _end(self, error: BaseException | None) -> None:
        if isinstance(error, Stopped):
            ending = Ending(self.progress.step, stopped_by=Signals(error.signal).name)
        else:
            ending = Ending(self.progress.step, error=str(error) or repr(error) if error else None)
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(callback.on_end, ending)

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
        signal = next(filter(None, self.world.gather(stop.signal)), None)
        progress.step, progress.evaluation, progress.fingerprints = number, {}, {}
        progress.awaits_evaluation = bool(self.validation) and (is_last or number % recipe.eval.every == 0)
        progress.is_provisional = not (signal or is_last or number % recipe.train.save_every == 0)
        if metrics:
            for callback in self.callbacks:
                callback.on_step(metrics, progress)
        if progress.is_saved:
            stop.saved(self._save().path)
        if signal:
            raise stop.stopped(signal)
        if progress.awaits_evaluation:
            self._validate(stop)

    def _save(self) -> Checkpoint:
        checkpoint = self.saver.save(self.progress)
        for callback in self.callbacks:
            callback.on_save(checkpoint)
        return checkpoint

    def _validate(self, stop: StopRequest) -> None:
        """Every finished step is saved by now, so a signal needn't wait for this."""
        if self.validation:
            with stop.at_once():
                results = self._evaluate(self.validation)
            if self.saver.newest:
                self.saver.add_evaluation(self.progress, results, self.validation.evaluator.fingerprint)

    def _evaluate(self, validation: Validation) -> dict[str, float]:
        evaluation = validation.evaluator(self.model.inference_view(), validation.task)
        for callback in self.callbacks:
            callback.on_evaluation(self.progress.step, evaluation)
        return numbers(evaluation.metrics)
