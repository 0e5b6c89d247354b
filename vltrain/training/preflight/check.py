"""`vltrain check`: a recipe's faults and its plan of memory and time, without weights or a GPU."""

import math
from contextlib import closing, nullcontext
from typing import NamedTuple

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.dataset import Dataset
from vltrain.data.index import Scope
from vltrain.errors import UserError, located
from vltrain.platform.device import DTYPES, choose_dtype, memory
from vltrain.platform.gpus import Gpu, gpu_of
from vltrain.platform.paths import typed_path
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.evaluation.judge import judge_of
from vltrain.training.monitors import usable_monitors
from vltrain.training.preflight.data_report import Faults, report_data, shown
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.report import report_fit, report_plan
from vltrain.training.preflight.verify import verify
from vltrain.training.recipe.checks import check_ranks
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sources import data_files
from vltrain.training.run.checkpoints import Checkpoints
from vltrain.training.run.earlier import EarlierRun
from vltrain.training.run.folder import RunFolder
from vltrain.training.run.identity import data_sources, model_settings, refuse_changes, source_changes
from vltrain.training.run.record_list import continued_sources
from vltrain.training.run.user_callbacks import callback_classes
from vltrain.training.starting.branch import refuse_own_output, start_of
from vltrain.training.starting.output import ExistingRun
from vltrain.training.starting.point import StartingPoint
from vltrain.training.starting.preparation import RunInputs, prepare
from vltrain.training.tasks import make_task
from vltrain.training.tuning.trainable_tokens import choose_trainable_tokens

_USUAL_GPUS_ON_A_HOST = 8


class Hardware(NamedTuple):
    """What the user said of it."""

    gpus: int | None = None  # over all hosts
    nodes: int | None = None
    gpu: Gpu | None = None
    memory: float | None = None  # bytes, of each


def check(recipe: Recipe, hardware: Hardware, also_verify: bool, decode: bool) -> None:
    """Print the findings. A fault, or a layout that doesn't fit, is an error."""
    refuse_own_output(recipe)
    output, refusal = RunFolder(typed_path(recipe.output)), None
    try:
        existing = ExistingRun.inspect(recipe, output, Checkpoints(output.path / "checkpoints", ONE_PROCESS))
    except UserError as error:
        existing, refusal = ExistingRun(output.path), error
    start = StartingPoint.open(recipe, ONE_PROCESS, existing)
    recipe, parent, folder = start.recipe, start.parent, start.model()
    ranks, _ = _ranks_and_nodes(recipe, hardware)
    check_ranks(recipe, ranks)
    inputs, fault, faults = None, None, Faults()
    usable_monitors(recipe)
    try:
        if refusal:
            raise refusal
        callback_classes(recipe)
        existing.check_recipe(recipe)
        if begun := existing.earlier():
            recipe = begun.continued(recipe)
        if folder.has_tokenizer or also_verify:
            files = start.origin.export_files if start.origin else None
            inputs = prepare(recipe, folder, scope=Scope(decode=decode), on_fault=faults, earlier_files=files)
            make_task(recipe, inputs.train)
            report_data(recipe, inputs, faults, decode)
            _check_sources(recipe, start, inputs, begun)
            if parent:
                begin = start_of(parent, recipe, data_sources(inputs.train, None), len(inputs.train))
                last = recipe.total_steps(len(inputs.train), begin)
                print(f"The run branches from {parent.path}, and so trains steps {parent.step + 1} to {last}.")
        else:
            for key in ("train", "validation"):
                data_files(recipe, key)
            print(f"The records were not checked: {folder.name} has no tokenizer, which training will need.")
    except UserError as error:
        fault = error  # the plan needs only the config, and is worth having all the same
    with closing(inputs) if inputs else nullcontext():
        if inputs:
            folder = inputs.pipeline.folder
        execution = _execution_plan(recipe, start, folder, inputs.train if inputs else None, hardware)
        report_plan(execution)
        if fault:
            raise fault
        datasets = inputs.datasets if inputs else []
        stopping = [each for each in faults.seen if not any(each in data.excused for data in datasets)]
        if stopping and recipe.data.on_error == "stop":
            raise UserError(
                f"{len(faults.seen):,} bad record(s) are listed above. Correct them, or set data.on_error to skip. "
                f"The first: {shown(stopping[0])}"
            )
        if faults.seen:
            print(f"{len(faults.seen):,} bad record(s), listed above, would be skipped.")
        if also_verify and inputs:
            verify(recipe, inputs.train, ranks)
        report_fit(execution)


def _check_sources(recipe: Recipe, start: StartingPoint, inputs: RunInputs, begun: EarlierRun | None) -> None:
    """All but the weights, which a check doesn't read."""
    if begun:
        sources = continued_sources(inputs, begun, recipe, RunFolder(typed_path(recipe.output)), ONE_PROCESS)
        with located(recipe.where("output")):
            sources["model"] = begun.sources["model"] | model_settings(inputs.pipeline.folder)
            sources["adapter"] = start.adapter_sources
            refuse_changes(recipe, source_changes(begun.sources, sources), "a run of different data or another model")


def _ranks_and_nodes(recipe: Recipe, hardware: Hardware) -> tuple[int, int]:
    here, gpus, nodes = torch.cuda.device_count(), hardware.gpus, hardware.nodes
    if not gpus and nodes and nodes > 1:
        gpus = (here or _USUAL_GPUS_ON_A_HOST) * nodes
    if not gpus:
        return max(here, recipe.parallel.tensor * recipe.parallel.expert), 1
    if not nodes:
        fewest = math.ceil(gpus / max(here, _USUAL_GPUS_ON_A_HOST))
        nodes = next(count for count in range(fewest, gpus + 1) if gpus % count == 0)
    if gpus % nodes:
        raise UserError(f"{nodes} hosts can't have equal shares of {gpus} GPU(s). --gpus counts those of all hosts.")
    return gpus, nodes


def _execution_plan(
    recipe: Recipe, start: StartingPoint, folder: ModelFolder, data: Dataset | None, hardware: Hardware
) -> ExecutionPlan:
    """On the GPUs that the user named, or else on this host."""
    ranks, nodes = _ranks_and_nodes(recipe, hardware)
    gpu, is_named = hardware.gpu, any(hardware)
    capacity = hardware.memory or (gpu.memory if gpu else None)
    device = torch.device("cuda" if is_named or torch.cuda.is_available() else "cpu")
    if capacity or (is_named and not torch.cuda.is_available()):
        dtype = DTYPES.get(recipe.train.dtype, torch.bfloat16)
    else:
        dtype, gpu = DTYPES[choose_dtype(recipe.train.dtype, torch.bfloat16, device).name], gpu_of(device)
        capacity = memory(device)[1] / (ranks if device.type == "cpu" else 1)
    judge = judge_of(recipe) if data else None  # without data, the judge may be what was refused
    tokens = choose_trainable_tokens(recipe, data, reads_weights=False, adapter=start.adapter) if data else ()
    return ExecutionPlan(recipe, folder, ranks, device, dtype, data, capacity, gpu, nodes, judge, tokens)
