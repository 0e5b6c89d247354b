"""CUDA tensors without values, which show a mix-up of devices and any wait for the device."""

from contextlib import ExitStack, contextmanager
from unittest.mock import MagicMock, patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vltrain.layers import rotary
from vltrain.ops.backends import KERNELS
from vltrain.ops.gpu import launching
from vltrain.ops.kernels import Kernels, Pick, using

CUDA, DTYPE = torch.device("cuda", 0), torch.bfloat16
aten = torch.ops.aten


class Waited(AssertionError):
    pass


class NoWaiting(TorchDispatchMode):
    """Keeps the host's tensors real, and refuses the copies that a fake mode lets pass."""

    def __init__(self, fake_mode):
        super().__init__()
        self.fake_mode, self.is_recording = fake_mode, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_host = [each for each in tensors if not isinstance(each, FakeTensor)]
        target = kwargs.get("device") or ("cpu" if len(on_host) == len(tensors) else "device")
        if len(on_host) == len(tensors) and str(target) == "cpu":
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        crosses = str(target) == "cpu" or any(each.ndim for each in on_host)
        if crosses and (self.is_recording or not (func is aten._to_copy.default and kwargs.get("non_blocking"))):
            raise Waited(f"{func} copies between host and device")
        if func is aten._to_copy.default and on_host and not getattr(on_host[0], "was_pinned", False):
            raise Waited("a copy from memory that isn't pinned")
        return func(*args, **kwargs)


def pinned(tensor):
    assert all(stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    tensor.was_pinned = True
    return tensor


@contextmanager
def fake_device(device=CUDA):
    """Gives the mode, with the names of the Triton kernels that were started."""

    def launch(kernel, grid, *arguments, **constants):
        assert {each.device for each in arguments if torch.is_tensor(each)} == {device}, kernel
        assert len(arguments) + len(constants.keys() & set(kernel.arg_names)) == len(kernel.arg_names), kernel
        mode.launched.add(kernel.__name__)

    backends = {"matmul": "reference", "attention": "torch"}
    kernels = Kernels(device, DTYPE, {name: Pick(backends.get(name, "triton"), "") for name in KERNELS})
    streams = dict.fromkeys(["current_stream", "stream", "graph_pool_handle"], MagicMock())
    with ExitStack() as stack:
        stack.callback(rotary._tables.cache_clear)
        stack.enter_context(patch.object(launching, "launch", launch))
        stack.enter_context(patch.multiple(torch.Tensor, pin_memory=pinned, record_stream=MagicMock()))
        stack.enter_context(patch.multiple(torch.cuda, **streams))
        stack.enter_context(patch("vltrain.platform.transfer._copy_stream"))
        mode = stack.enter_context(NoWaiting(stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))))
        mode.launched = set()
        stack.enter_context(using(kernels))
        yield mode


def fill(model, device, trained=False):
    for name, parameter in list(model.named_parameters()):
        model.set_parameter(name, torch.empty(parameter.shape, dtype=DTYPE, device=device), trained)
    return model
