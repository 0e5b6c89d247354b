"""LoRA's variants in one layer: against PEFT's layers with the same masks, and what the masks are like."""

from itertools import combinations
from unittest.mock import patch

import peft
import pytest
import torch
from torch import nn

from vltrain.errors import UserError
from vltrain.layers import linear as module
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.linear import Linear, Lora
from vltrain.layers.moe import MoE, MoEConfig
from vltrain.ops.kernels import kernels_for
from vltrain.parallel.mesh import SINGLE
from vltrain.parallel.shards import Split

CPU, INPUTS, RANK, ROWS = torch.device("cpu"), 24, 3, 19
WIDTHS = {"q": 12, "k": 5, "v": 7}
KEYS = DropoutKeys.of("0:1", [4, 9], [12, 7], CPU)


def filled(layer):
    generator = torch.Generator().manual_seed(0)
    for name, blank in list(layer.named_parameters()):
        path, _, leaf = name.rpartition(".")
        value = torch.randn(blank.shape, generator=generator) * 0.3 + (leaf == "lora_magnitude")
        setattr(layer.get_submodule(path), leaf, nn.Parameter(value, "lora" in leaf))
    return layer


def fused(lora, path="attention.qkv", inputs=INPUTS):
    layer = Linear(Split(inputs), {part: Split(width) for part, width in WIDTHS.items()}, bias=True)
    layer.path = path
    layer.add_lora(lora)
    return filled(layer)


def masks_of(layer, keys):
    """What each projection's input is multiplied by."""
    ones, dropout = torch.ones(len(keys), layer.inputs.local), layer.lora_factors(keys).dropout
    return [dropout.of(kernels_for(ones), ones, index) for index in range(len(layer.lora.groups))]


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return x * self.mask


def as_peft_has_it(layer, scales):
    """Separate projections, and PEFT's parameters under the names of ours."""
    lora, parts = layer.lora, [part for (part,) in layer.lora.groups]
    plain = nn.ModuleDict({part: nn.Linear(INPUTS, width) for part, width in WIDTHS.items()})
    sizes = list(WIDTHS.values())
    for own, weight, bias in zip(plain.values(), layer.weight.split(sizes), layer.bias.split(sizes), strict=True):
        own.weight.data, own.bias.data = weight.clone(), bias.clone()
    alphas = {part: scale * RANK for part, scale in zip(parts, scales, strict=True)}
    config = peft.LoraConfig(r=RANK, alpha_pattern=alphas, target_modules=parts, use_dora=lora.dora)
    peft.inject_adapter_in_model(config, plain)
    theirs = {}
    for ours, name in (
        ("lora_a", "lora_A"),
        ("lora_b", "lora_B"),
        *[("lora_magnitude", "lora_magnitude_vector")] * lora.dora,
    ):
        theirs[ours] = [getattr(plain[part], name).default.weight for part in parts]
        values = layer.get_parameter(ours).detach().split([len(each) for each in theirs[ours]])
        for parameter, value in zip(theirs[ours], values, strict=True):
            parameter.data = value.clone()
    for part, mask in zip(parts, masks_of(layer, KEYS.keys), strict=True) if lora.dropout else ():
        plain[part].lora_dropout["default"] = Masking(mask)
    return plain, theirs


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(("parts", "scales"), [("qkv", [2.0] * 3), ("qv", [0.5, 3.0]), ("k", [2.0])])
def test_results_gradients_and_merging_equal_peft_s(parts, scales, dropout, dora):
    layer = fused(Lora([[part] for part in parts], RANK, scales, dropout, dora))
    plain, theirs = as_peft_has_it(layer, scales)
    x, grad = torch.randn(ROWS, INPUTS, requires_grad=True), torch.randn(ROWS, sum(WIDTHS.values()))
    found, expected = layer(x, KEYS), torch.cat([each(x) for each in plain.values()], 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad, retain_graph=True) for y in (found, expected)))
    torch.autograd.backward([found, expected], [grad, grad])
    for name, parameters in theirs.items():
        exact = torch.cat([each.grad for each in parameters])
        torch.testing.assert_close(layer.get_parameter(name).grad, exact, atol=1e-4, rtol=1e-5)
    with torch.no_grad():
        for part in parts:
            plain[part].merge()
        merged = torch.cat([each.weight for each in plain.values()])
        torch.testing.assert_close(layer.merged(layer.weight, layer.lora_a, layer.lora_b, layer.lora_magnitude), merged)
        torch.testing.assert_close(layer(x), x @ merged.T + layer.bias)  # without keys, nothing is dropped


def test_dora_starts_as_the_base_and_a_row_of_zeros_stays_finite():
    layer, x = fused(Lora([["q"], ["v"]], RANK, [2.0] * 2, dora=True)), torch.randn(ROWS, INPUTS)
    layer.weight.data[1], layer.lora_b.data[:] = 0, 0
    layer.lora_magnitude.data = layer.initial_magnitude(layer.weight, torch.float32)
    torch.testing.assert_close(y := layer(x), x @ layer.weight.T + layer.bias)
    y.sum().backward()
    assert all(each.grad.isfinite().all() for each in layer.parameters() if each.requires_grad)


def test_dora_reads_the_weight_for_its_norms_only_after_a_change():
    layer, x = fused(Lora([["q"]], RANK, [2.0], dora=True)), torch.randn(ROWS, INPUTS)
    with patch.object(module, "squared_norms", wraps=module.squared_norms) as norms:
        for _ in range(3):
            layer(x).sum().backward()
        assert norms.call_count == 1
        layer.forget_gains()
        layer(x)
        assert norms.call_count == 2


def experts_with(lora_of):
    moe = MoE(MoEConfig(4, 2, 10, "silu", True), INPUTS, SINGLE)
    for name in ("expert_up", "expert_down"):
        layer = moe.get_submodule(name)
        layer.path = f"mlp.{name}"
        layer.add_lora(lora_of([[part] for part in layer.outputs]))
    return filled(moe)


def test_dora_on_stacked_experts_is_refused():
    with pytest.raises(UserError, match="Leave them out of the targets"):
        experts_with(lambda groups: Lora(groups, RANK, [2.0] * len(groups), dora=True))


def test_experts_with_dropout_equal_a_plain_loop_with_the_same_masks():
    moe, x = (
        experts_with(lambda groups: Lora(groups, RANK, [2.0] * len(groups), 0.3)),
        torch.randn(ROWS, INPUTS, requires_grad=True),
    )
    found, routing = moe(x, KEYS)
    keys, up, down = KEYS.of_choices(routing.chosen), moe.expert_up, moe.expert_down
    (of_gate, of_up), (of_down,) = masks_of(up, keys), masks_of(down, keys)
    assert (of_gate[0::2] != of_gate[1::2]).any(1).all()  # a token's two experts
    weights = (x @ moe.router.weight.T).softmax(1).gather(1, routing.chosen)
    weights, rows = (weights / weights.sum(1, keepdim=True)).flatten(), []

    def project(row, mask, weight, a, b):
        return weight @ row + 2.0 * b @ (a @ (row * mask))

    for choice, expert in enumerate(routing.chosen.flatten()):
        halves = zip(*(each[expert].chunk(2) for each in (up.weight, up.lora_a, up.lora_b)), strict=True)
        gate, values = (
            project(x[choice // 2], mask[choice], *own) for mask, own in zip((of_gate, of_up), halves, strict=True)
        )
        own = (each[expert] for each in (down.weight, down.lora_a, down.lora_b))
        rows.append(weights[choice] * project(nn.functional.silu(gate) * values, of_down[choice], *own))
    expected = torch.stack(rows).unflatten(0, (ROWS, 2)).sum(1)
    torch.testing.assert_close(found, expected)
    leaves, grad = [x, *(each for each in moe.parameters() if each.requires_grad)], torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (found, expected)), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_their_rate_and_are_independent(rate):
    def masks(seed="0:1", record=0, path="layers.0.attention.qkv"):
        layer = fused(Lora([["q"], ["k"], ["v"]], RANK, [1.0] * 3, rate), path, inputs=512)
        return masks_of(layer, DropoutKeys.of(seed, [record], [512], CPU).keys)

    first, *others = masks()
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    others += [masks(**change)[0] for change in ({"seed": "0:2"}, {"seed": "1:1"}, {"record": 1})]
    others += [masks(path="layers.1.attention.qkv")[0], first.roll(1, 0), first.roll(1, 1), first.roll(256, 1)]
    # With a mean of 0 and a variance of 1, so that a mean of n values or products has a deviation of 1 / √n.
    scores = [((each == 0).float() - rate) / (rate * (1 - rate)) ** 0.5 for each in (first, *others)]
    assert all(abs(each.mean()) < 4 / 512 for each in scores)
    assert all(abs((one * other).mean()) < 4 / 512 for one, other in combinations(scores, 2))
    for means in (scores[0].mean(0), scores[0].mean(1)):  # no feature or token is favoured
        assert float(means.var()) * 512 == pytest.approx(1, abs=0.25)
