"""Which weights a run trains."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vltrain.training.recipe.values import Beta, Mode, PositiveAmount, PositiveCount, Section

COMPONENTS = ("vision", "connector", "language")


def _split(names: Any) -> Any:
    """Other tools take `q_proj,v_proj`, and no module's name has a comma or a space."""
    return names.replace(",", " ").split() if isinstance(names, str) else names


_Names = Annotated[list[str], BeforeValidator(_split)]


class Lora(Section):
    rank: PositiveCount = 16
    """The LoRA rank, which PEFT calls `r`."""
    alpha: PositiveAmount = 32
    """The LoRA update is scaled by `alpha / rank`."""
    dropout: Beta = 0.0
    """The share of a projection's inputs that its LoRA factors don't see in training."""
    rslora: bool = False
    """Rank-stabilised LoRA, which scales the update by `alpha / sqrt(rank)` instead."""
    dora: bool = False
    """[DoRA](tuning.md#dora), which also trains the length of each row of a targeted weight."""
    targets: _Names = ["attention", "mlp", "experts"]
    """The [target modules](tuning.md#targets): `attention`, `mlp` and `experts`, `all-linear` for all three, or
    projections by name, such as `q_proj`. `mlp` includes an MoE model's shared expert."""
    rank_pattern: dict[str, PositiveCount] = {}
    """Other ranks for some targets, by name, as in `{v_proj: 4}`."""
    alpha_pattern: dict[str, PositiveAmount] = {}
    """The same for `alpha`."""
    modules_to_save: _Names = []
    """The language model's embedding, head or norms to [train in full](tuning.md#whole-modules) beside LoRA, by name,
    as in `[embed_tokens, lm_head]`."""
    trainable_tokens: Literal["auto"] | bool | list[str] = "auto"
    """The tokens whose [rows of the embedding and the head](tokens.md#trainable-tokens) are trained beside LoRA.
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

    @property
    def changes_base(self) -> bool:
        """Whether any of the model's own weights are trained."""
        return "full" in self.trained().values() or bool(self.lora.modules_to_save)
