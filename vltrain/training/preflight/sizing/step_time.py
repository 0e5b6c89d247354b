"""How long a step takes on GPUs, by calculation."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vltrain.layers.block import Block
from vltrain.layers.linear import Linear
from vltrain.layers.moe import MoE
from vltrain.models.media_encoder import patches_per_pass
from vltrain.ops.cross_entropy import rows_per_chunk
from vltrain.training.batching.cost import runs_reference
from vltrain.training.preflight.sizing.rates import BETWEEN_HOSTS, PER_COLLECTIVE, PER_KERNEL, Rates
from vltrain.training.preflight.sizing.stacks import Layer
from vltrain.training.preflight.sizing.traffic import plan_traffic, zero_traffic

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan

_TO_HOST = 20e9  # bytes a second, for an offloaded optimizer
_HOST_UPDATE = 3e8  # parameters a second, of Adam on a rank's share of the cores


class Passes(NamedTuple):
    """Seconds, or other costs, of one layer."""

    forward: float
    backward: float
    skipped: float = 0  # the part of `forward` that recomputing leaves out


# The host's seconds for a layer, whatever its tokens: about what `benchmarks.calculated_mfu` finds on a busy core.
_HOST_BLOCK, _HOST_LORA = Passes(6e-4, 5e-4), Passes(6e-5, 8e-5)
_HOST_MOE, _HOST_DISPATCH = Passes(3.5e-4, 3e-4), Passes(1e-3, 5e-4)
_HOST_RECOMPUTING, _HOST_COLLECTIVE = 1.5e-3, 1.2e-4
_SLOW_HOST = 1.25
# DeepSpeed's hooks, as assumed: for a trained parameter's gradient, and under stage 3 for gathering any parameter.
_HOST_GRADIENT, _HOST_GATHER = 6e-5, 1.5e-4


class StepTime(NamedTuple):
    """In seconds."""

    compute: float  # the forward and backward passes' kernels
    collectives: float  # of tensor and expert parallelism; none is taken to overlap the kernels
    zero: float  # ZeRO's collectives, and its sums of gradients
    update: float
    python: float  # the passes' own, on the host
    hooks: float  # DeepSpeed's, on the host

    @property
    def host(self) -> float:
        """It runs ahead of the device."""
        return self.python + self.hooks

    @property
    def device(self) -> float:
        return self.compute + self.collectives + self.zero

    @property
    def total(self) -> float:
        return max(self.device, self.host) + self.update

    @property
    def on_a_slow_host(self) -> float:
        """Hosts differ far more than cards of one kind, and the loader's threads take their share of the GIL."""
        return max(self.device, _SLOW_HOST * self.host) + self.update


def plan_time(execution: "ExecutionPlan") -> StepTime:
    share, recomputed = execution.share, execution.recomputed_layers
    rates = Rates.of(execution.assumed_gpu, execution.dtype)
    count, tower = share.micro_batches, execution.folder.config.tower
    forwards = 1 + runs_reference(execution.recipe)
    decoder = _Stack(execution, rates, share.tokens / count, share.keys, execution.is_quantised)
    costs = [count * each for each in decoder.costs(execution.decoder_layers, recomputed, forwards, 1)]
    if tower and share.patches:
        runs = count if execution.trains_tower else max(count, share.patches / patches_per_pass(execution.device))
        whole = len(tower.unwindowed_layers) / tower.depth if tower.window else 1
        view = min(share.view, 4096)  # a larger record likely has several
        keys = whole * view + (1 - whole) * (tower.window or 0) ** 2
        stack = _Stack(execution, rates, share.patches / runs, keys, is_quantised=False)
        more = stack.costs(execution.tower_layers, recomputed * execution.trains_tower, 1, execution.trains_tower)
        costs = [each + runs * other for each, other in zip(costs, more, strict=True)]
    compute, calls, host = costs
    compute += _head_seconds(execution, rates)
    zero, update, hooks = _zero_seconds(execution, rates)
    collectives = calls * PER_COLLECTIVE + _layers_traffic_seconds(execution, rates)
    return StepTime(compute, collectives, zero, update, host, hooks)


def tiled_rows(rows: float, experts: int, size: int) -> float:
    """In the tiles of `ops.gpu.grouped`, which needs Triton to import. Each expert's last one is half empty."""
    return rows + experts * (32 if size > 2 else 16 if rows <= 16 * experts else 128) / 2


class _Stack(NamedTuple):
    """One pass through the decoder's or the tower's layers."""

    execution: "ExecutionPlan"
    rates: Rates
    tokens: float
    keys: float  # for each query
    is_quantised: bool

    def costs(self, layers: Sequence[Layer], recomputed: int, forwards: int, backwards: int) -> list[float]:
        """The device's seconds, the collectives, and the host's seconds."""
        again, totals = Counter(layer.block for layer in layers[:recomputed]), [0.0, 0.0, 0.0]
        for block, count in Counter(layer.block for layer in layers).items():
            linears = [each for each in block.modules() if isinstance(each, Linear)]
            calls = self._collectives(block, linears)
            costs = (self._device(block, linears), calls, self._host(block, linears, calls))
            for at, cost in enumerate(costs):
                totals[at] += count * (cost.forward * forwards + cost.backward * backwards)
                totals[at] += again[block] * (cost.forward - cost.skipped)
            totals[2] += _HOST_RECOMPUTING * again[block]
        return totals

    def _device(self, block: Block, linears: Sequence[Linear]) -> Passes:
        mixer, mlp, rates = block.config.mixer, block.mlp, self.rates
        width, ranks = block.width, block.group.size
        # The elements that the kernels between the matmuls read and write, for each token.
        residual, in_mixer = width / ranks, mixer.activations(ranks)
        forward, backward = 9 * residual + in_mixer.moved_forward, 8 * residual + in_mixer.moved_backward
        top_k, dense = (mlp.config.top_k, getattr(mlp, "shared", None)) if isinstance(mlp, MoE) else (0, mlp)
        last, summed = mlp.expert_down if isinstance(mlp, MoE) else mlp.down, (1 + top_k) * width * bool(top_k)
        if isinstance(mlp, MoE):
            inner = top_k * last.inputs.local
            moved = summed + (summed + 2 * top_k * width) * (mlp.experts.group.size > 1)
            forward += 3 * inner + moved + 3 * width * bool(dense)
            backward += 5 * inner + moved + 2 * summed * mlp.expert_up.weight.requires_grad
            backward += (3 + 12 * bool(dense)) * width  # the input's gradient has several parts
        if dense:
            inner, gated = dense.down.inputs.local, dense.config.gated
            forward, backward = forward + (2 + gated) * inner, backward + (3 + 2 * gated) * inner
        per_element = self.tokens * self.execution.dtype.itemsize / rates.memory
        mixing = self.tokens * mixer.token_flops(self.keys) / ranks / rates.attention
        products = {each: self._linear(each, top_k, each is last) for each in linears}
        starting = (6 + 4 * bool(top_k)) * PER_KERNEL
        return Passes(
            starting + forward * per_element + mixing + sum(each.forward for each in products.values()),
            starting + backward * per_element + 2.5 * mixing + sum(each.backward for each in products.values()),
            products[last].skipped + summed * per_element,
        )

    def _linear(self, linear: Linear, top_k: int, is_last: bool) -> Passes:
        *stack, outputs, inputs = linear.shape
        rates, size, experts = self.rates, self.execution.dtype.itemsize, stack[0] if stack else 1
        rows, rate = (self.tokens * top_k, rates.grouped) if stack else (self.tokens, rates.matmul)
        weights = outputs * inputs * experts
        moved = size * (weights + rows * (inputs + outputs))

        def product(is_fused: bool) -> float:
            """An expert's is our own kernel if it gathers its rows or adds LoRA's update, and otherwise torch's."""
            tiled = tiled_rows(rows, experts, size) if stack and is_fused else rows
            return PER_KERNEL + max(2 * tiled * inputs * outputs / rate, moved / rates.memory)

        forward, backward = product(bool(linear.lora) or not is_last), product(bool(linear.lora) or is_last)
        backward += product(False) * linear.weight.requires_grad
        if self.is_quantised and linear.lora_target:
            decoding = PER_KERNEL + weights * (size + 0.6) / rates.memory
            forward, backward = forward + decoding, backward + decoding
        skipped, large = forward, product(False)
        if linear.lora:  # its thin products are bound by memory. An expert's wide side is read by token, not by row
            narrow, factors = rows * min(inputs, outputs), experts * linear.lora.rank * (inputs + outputs)
            read = (narrow, 1.2 * narrow) if stack else (rows * (inputs + outputs), rows * (2 * inputs + 1.3 * outputs))
            forward += 2 * PER_KERNEL + (read[0] + factors) * size / rates.memory
            backward += 4 * PER_KERNEL + (read[1] + 2 * factors) * size / rates.memory
            skipped += 0 if stack else PER_KERNEL + rows * outputs * size / rates.memory  # x·Aᵀ is still needed
            groups, per_element = len(linear.lora.groups), rows * size / rates.memory
            if linear.lora.dropout:  # each projection writes and reads an input of its own, and a gradient for it
                forward += (2 * groups - 1) * PER_KERNEL + (3 * groups - 1) * inputs * per_element
                backward += (4 * groups - 2) * PER_KERNEL + (7 * groups - 3) * inputs * per_element
            if linear.lora.dora:  # with dropout, it also multiplies the dropped input by the weight
                passes, again = ((7, 6), large) if linear.lora.dropout else ((2, 3), 0)
                forward += PER_KERNEL + passes[0] * outputs * per_element + again
                backward += 3 * PER_KERNEL + passes[1] * outputs * per_element + again
                skipped = 0
        return Passes(forward, backward, skipped * is_last)

    def _collectives(self, block: Block, linears: Sequence[Linear]) -> Passes:
        forward = backward = 0
        if block.group.size > 1:  # a parameter that every rank holds whole also sums its gradient
            whole = sum(1 + each.lora.dora for each in linears if each.lora) + 2 * block.mixer_norm.weight.requires_grad
            forward, backward = 4, 4 + whole
        if isinstance(block.mlp, MoE) and block.mlp.experts.group.size > 1:
            forward, backward = forward + 4, backward + 3
        return Passes(forward, backward)

    def _host(self, block: Block, linears: Sequence[Linear], calls: Passes) -> Passes:
        is_moe = isinstance(block.mlp, MoE)
        counted = [
            (1, _HOST_BLOCK),
            (is_moe, _HOST_MOE),
            (is_moe and self.execution.mesh.expert.size > 1, _HOST_DISPATCH),
            (sum(map(_lora_host_work, linears)), _HOST_LORA),
            (_HOST_COLLECTIVE, calls),
        ]
        return Passes(*(sum(count * each[side] for count, each in counted) for side in (0, 1)))


def _lora_host_work(linear: Linear) -> float:
    """As a multiple of plain LoRA's on a dense layer, going by the kernels that each starts."""
    if not (lora := linear.lora):
        return 0
    for_dropout = len(lora.groups) * (2 if lora.dora else 1) if lora.dropout else 0
    return (2 if linear.experts else 1) + for_dropout + lora.dora


def _head_seconds(execution: "ExecutionPlan", rates: Rates) -> float:
    if execution.recipe.scores:
        return 0
    decoder, share, size = execution.skeleton.decoder, execution.share, execution.dtype.itemsize
    columns, is_trained = decoder.embedding.vocabulary.local, decoder.head.weight.requires_grad
    products = 2 + is_trained + execution.recipe.task_class.needs_logprobs + runs_reference(execution.recipe)
    # A trained head sums each chunk's gradient in float32.
    sums = share.targets / rows_per_chunk(columns, execution.device.type) + 2 * share.micro_batches
    moved = 3 * size * share.targets + is_trained * sums * (8 + size) * decoder.config.width
    return columns * (2 * products * share.targets * decoder.config.width / rates.matmul + moved / rates.memory)


def _on_a_host(execution: "ExecutionPlan", ranks: int, stride: int) -> int:
    """Of a group's ranks, which lie `stride` apart. Tensor-parallel peers are neighbours, and experts' come next."""
    per_host = execution.ranks_per_host
    is_within = execution.nodes == 1 or per_host % (ranks * stride) == 0
    return ranks if is_within else max(1, min(ranks - 1, per_host // stride))


def _ring_rate(execution: "ExecutionPlan", rates: Rates, ranks: int, stride: int) -> float:
    """Between hosts, a ring uses the network cards of all its ranks."""
    near = _on_a_host(execution, ranks, stride)
    return rates.link if near == ranks else min(rates.link, near * BETWEEN_HOSTS)


def _layers_traffic_seconds(execution: "ExecutionPlan", rates: Rates) -> float:
    sent, tensor, expert = plan_traffic(execution), execution.mesh.tensor.size, execution.mesh.expert.size
    far = (expert - _on_a_host(execution, expert, tensor)) / max(1, expert - 1)
    per_routed_byte = max((1 - far) / rates.link, far / BETWEEN_HOSTS)
    return sent.tensor / _ring_rate(execution, rates, tensor, 1) + sent.expert * per_routed_byte


def _zero_seconds(execution: "ExecutionPlan", rates: Rates) -> tuple[float, float, float]:
    """The device's in the micro-batches, the update's, and the host's."""
    layout, held, count = execution.recipe.parallel, execution.parameters, execution.share.micro_batches
    trained, size = [each for each in held if each.is_trained], execution.dtype.itemsize
    own = sum(each.copies * each.elements / each.replicas for each in trained)
    whole = sum(each.copies * each.elements for each in trained)
    device = count * (2 * size * whole + 8 * (whole if layout.zero == 1 else own)) / rates.memory
    for each in held:
        stride = layout.tensor * (layout.expert if each.is_spread else 1)
        device += zero_traffic(execution, each) / _ring_rate(execution, rates, each.replicas, stride)
    update = own * 60 / rates.memory  # the norm, clipping and Adam
    if layout.offload:
        update = own * (4 * (count if layout.zero > 1 else 1) + size) / _TO_HOST + own / _HOST_UPDATE
    host = _HOST_GRADIENT * sum(each.copies for each in trained)
    if layout.zero == 3:
        host += 2 * _HOST_GATHER * sum(each.copies for each in held if each.replicas > 1)
    return device, update, count * host
