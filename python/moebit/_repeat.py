"""Repeating a layer's call on new tensors of the same shapes, without building its structs anew."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from moebit._arrays import Array, mark_written
from moebit._call import Call
from moebit._context import Context, call
from moebit._library import c, headers
from moebit._numerics import Numerics, SharedNumerics
from moebit._weights import Weights

_TENSOR = headers.named("moebit_tensor")
_WRITTEN = ("y", "expert_load")
_CONSTANTS = {bool, int, float, str, Numerics, SharedNumerics}
_MOST_CALLS = 256  # one for each batch size that an engine pads to


def signature(x: Array, options: Mapping[str, Any]) -> tuple[Any, list[int]]:
    """All that the structs depend on but the tensors' addresses, and those addresses.

    The first is None unless all arrays are dense PyTorch tensors.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return None, []
    key: list[Any] = []
    addresses = []
    for name, value in (("x", x), *options.items()):
        if type(value) in _CONSTANTS:
            key += (name, type(value), value)
        elif value is None:
            key.append(name)
        elif isinstance(value, torch.Tensor):
            address = value.data_ptr()
            if not value.is_contiguous() or value.is_neg() or address % value.itemsize:
                return None, []
            key += (name, value.shape, value.dtype, value.device)
            addresses.append(address)
        elif isinstance(value, Weights | Context | torch.dtype):
            key += (name, value if isinstance(value, torch.dtype) else weakref.ref(value))
        else:
            return None, []
    return tuple(key), addresses


def _views(struct: Any) -> Iterator[Any]:
    for name, *_ in struct._fields_:
        member = getattr(struct, name)
        if isinstance(member, _TENSOR):
            yield member
        elif name in ("route", "finalize", "replicas") and member:
            yield from _views(member.contents)


class RepeatedCall:
    """The structs of a call that has succeeded. They suit every context that the weights do."""

    def __init__(self, struct: Any, views: list[tuple[Any, int]], dtype: Any) -> None:
        self._pointer, self._views, self._dtype = ctypes.pointer(struct), views, dtype
        self.lock = threading.Lock()

    def __call__(
        self, context: Context, x: Array, options: Mapping[str, Any], addresses: list[int]
    ) -> Array:
        if (y := options.get("y")) is None:
            y = sys.modules["torch"].empty_like(x, dtype=self._dtype)
            addresses.append(y.data_ptr())
        for view, index in self._views:
            view.data = addresses[index]
        call(context, c.moe, self._pointer)
        for name in _WRITTEN:
            if options.get(name) is not None:
                mark_written(options[name])
        return y


def remember(weights: Weights, key: Any, made: Call, addresses: list[int], y: Array) -> None:
    """An address tells a tensor's views only if it is that tensor's alone, and was not copied."""
    if len(set(addresses)) < len(addresses):
        return
    views = [view for view in _views(made.structs[0]) if view.data]
    if {view.data for view in views} == set(addresses):
        if len(weights._repeated) >= _MOST_CALLS:
            weights._repeated.clear()
        indexed = [(view, addresses.index(view.data)) for view in views]
        weights._repeated[key] = RepeatedCall(made.structs[0], indexed, y.dtype)
