"""The settings of each task."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from vltrain.training.recipe.values import NUMBER, Amount, Name, PositiveAmount, Section, distinct


class Reward(Section):
    margin: Annotated[float, NUMBER] = 0.0
    """The margin in a [reward model's loss](scoring.md), for each pair that has no `margin` of its own."""
    center: Amount = 0.0
    """The coefficient of an extra loss that pulls the sum of a pair's two rewards towards 0."""


class Classify(Section):
    problem: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    """`single_label`, `multi_label` or `regression`. `auto` decides from the labels in the data."""
    labels: Annotated[list[Name], Field(min_length=1), AfterValidator(distinct)] | None = None
    """The names of the classes, in order. The default is the labels in the data, sorted."""
    class_weights: Literal["balanced"] | list[PositiveAmount] | dict[Name, PositiveAmount] | None = None
    """Weights the loss by class. Give `balanced`, a list of weights, or a mapping from class to weight."""


class Dpo(Section):
    beta: PositiveAmount = 0.1
    """DPO's beta. A higher value keeps the model closer to its reference model."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """The [loss on a pair](scoring.md#dpos-losses), which TRL calls `loss_type`."""
    sft_weight: Amount = 0.0
    """The weight of an extra loss: the mean cross-entropy of the chosen answers' tokens."""
