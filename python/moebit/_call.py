"""One call of an operation: its context, its arrays and its outputs."""

from __future__ import annotations

import ctypes
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moebit import _arrays
from moebit._arrays import HOST, Array, DType
from moebit._context import Context, call, context_for, memory_of
from moebit._errors import InvalidError
from moebit._fields import Filler
from moebit._headers import Declaration
from moebit._library import c, headers
from moebit._numerics import numerics_struct


class Output(NamedTuple):
    """Marks an array that the library writes."""

    array: Array
    given: bool = True


def array_of(output: Output | None) -> Array:
    return None if output is None else output.array


@functools.cache
def _arguments_of(operation: str) -> str:
    parameters = headers.signature(f"moebit_{operation}").parameters
    return next(p.base for p in parameters if p.base in headers.structs).removeprefix("moebit_")


def output_type(given: Array | None, asked: DType, default: DType) -> DType:
    """The type of an output, which the array that it is written into must not contradict."""
    if asked is None:
        return default
    if given is not None and _arrays.is_array(given):
        wanted, found = _arrays.type_name(asked), _arrays.type_name(given.dtype)
        if wanted != found:
            raise InvalidError(f"{wanted} is asked for, but the array to write into is {found}")
    return asked


class Call(Filler):
    """New arrays are of the framework, and on the device, of the argument `like`."""

    def __init__(
        self, name: str, like: Array, context: Context | None, *, takes_host: bool = False
    ) -> None:
        self.context = context_for(context, _arrays.device_of(name, like))
        self._like = like
        self._takes_host = takes_host
        self.dense = self._strided = False
        self._kept: list[object] = []
        self._written: list[tuple[Array, Array]] = []

    def output(
        self, given: Array | None, shape: Sequence[int], dtype: DType, zeroed: bool = False
    ) -> Output:
        if given is not None:
            return Output(given)
        return Output(_arrays.allocate(self._like, shape, dtype, zeroed), given=False)

    def keep(self, memory: object) -> None:
        self._kept.append(memory)

    def run(self, operation: str, values: Mapping[str, Any], *more: Any) -> None:
        """Calls moebit_<operation>(context, the struct of `values`, *more)."""
        function, structs = getattr(c, operation), {_arguments_of(operation): values}
        self.invoke(lambda arguments: call(self.context, function, arguments, *more), structs)

    def invoke(
        self, function: Callable[..., None], structs: Mapping[str, Mapping[str, Any]]
    ) -> None:
        try:
            function(*self._fill_all(structs))
        except InvalidError:
            if not self._strided:
                raise
            # A few tensors may have no gaps between rows. The refused call wrote nothing.
            self.dense, self._written = True, []
            function(*self._fill_all(structs))
        self.finish()

    def _fill_all(self, structs: Mapping[str, Mapping[str, Any]]) -> list[Any]:
        self.structs = [*map(self.fill, structs, structs.values())]
        return self.structs

    def finish(self) -> None:
        for array, written in self._written:
            if written is not array:
                _arrays.assign(array, written)
            _arrays.mark_written(array)

    def convert(self, field: Declaration, value: Any) -> Any:
        if field.base == "moebit_tensor":
            return self._tensor(field.name, value)
        if field.base == "moebit_numerics":
            return ctypes.pointer(numerics_struct(value, self.context.native_preset))
        return super().convert(field, value)

    def _tensor(self, name: str, value: Any) -> Any:
        writes = isinstance(value, Output) and value.given
        array = value.array if isinstance(value, Output) else value
        if not writes and not _arrays.is_array(array) and isinstance(array, numbers.Real):
            array = _arrays.scalar(self._like, float(array))
        device, memory = _arrays.device_of(name, array), memory_of(self.context)
        if device != memory and not (device == HOST and self._takes_host):
            raise InvalidError(
                f"{name} is on {_arrays.device_name(device)}, but this call of the "
                f"{self.context.backend} backend runs on {_arrays.device_name(memory)}"
            )
        if writes and isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InvalidError(f"{name} is read-only")
        viewed, tensor = array, _arrays.view(name, array)
        if tensor is None or (tensor.row_stride and self.dense):
            viewed = _arrays.dense_copy(array)
            tensor = _arrays.view(name, viewed)
        self._strided |= tensor.row_stride != 0
        self.keep(viewed)
        if writes:
            self._written.append((array, viewed))
        return tensor
