"""The CUDA graphs that have captured a layer, whose kernels hold the address of its weights."""

from __future__ import annotations

import weakref
from typing import Any

import torch


class Captures:
    """Those of one set of prepared weights on `device`."""

    def __init__(self, device: Any) -> None:
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.any = False
        # For a replay that goes round the graph's method, or whose graph PyTorch does not name.
        with torch.inference_mode(False):
            self.stale = torch.zeros((), dtype=torch.bool, device=device)

    def add(self, layer: object, y: Any) -> None:
        """Call it within the capture, with the layer's result."""
        self.any = True
        y.masked_fill_(self.stale, torch.nan)
        try:
            graph = torch.cuda.CUDAGraph.get_currently_capturing_graph()
            vars(graph).setdefault("_moebit_layers", {})[self] = layer  # it may outlive the module
        except (AttributeError, RuntimeError, TypeError):  # an old PyTorch, or a capture of C++'s
            return
        self._graphs.add(graph)

    def end(self) -> None:
        """From now on a replay raises, until its graph is captured again."""
        self.stale.fill_(True)
        for graph in self._graphs:
            _disable(graph)


def _refuse_replay() -> None:
    raise RuntimeError(
        "this graph captured a moebit module whose weights were replaced since; capture it again"
    )


def _disable(graph: Any) -> None:
    own, found = vars(graph), weakref.ref(graph)

    def capture_begin(*args: Any, **kwargs: Any) -> None:
        graph: Any = found()
        for name in ("replay", "capture_begin", "_moebit_layers"):
            vars(graph).pop(name, None)
        graph.capture_begin(*args, **kwargs)

    own.update(replay=_refuse_replay, capture_begin=capture_begin)
