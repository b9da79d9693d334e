"""The experts that a call names, and the cache of their prepared form."""

import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import moebit
from moebit._arrays import device_of
from moebit._context import chosen_context
from moebit._moe import ROUTE_KEYS

from ._checks import dense
from ._digest import digest, digest_experts
from ._graph import recording

# A function from one set of moebit.Weights's arguments to the next, and its further arguments.
Step = tuple[Any, ...]
# An expert's part of these bears on no other expert's results.
MATRICES = ("w13", "w13_scale", "w2", "w2_scale")


@dataclass
class _Entry:
    weights: moebit.Weights
    contents: bytes  # of all but the matrices on the host,
    experts: list[bytes]  # which have a digest for each expert
    places: Hashable = ()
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
    return bool(torch.cuda.is_current_stream_capturing()) if tensor.is_cuda else recording()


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

    def _sorted(self) -> tuple[list[tuple[str, Tensor]], Hashable]:
        """The tensors, w13 first, and all else that decides what is prepared."""
        tensors: list[tuple[str, Tensor]] = []
        kind: list[Hashable] = [self.steps]
        for name in sorted(self.given, key=lambda name: (name != "w13", name)):
            value = self.given[name]
            for part in value if isinstance(value, tuple) else (value,):
                if isinstance(part, Tensor):
                    tensors.append((name, dense(name, part)))
                    part = (part.shape, part.dtype, part.device)
                kind.append((name, part))
        context = chosen_context(None, device_of("w13", tensors[0][1]))
        return tensors, (tensors[0][1].storage_offset(), context, *kind)

    def prepared(self, routing: Mapping[str, Any], numerics: Any = None) -> moebit.Weights:
        """Up to date for a call with these arguments of moebit.moe.

        On the host it reads only the experts that the call will. The page tables could spare even
        that, but writes to pinned memory, such as RDMA's, pass them by.
        """
        named, key = self._sorted()
        first, count = named[0][1], len(named[0][1])
        places = tuple((t.data_ptr(), t.is_inference() or t._version) for _, t in named)
        stacks = [t for name, t in named if name in MATRICES and t.is_cpu]
        others = [t for name, t in named if not (name in MATRICES and t.is_cpu)]
        contents = None if capturing(first) else digest(others)
        with _lock:
            shelf = _shelf_of(first)
            entry = shelf.entries.get(key)
            if contents is None:
                if entry is None or entry.places != places:
                    raise RuntimeError(
                        "weights cannot be prepared while a CUDA graph is captured; first call "
                        "the layer once with the same weight, scale and bias tensors"
                    )
                entry.captured = True
                return entry.weights
            current = entry is not None and entry.contents == contents
            if entry and current and stacks:
                used = _experts_used(routing, numerics, entry.weights)
                now = digest_experts(_by_expert(stacks, count), used, entry.weights.context.threads)
                current = now == [entry.experts[expert] for expert in used]
            if entry is None or not current:
                if entry is not None and shelf.entries.pop(key).captured:
                    shelf.outdated.append(entry)
                del entry  # its memory goes before the new copy is made
                weights = moebit.Weights(**self.arguments())
                threads = weights.context.threads
                digests = digest_experts(_by_expert(stacks, count), range(count), threads)
                entry = shelf.entries[key] = _Entry(weights, contents, digests)
            entry.places = places
            return entry.weights


def _by_expert(stacks: list[Tensor], count: int) -> list[Tensor]:
    return [stack.view(count, -1) for stack in stacks]


def _experts_used(routing: Mapping[str, Any], numerics: Any, weights: moebit.Weights) -> list[int]:
    """Their indices in the weights."""
    if "logits" in routing:
        options = {key: value for key, value in routing.items() if key in ROUTE_KEYS}
        ids = moebit.route(numerics=numerics, **options).topk_ids
    else:
        ids = routing["topk_ids"] if "topk_ids" in routing else routing["topk_packed"] >> 16
    named, first = set(ids.flatten().tolist()), routing.get("local_expert_offset", 0)
    routed = weights.num_local_experts - weights.num_shared_experts
    return [e for e in range(weights.num_local_experts) if e >= routed or first + e in named]
