"""A call of any implementation of a FlashInfer function, written down as a case."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import moebit

from ._calls import TRANSLATIONS
from ._experts import capturing


def _copies(items: Mapping[str, Any]) -> dict[str, Any]:
    def copy(tensor: Tensor) -> Tensor:
        bits = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
        return bits.to("cpu", copy=True, memory_format=torch.contiguous_format).view(tensor.dtype)

    return {name: copy(item) if isinstance(item, Tensor) else item for name, item in items.items()}


class Capture:
    """Made before the call, which may overwrite its inputs. Raises if no case can hold the call."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if any(isinstance(item, Tensor) and capturing(item) for item in (*args, *kwargs.values())):
            raise NotImplementedError("a CUDA graph is being captured, so nothing is computed")
        self._call = TRANSLATIONS[name](*args, **kwargs)
        # What the real kernel ignores too stays in the record, but is set aside.
        self._case = moebit.Case(self._call.op, **_copies(self._call.inputs())).upgrade()

    def case(self, returned: Any) -> moebit.Case:
        """With the results that the call has left."""
        return self._case.with_results(_copies(self._call.results(returned)))
