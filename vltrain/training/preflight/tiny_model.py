"""A tiny random model with a real one's structure: its heads, experts, vocabulary, tokenizer and processor."""

from dataclasses import replace
from pathlib import Path

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import TIED_HEAD, stored_tensors
from vltrain.checkpoint.tensor_file import Pending, write_tensors
from vltrain.layers.block import BlockConfig
from vltrain.layers.mlp import MLPConfig
from vltrain.layers.rotary import Rotary
from vltrain.models.connectors import ResamplerConfig
from vltrain.models.model import Model, ModelConfig

_WIDTH, _TOWER_WIDTH, _INNER, _HEAD_SIZE = 32, 24, 40, 8


class TinyModelFolder(ModelFolder):
    def __init__(self, model: str, weights: Path, revision: str | None = None) -> None:
        self._weights = weights
        super().__init__(model, revision=revision)
        self.config, self.quantisation = _shrink(self.config), None

    def weight_files(self) -> list[Path]:
        return [self._weights]

    def write_weights(self) -> None:
        generator, tensors = torch.Generator().manual_seed(0), {}
        for name, stored in stored_tensors(Model(self.config), self.family.layouts[0]).items():
            if not (self.config.decoder.tied and stored.pieces[0].parameter == TIED_HEAD):
                is_gain = len(stored.shape) == 1 and not name.endswith("bias")
                spread = 0.2 if len(stored.shape) == 1 else stored.joined_shape[-1] ** -0.5
                tensors[name] = Pending.of(torch.empty(stored.shape).normal_(is_gain, spread, generator=generator))
        write_tensors(self._weights, tensors, torch.float32)


def _shrink(config: ModelConfig) -> ModelConfig:
    kinds = list(dict.fromkeys(config.decoder.blocks))  # dense or sparse, with a window or without
    blocks = tuple(map(_shrink_block, kinds * 2 if len(kinds) == 1 else kinds))
    decoder = replace(config.decoder, width=_WIDTH, blocks=blocks)
    if not (tower := config.tower):
        return ModelConfig(decoder)
    tower = replace(
        tower,
        width=_TOWER_WIDTH,
        depth=2,
        block=_shrink_block(tower.block),
        unwindowed_layers=(1,) if tower.unwindowed_layers else (),
        taps=(0,) if tower.taps else (),
    )
    connector = config.connector
    return ModelConfig(
        decoder,
        tower,
        replace(connector, head_size=_HEAD_SIZE) if isinstance(connector, ResamplerConfig) else connector,
    )


def _shrink_block(block: BlockConfig) -> BlockConfig:
    mlp = replace(block.mlp, inner=_INNER)
    if not isinstance(mlp, MLPConfig) and mlp.shared:
        mlp = replace(mlp, shared=replace(mlp.shared, inner=_INNER))
    rotary = _shrink_rotary(block.rotary) if block.rotary else None
    return replace(block, mixer=block.mixer.with_head_size(_HEAD_SIZE), mlp=mlp, rotary=rotary)


def _shrink_rotary(rotary: Rotary) -> Rotary:
    kept = [index * len(rotary.axes) * 2 // _HEAD_SIZE for index in range(_HEAD_SIZE // 2)]
    return replace(
        rotary, frequencies=tuple(rotary.frequencies[i] for i in kept), axes=tuple(rotary.axes[i] for i in kept)
    )
