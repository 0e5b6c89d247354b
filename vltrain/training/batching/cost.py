"""What tokens and patches cost: for a step's `mfu`, and so that ranks get equal work."""

from collections.abc import Sequence

from vltrain.data.dataset import Dataset
from vltrain.data.plan import share_out
from vltrain.layers.block import BlockConfig
from vltrain.layers.mlp import MLPConfig
from vltrain.models.model import ModelConfig
from vltrain.parallel.mesh import Group
from vltrain.training.recipe.schema import Recipe

_PASSES = {"frozen": 1, "lora": 2, "full": 3}  # forward, the inputs' gradient, and the weights'


def own_share(dataset: Dataset, indices: Sequence[int], recipe: Recipe, ranks: Group) -> list[int]:
    """This data-parallel rank's records."""
    per_patch = patch_cost(dataset.pipeline.folder.config, recipe)
    costs = [dataset.lengths[index] + int(dataset.patches[index] * per_patch) for index in indices]
    return [indices[item] for item in share_out(costs, ranks.size)[ranks.rank]]


def patch_cost(config: ModelConfig, recipe: Recipe) -> float:
    """The tower's arithmetic for one patch, as a multiple of the decoder's for one token."""
    if not config.tower:
        return 0.0
    tower = config.tower.depth * _weights_passed(config.tower.block, config.tower.width)
    decoder = sum(_weights_passed(block, config.decoder.width) for block in config.decoder.blocks)
    return tower * _PASSES[recipe.tune.vision] / (decoder * max(2, _PASSES[recipe.tune.language]))


def model_flops(config: ModelConfig, recipe: Recipe, lengths: Sequence[int], targets: int, patches: int) -> float:
    """The operations that training needs for records of these lengths, with so many trained tokens and patches in all.

    A trained weight costs 6 for each token, and a frozen one that the gradient passes 4. Recomputation is not counted,
    nor are LoRA's factors, the routers, the connector and the tower's attention.
    """
    decoder, tower, tune = config.decoder, config.tower, recipe.tune
    has_backward, has_reference = bool(tune.trained()), runs_reference(recipe)
    passes = max(1 + has_backward, _PASSES[tune.language]) + has_reference
    weights = sum(lengths) * sum(_weights_passed(block, decoder.width) for block in decoder.blocks)
    weights += 0 if recipe.scores else targets * decoder.vocabulary * decoder.width
    mixing = sum(layers * mixer.sequence_flops(lengths) for mixer, layers in decoder.mixers.items())
    seen = patches * tower.depth * _weights_passed(tower.block, tower.width) if tower else 0
    return 2 * (weights * passes + seen * _PASSES[tune.vision]) + mixing * (1 + 2 * has_backward + has_reference)


def runs_reference(recipe: Recipe) -> bool:
    """Whether each micro-batch has a further forward pass, with the adapters off."""
    return recipe.task_class.has_reference and not (recipe.adapter or recipe.tune.changes_base)


def _weights_passed(block: BlockConfig, width: int) -> int:
    def columns(mlp: MLPConfig | None) -> int:
        return mlp.inner * (2 + mlp.gated) if mlp else 0

    mlp = block.mlp
    inner = columns(mlp) if isinstance(mlp, MLPConfig) else 3 * mlp.top_k * mlp.inner + columns(mlp.shared)
    return block.mixer.projection_weights(width) + width * inner
