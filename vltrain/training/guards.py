"""What stops a run that would learn nothing, or nonsense."""

import math
from collections.abc import Sequence

from vltrain.errors import UserError
from vltrain.training.batching.loader import Step
from vltrain.training.batching.source import ExampleSource
from vltrain.training.distributed.zero import StepResult
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Progress

FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


def must_repeat(progress: Progress, loss: float, result: StepResult) -> bool:
    """Move float16's loss scale. A step whose gradient overflowed is run again, so that no record goes untrained."""
    if math.isfinite(result.grad_norm):
        progress.steps_at_scale += 1
        if progress.steps_at_scale >= _STEPS_BEFORE_DOUBLING:
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale * 2, 0
        return False
    if not math.isfinite(loss) or progress.loss_scale <= 1:
        return False
    progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
    return True


def check_finite(step: Step, loss: float, result: StepResult, source: ExampleSource) -> None:
    if not (math.isfinite(loss) and math.isfinite(result.grad_norm)):
        raise UserError(
            f"the {'gradient' if math.isfinite(loss) else 'loss'} of step {step.number} is not finite. The checkpoints "
            "are from before it. Branch from one (train.resume_from) with a lower train.lr or a wider train.dtype, or "
            f"check the step's records: {', '.join(map(source.where, step.indices))}."
        )


def check_update(step: int, is_finite: bool, newest: Checkpoint | None) -> None:
    """A step's loss is from before its update, so only the next step would notice this."""
    if not is_finite:
        kept = f"The newest checkpoint is {newest.path}" if newest else "There is no earlier checkpoint"
        raise UserError(
            f"training diverged: after the update of step {step}, the model's weights or outputs are not finite (NaN "
            f"or infinity), so it was not saved. {kept}. Start a run with a lower train.lr or a wider train.dtype."
        )


def still_awaiting(awaiting: Sequence[str], step: Step, loss: float, result: StepResult, recipe: Recipe) -> list[str]:
    """The components that have had no gradient yet. One that should have had it by now is an error."""
    left = [component for component in awaiting if not result.component_norms[component] > 0]
    for component in left:
        if (step.has_media or component == "language") and loss > 0:
            raise UserError(
                f"{recipe.where(f'tune.{component}')}: the {component} component got no gradient in step "
                f"{step.number}, so it would not learn. Check that media come before the answers, or set it to frozen."
            )
    return left


def check_all_learned(awaiting: Sequence[str]) -> None:
    if awaiting:
        raise UserError(
            f"{' and '.join(sorted(awaiting))} got no gradient in any step. Check that media come before answers, or "
            "train for longer."
        )
