"""The parameters that a recipe trains."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from torch import nn

from vltrain.checkpoint.adapters.lora import LoraSettings
from vltrain.checkpoint.adapters.targets import ALL_LINEAR, KINDS, endings, projections, targeted, whole_modules
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import SCORE_HEAD
from vltrain.checkpoint.runs.skeleton import lora_of, skeleton_of
from vltrain.errors import UserError, suggestion
from vltrain.layers.linear import Linear
from vltrain.models.model import Model
from vltrain.parallel.mesh import Mesh
from vltrain.training.recipe.schema import Recipe

_TARGETS = "tune.lora.targets"
_SECTIONS = {"tune", "train", "export"}


@dataclass(frozen=True)
class ParameterGroup:
    component: str
    weight_decay: float
    is_spread: bool  # over expert-parallel ranks
    names: Sequence[str]


def lora_settings(recipe: Recipe) -> LoraSettings:
    return lora_of(recipe.model_dump(include=_SECTIONS))


def trainable_skeleton(folder: ModelFolder, recipe: Recipe, mesh: Mesh, tokens: Sequence[int] = ()) -> Model:
    """Without storage. Each component is unfrozen or given LoRA as the recipe says, and the `tokens` get rows."""
    model = skeleton_of(folder, recipe.model_dump(include=_SECTIONS), tokens, mesh)
    for component, mode in recipe.tune.trained().items():
        inside = model.components()[component].modules()
        if mode == "lora" and not any(isinstance(module, Linear) and module.lora for module in inside):
            raise UserError(
                f"{recipe.where(_TARGETS)}: no layer of the {component} component matches {_TARGETS}. Add attention "
                f"or mlp, or set tune.{component} to frozen or full."
            )
    return model


def check_targets(recipe: Recipe, folder: ModelFolder) -> None:
    """Each name under `tune.lora` must stand for something that the run can tune so."""
    lora, model = recipe.tune.lora, Model(folder.config)
    components = [name for name, mode in recipe.tune.trained().items() if mode == "lora"]
    if not components:
        return
    known, modules = projections(model, folder.family), set().union(*whole_modules(model, folder.family).values())
    for target in (each for each in lora.targets if each not in (*KINDS, ALL_LINEAR)):
        owners = [each.component for each in known if each.is_named(target)]
        if set(owners).isdisjoint(components):
            names = {endings(name)[0] for each in known if each.component in components for name in each.names}
            cure = suggestion(target, {*KINDS, ALL_LINEAR, *names})
            if owners:
                cure = f"It is in the {owners[0]} component, so set tune.{owners[0]} to lora."
            elif target in modules:
                cure = "List it under tune.lora.modules_to_save to train it in full."
            _refuse(recipe, _TARGETS, f"'{target}' is no projection that the run tunes by LoRA. {cure}")
    tuned = [each for component in components for each in targeted(known, component, lora.targets)]
    for key in ("rank_pattern", "alpha_pattern"):
        for target in getattr(lora, key):
            if not any(each.is_named(target) for each in tuned):
                cure = suggestion(target, {endings(each.names[0])[0] for each in tuned})
                _refuse(recipe, f"tune.lora.{key}", f"'{target}' names none of the targets. {cure}")
    for name in lora.modules_to_save:
        if recipe.tune.language != "lora" or name not in modules:
            cure = suggestion(name, {each for each in modules if "." not in each})
            fault = f"'{name}' is no embedding, head or norm of a language model that is tuned by LoRA."
            _refuse(recipe, "tune.lora.modules_to_save", f"{fault} {cure}")
    stacks = Counter(each.path for each in tuned if each.path.endswith(".expert_up") and len(each.parts) == 1)
    if 1 in stacks.values():
        _refuse(recipe, _TARGETS, "PEFT holds the experts' gate_proj and up_proj as one. Target both, or neither.")
    if lora.dora and any(each.is_parameter for each in tuned):
        fault = "PEFT opens no adapter with DoRA on experts or routers."
        _refuse(recipe, "tune.lora.dora", f"{fault} Set {_TARGETS} to [attention, mlp], or leave DoRA off.")


def _refuse(recipe: Recipe, key: str, message: str) -> NoReturn:
    raise UserError(f"{recipe.where(key)}: in {key}, {message}")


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
