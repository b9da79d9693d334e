"""The shapes of quantized tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from moebit._arrays import c_type_name
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._library import c, choice_value, choices

# The largest magnitude that a global scale of 1 stands for.
GLOBAL_SCALE_RANGES = {"nvfp4": 448.0 * 6, "fp8_tensor": 448.0}


class Format(NamedTuple):
    name: str
    dtype: str  # of the data
    scale_dtype: str | None
    packing: int  # elements in an entry of the data
    block: int  # elements of a row that share a scale; 0 without blocks


@functools.cache
def describe_format(format: str) -> Format:
    value = choice_value("format", format)
    traits = c.format_describe(value).contents
    if not traits.packing:
        raise InvalidError(f"format is {format!r}, which names no format")
    scale_dtype = c_type_name(traits.scale_dtype) if traits.scale_dtype else None
    dtype = c_type_name(traits.dtype)
    return Format(choices("format")[value], dtype, scale_dtype, traits.packing, traits.block)


def ceil_div(count: int, step: int) -> int:
    return -(-count // max(step, 1))


def padded_scale_shape(scale_layout: str, rows: int, cols: int) -> tuple[int, int]:
    """The shape in which a layout stores [rows, cols] scales, with their padding."""
    layout = choice_value("scale_layout", scale_layout)
    rows = c.scale_rows(layout, integer("rows", rows))
    cols, word = c.scale_cols(layout, integer("cols", cols)), c.scale_cols(layout, 1)
    by_columns = choices("scale_layout")[layout] in ("transposed", "packed")
    return (cols // word, rows * word) if by_columns else (rows, cols)


def scale_type(format: Format, scale_layout: str) -> str | None:
    return "U8" if scale_layout.lower() == "packed" else format.scale_dtype


def data_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // format.packing)


def scale_shape(
    format: Format, shape: Sequence[int], scale_layout: str = "linear", block_rows: int = 1
) -> tuple[int, ...]:
    """Linear scales with a row for each row keep the leading axes."""
    if not format.block:
        return (1,) if format.name == "fp8_tensor" else (*shape[:-1], 1)
    rows, cols = ceil_div(math.prod(shape[:-1]), block_rows), ceil_div(shape[-1], format.block)
    if choice_value("scale_layout", scale_layout) == 0 and block_rows == 1:
        return (*shape[:-1], cols)
    return padded_scale_shape(scale_layout, rows, cols)
