"""The training loop."""

import logging
import math
import time
from collections import ChainMap
from contextlib import nullcontext
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import vltrain
from vltrain.checkpoint.adapters.lora import initial_value
from vltrain.checkpoint.loading import Weights
from vltrain.errors import UserError, located
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.parallel.mesh import SINGLE
from vltrain.platform.device import DTYPES, memory
from vltrain.platform.gpus import gpu_of, peak_flops
from vltrain.training import guards
from vltrain.training.accumulation import Accumulator
from vltrain.training.batching.loader import Loader, Step
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.distributed.stopping import StopRequest, catch_signals
from vltrain.training.distributed.world import World, ranks_on_host
from vltrain.training.distributed.zero import Zero
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.export.probes import Probe, Probing, probe_examples, probe_of, probed_records
from vltrain.training.monitors import Monitors
from vltrain.training.monitors.terminal import ProgressDisplay
from vltrain.training.objective import Objective, Totals
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import gathered_bytes
from vltrain.training.preparation import RunInputs
from vltrain.training.profiling import capacity_of, peak_memory, traced
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run import retention
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Manifest, Origin, Progress
from vltrain.training.run.folder import METRICS, RECORD_LIST, RunFolder
from vltrain.training.run.record_list import is_list_of, list_lines
from vltrain.training.run.state import write_state
from vltrain.training.tasks import make_task
from vltrain.training.tasks.dpo import AnswerLogprobs
from vltrain.training.tasks.references import reference_table
from vltrain.training.tuning import (
    frozen_stages,
    parameter_groups,
    rate_factor,
    trainable_skeleton,
    under_zero,
)

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        origin: Origin,
        inputs: RunInputs,
        folder: RunFolder,
        checkpoints: Checkpoints,
        world: World,
    ) -> None:
        self.recipe, self.origin, self.inputs = recipe, origin, inputs
        self.folder, self.checkpoints, self.world = folder, checkpoints, world
        settings, source = recipe.train, inputs.pipeline.folder
        self.plan = inputs.train.plan(settings.batch_size, settings.seed)
        self.dtype = DTYPES[origin.dtype]
        capacity = min(world.gather(capacity_of(world.device)))
        gpu, nodes = world.on_first(lambda: (gpu_of(world.device), max(1, world.size // ranks_on_host())))
        setting = ExecutionPlan(
            recipe, source, world.size, world.device, self.dtype, inputs.train, capacity, gpu, nodes
        )
        self.cache = FeatureCache(recipe.media.feature_cache_mb)
        shared_cache = self.cache if frozen_stages(recipe) == 2 else None
        held_out = inputs.validation
        self.evaluator = world.together(lambda: Evaluator(held_out, recipe, world, shared_cache)) if held_out else None
        self.tasks = [make_task(recipe, inputs.train) for _ in inputs.datasets]
        self.progress = Progress(awaiting_gradient=list(recipe.tune.trained()))
        self.newest: Checkpoint | None = None
        self._reported_faults: set[str] = set()
        self.monitors = Monitors()

        self.skeleton = trainable_skeleton(source, recipe, world.mesh)
        with located(recipe.where("model")):
            self.weights = world.together(lambda: Weights(source, world.mesh, recipe.tune.quantize))
        self.weights.log_skipped()
        self.zero = world.together(lambda: Zero(self.skeleton, recipe, self.dtype, self._initial_value))
        model = self.zero.model
        encoder = MediaEncoder(model, self.cache, frozen_stages(recipe))
        balancing = settings.router_aux_loss
        balancing = source.config.decoder.balancing_weight if balancing == "auto" else balancing
        self.objective = Objective(encoder, self.tasks[0], balancing, under_zero(model, recipe))
        self.zero.start(self.objective, parameter_groups(self.skeleton, recipe))
        self.accumulator = Accumulator(self.zero, encoder, setting, world)
        self.loader = Loader(inputs.train, self.plan, self.tasks[0], setting, self.cache, world)

    def _initial_value(self, name: str) -> Weight:
        if not self.skeleton.get_parameter(name).requires_grad:
            return self.weights.held(name, self.dtype, self.world.device)
        return initial_value(self.skeleton, self.weights, name, self.recipe.train.seed, self.dtype, self.world.device)

    def close(self) -> None:
        self.monitors.close()
        self.accumulator.close()
        self.zero.close()

    def run(self, resumed: Checkpoint | None) -> Checkpoint:
        """Gives the last step's checkpoint."""
        recipe, world, steps = self.recipe, self.world, self.origin.steps
        self._prepare(resumed)
        with ProgressDisplay(self.progress.step, steps, world.rank == 0) as display, catch_signals() as stop:
            if resumed:
                stop.saved(resumed.path)
            if self.progress.awaits_evaluation or (recipe.eval.at_start and not resumed):
                self._evaluate_saved(display, stop)
            self._started = time.perf_counter()
            for step in self.loader.steps(self.progress.step + 1, steps):
                is_traced = step.number in recipe.train.profile and world.rank == 0
                with traced(self.folder.trace_path(step.number), world.device) if is_traced else nullcontext():
                    metrics = self._step(step)
                self._report_skipped()
                if metrics:
                    self._record(metrics)
                    display.step(metrics)
                self._end_step(step.number, display, stop)
                self._started = time.perf_counter()
        guards.check_all_learned(self.progress.awaiting_gradient)
        assert self.newest
        return self.newest

    def _prepare(self, resumed: Checkpoint | None) -> None:
        recipe, self.newest = self.recipe, resumed
        self.world.together(self._check_room_to_evaluate)
        if resumed:
            self.progress = progress = resumed.manifest.progress.model_copy()
            self.inputs.train.skipped.update(dict.fromkeys(progress.skipped))
            lacks_score = recipe.eval.best and progress.step == self.origin.steps
            progress.awaits_evaluation |= bool(lacks_score and recipe.eval.best not in progress.evaluation)
        if self.dtype != torch.float16:
            self.progress.loss_scale = 1.0
        elif not resumed or resumed.manifest.origin.dtype != self.origin.dtype:
            self.progress.loss_scale = guards.FIRST_LOSS_SCALE
        self._open_folder()
        if recipe.task_class.has_reference and "full" in recipe.tune.trained().values():
            self._take_references()
        if resumed:
            self._restore(resumed)

    def _end_step(self, number: int, display: ProgressDisplay, stop: StopRequest) -> None:
        """An evaluation runs the user's code and takes more memory, so the step is saved before it."""
        recipe, progress, is_last = self.recipe, self.progress, number == self.origin.steps
        signal = next(filter(None, self.world.gather(stop.signal)), None)
        progress.step, progress.evaluation, progress.fingerprints = number, {}, {}
        progress.awaits_evaluation = bool(self.evaluator) and (is_last or number % recipe.eval.every == 0)
        progress.is_provisional = not (signal or is_last or number % recipe.train.save_every == 0)
        if progress.awaits_evaluation or not progress.is_provisional:
            display.status("saving")
            self.newest = self._save()
            stop.saved(self.newest.path)
        if signal:
            raise stop.stopped(signal)
        if progress.awaits_evaluation:
            self._evaluate_saved(display, stop)

    def _evaluate_saved(self, display: ProgressDisplay, stop: StopRequest) -> None:
        """Evaluate the newest checkpoint's step, and add the results to it."""
        progress, evaluator = self.progress, self.evaluator
        with stop.at_once():
            results = self._evaluate(progress.step, display)
        self._report_skipped()
        if not self.newest or not evaluator:
            return
        progress.evaluation = {name: value for name, value in results.items() if math.isfinite(value)}
        progress.fingerprints = self.world.on_first(
            lambda: {name: evaluator.fingerprint(name) for name in results if "/" not in name}
        )
        progress.awaits_evaluation = False
        progress.is_provisional = progress.is_provisional and not self.world.on_first(self._is_best_so_far)
        self.world.on_first(self.folder.sync_metrics)
        self.newest = self.checkpoints.amend(self.newest, self.origin, progress.model_copy())
        self.world.on_first(self._prune)

    def _step(self, step: Step) -> dict[str, Any]:
        """Gives its metrics, or none if all its records turned out damaged, and were skipped."""
        progress, factor = self.progress, rate_factor(self.recipe.train, step.number, self.origin.steps)
        rates = {component: rate * factor for component, rate in self.recipe.rates().items()}
        while True:
            loss_scale = progress.loss_scale
            step, totals, flops = self.accumulator.run(self.loader, step, loss_scale)
            if not step.records:
                return {}
            result = self.zero.step(rates)
            own = [
                np.array(torch.as_tensor(each).tolist())
                for each in (totals.loss, totals.balancing, totals.expert_tokens)
            ]
            ranks: list[Any] = self.world.gather((peak_memory(self.world.device), totals.results(), *own, flops))
            _, results, *sums = zip(*ranks[:: self.world.mesh.tensor.size], strict=True)
            loss, balancing, expert_tokens, flops = map(sum, sums)
            if self.dtype != torch.float16 or not guards.must_repeat(progress, float(loss), result):
                break
            step = self.loader.again(step)
        guards.check_finite(step, float(loss), result, self.inputs.train)
        awaiting = progress.awaiting_gradient
        progress.awaiting_gradient = guards.still_awaiting(awaiting, step, float(loss), result, self.recipe)
        progress.updates += 1
        metrics: dict[str, Any] = {
            "step": step.number,
            "loss": float(loss / step.weight),
            "grad_norm": result.grad_norm,
            "lr": list(rates.values())[-1],
            **{f"grad_norm/{component}": norm for component, norm in result.component_norms.items()},
            **{f"lr/{component}": rate for component, rate in rates.items()},
            **({"loss_scale": loss_scale} if self.dtype == torch.float16 else {}),
        }
        metrics |= _numbers(self.tasks[0].measure(ChainMap(*results)))
        if sparse_layers := self.skeleton.config.decoder.sparse_layers:
            metrics["aux_loss"] = float(balancing / step.records)
            for layer, counts in zip(sparse_layers, np.asarray(expert_tokens), strict=True):
                metrics[f"expert_load/{layer}"] = (counts / counts.sum()).round(5).tolist()
        if self.skeleton.config.tower:
            metrics["feature_cache_hits"] = self.cache.hits
        seconds = time.perf_counter() - self._started
        if peak := peak_flops(self.world.device, self.dtype):
            metrics["mfu"] = flops / (seconds * peak * self.world.size)
        memory_gb = max(peak_bytes for peak_bytes, *_ in ranks) / 1e9
        return {**metrics, "memory_gb": memory_gb, "tokens_per_s": step.tokens / seconds, "seconds": seconds}

    def _evaluate(self, step: int, display: ProgressDisplay) -> dict[str, float]:
        if not self.evaluator:
            return {}
        display.status("evaluating")
        evaluation = self.evaluator(self.zero.model.inference_view(self.zero.read), self.tasks[-1])
        self._record({"step": step, **{f"eval/{name}": value for name, value in evaluation.metrics.items()}})
        if self.world.rank == 0 and evaluation.rows:
            self.folder.write_generations(step, evaluation.rows)
            self.monitors.answers(step, evaluation.rows)
        display.evaluation(step, numbers := _numbers(evaluation.metrics))
        return numbers

    def _check_room_to_evaluate(self) -> None:
        device = self.world.device
        folder = self.weights.folder
        needed = int(gathered_bytes(self.skeleton, self.recipe, folder, self.dtype)) if self.evaluator else 0
        needed += self.evaluator.judge.bytes if self.evaluator and self.evaluator.judge else 0
        if needed > (free := memory(device)[0] // (ranks_on_host() if device.type == "cpu" else 1)):
            raise UserError(
                f"{self.recipe.where('data.validation')}: evaluation gathers {needed >> 20} MB of weights on each "
                f"rank, but {free >> 20} MB are free. Raise parallel.tensor, or start a run without data.validation."
            )

    def _is_best_so_far(self) -> bool:
        if not (metric := self.recipe.eval.best) or not self.newest:
            return False
        own = Checkpoint(self.newest.path, Manifest(origin=self.origin, progress=self.progress, files={}))
        return retention.ranked([*self.checkpoints.opened(), own], metric, own)[:1] == [own]

    def _save(self) -> Checkpoint:
        self.world.on_first(self.folder.sync_metrics)
        self.progress.skipped = list(self.inputs.train.skipped)
        self.progress.probes = probes = self._probes()
        bounds = [torch.stack(each.values[0].aminmax()) for each in self.zero.fragments() if len(each.values[0])]
        is_finite = all(np.isfinite(probe.outputs).all() for probe in probes)
        is_finite &= not bounds or bool(torch.stack(bounds).isfinite().all())
        guards.check_update(self.progress.step, all(self.world.gather(is_finite)), self.newest)
        checkpoint = self.checkpoints.save(
            self.origin,
            self.progress.model_copy(),
            lambda path: write_state(path, self.skeleton, self.zero.fragments()),
        )
        self.world.on_first(self._prune)
        return checkpoint

    @torch.no_grad()
    def _probes(self) -> list[Probe]:
        """All ranks run the same records, past the feature cache, so that saving changes no later step."""
        data, objective, probes = self.inputs.train, self.objective, []
        examples = probe_examples(data, probed_records(data))
        readable = set(examples).intersection(*self.world.gather(list(examples)))
        task, objective.task, objective.encoder.cache = objective.task, Probing(), FeatureCache(0)
        for index in sorted(readable):
            self.zero(MicroBatch.of([examples[index]]), Step(0, [index], 1, 1, 0, 1.0, False), totals := Totals())
            probes.append(probe_of(data.record(index), examples[index], totals.outputs[0][1]))
        objective.task, objective.encoder.cache = task, self.cache
        return probes

    def _prune(self) -> None:
        retention.prune(self.checkpoints, self.recipe)

    def _take_references(self) -> None:
        """Before a checkpoint is restored, while the weights are still the starting model's."""
        done, tables = self.progress.step, []
        covering = self.origin.steps if self.plan.mixture else done + 2 * self.plan.steps_per_epoch
        ahead = range(done + 1, min(self.origin.steps, covering) + 1)
        needed = sorted({index for step in ahead for index in self.plan.records_of(step)})
        self.objective.task = task = AnswerLogprobs()
        for dataset in self.inputs.datasets:
            loader = Loader(dataset, self.plan, task, self.accumulator.setting, self.cache, self.world)
            wanted = needed if dataset is self.inputs.train else range(len(dataset))
            tables.append(reference_table(wanted, loader, self.accumulator, self.origin, self.folder))
        for own, table in zip(self.tasks, tables, strict=True):
            own.references = table  # type: ignore[attr-defined]
        self.objective.task = self.tasks[0]

    def _restore(self, checkpoint: Checkpoint) -> None:
        def fill() -> None:
            state = checkpoint.state()
            for fragment in self.zero.fragments():
                state.fill(self.skeleton, fragment)

        self.world.together(fill)
        self.zero.resume(self.progress.updates)
        logger.info("Resuming from %s.", checkpoint.path)

    def _open_folder(self) -> None:
        recipe, world, train, sources = self.recipe, self.world, self.inputs.train, self.origin.sources

        def start() -> None:
            self.folder.start(
                self.origin.recipe, self._facts(), self.progress.step, not self.progress.awaits_evaluation
            )
            if any(train.patches) and not is_list_of(self.folder.path / RECORD_LIST, sources):
                self.folder.write_record_list(list_lines(train, sources))

        with located(recipe.where("output")):
            world.on_first(start)
        if world.rank == 0:
            self.monitors = Monitors.of(recipe, self.origin, self.inputs, self.folder.path, self.progress.step)
        world.on_first(self.checkpoints.tidy)
        world.on_first(self._prune)
        whole = trainable_skeleton(self.weights.folder, recipe, SINGLE)
        trained, layout = sum(each.numel() for each in whole.parameters() if each.requires_grad), recipe.parallel
        logger.info(
            "Training %s parameters on %d records for %d steps: %d %s rank(s), %s, tensor %d, expert %d, ZeRO %d.",
            *(f"{trained:,}", self.plan.records, self.origin.steps, world.size, world.device.type.upper()),
            *(self.origin.dtype, layout.tensor, layout.expert, layout.zero),
        )
        logger.info("%s", self.accumulator.setting)
        if late := [number for number in recipe.train.profile if number > self.origin.steps]:
            logger.warning("%s: the run has no step %d to profile.", recipe.where("train.profile"), late[0])
        if warning := self.accumulator.setting.small_batch_warning():
            logger.warning("%s", warning)
        self._report_skipped()

    def _record(self, metrics: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.folder.append(METRICS, metrics)
            self.monitors.metrics(metrics)

    def _report_skipped(self) -> None:
        faults = list({fault: None for dataset in self.inputs.datasets for fault in dataset.skipped})
        if len(faults) > len(self._reported_faults) and self.world.rank == 0:
            self.folder.note_faults(fault for fault in faults if fault not in self._reported_faults)
            path = self.folder.write_skipped(faults)
            logger.warning("Skipped %d record(s), listed in %s. The first: %s", len(faults), path, faults[0])
            self._reported_faults.update(faults)

    def _facts(self) -> dict[str, Any]:
        versions = {package: version(package) for package in ("torch", "deepspeed", "transformers")}
        return {
            "versions": {"vltrain": vltrain.__version__, **versions},
            "ranks": self.world.size,
            "device": self.world.device.type,
            "dtype": self.origin.dtype,
            "weight_bytes": sum(
                held.nbytes
                if isinstance(held := self.zero.model.value_of(name), Quantised)
                else blank.numel() * self.dtype.itemsize
                for name, blank in self.weights.skeleton.named_parameters()
            ),
            "records": self.plan.records,
            "steps": self.origin.steps,
            "data_fingerprint": self.inputs.fingerprint,
            "sources": self.origin.sources,
        }


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
