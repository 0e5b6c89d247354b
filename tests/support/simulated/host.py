"""A host with simulated H100s, a thread for each, on which the GPU's paths run with real values.

Our Triton kernels are one launch of their reference each: tests/ops has the kernels themselves.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.support.simulated import nccl
from tests.support.simulated.card import Card, Generator, tensors_in, unobserved
from tests.support.simulated.graphs import Graph
from tests.support.simulated.streams import Event
from vltrain.layers import rotary
from vltrain.models.media_encoder import patches_per_pass
from vltrain.ops import kernels, reference
from vltrain.ops.backends import KERNELS
from vltrain.parallel.mesh import Group
from vltrain.platform import transfer

_thread = threading.local()
_H100 = SimpleNamespace(name="Simulated H100", major=9, minor=0, multi_processor_count=132)


def _card():
    return _thread.card


def _decode_attention(q, keys, values, pages, *rest):
    """The lengths are the device's, and 0 marks padding."""
    pages = pages._replace(known_lengths=pages.lengths.clamp(min=1).tolist())
    return reference.decode_attention(q, keys, values, pages, *rest).masked_fill(pages.lengths[:, None, None] == 0, 0)


def _write_kv(keys, values, k, v, slots):
    reference.write_kv(keys, values, k[slots >= 0], v[slots >= 0], slots[slots >= 0])


def _launch(name, *arguments, **settings):
    function = {"decode_attention": _decode_attention, "write_kv": _write_kv}.get(name) or getattr(reference, name)
    with unobserved():
        _card().require(name, *tensors_in((arguments, settings)))
        return _card().run(name, function, arguments, settings, arguments[:2] if name == "write_kv" else ())


def _choose_kernels(device, dtype, overrides, real=kernels._chosen):
    return _card_kernels(device, dtype, overrides) if device.type == "cuda" else real(device, dtype, overrides)


@cache
def _card_kernels(device, dtype, overrides):
    """torch's fused operators take the kernels that they take on an H100."""
    backends = {"matmul": "reference", "attention": "reference" if dtype == torch.float32 else "torch"}
    if dtype == torch.bfloat16 and "grouped_matmul=triton" not in overrides:
        backends["grouped_matmul"] = "torch"
    picks = {name: kernels.Pick(backends.get(name, "reference"), "") for name in KERNELS}
    chosen = kernels.Kernels(device, dtype, picks)
    for name in KERNELS.keys() - backends.keys():
        chosen.picks[name] = kernels.Pick("triton", "simulated")
        plain = (each for each in KERNELS[name].functions if getattr(reference, each).__module__ == reference.__name__)
        vars(chosen).update({each: partial(_launch, each) for each in plain})  # the others are composed of these
    return chosen


class _GeneratorType(type):
    def __call__(cls, device="cpu"):
        return Generator(_card().device) if _card().is_named_by(device) else Generator.__base__(device)

    def __instancecheck__(cls, value):
        return isinstance(value, Generator.__base__)


def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    _card().synchronize()
    return graph.capture()


@contextmanager
def _as_cuda(count, network):
    def nccl_group(store, rank, size, options):
        return nccl.ProcessGroup(_card(), network, store, rank, size)

    nccl_group.Options = object
    both = {
        "device_count": lambda: count,
        "synchronize": lambda device=None: _card().synchronize(),
        "current_stream": lambda device=None: _card().stream,
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda device=None: setattr(_card(), "peak", _card().allocated),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: _card().allocated),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: _card().peak),
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "set_device_index": lambda index: _card().is_named_by(index),
    }
    cuda = {
        "get_device_properties": lambda device=None: _H100,
        "get_device_capability": lambda device=None: (_H100.major, _H100.minor),
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (_card().capacity - _card().allocated, _card().capacity),
        "Stream": lambda device=None: _card().new_stream(),
        "Event": lambda **_: Event(_card()),
        "stream": lambda stream: _card().on(stream),
        "CUDAGraph": lambda: Graph(_card()),
        "graph": _capture,
        "graph_pool_handle": object,
    }
    stores = {"FileStore": lambda *_: object(), "PrefixStore": lambda name, _: name, "ProcessGroupNCCL": nccl_group}
    # A real card's pass of the tower would take seconds.
    ours = [(kernels._chosen, _choose_kernels), (patches_per_pass, lambda device: 512)]
    with ExitStack() as stack:
        for kept in (rotary._tables, transfer._copy_stream):  # they would outlive their card
            kept.cache_clear()
            stack.callback(kept.cache_clear)
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.multiple(torch.accelerator, **both, **accelerator))
        stack.enter_context(patch.multiple(torch.cuda, **both, **cuda))
        stack.enter_context(patch.multiple(dist, create=True, **stores, **nccl.COLLECTIVES))
        stack.enter_context(patch.object(torch, "Generator", _GeneratorType("Generator", (), {})))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", lambda *given: _card().record_stream(*given)))
        modules = [module for name, module in sys.modules.items() if name.startswith("vltrain.")]
        for module, (real, simulated) in product(modules, ours):
            if vars(module).get(real.__name__) is real:
                stack.enter_context(patch.object(module, real.__name__, simulated))
        yield


@contextmanager
def _using(card):
    _thread.card = card
    with card.functions, card.operators:
        yield card
    card.check_records()


@contextmanager
def simulated_gpu(capacity=1 << 30):
    """Gives the card."""
    with _as_cuda(1, nccl.Network()), _using(Card(0, capacity)) as card:
        yield card


def on_simulated_gpus(function, capacities):
    """Each rank's result of `function(card, group)`, on a card for each of the capacities."""
    network, count = nccl.Network(), len(capacities)

    def run(rank):
        try:
            with _using(Card(rank, capacities[rank])) as card:
                return function(card, Group(rank, count, nccl.ProcessGroup(card, network, "world", rank, count)))
        except BaseException:
            network.is_broken = True
            raise

    with _as_cuda(count, network), ThreadPoolExecutor(count) as pool:
        ranks = [pool.submit(run, rank) for rank in range(count)]
        errors = [error for rank in ranks if (error := rank.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, ConnectionError))  # the cause, before its effects
    return [rank.result() for rank in ranks]
