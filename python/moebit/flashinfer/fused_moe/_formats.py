"""What each family of TRT-LLM-gen entry points means by its weights and tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import present
from .._checks import dense, dense_bytes, expect, multiple, refuse, require
from .._experts import MATRICES, Experts, Step
from ..quantization._scales import swizzled_size
from ..tllm_enums import ActivationType, Fp8QuantizationType, WeightLayout
from ..utils import round_up
from ._request import SCALARS, Request
from ._routing import check_block_fp8_limits
from ._steps import (
    BLOCK_BYTES,
    MXINT4_BLOCK,
    drop_padding,
    join_shards,
    offset_mxint4,
    scale_default_limit,
    shard_rows,
    shard_tensors,
)

E4M3 = torch.float8_e4m3fn
# Rows of a tile of scales, and the depth of a tile of the block-scaled kernels' GEMM1.
TILE, DEPTH_TILE = 128, 256
MATRIX_ARGUMENTS = ("gemm1_weights", "gemm1_weights_scale", "gemm2_weights", "gemm2_weights_scale")


@dataclass(frozen=True)
class Operands:
    experts: Experts
    tokens: dict[str, Tensor]  # x_data, x_scale and x_token_scale
    hidden_size: int
    tile_limit: int = 128


def _gemms(request: Request, hidden: int) -> list[tuple[str, str, int, int]]:
    """Each GEMM's name here and in FlashInfer, its rows and its depth."""
    outputs = min(hidden, round_up(request.valid_hidden_size or hidden, TILE))
    return [
        ("w13", "gemm1_weights", request.gemm1_rows, hidden),
        ("w2", "gemm2_weights", outputs, request.intermediate_size),
    ]


def _biases(request: Request, hidden: int) -> dict[str, Tensor]:
    given = present(w13_bias=request.gemm1_bias, w2_bias=request.gemm2_bias)
    for key, name, rows, _ in _gemms(request, hidden):
        name = name.replace("weights", "bias")
        expect(name, given.get(f"{key}_bias"), torch.float32, [request.experts, rows])
    return given


def _without_padding(
    request: Request, given: dict[str, Any], steps: tuple[Step, ...], tile_limit: int
) -> Operands:
    """For formats with scales along a row. The kernels read only the valid sizes."""
    traits = moebit.describe_format(given["act_format"])
    hidden, inner = request.hidden_states.shape[1] * traits.packing, request.intermediate_size
    valid = (request.valid_hidden_size or hidden, request.valid_intermediate_size or inner)
    tokens = {"x_data": request.hidden_states}
    if traits.block:
        tokens["x_scale"] = _token_scales(request, hidden // traits.block)
    if valid != (hidden, inner):
        block = moebit.describe_format(given["format"]).block
        require(
            0 < valid[0] <= hidden and 0 < valid[1] <= inner,
            f"the valid sizes {valid} must lie within the padded ones {(hidden, inner)}",
            ValueError,
        )
        if valid[0] % block or valid[1] % block:
            raise refuse(f"valid sizes {valid} that are not multiples of {block}")
        steps += ((drop_padding, *valid, request.activation.is_gated),)
        tokens = {name: t[:, : t.shape[1] * valid[0] // hidden] for name, t in tokens.items()}
    tokens |= present(x_token_scale=request.per_token_scale)
    return Operands(Experts(given, steps), tokens, valid[0], tile_limit)


def _refuse_padding(request: Request, family: str) -> None:
    hidden, inner = request.hidden_states.shape[1], request.intermediate_size
    valid = (request.valid_hidden_size or hidden, request.valid_intermediate_size or inner)
    if valid != (hidden, inner):
        raise refuse(f"{family} with valid sizes below the padded ones")


def _common(request: Request, format: str, act_format: str) -> dict[str, Any]:
    return {
        "format": format,
        "act_format": act_format,
        "weight_layout": "trtllm",
        "scale_terms": "trtllm",
        "num_shared_experts": request.shared,
    }


def _scalars(request: Request, required: bool) -> dict[str, Tensor]:
    given = present(**{name: getattr(request, name) for name in SCALARS})
    for name in SCALARS:
        require(name in given or not required, f"{name} is required for this type of input")
        expect(name, given.get(name), torch.float32, [request.experts])
    # The kernels that need no scalars, those for MXFP8 and BF16 tokens, never read them.
    return given if required else {}


def _scale_bytes(name: str, scale: Tensor | None, experts: int, rows: int, cols: int) -> Tensor:
    require(scale is not None, f"{name} is missing")
    return dense_bytes(name, scale, [experts, swizzled_size(rows, cols)])


def _token_scales(request: Request, blocks: int) -> Tensor:
    scale = request.hidden_states_scale
    if scale is None:
        raise RuntimeError("hidden_states_scale is missing")
    count = request.tokens * blocks
    require(
        scale.numel() == count,
        f"hidden_states_scale has {scale.numel()} elements; linear scales would be {count}",
    )
    linear = scale.contiguous() if scale.itemsize != 1 else scale.view(torch.uint8).contiguous()
    return dense_bytes("hidden_states_scale", linear, [request.tokens, blocks])


def _plain_matrices(request: Request, dtype: torch.dtype, tile: int) -> dict[str, Any]:
    """Weights of one element to an entry, row by row or in the block layout."""
    layout = WeightLayout(request.weight_layout)
    if layout == WeightLayout.MajorMn:
        raise refuse("WeightLayout.MajorMn")
    blocked, piece = layout == WeightLayout.BlockMajorK, BLOCK_BYTES // dtype.itemsize
    given: dict[str, Any] = {
        "epilogue_tile_m": tile if request.use_shuffled_weight else 0,
        "block_bytes": BLOCK_BYTES if blocked else 0,
    }
    for key, name, rows, depth in _gemms(request, request.hidden_states.shape[1]):
        require(not blocked or depth % piece == 0, f"the depth of {name} is no multiple of {piece}")
        tensor, shape = getattr(request, name), [request.experts, rows, depth]
        expect(name, tensor, dtype, [shape[0], depth // piece, rows, piece] if blocked else shape)
        given[key] = dense(name, tensor).view(shape)
    return given


def _fp4_act_format(request: Request) -> str:
    dtype, scaled = request.hidden_states.dtype, request.hidden_states_scale is not None
    if dtype == torch.uint8:
        return "nvfp4"
    if dtype == E4M3:
        return "mxfp8" if scaled else "fp8_tensor"
    require(dtype == torch.bfloat16, f"hidden_states cannot be {dtype}", ValueError)
    require(not scaled, "bfloat16 hidden_states take no hidden_states_scale", ValueError)
    return "bf16"


def _fp4_matrices(request: Request, hidden: int, format: str) -> dict[str, Any]:
    block, experts = moebit.describe_format(format).block, request.experts
    parts = [(getattr(request, name),) for name in MATRIX_ARGUMENTS]
    if request.localized_weights is not None:
        parts = shard_tensors(
            request.localized_weights, request.localized_streams, MATRIX_ARGUMENTS
        )
    shards = dict(zip(MATRICES, parts, strict=True))
    given: dict[str, Any] = {}
    for key, name, rows, depth in _gemms(request, hidden):
        share = shard_rows(name, rows, len(shards[key]))
        for data in shards[key]:
            expect(name, data, torch.uint8, [experts, share, depth // 2])
        given[key] = shards[key]
        given[f"{key}_scale"] = tuple(
            _scale_bytes(f"{name}_scale of {format} weights", scale, experts, share, depth // block)
            for scale in shards[f"{key}_scale"]
        )
    return given


def fp4_operands(request: Request) -> Operands:
    """NVFP4 tokens go with NVFP4 weights, and all others with MXFP4."""
    act_format = _fp4_act_format(request)
    format = "nvfp4" if act_format == "nvfp4" else "mxfp4"
    traits = moebit.describe_format(act_format)
    hidden, inner = request.hidden_states.shape[1] * traits.packing, request.intermediate_size
    per_token = request.per_token_scale is not None
    require(not per_token or format == "nvfp4", "per_token_scale needs NVFP4 hidden_states")
    expect("per_token_scale", request.per_token_scale, torch.float32, [request.tokens])
    gated, scalars = (
        request.activation.is_gated,
        _scalars(request, act_format in ("nvfp4", "fp8_tensor")),
    )
    multiple("the hidden size", hidden, DEPTH_TILE * (2 if per_token and not gated else 1))
    multiple("intermediate_size", inner, TILE // 2 if gated and format == "nvfp4" else TILE)
    given = {
        **_common(request, format, act_format),
        **_fp4_matrices(request, hidden, format),
        **_biases(request, hidden),
        **scalars,
        **request.activation_options(True, format == "nvfp4"),
        "per_token_scale": per_token,
    }
    steps = ((join_shards,), (scale_default_limit,))
    return _without_padding(request, given, steps, 64 if act_format == "bf16" else 256)


def fp8_tensor_operands(request: Request) -> Operands:
    x = request.hidden_states
    expect("hidden_states", x, E4M3)
    require(
        request.gemm1_clamp_limit is None or request.activation == ActivationType.SwigluStep,
        "per-tensor FP8 takes gemm1_clamp_limit for ActivationType.SwigluStep only",
        ValueError,
    )
    given = {
        **_common(request, "fp8_tensor", "fp8_tensor"),
        **_plain_matrices(request, E4M3, 128),
        **_scalars(request, required=True),
        **request.activation_options(),
    }
    return Operands(Experts(given, ((scale_default_limit,),)), {"x_data": x}, x.shape[1])


def fp8_block_operands(request: Request) -> Operands:
    kind = Fp8QuantizationType(request.fp8_quantization_type)
    require(
        kind in (Fp8QuantizationType.DeepSeekFp8, Fp8QuantizationType.MxFp8),
        "block scales are Fp8QuantizationType.DeepSeekFp8 or Fp8QuantizationType.MxFp8",
        ValueError,
    )
    x, mx = request.hidden_states, kind == Fp8QuantizationType.MxFp8
    activation = request.activation_options(takes_step=mx)
    swiglu = request.activation == ActivationType.Swiglu
    require(mx or swiglu, "DeepSeekFp8 only supports ActivationType.Swiglu")
    groups = (request.n_group or 0, request.topk_group or 0)
    check_block_fp8_limits(request.routing_method_type, request.num_experts, request.top_k, *groups)
    multiple("the hidden size", x.shape[1], DEPTH_TILE if mx else TILE)
    multiple("intermediate_size", request.intermediate_size, TILE)
    require(
        not mx or request.weight_layout == WeightLayout.MajorK, "MxFp8 needs WeightLayout.MajorK"
    )
    expect("hidden_states", x, E4M3)
    format = "mxfp8" if mx else "fp8_block"
    block, hidden = moebit.describe_format(format).block, x.shape[1]
    require(request.use_shuffled_weight or not mx, "MxFp8 needs use_shuffled_weight")
    given = _common(request, format, format) | _plain_matrices(request, E4M3, 128 if mx else 64)
    for key, name, rows, depth in _gemms(request, hidden):
        name, scale = f"{name}_scale", getattr(request, f"{name}_scale")
        if mx:
            scale = _scale_bytes(name, scale, request.experts, rows, depth // block)
        else:
            expect(name, scale, torch.float32, [request.experts, rows // block, depth // block])
        given[f"{key}_scale"] = scale
    given |= activation | _biases(request, hidden)
    if mx:
        return _without_padding(request, given, (), 256)
    _refuse_padding(request, "DeepSeekFp8")
    if (scales := request.hidden_states_scale) is None:
        raise RuntimeError("hidden_states_scale is missing")
    expect("hidden_states_scale", scales, torch.float32, [hidden // block, request.tokens])
    return Operands(Experts(given), {"x_data": x, "x_scale": scales.t()}, hidden)


def bf16_operands(request: Request) -> Operands:
    activation, x = request.activation_options(), request.hidden_states
    expect("hidden_states", x, torch.bfloat16)
    multiple("intermediate_size", request.intermediate_size, TILE)
    given = _common(request, "bf16", "bf16") | _plain_matrices(request, torch.bfloat16, 128)
    return Operands(Experts(given | activation), {"x_data": x}, x.shape[1])


def mxint4_operands(request: Request) -> Operands:
    x, experts = request.hidden_states, request.experts
    expect("hidden_states", x, torch.bfloat16)
    _refuse_padding(request, "MXINT4")
    given = _common(request, "int4", "bf16") | {"block_bytes": BLOCK_BYTES}
    given |= request.activation_options(takes_step=False)
    for key, name, rows, depth in _gemms(request, x.shape[1]):
        require(depth % (2 * BLOCK_BYTES) == 0, f"the depth of {name} is no multiple of 256")
        data, scale = getattr(request, name), getattr(request, f"{name}_scale")
        expect(name, data, (torch.uint8, torch.int8))
        given[key] = dense_bytes(name, data.view(torch.uint8), [experts, rows, depth // 2])
        expect(f"{name}_scale", scale, torch.bfloat16)
        count = experts * swizzled_size(rows, depth // MXINT4_BLOCK)
        require(scale.numel() == count, f"{name}_scale has {scale.numel()} elements, not {count}")
        given[f"{key}_scale"] = scale
    return Operands(Experts(given, ((offset_mxint4,),)), {"x_data": x}, x.shape[1])
