"""How large the KV pool may be, once there is room for the largest pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vltrain.data.packing import Segment
from vltrain.engine.blocks import BLOCK_TOKENS, blocks_for
from vltrain.engine.media_encoder import PATCHES_PER_PASS
from vltrain.engine.options import EngineOptions
from vltrain.engine.runner import Runner, Work
from vltrain.engine.scheduler import MAX_SCORED_TOKENS
from vltrain.errors import UserError
from vltrain.inputs.processors.base import Arrangement, Processor
from vltrain.models.batch import Media
from vltrain.models.model import Model
from vltrain.parallel.collectives import all_reduce
from vltrain.platform.allocations import PeakBytes
from vltrain.platform.device import memory

_LARGEST_SIDE = 16384
_HOST_POOL_BYTES = 4 << 30


def largest_image(processors: Sequence[Processor], max_tokens: int) -> Arrangement | None:
    """The image with the most patches that a prompt can hold."""
    if not processors[0].folder.config.tower:
        return None
    sides = (int(_LARGEST_SIDE * 0.9**step) for step in range(64))
    sizes = [(side, side * quarters // 4) for side in sides for quarters in (4, 3, 1)]
    arrangements = [processor.arrange_image(*size) for processor in processors for size in sizes]
    fitting = (each for each in arrangements if sum(run.length for run in each.runs) <= max_tokens)
    return max(fitting, key=lambda each: sum(map(math.prod, each.grids)), default=None)


def pool_blocks(runner: Runner, options: EngineOptions, working_bytes: int) -> int:
    """The same number on every rank."""
    free, total = memory(runner.device)
    if runner.device.type == "cpu":  # the host has other uses, so a pool that wasn't asked for takes only half
        allowance = (free / options.ranks - working_bytes) / (1 if options.kv_cache_tokens else 2)
    else:
        allowance = (
            free - working_bytes - (0 if options.kv_cache_tokens else (1 - options.gpu_memory_utilization) * total)
        )
    # Attention copies one layer's keys and values out of the pool, and may pad them to twice their length.
    fitting = _least(runner, allowance // (_token_bytes(runner, 2) * BLOCK_TOKENS))
    if fitting < 1:
        raise UserError(
            f"no memory is left for the KV cache: {free >> 20} MB are free, and the largest pass needs "
            f"{working_bytes >> 20} MB. Lower max_image_tokens, max_num_batched_tokens or max_model_len, or use "
            "more ranks."
        )
    if options.kv_cache_tokens and blocks_for(options.kv_cache_tokens) > fitting:
        raise UserError(
            f"kv_cache_tokens is {options.kv_cache_tokens}, but memory holds {fitting * BLOCK_TOKENS}. Lower it."
        )
    if options.kv_cache_tokens:
        return blocks_for(options.kv_cache_tokens)
    longest, config = blocks_for(options.max_length(runner.model.config)), runner.model.config.decoder
    useful = options.max_num_seqs * longest
    if runner.device.type == "cpu":  # the prefix cache would in time fill all that it is given
        attention = config.blocks[0].attention
        block_bytes = (
            BLOCK_TOKENS * len(config.blocks) * 2 * attention.kv_heads * attention.head_size * runner.dtype.itemsize
        )
        useful = min(useful, max(longest, _HOST_POOL_BYTES // block_bytes))
    return min(fitting, useful)


def _token_bytes(runner: Runner, more_layers: int = 0) -> int:
    layers, two, _, heads, size = runner.pool.shape
    return (layers + more_layers) * two * heads * size * runner.dtype.itemsize


def working_bytes(runner: Runner, options: EngineOptions, image: Arrangement | None) -> int:
    """What the largest image and the largest step need, beyond the weights and the pool."""
    config, stages = runner.model.config, options.pipeline_parallel_size
    longest = max(1, _least(runner, memory(runner.device)[0] // _token_bytes(runner)))
    context = min(options.max_length(config), options.kv_cache_tokens or longest, longest)
    rows = min(options.max_num_batched_tokens, MAX_SCORED_TOKENS + options.max_num_seqs)
    in_transit = (
        stages * rows * config.decoder.vocabulary * 4 if stages > 1 and runner.model.decoder.is_last_stage else 0
    )
    if runner.device.type == "cpu":
        # A CPU would take minutes over such an image. Without storage, every tensor still has its true size.
        return in_transit + _dry_run(runner, partial(_run_largest, options=options, image=image, context=context))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    try:
        _run_largest(runner, options, image, context)
    except torch.OutOfMemoryError:
        raise UserError(
            "the largest allowed input doesn't fit the GPU. Lower max_image_tokens, max_num_batched_tokens or "
            "max_model_len, or use more ranks."
        ) from None
    return in_transit + torch.cuda.max_memory_reserved() - before


def packed_capacity(runner: Runner, options: EngineOptions, wanted: int) -> int:
    """How many of `wanted` tokens fit beside the pool in one pass for scores or embeddings, which isn't chunked."""

    def run(dry: Runner) -> None:
        dry.run(
            Work([Segment(np.zeros(tokens, np.int64), np.zeros((3, tokens), np.int64), np.arange(1))], wanted="hidden")
        )

    free, tokens = memory(runner.device)[0], wanted
    # A host gives a pool its pages only as they are used.
    room = _least(runner, 0.9 * (free / options.ranks - runner.pool.nbytes if runner.device.type == "cpu" else free))
    features = runner.model.config.feature_width * runner.dtype.itemsize * 2
    while tokens > 1 and (needed := _dry_run(runner, run) + tokens * features) > room:
        tokens = max(1, int(0.95 * tokens * room / needed))
    return tokens


def _least(runner: Runner, value: float) -> int:
    """Over all ranks."""
    least = torch.tensor(int(value), device=runner.device)
    for group in (runner.model.mesh.tensor, runner.model.mesh.pipeline):
        all_reduce(least, group, dist.ReduceOp.MIN)
    return int(least)


def _dry_run(runner: Runner, run: Callable[[Runner], None]) -> int:
    dry = Runner(_without_storage(runner.model, runner.dtype))
    with _AsFusedKernels(), PeakBytes(counts_meta=True) as allocations:
        run(dry)
    return allocations.peak


def _run_largest(runner: Runner, options: EngineOptions, image: Arrangement | None, context: int) -> None:
    config, mesh = runner.model.config, runner.model.mesh
    if config.tower and image and mesh.pipeline.rank == 0:
        patches, tokens = sum(map(math.prod, image.grids)), sum(run.length for run in image.runs)
        # Small images share a pass, and views beyond a few passes add only their output.
        copies = -(-PATCHES_PER_PASS[runner.device.type] // patches)
        values = torch.zeros(1, math.prod(config.tower.patch_shape)).expand(copies * patches, -1)
        runner.run(Work((), media_alone=[Media("largest", image.grids * copies, copies * tokens, values)]))
    # The last chunks of the longest prompts, whose blocks are all one, with as many rows of logits as a step can have.
    tokens = min(options.max_num_batched_tokens, options.kv_cache_tokens or options.max_num_seqs * context)
    chunk, rows = min(tokens, context), MAX_SCORED_TOKENS + options.max_num_seqs
    ids, positions, count = np.zeros(chunk, np.int64), np.zeros((3, chunk), np.int64), -(-tokens // chunk)
    segment = Segment(ids, positions, np.arange(min(chunk, -(-rows // count))), context - chunk)
    runner.make_pool(1)
    pending = runner.start(Work([segment] * count, [[0] * blocks_for(context)] * count))
    if mesh.pipeline.rank == mesh.tensor.rank == 0:
        pending().log_softmax(1)


def _without_storage(model: Model, dtype: torch.dtype) -> Model:
    """Whole, and so no smaller than any rank's share, but with one layer of each kind: layers keep nothing."""
    decoder, tower = model.config.decoder, model.config.tower
    if tower:
        tower = replace(tower, depth=max(1, len(tower.taps)), taps=tuple(range(len(tower.taps))))
    config = replace(model.config, decoder=replace(decoder, blocks=tuple(dict.fromkeys(decoder.blocks))), tower=tower)
    return Model(config).to(dtype)


class _AsFusedKernels(TorchFunctionMode):
    """Stands in where tensors without storage would take another path than real ones."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:  # it holds no scores, but it does turn its mask into numbers
            query, _, _, mask = args
            return [None if mask is None else mask.to(query.dtype), torch.empty_like(query)][1]
        if func is Tensor.tolist and args[0].is_meta:  # every token goes to one expert
            return [0] * len(args[0])
        return func(*args, **(kwargs or {}))
