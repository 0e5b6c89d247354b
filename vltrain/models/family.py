"""What a family file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vltrain.models.model import ModelConfig

Names = Mapping[str, str]
"""Our module or parameter names to the published ones, with `#` for an index.

Fused projections are listed one by one, and those that share a published name are stored joined. A published name
with one `#` more than ours is stored once per expert.
"""


class Transposed(str):
    """A published name whose last two dimensions are stored the other way round."""


@dataclass(frozen=True)
class Family:
    read: Callable[[dict[str, Any]], ModelConfig]  # from config.json
    layouts: tuple[Names, ...]  # every way in which checkpoints name and store the weights, the published one first
    processor: str = "text"  # a key of `inputs.processors.PROCESSORS`
    adapter_layout: int = 0  # the layout that matches transformers' modules, which is what PEFT looks for
    unused: Callable[[dict[str, Any]], tuple[str, ...]] = lambda config: ()  # prefixes of stored tensors never run


def nest(ours: str, theirs: str, names: Names) -> dict[str, str]:
    """Put both sides of `names` under a prefix."""
    return {ours + key: type(value)(theirs + value) for key, value in names.items()}
