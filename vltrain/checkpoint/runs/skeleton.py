"""The model that a run trains, from its recipe as a checkpoint stores it."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from vltrain.checkpoint.adapters.input_files import unpacked
from vltrain.checkpoint.adapters.lora import LoraSettings, attach_lora
from vltrain.checkpoint.adapters.targets import whole_modules
from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.checkpoint.new_tokens import listed_tokens, with_new_tokens
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.parallel.mesh import SINGLE, Mesh


def as_trained(base: ModelFolder, origin: Mapping[str, Any]) -> ModelFolder:
    """The base, with the run's new tokens, the files that it took from a starting adapter, and its head."""
    folder = with_new_tokens(base, listed_tokens(origin["export_files"][SETTINGS_FILE]))
    folder = folder.overlaid(unpacked(origin.get("adapter_files", {})))
    return folder.with_head(TypeAdapter(ScoreConfig).validate_python(origin["head"])) if origin.get("head") else folder


def lora_of(recipe: Mapping[str, Any]) -> LoraSettings:
    lora = {key: value for key, value in recipe["tune"]["lora"].items() if key != "trainable_tokens"}
    return LoraSettings(**lora, seed=recipe["train"]["seed"], base_model=recipe["export"].get("base_model"))


def skeleton_of(folder: ModelFolder, recipe: Mapping[str, Any], tokens: Sequence[int], mesh: Mesh = SINGLE) -> Model:
    """Without storage. Each component is unfrozen or given LoRA as the recipe says, and the `tokens` get rows."""
    model, tune, settings = Model(folder.config, mesh), recipe["tune"], lora_of(recipe)
    for component, module in model.components().items():
        if tune[component] == "full":
            module.requires_grad_(True)
        elif tune[component] == "lora":
            attach_lora(model, component, folder.family, settings)
    if tune["language"] == "lora" and settings.modules_to_save:
        for parameter, names in whole_modules(model, folder.family).items():
            model.get_parameter(parameter).requires_grad_(not names.isdisjoint(settings.modules_to_save))
    whole = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    model.decoder.add_token_rows(*(() if name in whole else tokens for name in (EMBEDDING, TIED_HEAD)))
    if folder.config.decoder.score:
        model.decoder.score.requires_grad_(True)
    return model
