"""What each operator, Triton launch and collective of a pass on meta tensors would cost a GPU.

A kernel takes a fixed time to start, and then the longer of its arithmetic and of reading or writing each of its
tensors once. In our grouped kernels, each expert's last tile of rows is half empty. Nothing is added for other partly
empty tiles, those of torch's grouped matmul among them, or for uneven routing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vltrain.ops.gpu import launching
from vltrain.training.preflight.sizing.rates import PER_COLLECTIVE, PER_KERNEL, Rates

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_ONLY_WRITE = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "full_like"}
_GATHERS = {"embedding", "index_select", "gather", "index"}
_SCATTERS = {"index_copy_", "index_add_", "scatter_", "scatter_add_", "index_put_"}
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}  # where the factors begin
_ATTENTIONS = {"_flash_attention_forward": (0, 4), "_flash_attention_backward": (1, 10)}  # and operations for a pair


def _tiled(rows: int, ends: Tensor | None, tile: int) -> float:
    return rows + (0 if ends is None else len(ends) * tile / 2)


def _grouped_matmul(given: dict[str, Any]) -> float:
    rows = _tiled(len(given["out"]), given["ends"], given["ROWS"])
    return 2 * rows * given["width"] * (given["depth"] + given["RANK"])


def _grouped_outer(given: dict[str, Any]) -> float:
    """It sums over the rows, so they are its tiles' depth."""
    return 2 * _tiled(len(given["left"]), given["ends"], given["DEPTH"]) * given["height"] * given["width"]


def _lora_gradients(given: dict[str, Any]) -> float:
    return 4 * _tiled(given["count"], given["ends"], given["ROWS"]) * given["width"] * given["RANK"]


# Of the Triton kernels that multiply matrices, by their arguments.
_OPERATIONS: dict[str, Callable[[dict[str, Any]], float]] = {
    "_grouped_matmul": _grouped_matmul,
    "_grouped_outer": _grouped_outer,
    "_lora_update": lambda given: 2 * given["out"].numel() * given["RANK"],
    "_lora_gradients": _lora_gradients,
}
_IN_PLACE = {"_softmax_gradient": "logits"}


def _tensors(values: Any) -> list[Tensor]:
    return list({id(each): each for each in tree_leaves(values) if isinstance(each, Tensor)}.values())


def _bytes(values: Any) -> int:
    """An expanded tensor is read once."""

    def elements(x: Tensor) -> int:
        return math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step or not size)

    return sum(elements(each) * each.itemsize for each in _tensors(values))


def operator_seconds(operator: Any, arguments: Any, keywords: Any, result: Any, rates: Rates) -> float:
    name = operator.overloadpacket.__name__
    moved, arithmetic = _bytes((arguments, keywords)) + _bytes(result), 0.0
    if name in _ONLY_WRITE:
        moved -= _bytes(arguments[0])
    elif name in _GATHERS:
        moved = _bytes(arguments[1:]) + 2 * _bytes(result)
    elif name in _SCATTERS:
        moved = 2 * _bytes(arguments[1:])
    elif name in _MATMULS:
        arithmetic = 2 * result.numel() * arguments[_MATMULS[name]].shape[-1] / rates.matmul
    elif name == "_grouped_mm":
        arithmetic = 2 * arguments[0].numel() * arguments[1].shape[-1] / rates.grouped
    elif name in _ATTENTIONS:  # of sequences that are all as long as the longest
        given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
        first, operations = _ATTENTIONS[name]
        keys = given["max_k"] / (2 if given["is_causal"] else 1)
        arithmetic = operations * arguments[first].numel() * keys / rates.attention
    elif any(word in name for word in ("mm", "matmul", "attention", "convolution", "linear")):
        raise NotImplementedError(
            f"{operator} has no price. Add its count of operations to benchmarks/support/prices.py."
        )
    return max(arithmetic, moved / rates.memory)


@cache
def _multiplies(kernel: Any) -> bool:
    """Itself, or in a function that it calls."""
    code, known = kernel.fn.__code__, kernel.fn.__globals__
    called = [known[name] for name in code.co_names if hasattr(known.get(name), "arg_names")]
    return bool({"dot", "dot_scaled"} & set(code.co_names)) or any(map(_multiplies, called))


def launch_seconds(kernel: Any, arguments: Any, constants: dict[str, Any], rates: Rates) -> float:
    name, given = kernel.fn.__name__, {**dict(zip(kernel.arg_names, arguments, strict=False)), **constants}
    if _multiplies(kernel) and name not in _OPERATIONS:
        raise NotImplementedError(f"{name} has no price. Add its count of operations to benchmarks/support/prices.py.")
    moved = _bytes(given) + _bytes(given.get(_IN_PLACE.get(name, "")))
    return max(_OPERATIONS[name](given) / rates.grouped if name in _OPERATIONS else 0, moved / rates.memory)


@contextmanager
def stubbed(launch: Callable[..., None], on_traffic: Callable[[float], None]) -> Iterator[None]:
    """In place of Triton's launches and of collectives, whose group's handle must be its size."""

    def collective(size: Callable[..., int]) -> Callable[..., None]:
        def send(*arguments: Any, group: int | None = None) -> None:
            ranks = group or arguments[-1]
            on_traffic(size(*arguments) * (ranks - 1) / ranks)

        return send

    collectives: dict[str, Any] = {
        "all_reduce": collective(lambda tensor, *_: 2 * tensor.nbytes),
        "all_gather": collective(lambda pieces, *_: sum(piece.nbytes for piece in pieces)),
        "reduce_scatter": collective(lambda _, pieces: sum(piece.nbytes for piece in pieces)),
        "all_to_all_single": collective(lambda _, tensor, *__: tensor.nbytes),
    }
    with patch.object(launching, "launch", launch), patch.multiple(dist, **collectives):
        yield


class Prices(TorchDispatchMode):
    """Adds up what runs inside `counting`."""

    def __init__(self, rates: Rates) -> None:
        super().__init__()
        self.rates = rates
        self.seconds: defaultdict[str, float] = defaultdict(float)  # the device's, by operator
        self.operators: Counter[Any] = Counter()  # those that start a kernel
        self.triton_launches = self.collectives = 0

    @property
    def launches(self) -> int:
        return self.operators.total() + self.triton_launches + self.collectives

    @contextmanager
    def counting(self) -> Iterator[None]:
        with stubbed(self._launch, self._send), self:
            yield

    def _launch(self, kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self.seconds[kernel.fn.__name__] += PER_KERNEL + launch_seconds(kernel, arguments, constants, self.rates)
            self.triton_launches += 1

    def _send(self, size: float) -> None:
        self.seconds["collectives"] += PER_COLLECTIVE + size / self.rates.link
        self.collectives += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view and name not in _FREE and any(each.is_meta for each in _tensors(result)):
            self.seconds[name] += PER_KERNEL + operator_seconds(func, args, kwargs, result, self.rates)
            self.operators[func] += 1
        return result
