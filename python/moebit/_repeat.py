"""Repeating a layer's call on new tensors of the same shapes, without building its structs anew."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from moebit._arrays import Array, is_array
from moebit._context import call
from moebit._library import c, headers
from moebit._moe import LayerCall

_TENSOR = headers.named("moebit_tensor")
_WRITTEN = ("y", "expert_load")


def signature(x: Array, options: Mapping[str, Any]) -> tuple[Any, list[Array]] | None:
    """All that the structs depend on but the tensors' addresses, and those tensors.

    It is None unless all arrays are dense PyTorch tensors that the call only reads.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return None
    key: list[Any] = []
    tensors = []
    for name, value in (("x", x), *options.items()):
        if isinstance(value, torch.Tensor):
            if name in _WRITTEN or not value.is_contiguous() or value.is_neg():
                return None
            key += (name, value.shape, value.dtype, value.device)
            tensors.append(value)
        elif is_array(value) or isinstance(value, list | tuple):
            return None
        else:
            key += (name, type(value), value)
    return tuple(key), tensors


def _views(struct: Any) -> Iterator[Any]:
    for name, *_ in struct._fields_:
        member = getattr(struct, name)
        if isinstance(member, _TENSOR):
            yield member
        elif name in ("route", "finalize", "replicas") and member:
            yield from _views(member.contents)


class RepeatedCall:
    """The structs of a call that has succeeded."""

    def __init__(self, made: LayerCall, numerics: Any, tensors: list[Array], y: Array) -> None:
        self._made, self._context = made.call, made.call.context
        self._arguments = made.call.fill("moe_args", made.arguments(numerics))
        self._pointer, self._dtype = ctypes.pointer(self._arguments), y.dtype
        views, addresses = list(_views(self._arguments)), [t.data_ptr() for t in (*tensors, y)]
        self._views = [[view for view in views if view.data == at] for at in addresses]
        # An address tells a tensor's views only if it is that tensor's alone, and was not copied.
        self.usable = (
            all(self._views)
            and len(set(addresses)) == len(addresses)
            and y.shape == tensors[0].shape
        )
        made.call.forget([*tensors, y])

    def __call__(self, tensors: list[Array]) -> Array:
        y = sys.modules["torch"].empty_like(tensors[0], dtype=self._dtype)
        call(self._context, self._run, [*tensors, y])
        return y

    def _run(self, handle: Any, tensors: list[Array]) -> int:
        """Runs under the context's lock, which so guards the structs too."""
        for views, tensor in zip(self._views, tensors, strict=True):
            address = tensor.data_ptr()
            for view in views:
                view.data = address
        return int(c.moe(handle, self._pointer))
