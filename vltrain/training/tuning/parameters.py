"""The parameters that a recipe trains."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from vltrain.checkpoint.adapters.lora import LoraSettings, attach_lora
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import SCORE_HEAD
from vltrain.errors import UserError
from vltrain.models.model import Model
from vltrain.parallel.mesh import Mesh
from vltrain.training.recipe.schema import Recipe


@dataclass(frozen=True)
class ParameterGroup:
    component: str
    weight_decay: float
    is_spread: bool  # over expert-parallel ranks
    names: Sequence[str]


def lora_settings(recipe: Recipe) -> LoraSettings:
    lora = recipe.tune.lora
    return LoraSettings(lora.rank, lora.alpha, lora.targets, recipe.train.seed)


def trainable_skeleton(folder: ModelFolder, recipe: Recipe, mesh: Mesh, tokens: Sequence[int] = ()) -> Model:
    """Without storage. Each component is unfrozen or given LoRA as the recipe says, and the `tokens` get rows."""
    model = Model(folder.config, mesh)
    for component, mode in recipe.tune.trained().items():
        module = model.components()[component]
        if mode == "full":
            module.requires_grad_(True)
        else:
            attach_lora(model, component, folder.family.layouts[0], lora_settings(recipe))
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise UserError(
                f"{recipe.where('tune.lora.targets')}: no layer of the {component} component matches "
                f"tune.lora.targets. Add attention or mlp, or set tune.{component} to frozen or full."
            )
    model.decoder.add_token_rows(tokens, tokens)
    if folder.config.decoder.score:
        model.decoder.score.requires_grad_(True)
    return model


def parameter_groups(skeleton: Model, recipe: Recipe) -> list[ParameterGroup]:
    owners = {parameter: name for name, module in skeleton.components().items() for parameter in module.parameters()}
    groups = defaultdict(list)
    for name, parameter in skeleton.named_parameters():
        if parameter.requires_grad:
            decay = recipe.train.weight_decay if parameter.dim() > 1 else 0.0  # biases and norms don't decay
            owner = "head" if name.startswith(SCORE_HEAD) else owners[parameter]
            groups[owner, decay, skeleton.shard_of(name).is_spread].append(name)
    return [ParameterGroup(*key, names) for key, names in groups.items()]


def adds_gradients_in_place(recipe: Recipe, mesh: Mesh) -> bool:
    """With no other rank or device to send them to, a further micro-batch costs only an addition."""
    return recipe.parallel.zero == 2 and mesh.data.size == 1 and not recipe.parallel.offload


def under_zero(model: Model, recipe: Recipe) -> list[nn.Module]:
    """DeepSpeed neither divides nor waits for the frozen front of the vision path, so a cache hit may skip it."""
    *vision, language = model.components().values()
    return [*vision[frozen_stages(recipe) :], language]


def frozen_stages(recipe: Recipe) -> int:
    """How many of tower and connector, from the front, never change."""
    if recipe.tune.vision != "frozen":
        return 0
    return 2 if recipe.tune.connector == "frozen" else 1
