"""Adapters with random factors, each beside the model that merging it gives."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import peft
import torch

from tests.support.models.oracle import Oracle
from vltrain.checkpoint.adapters.lora import LoraSettings, attach_lora
from vltrain.checkpoint.adapters.writing import make_adapter
from vltrain.checkpoint.export import merged_tensors, write_export
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.models.model import Model


class Tuned(NamedTuple):
    adapter: Path
    merged: Path


def tuned(model, folder, seed, rank=3, tokens=(), **components):
    """As a run would write them. Components are `lora` unless named as `frozen` or `full`, and `tokens` get rows."""
    source, generator = ModelFolder(model), torch.Generator().manual_seed(seed)
    weights, skeleton = Weights(source), Model(source.config)
    settings = LoraSettings(rank, 2 * rank, ("attention", "mlp", "experts"), seed)
    for name, module in skeleton.components().items():
        if components.get(name, "lora") == "lora":
            attach_lora(skeleton, name, source.family, settings)
        elif components[name] == "full":
            module.requires_grad_(True)
    skeleton.decoder.add_token_rows(tokens, tokens)

    @cache
    def read(name):
        if name == "decoder.head.weight" and source.config.decoder.tied:
            return read("decoder.embedding.weight")
        parameter = skeleton.get_parameter(name)
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".rows.weight"):
            return noise * 0.15
        if "lora_" in name:
            return noise * 0.15 * parameter.shape[-1] ** -0.5
        return weights.parameter(name, torch.float32, torch.device("cpu")) + noise * 0.01 * parameter.requires_grad

    result = Tuned(folder / "adapter", folder / "merged")
    make_adapter(skeleton, weights, settings, read).write(result.adapter, {})
    write_export(result.merged, merged_tensors(skeleton, weights, read), source, torch.float32, {})
    return result


def from_peft(model, folder, **config):
    """PEFT's own adapter. Gives the oracle that runs it unmerged."""
    oracle = Oracle(model)
    torch.manual_seed(0)
    oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(**config))
    with torch.no_grad():
        for parameter in oracle.model.parameters():
            parameter += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    oracle.model.eval().save_pretrained(folder)
    return oracle


def in_peft(model, adapter):
    oracle = Oracle(model)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, adapter)
    return oracle


def assert_same_logprobs(first, second, conversations):
    """Of two oracles, for every token at every position."""
    for messages in conversations:
        torch.testing.assert_close(
            *(each.logits(messages).log_softmax(1) for each in (first, second)), atol=1e-4, rtol=0
        )
