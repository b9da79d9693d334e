"""Argument checks that raise the exception types FlashInfer raises."""

from collections.abc import Sequence

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.bfloat16)
BYTES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


def require(holds: object, message: str, error: type[Exception] = RuntimeError) -> None:
    """RuntimeError is what a failed check in FlashInfer's C++ gives."""
    if not holds:
        raise error(message)


def expect(
    name: str,
    tensor: Tensor | None,
    dtypes: torch.dtype | Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    error: type[Exception] = RuntimeError,
) -> None:
    """Checks a tensor that may be None."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    allowed = (dtypes,) if isinstance(dtypes, torch.dtype) else dtypes
    if tensor.dtype not in allowed:
        raise error(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise error(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def dense(name: str, tensor: Tensor, error: type[Exception] = RuntimeError) -> Tensor:
    """The kernels read such a tensor from its first byte on, whatever its strides are."""
    if not tensor.is_contiguous():
        raise error(f"{name} must be contiguous; its strides are {list(tensor.stride())}")
    return tensor


def dense_bytes(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Codes or scale bytes, which callers pass in any shape and any one-byte type."""
    expect(name, tensor, BYTES)
    count = torch.Size(shape).numel()
    if tensor.numel() != count:
        raise RuntimeError(
            f"{name} has {tensor.numel()} elements; it must have {count}, for {list(shape)}"
        )
    return dense(name, tensor).view(torch.uint8).view(*shape)


def multiple(name: str, size: int, tile: int, error: type[Exception] = RuntimeError) -> None:
    """Engines pad for the kernels' tiles, and a missing pad must not pass here."""
    require(size % tile == 0, f"{name} ({size}) must be a multiple of {tile}", error)


def refuse(feature: str) -> NotImplementedError:
    return NotImplementedError(f"moebit.flashinfer has no model of {feature}")
