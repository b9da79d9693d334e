"""Quantization along the last axis, its inverse, and the operations on single elements and rows."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from moebit._arrays import Array, DType, shape_of
from moebit._call import Call, array_of, output_type
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._formats import ceil_div, data_shape, describe_format, scale_shape, scale_type
from moebit._library import choice_value
from moebit._numerics import NumericsLike


class Quantized(NamedTuple):
    data: Array
    scale: Array | None
    token_scale: Array | None = None  # with per_token_base
    global_scale: Array | None = None  # nvfp4 otherwise: the encode multiplier in use
    global_decode_scale: Array | None = None  # and the decode multiplier


def quantize(
    x: Array,
    format: str = "nvfp4",
    *,
    global_scale: Array | float | None = None,
    global_decode_scale: Array | float | None = None,
    scale_layout: str = "linear",
    block_rows: int = 1,
    alignment: int | None = None,
    per_token_base: float | None = None,
    amax_limit: float | None = None,
    data: Array | None = None,
    scale: Array | None = None,
    token_scale: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
) -> Quantized:
    """Quantizes `x`. `data`, `scale` and `token_scale` are optional arrays to write to.

    If neither the caller nor the recipe gives NVFP4 a global scale, it is 1, or 2688 / amax where 1
    would flush or clip a block. The result holds the one in use.
    """
    call, traits, shape = Call("x", x, context), describe_format(format), shape_of("x", x)
    if traits.name == "mxfp8":
        step = traits.block if alignment is None else integer("alignment", alignment)
        shape = (*shape[:-1], ceil_div(shape[-1], step) * step)
    outputs = {"data": call.output(data, data_shape(traits, shape), traits.dtype)}
    if traits.scale_dtype or scale is not None:
        extents = scale_shape(traits, shape, scale_layout, integer("block_rows", block_rows))
        outputs["scale"] = call.output(scale, extents, scale_type(traits, scale_layout))
    if per_token_base or token_scale is not None:
        outputs["token_scale"] = call.output(token_scale, shape[:-1], "F32")
    elif traits.name == "nvfp4":
        outputs["global_scale_out"] = call.output(None, [1], "F32")
        outputs["global_decode_scale_out"] = call.output(None, [1], "F32")
    inputs = {
        "numerics": numerics,
        "format": format,
        "scale_layout": scale_layout,
        "block_rows": block_rows,
        "alignment": alignment,
        "per_token_base": per_token_base,
        "amax_limit": amax_limit,
        "x": x,
        "global_scale": global_scale,
        "global_decode_scale": global_decode_scale,
    }
    for name in ("global_scale", "global_decode_scale"):  # the library reads no device memory
        if isinstance(given := inputs[name], numbers.Real) and not float(given) > 0:
            raise InvalidError(f"quantize: {name} ({given}) must be positive")
    call.run("quantize", inputs | outputs)
    names = ("data", "scale", "token_scale", "global_scale_out", "global_decode_scale_out")
    return Quantized(*(array_of(outputs.get(name)) for name in names))


def dequantize(
    data: Array,
    scale: Array | float | None = None,
    format: str = "nvfp4",
    *,
    global_scale: Array | float | None = None,
    global_decode_scale: Array | float | None = None,
    token_scale: Array | None = None,
    scale_layout: str = "linear",
    block_rows: int = 1,
    out_dtype: DType = None,
    y: Array | None = None,
    context: Context | None = None,
) -> Array:
    """(element * block scale) * decode scale, or / `global_scale`, computed in fp32."""
    call, (*rows, cols) = Call("data", data, context), shape_of("data", data)
    output = call.output(
        y, (*rows, cols * describe_format(format).packing), output_type(y, out_dtype, "f32")
    )
    inputs = {
        "format": format,
        "scale_layout": scale_layout,
        "block_rows": block_rows,
        "data": data,
        "scale": scale,
        "global_scale": global_scale,
        "global_decode_scale": global_decode_scale,
        "token_scale": token_scale,
    }
    call.run("dequantize", inputs | {"y": output})
    return output.array


def dot(
    a: Array,
    b: Array,
    a_format: str = "nvfp4",
    b_format: str = "nvfp4",
    *,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    c: Array | None = None,
    pairing: str = "all",
    d: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
) -> Array:
    """a @ b.T + c in fp32, accumulated as the numerics say. Global scales play no part."""
    call, shape = Call("a", a, context), shape_of("a", a)[:-1]
    if choice_value("pairing", pairing) == choice_value("pairing", "all"):
        shape += (math.prod(shape_of("b", b)[:-1]),)
    output = call.output(d, shape, "F32")
    formats = {"a_format": a_format, "b_format": b_format, "pairing": pairing}
    operands = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "c": c}
    call.run("dot", {"numerics": numerics, **formats, **operands, "d": output})
    return output.array


def evaluate(
    x: Array, function: str, *, y: Array | None = None, context: Context | None = None
) -> Array:
    """One of `choices("function")` of each element, as fp32."""
    call = Call("x", x, context)
    output = call.output(y, x.shape, "F32")
    call.run("evaluate", {"function": function, "x": x, "y": output})
    return output.array
