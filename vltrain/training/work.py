"""What tokens and patches cost, so that ranks get equal work."""

from collections.abc import Sequence

from vltrain.data.dataset import Dataset
from vltrain.data.plan import share_out
from vltrain.layers.block import BlockConfig
from vltrain.layers.mlp import MLPConfig
from vltrain.models.model import ModelConfig
from vltrain.training.recipe import Recipe

_PASSES = {"frozen": 1, "lora": 2, "full": 3}  # forward, the inputs' gradient, and the weights'


def shares_of(dataset: Dataset, indices: Sequence[int], recipe: Recipe, ranks: int) -> list[list[int]]:
    """Each data-parallel rank's records."""
    per_patch = patch_cost(dataset.pipeline.folder.config, recipe)
    costs = [dataset.lengths[index] + int(dataset.patches[index] * per_patch) for index in indices]
    return [[indices[item] for item in share] for share in share_out(costs, ranks)]


def patch_cost(config: ModelConfig, recipe: Recipe) -> float:
    """The tower's arithmetic for one patch, as a multiple of the decoder's for one token."""
    if not config.tower:
        return 0.0
    tower = config.tower.depth * _weights_passed(config.tower.block, config.tower.width)
    decoder = sum(_weights_passed(block, config.decoder.width) for block in config.decoder.blocks)
    return tower * _PASSES[recipe.tune.vision] / (decoder * max(2, _PASSES[recipe.tune.language]))


def _weights_passed(block: BlockConfig, width: int) -> int:
    def columns(mlp: MLPConfig | None) -> int:
        return mlp.inner * (2 + mlp.gated) if mlp else 0

    attention, mlp = block.attention, block.mlp
    inner = columns(mlp) if isinstance(mlp, MLPConfig) else 3 * mlp.top_k * mlp.inner + columns(mlp.shared)
    return width * (2 * (attention.heads + attention.kv_heads) * attention.head_size + inner)
