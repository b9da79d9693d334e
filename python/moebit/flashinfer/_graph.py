"""CUDA graphs without a GPU: a list of calls, which a replay makes again on the same tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from moebit._context import call as call_library

from ._checks import refuse

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# It is None within a call that is being recorded as a whole.
_current: ContextVar["HostGraph | None"] = ContextVar("graph", default=None)


def recording() -> bool:
    return _current.get() is not None


class HostGraph:
    """Unlike a GPU's, its capture also computes."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._calls: list[tuple[Callable[..., Any], Any]] = []

    def record(self, function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
        outer = _current.set(None)
        try:
            with _disable_current_modes():
                made = function(*args, **kwargs)
                # Aliases keep the shapes and the memory of now, whatever becomes of the tensors.
                kept = tree_map_only(Tensor, Tensor.detach, (args, kwargs, made))
        finally:
            _current.reset(outer)
        self._calls.append((function, kept))
        return made

    def replay(self) -> None:
        with torch.inference_mode():
            for function, (args, kwargs, made) in self._calls:
                again = tree_leaves(function(*args, **kwargs))
                for old, new in zip(tree_leaves(made), again, strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def reset(self) -> None:
        self._calls = []

    def pool(self) -> tuple[int, int]:
        return (0, 0)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        graph = _current.get()
        if graph is None or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs or {})
        return graph.record(op, args, kwargs or {})


def _unless_lost(*arguments: Any) -> None:
    if recording():
        raise refuse("this call in a CUDA graph without a GPU; a replay would leave it out")
    call_library(*arguments)


@contextlib.contextmanager
def capture(cuda_graph: HostGraph, *args: object, **kwargs: object) -> Iterator[None]:
    outer = _current.set(cuda_graph)
    try:
        with (
            mock.patch("moebit._call.call", _unless_lost),
            mock.patch("moebit._repeat.call", _unless_lost),
            _Operators(),
        ):
            yield
    finally:
        _current.reset(outer)


def replayable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For functions that call the library, whose work PyTorch does not see."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        graph = None if torch.compiler.is_compiling() else _current.get()
        return function(*args, **kwargs) if graph is None else graph.record(function, args, kwargs)

    return run
