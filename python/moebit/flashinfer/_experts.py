"""The experts that a call names, and the cache of their prepared form."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import moebit
from moebit._arrays import device_of
from moebit._context import chosen_context

from ._checks import dense
from ._digest import digest

# A function from one set of moebit.Weights's arguments to the next, and its further arguments.
Step = tuple[Any, ...]


@dataclass
class _Entry:
    weights: moebit.Weights
    contents: bytes
    places: Hashable
    captured: bool = False


@dataclass
class _Shelf:
    """What has been prepared from one storage. It is dropped when that is freed."""

    entries: dict[Hashable, _Entry] = field(default_factory=dict)
    outdated: list[_Entry] = field(default_factory=list)  # but a graph may still point to them


_shelves: dict[int, _Shelf] = {}
_lock = threading.Lock()


def _shelf_of(tensor: Tensor) -> _Shelf:
    storage = tensor.untyped_storage()
    if id(storage) not in _shelves:
        _shelves[id(storage)] = _Shelf()
        weakref.finalize(storage, _shelves.pop, id(storage)).atexit = False
    return _shelves[id(storage)]


def capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@dataclass(frozen=True)
class Experts:
    # The arguments of moebit.Weights before the steps. Tensors are views of the caller's; a tuple
    # of them is a list of shards.
    given: dict[str, Any]
    steps: tuple[Step, ...] = ()

    def arguments(self) -> dict[str, Any]:
        arguments = self.given
        for step, *further in self.steps:
            arguments = step(arguments, *further)
        return arguments

    def _sorted(self) -> tuple[list[Tensor], Hashable]:
        """The tensors, w13 first, and all else that decides what is prepared."""
        tensors: list[Tensor] = []
        kind: list[Hashable] = [self.steps]
        for name in sorted(self.given, key=lambda name: (name != "w13", name)):
            value = self.given[name]
            for part in value if isinstance(value, tuple) else (value,):
                if isinstance(part, Tensor):
                    tensors.append(dense(name, part))
                    part = (part.shape, part.dtype, part.device)
                kind.append((name, part))
        context = chosen_context(None, device_of("w13", tensors[0]))
        return tensors, (tensors[0].storage_offset(), context, *kind)

    def prepared(self) -> moebit.Weights:
        tensors, key = self._sorted()
        places = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors]
        contents = None if capturing(tensors[0]) else digest(tensors)
        with _lock:
            shelf = _shelf_of(tensors[0])
            entry = shelf.entries.get(key)
            if contents is None:
                if entry is None or entry.places != tuple(places):
                    raise RuntimeError(
                        "weights cannot be prepared while a CUDA graph is captured; first call "
                        "the layer once with the same weight, scale and bias tensors"
                    )
                entry.captured = True
                return entry.weights
            if entry is None or entry.contents != contents:
                if entry is not None and shelf.entries.pop(key).captured:
                    shelf.outdated.append(entry)
                del entry  # its memory goes before the new copy is made
                entry = shelf.entries[key] = _Entry(
                    moebit.Weights(**self.arguments()), contents, ()
                )
            entry.places = tuple(places)
            return entry.weights
