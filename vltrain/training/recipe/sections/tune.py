"""Which weights a run trains."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from vltrain.training.recipe.values import (
    Mode,
    PositiveAmount,
    PositiveCount,
    Section,
    as_list,
)

COMPONENTS = ("vision", "connector", "language")


class Lora(Section):
    rank: PositiveCount = 16
    """The LoRA rank, which PEFT calls `r`. There is no LoRA dropout."""
    alpha: PositiveAmount = 32
    """The LoRA update is scaled by `alpha / rank`."""
    targets: Annotated[list[Literal["attention", "mlp", "experts"]], BeforeValidator(as_list)] = [
        "attention",
        "mlp",
        "experts",
    ]
    """The target modules. `mlp` includes an MoE model's shared expert. Routers, embeddings and the head never get
    LoRA."""
    trainable_tokens: Literal["auto"] | bool | list[str] = "auto"
    """The tokens whose [rows of the embedding and the head](exports.md#trainable-tokens) are trained beside LoRA.
    `auto` takes the chat template's markers if the model has never learned to write them, as in a base model. `true`
    always takes them, `false` never does, and a list names the tokens."""


class Tune(Section):
    vision: Mode = "frozen"
    """How the vision tower (the vision encoder) is trained. Use `frozen` to freeze it, `lora` for LoRA, or `full` for
    full fine-tuning."""
    connector: Mode = "frozen"
    """The same choice of `frozen`, `lora` or `full` for the connector, which is also called the projector, merger or
    aligner."""
    language: Mode = "lora"
    """The same choice of `frozen`, `lora` or `full` for the language model."""
    lora: Lora = Lora()
    quantize: Literal["nf4"] | None = None
    """`nf4` turns on [QLoRA](quantisation.md#qlora), which holds the language model's frozen projections in 4 bits."""

    def trained(self) -> dict[str, str]:
        """The mode of each component that isn't frozen."""
        return {name: getattr(self, name) for name in COMPONENTS if getattr(self, name) != "frozen"}
