"""Rearrangements that move bytes and change no value."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from moebit._arrays import Array, DType, shape_of
from moebit._call import Call, array_of
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._formats import ceil_div, describe_format, padded_scale_shape
from moebit._library import c, choice_value
from moebit._route import MAX_EXPERTS, Routes


class Arranged(NamedTuple):
    data: Array | None
    scale: Array | None
    bias: Array | None


class Permutation(NamedTuple):
    row_map: Array  # each route's row, or -1
    expert_offsets: Array  # each expert's first row, then the rows in use
    row_tokens: Array  # each row's token, or -1


def _swizzled_shape(scale_layout: str, shape: Sequence[int]) -> tuple[int, ...]:
    *matrices, rows, cols = shape
    return (*matrices, *padded_scale_shape(scale_layout, rows, cols))


def swizzle(scale: Array, scale_layout: str = "128x4", *, context: Context | None = None) -> Array:
    """Linear scales [R, C] or [E, R, C] in a kernel's order, each matrix padded with zeros."""
    call = Call("scale", scale, context)
    shape = _swizzled_shape(scale_layout, shape_of("scale", scale, 2))
    output = call.output(None, shape, scale.dtype)
    call.run("swizzle", {"scale_layout": scale_layout, "linear": scale, "swizzled": output})
    return output.array


def unswizzle(
    scale: Array,
    shape: Sequence[int],
    scale_layout: str = "128x4",
    *,
    context: Context | None = None,
) -> Array:
    """The inverse of `swizzle`; `shape` is that of the linear scales."""
    call = Call("scale", scale, context)
    output = call.output(None, shape, scale.dtype)
    arrays = {"linear": output, "swizzled": scale}
    call.run("swizzle", {"scale_layout": scale_layout, "inverse": True, **arrays})
    return output.array


def _arrange(
    given: Arranged, scale_shape: Sequence[int], context: Context | None, **options: Any
) -> Arranged:
    arrays = {name: array for name, array in given._asdict().items() if array is not None}
    if not arrays:
        raise InvalidError("arrange: give data, scale or bias")
    call = Call(*next(iter(arrays.items())), context)
    source, target = ("arranged_", "") if options["inverse"] else ("", "arranged_")
    for name, array in arrays.items():
        shape = scale_shape if name == "scale" else shape_of(name, array)
        options |= {source + name: array, target + name: call.output(None, shape, array.dtype)}
    call.run("arrange", options)
    return Arranged(*(array_of(options.get(target + name)) for name in Arranged._fields))


def arrange(
    data: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    weight_layout: str,
    format: str = "nvfp4",
    gated: bool = False,
    epilogue_tile_m: int | None = None,
    block_bytes: int | None = None,
    context: Context | None = None,
) -> Arranged:
    """One GEMM's weights [E, R, K], from gate_up order to a kernel's. `gated` is true of w13.

    Data and bias keep their shape; swizzled scale bytes are padded.
    """
    shape = () if scale is None else shape_of("scale", scale, 2)
    of_kernel = choice_value("weight_layout", weight_layout) >= choice_value(
        "weight_layout", "trtllm"
    )
    if shape and of_kernel and describe_format(format).scale_dtype == "U8":
        shape = _swizzled_shape("128x4", shape)
    return _arrange(
        Arranged(data, scale, bias),
        shape,
        context,
        layout=weight_layout,
        format=format,
        gated=gated,
        epilogue_tile_m=epilogue_tile_m,
        block_bytes=block_bytes,
        inverse=False,
    )


def restore(
    data: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    weight_layout: str,
    format: str = "nvfp4",
    gated: bool = False,
    epilogue_tile_m: int | None = None,
    block_bytes: int | None = None,
    context: Context | None = None,
) -> Arranged:
    """The inverse of `arrange`. `data` is [E, R, K / packing], also in the block layout."""
    traits, (*experts, rows, cols) = describe_format(format), shape_of("data", data, 2)
    block_rows = traits.block if traits.name == "fp8_block" else 1
    blocks = ceil_div(cols * traits.packing, traits.block) if traits.block else 1
    return _arrange(
        Arranged(data, scale, bias),
        (*experts, ceil_div(rows, block_rows), blocks),
        context,
        layout=weight_layout,
        format=format,
        gated=gated,
        epilogue_tile_m=epilogue_tile_m,
        block_bytes=block_bytes,
        inverse=True,
    )


def pack_topk(topk_ids: Array, topk_weights: Array, *, context: Context | None = None) -> Array:
    """int32 words `id << 16 | bf16(weight)`."""
    call = Call("topk_ids", topk_ids, context)
    output = call.output(None, topk_ids.shape, "I32")
    call.run("pack_topk", {"topk_ids": topk_ids, "topk_weights": topk_weights, "packed": output})
    return output.array


def unpack_topk(
    packed: Array,
    *,
    out_dtype: DType = "f32",
    index_dtype: DType = "i32",
    context: Context | None = None,
) -> Routes:
    """The inverse of `pack_topk`."""
    call = Call("packed", packed, context)
    ids = call.output(None, packed.shape, index_dtype)
    weights = call.output(None, packed.shape, out_dtype)
    arrays = {"topk_ids": ids, "topk_weights": weights, "packed": packed}
    call.run("pack_topk", {"inverse": True, **arrays})
    return Routes(ids.array, weights.array)


def permuted_rows(routes: int, num_experts: int, tile_tokens_dim: int) -> int:
    """The most rows that any routing can need."""
    rows: int = c.permuted_rows(
        integer("routes", routes, ctypes.c_int64),
        integer("num_experts", num_experts),
        integer("tile_tokens_dim", tile_tokens_dim),
    )
    return rows


def permute(
    topk_ids: Array,
    num_experts: int,
    *,
    tile_tokens_dim: int = 1,
    local_expert_offset: int = 0,
    context: Context | None = None,
) -> Permutation:
    """Gives each route a row: grouped by local expert, each group padded to the tile."""
    call, shape = Call("topk_ids", topk_ids, context), shape_of("topk_ids", topk_ids)
    rows = permuted_rows(math.prod(shape), num_experts, tile_tokens_dim)
    outputs = {
        "row_map": call.output(None, shape, "I32"),
        "expert_offsets": call.output(None, [min(num_experts, MAX_EXPERTS) + 1], "I32"),
        "row_tokens": call.output(None, [rows], "I32"),
    }
    inputs = {
        "topk_ids": topk_ids,
        "num_experts": num_experts,
        "tile_tokens_dim": tile_tokens_dim,
        "local_expert_offset": local_expert_offset,
    }
    call.run("permute", inputs | outputs)
    return Permutation(*(output.array for output in outputs.values()))


def permute_rows(
    expanded: Array, row_map: Array, rows: int, *, context: Context | None = None
) -> Array:
    """Moves a row per route to its place among `rows`; the other rows are zero."""
    call, cols = Call("expanded", expanded, context), shape_of("expanded", expanded)[-1]
    output = call.output(None, (integer("rows", rows), cols), expanded.dtype)
    call.run("permute_rows", {"row_map": row_map, "expanded": expanded, "permuted": output})
    return output.array


def unpermute_rows(permuted: Array, row_map: Array, *, context: Context | None = None) -> Array:
    """The inverse of `permute_rows`."""
    call, cols = Call("permuted", permuted, context), shape_of("permuted", permuted)[-1]
    output = call.output(None, (math.prod(shape_of("row_map", row_map)), cols), permuted.dtype)
    arrays = {"row_map": row_map, "expanded": output, "permuted": permuted}
    call.run("permute_rows", {"inverse": True, **arrays})
    return output.array


def tile_tokens_dim(
    tokens: int, num_experts: int, top_k: int, limit: int, tile_rule: str = "flashinfer"
) -> int:
    """The token tile that a real kernel picks."""
    counts = {"tokens": tokens, "num_experts": num_experts, "top_k": top_k, "limit": limit}
    values = (integer(name, count) for name, count in counts.items())
    tile: int = c.tile_tokens_dim(choice_value("tile_rule", tile_rule), *values)
    if tile < 0:
        raise InvalidError(f"tile_tokens_dim: there is no tile for {counts}")
    return tile
