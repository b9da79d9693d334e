"""The weighted sum of each token's expert rows, and RMSNorm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from moebit._arrays import Array, DType, shape_of, type_name
from moebit._call import Call, Output, array_of, output_type
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._formats import data_shape, describe_format, scale_shape
from moebit._library import choice_value, choices
from moebit._numerics import NumericsLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


class NormOptions(TypedDict, total=False):
    eps: float | None
    gain_center: float | None
    weight_before_norm: bool | None
    residual: Array | None
    residual_rounding: str | None


class FinalizeOptions(NormOptions, total=False):
    routed_scale: float | None
    shared_output: Array | None
    arrival: Array | None
    norm_variant: str | None
    norm_weight: Array | None
    post_eps: float | None
    post_weight: Array | None
    next_eps: float | None
    next_weight: Array | None
    branch_scale: float | None
    residual_scale: float | None


class Finalized(NamedTuple):
    y: Array  # the sum, before any residual
    residual_out: Array | None
    norm_out: Array | None


class Normed(NamedTuple):
    y: Array  # with a format, its data
    y_scale: Array | None
    residual_out: Array | None


def finalize_fields(variant: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """As in case files, a norm_weight alone implies the plain norm."""
    fields = {**options, "variant": variant}
    if fields.get("norm_weight") is not None and fields.get("norm_variant") is None:
        fields["norm_variant"] = "single_rounding"
    return fields


def finalize_results(fields: Mapping[str, Any]) -> list[str]:
    """The outputs that these options give a meaning."""
    variant = choices("finalize_variant")[
        choice_value("finalize_variant", fields["variant"] or "trtllm")
    ]
    if variant == "boundary":
        normed = fields.get("next_eps") is not None and fields["next_eps"] >= 0
    else:
        asked = choice_value("norm_variant", fields.get("norm_variant") or "none") != 0
        normed = variant.endswith("allreduce") or (asked and variant != "expert_norm")
    return ["y", *["residual_out"] * (fields.get("residual") is not None), *["norm_out"] * normed]


def prepare_finalize(
    call: Call,
    rows: Array,
    row_map: Array,
    weights: Array | None,
    tokens: int | None = None,
    /,
    *,
    variant: str = "trtllm",
    hidden_size: int | None = None,
    out_dtype: DType = None,
    **options: Any,
) -> tuple[dict[str, Any], Finalized]:
    """The fields of a moebit_finalize_args, and the arrays that it writes."""
    given = {name: options.pop(name, None) for name in Finalized._fields}
    fields = finalize_fields(variant, options)
    model = next((array for array in given.values() if array is not None), None)
    width = shape_of("rows", rows)[-1]
    if model is not None:
        width, out_dtype = (
            shape_of("an output", model)[-1],
            output_type(model, out_dtype, model.dtype),
        )
    elif out_dtype is None:
        out_dtype = "F16" if type_name(rows.dtype) == "float16" else "BF16"
    if hidden_size is not None and integer("hidden_size", hidden_size) > rows.shape[-1]:
        raise InvalidError(f"hidden_size ({hidden_size}) exceeds the {rows.shape[-1]} columns")
    shape = (
        shape_of("row_map", row_map, 2)[-2] if tokens is None else tokens,
        width if hidden_size is None else hidden_size,
    )
    results = finalize_results(fields)
    outputs = {
        name: call.output(array, shape, out_dtype)
        for name, array in given.items()
        if name in results or array is not None
    }
    fields |= {"rows": rows, "row_map": row_map, "weights": weights, **outputs}
    return fields, Finalized(*(array_of(outputs.get(name)) for name in given))


def finalize(
    rows: Array,
    row_map: Array,
    weights: Array | None = None,
    *,
    variant: str = "trtllm",
    hidden_size: int | None = None,
    out_dtype: DType = None,
    y: Array | None = None,
    residual_out: Array | None = None,
    norm_out: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
    **options: Unpack[FinalizeOptions],
) -> Finalized:
    """Sums `weights[t, k] * rows[row_map[t, k]]` over k, then adds a residual and normalises."""
    call = Call("rows", rows, context)
    shaping = {"variant": variant, "hidden_size": hidden_size, "out_dtype": out_dtype}
    given = {"y": y, "residual_out": residual_out, "norm_out": norm_out}
    further: dict[str, Any] = {"numerics": numerics, **shaping, **given, **options}
    fields, results = prepare_finalize(call, rows, row_map, weights, **further)
    call.run("finalize", fields)
    return results


def norm(
    x: Array,
    weight: Array | None = None,
    *,
    variant: str = "single_rounding",
    format: str | None = None,
    scale_layout: str = "linear",
    global_scale: Array | float | None = None,
    column_shards: int = 1,
    y: Array | None = None,
    y_scale: Array | None = None,
    residual_out: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
    **options: Unpack[NormOptions],
) -> Normed:
    """RMSNorm of `x` plus any residual, quantized if there is a `format`."""
    call, shape = Call("x", x, context), shape_of("x", x)
    if integer("column_shards", column_shards) > 1:
        shape = (math.prod(shape[:-1]) // column_shards, shape[-1] * column_shards)
    if choice_value("format", format or "none") == 0:
        outputs = {"y": call.output(y, shape, x.dtype)}
        if y_scale is not None:
            outputs["y_scale"] = Output(y_scale)
    else:
        traits = describe_format(format)
        outputs = {
            "y": call.output(y, data_shape(traits, shape), traits.dtype),
            "y_scale": call.output(y_scale, scale_shape(traits, shape, scale_layout), "U8"),
        }
    if options.get("residual") is not None or residual_out is not None:
        outputs["residual_out"] = call.output(residual_out, shape, x.dtype)
    settings = {"variant": variant, "format": format, "scale_layout": scale_layout}
    inputs = {"numerics": numerics, "x": x, "weight": weight, "global_scale": global_scale}
    call.run("norm", {**options, **settings, "column_shards": column_shards, **inputs, **outputs})
    return Normed(*(array_of(outputs.get(name)) for name in Normed._fields))
