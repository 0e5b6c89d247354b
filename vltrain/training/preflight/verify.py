"""`vltrain check --verify`: a tiny model in the recipe's layout, as real ranks, beside one process."""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from vltrain.checkpoint.adapters.lora import InitialValues
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.runs.skeleton import as_trained, lora_of, skeleton_of
from vltrain.data.dataset import Dataset
from vltrain.errors import UserError, command_line
from vltrain.training.distributed.placement import Placement
from vltrain.training.distributed.processes import run_ranks, visible_gpus
from vltrain.training.export.probes import probed_records
from vltrain.training.preflight.tiny_model import TinyModelFolder
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.folder import Run
from vltrain.training.run.retention import find_checkpoint

TOLERANCE = 1e-4
_ROUNDING = 2e-7  # of a float32 weight itself
_STEPS = 3
# The tiny copy starts from no stored weights, runs all its steps, and tells nobody of them.
_LEFT_OUT: dict[str, Any] = {
    **dict.fromkeys(("adapter", "eval", "export", "log", "callbacks"), True),
    "data": {"validation", "validation_split", "max_records"},
    "train": {"resume_from", "max_hours", "warmup_ratio", "profile"},
}
_LAYER = re.compile(r"^.*?\b\d+\.")


def verify(recipe: Recipe, data: Dataset, ranks: int) -> None:
    together = recipe.parallel.tensor * recipe.parallel.expert
    here = visible_gpus() or 2 * together  # two replicas are enough for ZeRO to divide its state
    if here < together:
        raise UserError(f"--verify needs {together} GPUs on this host, which has {here}. Run it on a larger one.")
    ranks = min(max(ranks, 2 * together), here) // together * together
    records = [data.record(index).where for index in probed_records(data, ranks // recipe.parallel.tensor + 2)]
    with tempfile.TemporaryDirectory(prefix="vltrain-verify-") as name:
        scratch = Path(name)
        folder = TinyModelFolder(recipe.model, scratch / "model.safetensors", recipe.revision)
        folder.write_weights()
        print(f"\nVerifying: {_STEPS} float32 steps of a tiny copy, on {ranks} rank(s) and on one.", flush=True)
        runs = []
        for side, count in (("layout", ranks), ("alone", 1)):
            values = _short_recipe(recipe, scratch / side, len(records) - 1, keeps_layout=side == "layout")
            (job_file := scratch / f"{side}.json").write_text(json.dumps({"recipe": values, "records": records}))
            _launch(count, job_file)
            runs.append(Run(scratch / side))
        errors = {key: _metric_error(runs, key) for key in ("loss", "grad_norm")}
        errors["weights"] = _weight_error(runs, folder)
    found = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    if not all(error <= TOLERANCE for error in errors.values()):
        raise UserError(
            f"this layout does not give one process's update here (relative errors: {found}). Don't train with it. "
            "Try another, or the versions of torch and DeepSpeed that vltrain was tested with."
        )
    if ranks == 1:
        print("This host has one GPU, so only the ZeRO stage and offload were tried: nothing was divided.")
    print(f"The layout matches one process. Relative errors: {found}; the limit is {TOLERANCE:.0e}.")


def _short_recipe(recipe: Recipe, output: Path, batch_size: int, keeps_layout: bool) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_unset=True, exclude=_LEFT_OUT)
    # The tiny model has neither an adapter's sizes nor its layers, so a name stands for that module in every layer.
    lora = values.get("tune", {}).get("lora", {})
    lora |= {key: [_LAYER.sub("", name) for name in lora[key]] for key in ("targets", "modules_to_save") if key in lora}
    lora |= {key: {_LAYER.sub("", name): own for name, own in lora[key].items()} for key in lora if "pattern" in key}
    # A large epsilon keeps Adam from hiding a gradient's scale, and a low limit keeps clipping active.
    adam = {"lr": 0.05, "adam_eps": 0.1, "max_grad_norm": 0.1, "schedule": "constant", "warmup_steps": 0}
    length = {"steps": _STEPS, "batch_size": max(1, batch_size), "save_every": _STEPS}
    train = {**values.get("train", {}), **adam, **length, "dtype": "float32"}
    return {**values, "output": str(output), "train": train, **({} if keeps_layout else {"parallel": {}})}


def _launch(ranks: int, job_file: Path) -> None:
    with job_file.with_suffix(".log").open("w+", errors="replace") as log:
        # A job of its own, even if this process is a task of another.
        if run_ranks(Placement(), ranks, ["-P", "-m", __name__, str(job_file)], log):
            log.seek(0)
            ending = log.read()[-4000:]
            raise UserError(f"training on {ranks} rank(s) failed on this installation. It ended with:\n{ending}")


def _metric_error(runs: list[Run], key: str) -> float:
    pairs = zip(*(run.metrics for run in runs), strict=True)
    return max(abs(ours[key] - alone[key]) / (abs(alone[key]) or 1) for ours, alone in pairs)


def _weight_error(runs: list[Run], tiny: TinyModelFolder) -> float:
    """The worst parameter's, against the size of its own update."""
    checkpoints = [find_checkpoint(run.folder) for run in runs]
    origin = checkpoints[0].manifest.origin
    weights = Weights(as_trained(tiny, origin.model_dump()))
    skeleton = skeleton_of(weights.folder, origin.recipe, origin.trainable_tokens)
    initial = InitialValues(skeleton, weights, lora_of(origin.recipe), torch.float32, torch.device("cpu"))
    states, errors = [checkpoint.state() for checkpoint in checkpoints], []
    for name in (name for name, parameter in skeleton.named_parameters() if parameter.requires_grad):
        start = initial(name)
        ours, alone = (state.weight(skeleton, name) for state in states)
        scale = (alone - start).norm() + _ROUNDING / TOLERANCE * start.norm()
        errors.append((ours - alone).norm() / scale.clamp(min=1e-30))
    return float(torch.stack(errors).max())


def _be_a_rank(job_file: Path) -> None:
    from vltrain.training.job import open_job

    content = json.loads(job_file.read_text())
    recipe = Recipe.model_validate(content["recipe"])
    folder = TinyModelFolder(recipe.model, job_file.with_name("model.safetensors"), recipe.revision)
    with command_line(verbose=False), open_job(recipe, folder, content["records"]) as job:
        job.fit()


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
