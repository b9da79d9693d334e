"""NumPy arrays and PyTorch tensors, as the C library sees them. PyTorch is never imported here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from moebit._errors import InvalidError
from moebit._library import choice_value, choices, headers, struct

Array: TypeAlias = Any  # a numpy.ndarray or a torch.Tensor
DType: TypeAlias = Any  # a NumPy or PyTorch type, or a name such as "bf16"

HOST = -1  # as a device; GPUs count from 0

# Both frameworks spell these alike. The first name of a C type is the one that results get.
_C_TYPES = {
    "float32": "F32",
    "bfloat16": "BF16",
    "float16": "F16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
    "float8_e8m0fnu": "U8",
    "float4_e2m1fn_x2": "U8",
}
_NAMES = {c_type: name for name, c_type in reversed(_C_TYPES.items())}
_MAX_AXES = int(headers.constants["MOEBIT_MAX_AXES"])
_Tensor = struct("tensor")


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def shape_of(name: str, array: Array, least_rank: int = 1) -> tuple[int, ...]:
    if not is_array(array):
        kind = type(array).__name__
        raise TypeError(f"{name} must be a NumPy array or a PyTorch tensor, not {kind}")
    if array.ndim < least_rank:
        raise InvalidError(f"{name} has {array.ndim} axes; it needs at least {least_rank}")
    return tuple(array.shape)


def device_of(name: str, array: Array) -> int:
    shape_of(name, array, 0)
    if isinstance(array, np.ndarray) or array.is_cpu:
        return HOST
    if not array.is_cuda:
        raise InvalidError(f"{name} is on {array.device}; it must be on the CPU or a CUDA device")
    return int(array.get_device())


def device_name(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


def type_name(dtype: DType) -> str:
    """The frameworks' name of a type."""
    if isinstance(dtype, str):
        return dtype if dtype in _C_TYPES else _NAMES[c_type_name(choice_value("dtype", dtype))]
    return str(dtype)[6:] if type(dtype).__module__ == "torch" else str(np.dtype(dtype))


def c_type_name(value: int) -> str:
    return choices("dtype")[value]


@functools.cache
def _c_type(dtype: DType) -> int:
    return choice_value("dtype", _C_TYPES.get(type_name(dtype), "none"))


def c_type_of(dtype: DType) -> str:
    return c_type_name(_c_type(dtype))


def numpy_type(dtype: DType) -> np.dtype[Any]:
    name = type_name(dtype)
    return np.dtype("uint8" if name == "float4_e2m1fn_x2" else getattr(ml_dtypes, name, name))


def allocate(like: Array, shape: Sequence[int], dtype: DType, zeroed: bool = False) -> Array:
    """A new array of the framework, and on the device, of `like`."""
    shape = [max(extent, 0) for extent in shape]  # the library then names the bad argument
    if not is_torch(like):
        return (np.zeros if zeroed else np.empty)(shape, numpy_type(dtype))
    torch = sys.modules["torch"]
    dtype = dtype if isinstance(dtype, torch.dtype) else getattr(torch, type_name(dtype))
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=like.device)


def scalar(like: Array, value: float) -> Array:
    array = allocate(like, [1], "F32")
    (array.fill_ if is_torch(array) else array.fill)(value)
    return array


def _row_stride(shape: Sequence[int], strides: Sequence[float]) -> int | None:
    """Elements from row to row, if one such number describes the layout."""
    if shape[-1] > 1 and strides[-1] != 1:
        return None
    axes = [axis for axis in range(len(shape) - 1) if shape[axis] > 1]
    row_stride = expected = strides[axes[-1]] if axes else shape[-1]
    for axis in reversed(axes):
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return int(row_stride) if row_stride >= shape[-1] and row_stride % 1 == 0 else None


def view(name: str, array: Array) -> Any:
    """A moebit_tensor on the array's own memory, or None if its layout needs a copy."""
    if not (dtype := _c_type(array.dtype)):
        raise TypeError(f"{name} is {array.dtype}; the types in use are {', '.join(_C_TYPES)}")
    shape = tuple(array.shape) or (1,)
    if len(shape) > _MAX_AXES:
        raise InvalidError(f"{name} has {len(shape)} axes; the limit is {_MAX_AXES}")
    row_stride: int | None = 0
    if isinstance(array, np.ndarray):
        address = array.ctypes.data
        if not array.flags.c_contiguous:
            row_stride = _row_stride(shape, [step / array.itemsize for step in array.strides])
    else:
        address = array.data_ptr()
        if array.is_neg():
            return None
        if not array.is_contiguous():
            row_stride = _row_stride(shape, array.stride())
    if row_stride is None or address % array.itemsize:
        return None
    return _Tensor(address, dtype, len(shape), shape, row_stride)


def _bits(tensor: Array) -> Array:
    """PyTorch cannot copy every narrow type."""
    return tensor.view(sys.modules["torch"].uint8) if tensor.itemsize == 1 else tensor


def dense_copy(array: Array) -> Array:
    copy = allocate(array, array.shape, array.dtype)
    assign(copy, array)
    return copy


def assign(array: Array, source: Array) -> None:
    if is_torch(array):
        _bits(array.detach()).copy_(_bits(source.detach()))
    else:
        array[...] = source


def mark_written(array: Array) -> None:
    """Autograd, and caches that key on a tensor's version, must see a write through a pointer."""
    if is_torch(array) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def to_numpy(array: Array) -> np.ndarray[Any, Any]:
    """The same bits in NumPy: a view of a CPU tensor, and a copy of a CUDA one."""
    if not is_torch(array):
        return np.asarray(array)
    integers = getattr(sys.modules["torch"], f"int{8 * array.itemsize}")
    bits: np.ndarray[Any, Any] = array.detach().resolve_neg().view(integers).cpu().numpy()
    return bits.view(numpy_type(array.dtype))


def to_torch(array: Array, device: Any = None) -> Array:
    """The same bits in PyTorch: a view where the array is writable and the device is the CPU."""
    import torch

    if not is_torch(array):
        dtype = getattr(torch, type_name(array.dtype))
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        bits = (array if shareable else array.copy()).view(f"i{array.itemsize}")
        array = torch.from_numpy(bits).view(dtype)
    return array if device is None else array.to(device)
