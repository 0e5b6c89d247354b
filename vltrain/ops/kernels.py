"""Choosing each kernel's back end for a device and a dtype, and finding that choice again from a tensor."""

import importlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from vltrain.errors import UserError
from vltrain.ops import reference
from vltrain.ops.backends import BACKENDS, KERNELS, obstacle, parse_overrides
from vltrain.ops.cpp.autotune import Timing, fastest, timings_of
from vltrain.ops.reference_checks import deviation, tolerance
from vltrain.platform.device import dtype_name, runs_natively

logger = logging.getLogger(__name__)


class Pick(NamedTuple):
    backend: str
    reason: str
    deviation: float | None = None  # from the reference, relative to its norm
    failed: tuple[str, ...] = ()  # back ends that should have worked here
    timings: tuple[Timing, ...] = ()  # against torch's operators, which take the cases that they won


class Kernels:
    """Has the functions of `ops.reference` as attributes, each from the back end that was picked for it."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, picks: Mapping[str, Pick], overrides: str = "auto"
    ) -> None:
        self.device, self.dtype, self.picks, self.overrides = device, dtype, picks, overrides
        for name, kernel in KERNELS.items():
            backend, timings = picks[name].backend, picks[name].timings
            for each in kernel.functions:
                setattr(self, each, fastest(each, timings) if timings else getattr(_module(backend), each))

    @staticmethod
    def plain(device: torch.device, dtype: torch.dtype) -> "Kernels":
        return Kernels(device, dtype, dict.fromkeys(KERNELS, Pick("reference", "as asked")), "reference")

    if TYPE_CHECKING:

        def __getattr__(self, function: str) -> Callable[..., Any]: ...

    def summary(self) -> str:
        alike = defaultdict(list)
        for name, pick in self.picks.items():
            alike[pick.backend, pick.reason].append(name)
        return "; ".join(
            f"{backend}{'' if len(alike) == 1 else ' for ' + ', '.join(names)} ({reason})"
            for (backend, reason), names in alike.items()
        )


def _module(backend: str) -> Any:
    return reference if backend == "reference" else importlib.import_module(BACKENDS[backend].module)


_active: ContextVar[Kernels | None] = ContextVar("kernels", default=None)
_choosing = threading.RLock()
_WITHOUT_VALUES = Kernels.plain(torch.device("meta"), torch.float32)


@contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    """On this thread. Autograd runs on another, so a function takes its forward pass's kernels along."""
    token = _active.set(kernels)
    try:
        yield
    finally:
        _active.reset(token)


def kernels_for(x: Tensor) -> Kernels:
    """Those in use, or else the automatic choice."""
    active = _active.get()
    if active is not None and active.dtype is x.dtype and active.device == x.device:
        return active
    if x.is_meta or type(x) not in (Tensor, nn.Parameter):  # a dry run, on meta or fake tensors
        return _WITHOUT_VALUES
    return _chosen(x.device, x.dtype, active.overrides if active else "auto")


def choose_kernels(device: torch.device, dtype: torch.dtype, overrides: str = "auto") -> Kernels:
    """A tuned kernel is first compared with its reference, once in a process. An impossible override is refused."""
    return _chosen(device, dtype, overrides)


@cache
def _chosen(device: torch.device, dtype: torch.dtype, overrides: str) -> Kernels:
    with _choosing:
        picks = {name: _pick(name, override, device, dtype) for name, override in parse_overrides(overrides).items()}
    plain = [name for name, pick in picks.items() if pick.backend == "reference" and " compiler" in pick.reason]
    if plain:
        logger.warning("Running uncompiled, which is slower: %s.", picks[plain[0]].reason)
    return Kernels(device, dtype, picks, overrides)


def _pick(kernel: str, override: str, device: torch.device, dtype: torch.dtype) -> Pick:
    if override == "reference":
        return Pick(override, "as asked")
    suited = [each for each in KERNELS[kernel].backends if BACKENDS[each].device_type == device.type]
    passed_over: list[str] = []
    failed: list[str] = []
    for backend in suited if override == "auto" else [override]:
        if not (fault := obstacle(backend, kernel, device, dtype)):
            if isinstance(outcome := _try(backend, kernel, device, dtype), float):
                if override == "auto" and backend == "cpp":
                    return _timed_pick(kernel, dtype, outcome)
                reason = "; ".join(passed_over) or "the fastest that runs here"
                return Pick(backend, reason if override == "auto" else "as asked", outcome, tuple(failed))
            fault = outcome
            failed.append(backend)
        if override != "auto":
            raise UserError(f"the {kernel} kernel can't use {backend}: {fault}. Leave its choice at auto.", "kernels")
        if backend in failed:
            logger.warning("Not using %s for the %s kernel: %s.", backend, kernel, fault)
        passed_over.append(f"not {backend}, as {fault}")
    return Pick("reference", "; ".join(passed_over) or "torch's operators serve this device", None, tuple(failed))


def _timed_pick(kernel: str, dtype: torch.dtype, found: float) -> Pick:
    if not runs_natively(dtype, torch.device("cpu")):  # so slowly that timing it would take long
        return Pick("cpp", f"torch would emulate {dtype_name(dtype)}", found)
    if not (timings := timings_of(KERNELS[kernel].functions, dtype)):
        return Pick("cpp", "a recorded decoding step needs it", found)
    reason = "timed: torch's operators don't beat it"
    if lost := sum(each.torch_wins for each in timings):
        reason = f"timed: torch's operators win and take {lost} of {len(timings)} case(s)"
    return Pick("cpp", reason, found, timings=timings)


@cache
def _try(backend: str, kernel: str, device: torch.device, dtype: torch.dtype) -> float | str:
    """How far it is from its reference, or what is wrong with it."""
    try:
        found = deviation(kernel, _module(backend), device, dtype)
    except Exception as error:  # a compiler's errors are of any class
        return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
    return found if found <= tolerance(dtype) else f"it differs from its reference by {found:.1e}"
