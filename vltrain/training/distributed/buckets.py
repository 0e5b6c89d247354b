"""The sizes of training's buffers. DeepSpeed's defaults suit large models only, and would hold a small one whole."""

from dataclasses import dataclass

import torch

from vltrain.models.model import Model

MICRO_BATCHES_AHEAD = 2  # whose pixels the loader decodes while one is trained


def norm_piece(device: torch.device) -> int:
    """The elements of a gradient that are copied to float64 at once, for its norm. A CPU's heap can reuse so many."""
    return 1 << 21 if device.type == "cpu" else 1 << 25


@dataclass(frozen=True)
class Buckets:
    """In elements."""

    gradients: int  # reduced in one call
    prefetch: int  # weights that stage 3 gathers ahead of their use
    kept_whole: int  # stage 3 doesn't release a parameter as small as this, such as a norm or a LoRA factor
    update: int  # of stage 3's partition, stepped in one call

    @staticmethod
    def of(skeleton: Model) -> "Buckets":
        trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
        layer = max(sum(parameter.numel() for parameter in block.parameters()) for block in skeleton.decoder.layers)
        return Buckets(min(trained, 2 * layer, 50_000_000), layer, 32 * skeleton.config.decoder.width, 100_000_000)
