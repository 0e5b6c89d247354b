"""`vltrain check`: a recipe's faults and its memory plan, without weights or a GPU."""

from contextlib import closing, nullcontext, suppress

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.index import Scope
from vltrain.errors import UserError, located
from vltrain.inputs.tokenizer import has_tokenizer
from vltrain.platform.device import DTYPES, choose_dtype, dtype_name, memory
from vltrain.platform.paths import typed_path
from vltrain.training.checkpoints import Checkpoint, Checkpoints, DamagedError
from vltrain.training.data_check import Faults, report_data, shown
from vltrain.training.identity import refuse_other_recipe
from vltrain.training.monitors import usable_monitors
from vltrain.training.preparation import Materials, check_ranks, data_files, open_model, prepare
from vltrain.training.recipe import Recipe
from vltrain.training.run_folder import RunFolder
from vltrain.training.sizing.memory import plan_memory
from vltrain.training.sizing.search import USABLE_SHARE, best_layout, fits
from vltrain.training.sizing.setting import Setting
from vltrain.training.sizing.traffic import plan_traffic
from vltrain.training.tasks import make_task
from vltrain.training.verify import verify
from vltrain.training.world import ONE_PROCESS


def check(recipe: Recipe, gpus: int | None, gpu_bytes: float | None, also_verify: bool, decode: bool) -> None:
    """Print the findings. A fault, or a layout that doesn't fit, is an error."""
    folder, layout = open_model(recipe), recipe.parallel
    ranks = gpus or max(torch.cuda.device_count(), layout.tensor * layout.expert)
    check_ranks(recipe, ranks)
    materials, fault, faults = None, None, Faults()
    usable_monitors(recipe)
    try:
        _check_output(recipe)
        if has_tokenizer(folder) or also_verify:
            materials = prepare(recipe, folder, scope=Scope(decode=decode), on_fault=faults)
            make_task(recipe, materials.train)
            report_data(recipe, materials, faults, decode)
        else:
            for key in ("train", "validation"):
                data_files(recipe, key)
            print(f"The records were not checked: {folder.name} has no tokenizer, which training will need.")
    except UserError as error:
        fault = error  # the plan needs only the config, and is worth having all the same
    with closing(materials) if materials else nullcontext():
        if materials:
            folder = materials.pipeline.folder
        setting, capacity = _hardware(recipe, folder, materials, ranks, bool(gpus or gpu_bytes), gpu_bytes)
        _report_plan(setting)
        if fault:
            raise fault
        if faults.seen and recipe.data.on_error == "stop":
            raise UserError(
                f"{len(faults.seen):,} bad record(s) are listed above. Correct them, or set data.on_error to skip. "
                f"The first: {shown(next(iter(faults.seen)))}"
            )
        if faults.seen:
            print(f"{len(faults.seen):,} bad record(s), listed above, would be skipped.")
        if also_verify and materials:
            verify(recipe, materials.train, ranks)
        if not capacity:
            print("Give --gpu-memory to learn whether it fits.")
        elif setting.device.type == "cpu" and not fits(setting, capacity):  # it is likely meant for another machine
            print("That is too much for this host. Give --gpus and --gpu-memory to plan for another.")
        else:
            _report_fit(setting, capacity)


def _check_output(recipe: Recipe) -> None:
    path = typed_path(recipe.output)
    with located(recipe.where("output")):
        if finished := RunFolder(path).inspect():
            refuse_other_recipe(recipe, finished.recipe, "a finished run")
        for newest in Checkpoints(path / "checkpoints", ONE_PROCESS).paths()[:1]:
            with suppress(DamagedError):  # the run passes over it
                refuse_other_recipe(recipe, Checkpoint.open(newest).manifest.origin.recipe, "checkpoints")


def _hardware(
    recipe: Recipe, folder: ModelFolder, materials: Materials | None, ranks: int, is_named: bool, capacity: float | None
) -> tuple[Setting, float | None]:
    """The GPUs that the user named, or else this host."""
    device = torch.device("cuda" if is_named or torch.cuda.is_available() else "cpu")
    if capacity or (is_named and not torch.cuda.is_available()):
        dtype = DTYPES.get(recipe.train.dtype, torch.bfloat16)
    else:
        dtype = DTYPES[choose_dtype(recipe.train.dtype, torch.bfloat16, device).name]
        capacity = memory(device)[1] / (ranks if device.type == "cpu" else 1)
    return Setting(recipe, folder, ranks, device, dtype, materials.train if materials else None), capacity


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def _report_plan(setting: Setting) -> None:
    layout, load, plan, sent = setting.recipe.parallel, setting.load, plan_memory(setting), plan_traffic(setting)
    print(
        f"\nMemory per rank, calculated for {setting.ranks} {setting.device.type.upper()} rank(s) "
        f"in {dtype_name(setting.dtype)}: tensor {layout.tensor}, expert {layout.expert}, ZeRO {layout.zero}"
        f"{', offload' * layout.offload}."
    )
    source = "in the data" if setting.data else "that the recipe allows"
    notes = {
        "activations": f"{load.tokens:,} tokens{f' and {load.patches:,} patches' * bool(load.patches)}, the largest "
        f"micro-batch {source}{', recomputed' * setting.recomputes}",
        "offloaded": "in host memory",
    }
    for name in ("weights", "gradients", "optimizer", "activations", "buffers", "runtime", "total", "offloaded"):
        if name != "offloaded" or plan.offloaded:
            print(f"  {name:<12}{_gigabytes(getattr(plan, name)):>12}  {notes.get(name, '')}".rstrip())
    if setting.ranks > 1:
        parts = ", ".join(f"{name} {_gigabytes(size)}" for name, size in sent._asdict().items() if size)
        print(f"Each rank sends, in a step of {load.micro_batches} micro-batch(es): {parts}.")


def _report_fit(setting: Setting, capacity: float) -> None:
    if fits(setting, capacity):
        print(f"It fits in {_gigabytes(capacity)}.")
        return
    needs = (
        f"this layout needs {_gigabytes(plan_memory(setting).total)} on each rank, and so does not fit in "
        f"{USABLE_SHARE:.0%} of {_gigabytes(capacity)}."
    )
    if not (best := best_layout(setting, capacity)):
        raise UserError(
            f"{needs} No layout on {setting.ranks} rank(s) does. Use more of them, LoRA, tune.quantize, a lower "
            "data.max_length, or no data.validation."
        )
    _report_plan(best)
    layout, settings = best.recipe.parallel, best.recipe.train
    keys = {f"parallel.{key}": getattr(layout, key) for key in ("tensor", "expert", "zero", "offload")}
    for key in ("micro_batch_tokens", "activation_checkpointing"):
        if getattr(settings, key) != getattr(setting.recipe.train, key):
            keys[f"train.{key}"] = getattr(settings, key)
    raise UserError(f"{needs} This one fits: {' '.join(f'{key}={value}'.lower() for key, value in keys.items())}")
