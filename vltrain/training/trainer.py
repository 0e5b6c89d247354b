"""The training loop."""

import logging
import math
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import vltrain
from vltrain.checkpoint.loading import Weights
from vltrain.data.plan import Plan
from vltrain.engine.media_encoder import FeatureCache, MediaEncoder
from vltrain.errors import UserError, located
from vltrain.platform.device import DTYPES, choose_dtype, dtype_name, memory
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation import Evaluator
from vltrain.training.exporting import export_run
from vltrain.training.loader import Loader, Step
from vltrain.training.objective import Objective, Tally
from vltrain.training.preparation import Materials, prepare
from vltrain.training.progress import ProgressDisplay
from vltrain.training.recipe import Recipe
from vltrain.training.run_folder import Run, RunFolder
from vltrain.training.tuning import frozen_stages, lora_settings, make_trainable, rate_factor
from vltrain.training.world import World, join_world, launched_ranks
from vltrain.training.zero import StepResult, Zero, check_dtype

logger = logging.getLogger(__name__)


def train(recipe: Recipe) -> Run:
    """Run a recipe to its export, alone or as one of a launcher's ranks. A finished run is returned as it is."""
    if launched_ranks() % recipe.parallel.tensor:
        raise UserError(
            f"{recipe.where('parallel.tensor')}: parallel.tensor is {recipe.parallel.tensor}, but {launched_ranks()} "
            "rank(s) were started. Start a multiple of it, with deepspeed --num_gpus."
        )
    run = Run(typed_path(recipe.output))
    with ExitStack() as stack:
        world = stack.enter_context(join_world(recipe.parallel.tensor))
        folder = stack.enter_context(closing(RunFolder(run.folder, recipe.filled_in())))
        with located(recipe.where("output")):
            world.on_first(folder.is_finished)
        materials = stack.enter_context(closing(world.together(lambda: prepare(recipe))))
        with located(recipe.where("output")):
            if world.on_first(lambda: folder.is_finished(materials.fingerprint)):
                logger.warning("%s already holds this run, finished. Nothing to do.", run.folder)
                return run
        stack.enter_context(closing(Trainer(recipe, materials, folder, world))).run()
    logger.info("Done. Serve the model with: python %s", run.export / "server.py")
    return run


class Trainer:
    def __init__(self, recipe: Recipe, materials: Materials, folder: RunFolder, world: World) -> None:
        self.recipe, self.materials, self.folder, self.world = recipe, materials, folder, world
        settings, source = recipe.train, materials.pipeline.folder
        self.plan = Plan(len(materials.train), settings.batch_size, settings.seed)
        self.steps = settings.steps or settings.epochs * self.plan.steps_per_epoch
        self.dtype = choose_dtype(settings.dtype, torch.bfloat16, world.device)
        with located(recipe.where("train.dtype")):
            check_dtype(self.dtype)
        self.cache = FeatureCache(recipe.media.feature_cache_mb)
        shared_cache = self.cache if frozen_stages(recipe) == 2 else None
        self.evaluator = Evaluator(materials.validation, recipe, world, shared_cache) if materials.validation else None

        with located(recipe.where("model")):
            self.weights = world.together(lambda: Weights(source, world.mesh))
            self.model = self.weights.load(self.dtype, world.device)
        self.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        groups = make_trainable(self.model, recipe, source.family.layouts[0])
        self.trained_elements = sum(parameter.numel() for group in groups for parameter in group.parameters)
        recompute = (
            world.device.type != "cpu"
            if settings.activation_checkpointing == "auto"
            else settings.activation_checkpointing
        )
        self.balancing_weight = (
            source.config.decoder.balancing_weight if settings.router_aux_loss == "auto" else settings.router_aux_loss
        )
        objective = Objective(
            MediaEncoder(self.model, self.cache, frozen_stages(recipe), recompute), self.balancing_weight
        )
        self.zero = Zero(objective, groups, recipe, world.mesh, self.dtype)
        self._awaiting_gradient = set(recipe.tune.trained())
        self._reported_faults = 0

    def close(self) -> None:
        self.zero.close()

    def run(self) -> None:
        recipe, world = self.recipe, self.world
        world.together(self._check_room_to_evaluate)
        with located(recipe.where("output")):
            world.on_first(lambda: self.folder.start(self._facts()))
        logger.info(
            "Training %s parameters on %d records for %d steps: %d %s rank(s), %s, ZeRO %d.",
            *(f"{self.trained_elements:,}", self.plan.records, self.steps, world.size),
            *(world.device.type.upper(), dtype_name(self.dtype), recipe.parallel.zero),
        )
        self._report_skipped()
        loader = Loader(self.materials.train, self.plan, recipe.train.micro_batch_tokens, self.cache, world)
        with ProgressDisplay(self.steps, world.rank == 0) as display:
            if recipe.eval.at_start:
                self._evaluate(0, display)
            started = time.perf_counter()
            for step in loader.steps(self.steps):
                self._report_skipped()
                if step.records:  # else all of them turned out damaged, and were skipped
                    metrics = self._step(step)
                    seconds = time.perf_counter() - started
                    metrics.update(tokens_per_s=step.tokens / seconds, seconds=seconds)
                    self._record(metrics)
                    display.step(metrics)
                if step.number % recipe.eval.every == 0 or step.number == self.steps:
                    self._evaluate(step.number, display)
                started = time.perf_counter()
        if self._awaiting_gradient:
            raise UserError(
                f"{' and '.join(sorted(self._awaiting_gradient))} got no gradient in any step. Check that media come "
                "before answers, or train for longer."
            )
        lora = lora_settings(recipe) if "lora" in recipe.tune.trained().values() else None
        dtype = DTYPES.get(recipe.export.dtype, self.dtype)
        export_run(self.folder.path, self.model, self.weights, self.zero.read, lora, dtype, self.materials, world)

    def _step(self, step: Step) -> dict[str, Any]:
        tally = Tally()
        for micro in step.micro_batches:
            self.zero.backward(self.zero(micro, step, tally))
        factor = rate_factor(self.recipe.train, step.number, self.steps)
        rates = {component: rate * factor for component, rate in self.recipe.rates().items()}
        result = self.zero.step(rates)

        sums = [
            np.array(torch.as_tensor(value).tolist()) for value in (tally.loss, tally.balancing, tally.expert_tokens)
        ]
        loss, balancing, expert_tokens = map(sum, zip(*self.world.gather_shares(sums), strict=True))
        self._guard(step, float(loss), result)
        metrics: dict[str, Any] = {
            "step": step.number,
            "loss": float(loss / step.targets),
            "grad_norm": result.grad_norm if math.isfinite(result.grad_norm) else None,
            "lr": list(rates.values())[-1],
            **{f"grad_norm/{component}": norm for component, norm in result.component_norms.items()},
            **{f"lr/{component}": rate for component, rate in rates.items()},
        }
        if sparse_layers := self.model.config.decoder.sparse_layers:
            metrics["aux_loss"] = float(balancing / step.records)
            for layer, counts in zip(sparse_layers, np.asarray(expert_tokens), strict=True):
                metrics[f"expert_load/{layer}"] = (counts / counts.sum()).round(5).tolist()
        if self.model.config.tower:
            metrics["feature_cache_hits"] = self.cache.hits
        return metrics

    def _guard(self, step: Step, loss: float, result: StepResult) -> None:
        # In float16 an overflow is routine: DeepSpeed skips the update and lowers its loss scale.
        if not math.isfinite(loss) or (not math.isfinite(result.grad_norm) and self.dtype != torch.float16):
            records = ", ".join(self.materials.train.record(index).where for index in step.indices)
            raise UserError(
                f"the loss or gradient of step {step.number} is not finite. Lower train.lr, or check its records: "
                f"{records}."
            )
        for component, norm in result.component_norms.items():
            if norm > 0:
                self._awaiting_gradient.discard(component)
            elif component in self._awaiting_gradient and (step.has_media or component == "language") and loss > 0:
                raise UserError(
                    f"{self.recipe.where(f'tune.{component}')}: the {component} component got no gradient in step "
                    f"{step.number}, so it would not learn. Check that media come before the answers, or set it to "
                    "frozen."
                )

    def _evaluate(self, step: int, display: ProgressDisplay) -> None:
        if not self.evaluator:
            return
        display.evaluating()
        with self.zero.gathered():
            evaluation = self.evaluator(self.model.twin())
        self._record({"step": step, **{f"eval/{name}": value for name, value in evaluation.metrics.items()}})
        if self.world.rank == 0 and evaluation.rows:
            self.folder.write_generations(step, evaluation.rows)
        display.evaluation(step, evaluation.metrics)

    def _check_room_to_evaluate(self) -> None:
        free = memory(self.world.device)[0]
        if self.evaluator and self.zero.partitions_weights and self.weight_bytes > free:
            raise UserError(
                f"{self.recipe.where('data.validation')}: evaluation gathers {self.weight_bytes >> 20} MB of weights "
                f"on each rank, but {free >> 20} MB are free. Raise parallel.tensor, or leave out data.validation."
            )

    def _record(self, metrics: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.folder.append_metrics(metrics)

    def _report_skipped(self) -> None:
        faults = [fault for dataset in self.materials.datasets for fault in dataset.skipped]
        if len(faults) > self._reported_faults and self.world.rank == 0:
            path = self.folder.write_skipped(faults)
            logger.warning("Skipped %d record(s), listed in %s. The first: %s", len(faults), path, faults[0])
        self._reported_faults = len(faults)

    def _facts(self) -> dict[str, Any]:
        versions = {package: version(package) for package in ("torch", "deepspeed", "transformers")}
        return {
            "versions": {"vltrain": vltrain.__version__, **versions},
            "ranks": self.world.size,
            "device": self.world.device.type,
            "dtype": dtype_name(self.dtype),
            "weight_bytes": self.weight_bytes,
            "records": self.plan.records,
            "steps": self.steps,
            "data_fingerprint": self.materials.fingerprint,
        }
