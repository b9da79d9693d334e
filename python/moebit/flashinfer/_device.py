"""Lets code that asks PyTorch for a B200 go on, with another GPU or with none."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from ._checks import refuse
from .utils import COMPUTE_CAPABILITY

B200 = SimpleNamespace(name="NVIDIA B200", multi_processor_count=148, total_memory=180 << 30)


class _Properties:
    """Those of the GPU, but for its capability."""

    def __init__(self, real: object) -> None:
        self._real = real
        self.major, self.minor = COMPUTE_CAPABILITY

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _host_for(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if named or type(device) is int else device


class _CudaOnHost(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], _host_for(args[1]), *args[2:])
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _host_for(kwargs["device"])}
        return function(*args, **kwargs or {})


def _nothing(*args: object, **kwargs: object) -> None:
    """Work on the CPU is done when its call returns, so there is nothing to order or wait for."""


class _Stream:
    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing


def _no_graphs(*args: object, **kwargs: object) -> NoReturn:
    raise refuse("CUDA graphs without a GPU")


def _without_a_gpu() -> dict[str, Any]:
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "stream": contextlib.nullcontext,
        **dict.fromkeys(("synchronize", "set_device", "empty_cache"), _nothing),
        **dict.fromkeys(("Stream", "Event", "current_stream"), _Stream),
        **dict.fromkeys(("CUDAGraph", "graph"), _no_graphs),
    }


@contextlib.contextmanager
def as_b200() -> Iterator[None]:
    """In the block, PyTorch reports compute capability 10.0.

    Without a GPU, the tensors that this thread puts on "cuda" stay on the CPU, and streams and
    synchronization do nothing.
    """
    gpu, properties_of = torch.cuda.is_available(), torch.cuda.get_device_properties
    patches: dict[str, Any] = {
        "get_device_capability": lambda device=None: COMPUTE_CAPABILITY,
        "get_device_properties": lambda device=None: _Properties(
            properties_of(device) if gpu else B200
        ),
    }
    with contextlib.ExitStack() as stack:
        if not gpu:
            patches |= _without_a_gpu()
            set_default = torch.set_default_device
            stack.enter_context(
                mock.patch.object(torch, "set_default_device", lambda d: set_default(_host_for(d)))
            )
            stack.enter_context(_CudaOnHost())
        stack.enter_context(mock.patch.multiple(torch.cuda, **patches))
        yield
