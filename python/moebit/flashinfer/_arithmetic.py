"""Single fp32 operations by the library, for the steps of a kernel that no layer has."""

import torch
from torch import Tensor

import moebit

_E2M1_ONES = 0x22


def _in_turn(rows: Tensor, terms: int) -> Tensor:
    """The row map that adds `terms` stacked matrices."""
    order = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return order.view(terms, len(rows) // terms).T.contiguous()


def add(*matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """In fp32 from left to right, and then rounded to `dtype`."""
    rows = torch.cat([matrix.float() for matrix in matrices])
    row_map = _in_turn(rows, len(matrices))
    return moebit.finalize(rows, row_map, out_dtype=dtype, numerics="exact").y


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """By one fp32 factor for each row, or one for all, and then rounded to `dtype`."""
    rows, factors = matrix.float(), factors.reshape(-1, 1).expand(len(matrix), 1).contiguous()
    y = moebit.finalize(rows, _in_turn(rows, 1), factors, out_dtype=dtype, numerics="exact").y
    # The product has been added to +0, which takes the sign of a zero.
    return torch.where(rows.signbit() == factors.signbit(), y, -y.abs())


def divide(dividend: float, divisors: Tensor) -> Tensor:
    """The dividend must be a value of E4M3, since it serves as a block scale."""
    ones = divisors.new_full((1, 8), _E2M1_ONES, dtype=torch.uint8)
    scale = divisors.new_full((1, 1), dividend).to(torch.float8_e4m3fn).view(torch.uint8)
    blocks = [moebit.dequantize(ones, scale, global_scale=d) for d in divisors.reshape(-1, 1)]
    return torch.cat(blocks)[:, 0].reshape(divisors.shape).contiguous()
