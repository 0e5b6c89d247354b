"""The parameters of one tensor- and expert-parallel rank."""

import re
from collections import Counter
from typing import NamedTuple

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.quantisation import choose_scheme
from vltrain.models.model import Model
from vltrain.parallel.mesh import Mesh
from vltrain.platform.device import DTYPES
from vltrain.training.evaluation.judge import judge_mesh
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.parameters import under_zero


class Held(NamedTuple):
    """A parameter, and its like in the other layers."""

    name: str
    elements: int
    bytes: float
    is_trained: bool
    is_spread: bool  # over expert-parallel ranks
    replicas: int  # the ranks that ZeRO can divide it among
    copies: int


def held_parameters(skeleton: Model, recipe: Recipe, folder: ModelFolder, dtype: torch.dtype) -> list[Held]:
    """A quantised checkpoint is taken to have quantised the same layers as vltrain would."""
    scheme = choose_scheme(recipe.tune.quantize, folder.quantisation) or folder.quantisation
    sizes = dict.fromkeys(skeleton.quantisable(), scheme.bits / 8) if scheme else {}
    owned = {parameter for module in under_zero(skeleton, recipe) for parameter in module.parameters()}
    mesh, counts = skeleton.mesh, Counter[Held]()
    for name, each in skeleton.named_parameters():
        is_spread = skeleton.shard_of(name).is_spread
        replicas = (mesh.expert_data if is_spread else mesh.data).size if each in owned and name not in sizes else 1
        size = each.numel() * sizes.get(name, dtype.itemsize)
        counts[Held(re.sub(r"\.\d+\.", ".", name), each.numel(), size, each.requires_grad, is_spread, replicas, 1)] += 1
    return [each._replace(copies=count) for each, count in counts.items()]


def judge_bytes(folder: ModelFolder, mesh: Mesh, dtype: torch.dtype) -> int:
    """Beside a run in `dtype`. If that is float32, the device may have nothing narrower."""
    size = max(dtype.itemsize, DTYPES.get(folder.stored_dtype, torch.float32).itemsize)
    return size * sum(each.numel() for each in Model(folder.config, judge_mesh(folder, mesh.tensor)).parameters())
