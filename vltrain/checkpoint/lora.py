"""Give a model's projections LoRA factors: one pair for each published projection, as PEFT has them."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

import torch

from vltrain.checkpoint.names import part_path, published_name
from vltrain.layers.linear import Linear
from vltrain.models.family import Names
from vltrain.models.model import Model


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    targets: Collection[str]
    seed: int


def projections(path: str, linear: Linear, names: Names) -> dict[str, list[str]]:
    """The linear layer's parts, by the published weight that holds them."""
    groups: dict[str, list[str]] = {}
    for part in linear.outputs:
        groups.setdefault(published_name(names, f"{part_path(path, part)}.weight"), []).append(part)
    return groups


def attach_lora(model: Model, component: str, names: Names, settings: LoraSettings) -> None:
    inside = set(model.components()[component].modules())
    for path, linear in model.linears():
        # A connector is neither attention nor MLP, so asking for LoRA on it is enough.
        wanted = linear.lora_target in settings.targets or (component == "connector" and linear.lora_target)
        if linear in inside and wanted:
            groups = projections(path, linear, names)
            shape = (*linear.weight.shape[:-2], settings.rank, linear.inputs.size)
            a = torch.cat([_initial_a(shape, settings.seed, name) for name in groups], -2)
            widths = [sum(linear.outputs[part].local for part in parts) for parts in groups.values()]
            linear.add_lora(a, widths, settings.alpha / settings.rank)


def _initial_a(shape: tuple[int, ...], seed: int, name: str) -> torch.Tensor:
    """PEFT's distribution, drawn from the seed and the name alone, so that no layout changes it."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
