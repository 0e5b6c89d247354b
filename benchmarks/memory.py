"""`vltrain check`'s plan beside the measured peak: `python -m benchmarks.memory recipe.yaml [key.path=value ...]`.

It trains for two steps on one rank. On a CPU the measure is the process's resident size. On a GPU it is what
torch's allocator reserved, with its gaps, so the plan's allowance for the runtime is left out.
"""

import sys
import tempfile

from vltrain import Recipe
from vltrain.platform.device import DTYPES
from vltrain.platform.gpus import gpu_of
from vltrain.training.job import open_job
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import plan_memory
from vltrain.training.profiling import capacity_of, peak_memory


def planned_and_measured(recipe: Recipe) -> tuple[float, float]:
    """In bytes. Call it in a fresh process."""
    with open_job(recipe) as job:
        data, device = job.inputs.train, job.world.device
        known = (DTYPES[job.origin.dtype], data, capacity_of(device), gpu_of(device))  # as the trainer has them
        plan = plan_memory(ExecutionPlan(recipe, data.pipeline.folder, 1, device, *known))
        job.fit()
    return plan.total if plan.is_cpu else plan.tensors, peak_memory(device)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as output:
        short = ["train.steps=2", "data.validation=", "eval=", f"output={output}"]
        planned, measured = planned_and_measured(Recipe.from_file(sys.argv[1], [*short, *sys.argv[2:]]))
    print(f"planned {planned / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB: {planned / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
