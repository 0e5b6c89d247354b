"""Write what a LoRA run trained in PEFT's format."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from vltrain.checkpoint.adapters.factors import Update
from vltrain.checkpoint.adapters.lora import MAGNITUDE, LoraSettings, alpha_of, tuned_projections
from vltrain.checkpoint.adapters.targets import Projection
from vltrain.checkpoint.adapters.token_rows import INDICES, VALUES
from vltrain.checkpoint.export import Reader, split_parts, whole_tensors
from vltrain.checkpoint.fingerprint import fingerprint
from vltrain.checkpoint.folder import INPUT_FILES, SETTINGS_FILE, Files, ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.model_files import copy_model_files, without_local_paths, write_files
from vltrain.checkpoint.names import TIED_HEAD, part_path, published_name, stored_tensors
from vltrain.checkpoint.tensor_file import Pending, write_tensors
from vltrain.layers.moe import ExpertLinear
from vltrain.models.model import Model

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
ADAPTER_FORMAT = 1


@dataclass
class Adapter:
    base: ModelFolder
    settings: LoraSettings
    config: dict[str, Any]
    tensors: dict[str, Pending] = field(default_factory=dict)

    def write(self, target: Path, export_files: Files, quantize: str | None = None) -> None:
        """With the run's tokenizer, processor and template. What PEFT has no place for goes in a file of ours."""
        target.mkdir(parents=True)
        inputs = {name: content for name, content in export_files.items() if name in INPUT_FILES}
        copy_model_files(self.base, target, inputs, with_config=False)
        # PEFT refuses dropout beside target_parameters, even where it would only run the adapter.
        config = {**self.config, "lora_dropout": 0.0 if "target_parameters" in self.config else self.settings.dropout}
        optional = {
            "quantize": quantize,
            "own_files": [name for name in INPUT_FILES if name in self.base.overlay and name not in inputs],
        }
        settings = {
            "format": ADAPTER_FORMAT,
            "files": without_local_paths(export_files),
            "base": fingerprint(self.base),
            **{key: value for key, value in optional.items() if value},
        }
        write_files(target, {CONFIG_FILE: config, SETTINGS_FILE: settings})
        write_tensors(target / TENSORS_FILE, self.tensors, torch.float32)

    def add(self, name: str, tensor: Tensor) -> None:
        self.tensors[PREFIX + name] = Pending.of(tensor)

    def add_factors(self, module: str, a: Tensor, b: Tensor) -> None:
        self.add(f"{module}.lora_A.weight", a)
        self.add(f"{module}.lora_B.weight", b)

    def add_target(self, name: str, is_parameter: bool, rank: int, scale: float) -> None:
        self.config.setdefault("target_parameters" if is_parameter else "target_modules", []).append(name)
        settings, alpha = self.settings, alpha_of(scale, rank, self.settings.rslora)
        is_uniform = not (settings.rank_pattern or settings.alpha_pattern)  # then only the experts' stacks differ
        pattern = rf".*\.{name.rpartition('.')[2]}" if is_uniform else re.escape(name)
        for key, own, usual in (("rank_pattern", rank, settings.rank), ("alpha_pattern", alpha, settings.alpha)):
            if not math.isclose(own, usual):
                self.config.setdefault(key, {})[pattern] = own

    def add_experts(self, parameter: str, updates: Sequence[Update], is_inner: bool) -> None:
        """PEFT has one pair of factors for a stack of experts, and nests the wrapper of a module's first stack.

        Projections with factors of their own become one update of their joint rank, with a block-diagonal B.
        """
        scale, a = updates[0].scale, torch.cat([each.a for each in updates], -2)
        each_b = [each.b * (each.scale / scale) for each in updates]
        b = torch.stack([torch.block_diag(*expert) for expert in zip(*each_b, strict=True)])
        self.add_target(parameter, True, b.shape[-1], scale)
        self.add_factors(
            parameter.rpartition(".")[0] + ".base_layer" * is_inner,
            rearrange(a, "experts rank i -> (experts rank) i"),
            rearrange(b, "experts o rank -> o (rank experts)"),
        )

    def add_linear(self, weight: str, update: Update, is_parameter: bool) -> None:
        module = weight.removesuffix(".weight")
        self.add_target(weight if is_parameter else module, is_parameter, update.rank, update.scale)
        self.add_factors(module, update.a, update.b)
        if update.magnitude is not None:
            self.add(f"{module}.{MAGNITUDE}", update.magnitude)


def _config(folder: ModelFolder, settings: LoraSettings) -> dict[str, Any]:
    base, revision = folder.hub_revision or (None, None)  # a local path is private, and would mean nothing to others
    task: dict[str, Any] = {"task_type": "SEQ_CLS" if folder.config.decoder.score else "CAUSAL_LM"}
    if folder.config.tower and not folder.config.decoder.score:  # no task type stands for its class
        mapping = {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"}
        task = {"task_type": None, "auto_mapping": mapping}
    return {
        "peft_type": "LORA",
        **task,
        "base_model_name_or_path": settings.base_model or base,
        "revision": revision if settings.base_model in (None, base) else None,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        **{key: True for key, is_on in (("use_rslora", settings.rslora), ("use_dora", settings.dora)) if is_on},
        "bias": "none",
        "inference_mode": True,
        "target_modules": [],
    }


def _updates(model: Model, tuned: Sequence[Projection], settings: LoraSettings, read: Reader) -> Iterator[Update]:
    """Of one layer's projections, without the zeros that pad them."""
    path = tuned[0].path
    all_a, all_b = (split_parts(model, name, read(name)) for name in (f"{path}.lora_a", f"{path}.lora_b"))
    magnitudes = split_parts(model, name := f"{path}.lora_magnitude", read(name)) if settings.dora else None
    for each in tuned:
        rank = settings.rank_of(each)
        a, b = all_a[each.parts[0]], torch.cat([all_b[part] for part in each.parts], -2)
        magnitude = torch.cat([magnitudes[part] for part in each.parts]) if magnitudes else None
        yield Update(a[..., :rank, :], b[..., :rank], settings.scale_of(each), magnitude)


def make_adapter(model: Model, weights: Weights, settings: LoraSettings, read: Reader) -> Adapter:
    """The LoRA factors, the token rows, and whole copies of what was tuned in full."""
    family = weights.folder.family
    names = family.layouts[family.adapter_layout]
    adapter = Adapter(weights.folder, settings, _config(weights.folder, settings))
    layers = {path: list(own) for path, own in groupby(tuned_projections(model, family), key=lambda each: each.path)}
    for path, tuned in layers.items():
        updates = list(_updates(model, tuned, settings, read))
        targets = [published_name(names, f"{part_path(path, each.parts[0])}.weight") for each in tuned]
        if isinstance(model.get_submodule(path), ExpertLinear):
            is_inner = path.endswith("expert_up") and part_path(path, "expert_down") in layers
            adapter.add_experts(targets[0], updates, is_inner)
        else:
            for target, update in zip(targets, updates, strict=True):
                adapter.add_linear(target, update, tuned[0].is_parameter)

    for path, rows in model.token_rows():
        if model.config.decoder.tied and f"{path}.weight" == TIED_HEAD:
            continue  # PEFT ties the rows too
        module = published_name(names, f"{path}.weight").removesuffix(".weight")
        adapter.config.setdefault(INDICES, {})[module] = list(rows.tokens)
        adapter.add(f"{module}.{VALUES}", read(f"{path}.rows.weight"))

    whole, whole_modules = whole_tensors(model, read), set()
    for name, stored in stored_tensors(weights.skeleton, names).items():
        if model.get_parameter(stored.pieces[0].parameter).requires_grad:
            adapter.tensors[PREFIX + name] = whole(stored)
            whole_modules.add(name.rpartition(".")[0])
    outermost = [
        name for name in sorted(whole_modules) if not any(name.startswith(f"{other}.") for other in whole_modules)
    ]
    adapter.config["modules_to_save"] = outermost or None
    return adapter
