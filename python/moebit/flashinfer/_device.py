"""Lets code that asks PyTorch for a B200 go on, with another GPU or with none."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from ._graph import HostGraph, capture, recording
from .utils import COMPUTE_CAPABILITY

B200 = SimpleNamespace(
    name="NVIDIA B200",
    multi_processor_count=148,
    total_memory=180 << 30,
    is_integrated=False,
    warp_size=32,
    gcnArchName="NVIDIA B200",
    shared_memory_per_block_optin=227 << 10,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
)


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
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], _host_for(args[1]), *args[2:])
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _host_for(kwargs["device"])}
        if kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return function(*args, **kwargs or {})


def _giving(value: object) -> Callable[..., Any]:
    """A new function each time, since torch.compile refuses one that has two of PyTorch's names."""
    return lambda *args, **kwargs: value


def _idle(name: str) -> type:
    """Work on the CPU is done when its call returns, so there is nothing to order or wait for."""
    methods = ("__init__", "__enter__", "__exit__", "wait_stream", "wait_event", "record", "wait")
    members = {method: _giving(None) for method in (*methods, "synchronize", "is_capturing")}
    return type(name, (), members | {"cuda_stream": 0, "device": torch.device("cpu")})


class _AnyGenerator(type):
    """Makes generators on the host, and takes all of PyTorch's own for its instances."""

    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_host_for(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


def _without_a_gpu() -> dict[Any, dict[str, Any]]:
    """What to put in each of PyTorch's modules."""
    stream, memory = _idle("Stream"), (B200.total_memory, B200.total_memory)
    idle = ("synchronize", "empty_cache", "set_stream", "reset_peak_memory_stats")
    both: dict[str, Any] = dict.fromkeys(idle) | {"device_count": 1}
    both |= {"current_stream": stream(), "memory_allocated": 0, "max_memory_allocated": 0}
    cuda: dict[str, Any] = {"is_available": True}
    cuda |= {"current_device": 0, "set_device": None, "graph_pool_handle": (0, 0)}
    cuda |= {"mem_get_info": memory, "get_device_name": B200.name}
    cuda |= {"get_rng_state": torch.zeros(16, dtype=torch.uint8), "set_rng_state": None}
    accelerator: dict[str, Any] = {
        "current_device_index": 0,
        "set_device_index": None,
        "empty_host_cache": None,
    }
    accelerator |= {"get_memory_info": memory, "device_index": contextlib.nullcontext()}
    classes = {"Stream": stream, **{name: _idle(name) for name in ("Event", "device", "stream")}}
    graphs = {"CUDAGraph": HostGraph, "graph": capture, "is_current_stream_capturing": recording}
    set_default = torch.set_default_device
    return {
        torch.cuda: {name: _giving(value) for name, value in (both | cuda).items()}
        | classes
        | graphs,
        torch.accelerator: {name: _giving(value) for name, value in (both | accelerator).items()},
        torch: {
            "set_default_device": lambda device: set_default(_host_for(device)),
            "Generator": _AnyGenerator("Generator", (), {}),
        },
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
            for module, names in _without_a_gpu().items():
                stack.enter_context(mock.patch.multiple(module, create=True, **names))
            stack.enter_context(_CudaOnHost())
        stack.enter_context(mock.patch.multiple(torch.cuda, **patches))
        yield
