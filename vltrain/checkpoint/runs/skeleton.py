"""The model that a checkpoint's run was training, rebuilt from the checkpoint's origin."""

from typing import Any

from pydantic import TypeAdapter

from vltrain.checkpoint.adapters.lora import LoraSettings, attach_lora
from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder
from vltrain.checkpoint.new_tokens import listed_tokens, with_new_tokens
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model


def as_trained(base: ModelFolder, origin: dict[str, Any]) -> ModelFolder:
    """The base, with the run's new tokens and under its head."""
    base = with_new_tokens(base, listed_tokens(origin["export_files"].get(SETTINGS_FILE, {})))
    return base.with_head(TypeAdapter(ScoreConfig).validate_python(origin["head"])) if origin.get("head") else base


def lora_of(origin: dict[str, Any]) -> LoraSettings:
    lora = origin["recipe"]["tune"]["lora"]
    return LoraSettings(lora["rank"], lora["alpha"], lora["targets"], origin["recipe"]["train"]["seed"])


def skeleton_of(folder: ModelFolder, origin: dict[str, Any]) -> Model:
    """Undivided and without storage. The checkpoint holds the parameters that require a gradient."""
    model, tokens = Model(folder.config), origin.get("trainable_tokens", ())
    for component, module in model.components().items():
        if (mode := origin["recipe"]["tune"][component]) == "full":
            module.requires_grad_(True)
        elif mode == "lora":
            attach_lora(model, component, folder.family.layouts[0], lora_of(origin))
    model.decoder.add_token_rows(tokens, tokens)
    if folder.config.decoder.score:
        model.decoder.score.requires_grad_(True)
    return model
