"""Between the library's safetensors files and dictionaries of strings and arrays."""

from __future__ import annotations

import contextlib
import ctypes
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from moebit import _arrays
from moebit._arrays import Array
from moebit._errors import InvalidError
from moebit._library import c, checked, encoded, struct, text


def metadata_of(handle: Any) -> dict[str, str]:
    metadata, key = {}, None
    while (key := c.file_next_key(handle, key)) is not None:
        metadata[text(key)] = text(c.file_get(handle, key))
    return metadata


def _views(handle: Any, owner: object) -> dict[str, Array]:
    tensors, entry, tensor = {}, None, struct("tensor")()
    while entry := c.file_next(handle, entry):
        name, size = entry.contents.name, entry.contents.bytes
        try:
            checked(c.file_view, handle, name, tensor)
        except InvalidError as error:
            warnings.warn(f"{error}; it is left out", stacklevel=4)
            continue
        block: Any = ctypes.c_char * size
        memory = block.from_address(tensor.data) if size else block()
        memory.owner = owner
        dtype = _arrays.numpy_type(_arrays.c_type_name(tensor.dtype))
        tensors[text(name)] = np.frombuffer(memory, dtype).reshape(tensor.shape[: tensor.rank])
    return tensors


def copy_tensors(handle: Any) -> dict[str, Array]:
    return {name: array.copy() for name, array in _views(handle, None).items()}


class _Owner:
    def __init__(self, handle: Any) -> None:
        weakref.finalize(self, c.file_close, handle).atexit = False


def adopt(handle: Any) -> tuple[dict[str, str], dict[str, Array]]:
    """A file's contents, without a copy. It is closed when the last of its arrays is gone."""
    owner = _Owner(handle)
    return metadata_of(handle), _views(handle, owner)


def host_array(name: str, array: Array) -> np.ndarray[Any, Any]:
    _arrays.device_of(name, array)
    _arrays.view(name, array)  # refuses the types that no file takes
    return np.require(_arrays.to_numpy(array), requirements=["C", "A"])


def add_copy(handle: Any, name: str, array: Array) -> None:
    array = host_array(name, array)
    tensor = _arrays.view(name, array)
    checked(c.file_add, handle, encoded(name), tensor)
    ctypes.memmove(tensor.data, array.ctypes.data, array.nbytes)


@contextlib.contextmanager
def new_file() -> Iterator[Any]:
    """A place for a file that a call makes. It is closed after the block."""
    handle = ctypes.c_void_p()
    try:
        yield handle
    finally:
        c.file_close(handle)


@contextlib.contextmanager
def as_file(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> Iterator[Any]:
    """A file that borrows the arrays, or host copies of them, for the length of the block."""
    arrays = {name: host_array(name, array) for name, array in tensors.items()}
    with new_file() as handle:
        checked(c.file_create, handle)
        for key, value in metadata.items():
            checked(c.file_set, handle, encoded(key), encoded(value))
        for name, array in arrays.items():
            checked(c.file_borrow, handle, encoded(name), _arrays.view(name, array))
        yield handle
