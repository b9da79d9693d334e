"""The masked grouped GEMM, computed as the first half of a layer with one route to a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import present
from .._checks import dense, expect, multiple, refuse, require
from .._device import B200
from .._experts import Experts
from .._graph import replayable
from .._numerics import numerics_of, nvfp4_recipe
from .._switches import UNSET, NVFP44Over6Config
from ..fused_moe.cute_dsl.moe_utils import swiglu_options
from ..quantization import scaled_fp4_grouped_quantize
from ..quantization._scales import swizzled_size
from ..tllm_enums import (
    DEFAULT_SWIGLU_ALPHA,
    DEFAULT_SWIGLU_BETA,
    DEFAULT_SWIGLU_LIMIT,
    ActivationType,
)
from ..utils import ceil_div
from .utils import scales_in_memory

FORMATS = {
    ("float4_e2m1fn", "float8_e4m3fn", 16): "nvfp4",
    ("float4_e2m1fn", "float8_e8m0fnu", 32): "mxfp4",
    ("float8_e4m3fn", "float8_e8m0fnu", 32): "mxfp8",
}
OUTPUTS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def _operand(name: str, pair: tuple[Tensor, Tensor], format: str) -> tuple[Tensor, Tensor]:
    """[groups, rows, columns], and the 128x4 scales of each group."""
    traits, data = moebit.describe_format(format), pair[0].permute(2, 0, 1)
    data = dense(f"{name}, with its last axis first,", data)
    data = data.view(torch.uint8 if traits.packing == 2 else torch.float8_e4m3fn)
    multiple(f"the depth of {name}", data.shape[2] * traits.packing, 16 * traits.packing)
    size = swizzled_size(data.shape[1], data.shape[2] * traits.packing // traits.block)
    return data, scales_in_memory(f"the scales of {name}", pair[1], [len(data), size])


def _with_second_gemm(given: dict[str, Any], width: int) -> dict[str, Any]:
    """A layer needs one, though it never runs."""
    traits, first = moebit.describe_format(given["format"]), given["w13"]
    groups, rows = len(first), first.shape[2] * traits.packing
    data = first.new_zeros(groups, rows, width // traits.packing, dtype=torch.uint8)
    scale = data.new_zeros(groups, swizzled_size(rows, width // traits.block))
    return given | {"w2": data.view(first.dtype), "w2_scale": scale}


def _block_count(
    shape: Sequence[int], tile: Sequence[int], cluster: Sequence[int], sm_count: int | None
) -> int:
    """The thread blocks that the kernel starts for products of [groups, rows, columns]."""
    size, sms = cluster[0] * cluster[1], B200.multi_processor_count
    tiles = ceil_div(shape[1], 128 * cluster[0]) * ceil_div(shape[2], tile[1] * cluster[1])
    return int(size * min(shape[0] * tiles, sms // size, sm_count or sms))


@replayable
def grouped_gemm_nt_masked(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    topk_weights: Tensor | None = None,
    idx_src_info: Tensor | None = None,
    rank_src_info: Tensor | None = None,
    out_ptrs: Tensor | None = None,
    num_ranks: int = 0,
    dst_signals: Tensor | None = None,
    sm_count: int | None = None,
    barrier_flag_local: Tensor | None = None,
    barrier_flag_multicast: Tensor | None = None,
    is_combine_fusion: bool = False,
    is_swap_ab: bool = False,
    activation_type: int | None = None,
    swiglu_alpha: float = DEFAULT_SWIGLU_ALPHA,
    swiglu_beta: float = DEFAULT_SWIGLU_BETA,
    swiglu_limit: float = DEFAULT_SWIGLU_LIMIT,
    alpha_up: Tensor | None = None,
    a_per_token_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_global_scale: Tensor | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    mma_tiler_mn: Sequence[int] = (128, 128),
    cluster_shape_mn: Sequence[int] = (1, 1),
) -> None:
    """out[:m, :, g] = alpha[g] * lhs[:m, :, g] @ rhs[:, :, g].T, where m is masked_m[g].

    Each of the kernel's thread blocks adds 1 to dst_signals[g] when it has passed group g.
    """
    if is_combine_fusion or is_swap_ab:
        raise refuse("the masked GEMM's is_combine_fusion or is_swap_ab")
    format = FORMATS.get((ab_dtype, sf_dtype, sf_vec_size))
    quantized = c_dtype == "float4_e2m1fn"
    if format is None or not (quantized or c_dtype in OUTPUTS):
        raise refuse(f"a masked GEMM of {ab_dtype} with {sf_dtype} scales to {c_dtype}")
    gated, traits = activation_type is not None, moebit.describe_format(format)
    swiglu = activation_type is None or ActivationType(activation_type) == ActivationType.Swiglu
    require(swiglu, "the only activation_type that is fused is Swiglu", NotImplementedError)
    fused = "a fused activation or an NVFP4 output"
    if gated or quantized:
        require(dst_signals is None, f"{fused} takes no dst_signals", NotImplementedError)
        exact = alpha is None or alpha_dtype == "float32"
        require(exact, f"{fused} needs alpha_dtype='float32'", ValueError)
        multiple(f"with {fused}, the height of rhs", len(rhs[0]), mma_tiler_mn[1], ValueError)
    activation = swiglu_options(swiglu_alpha, swiglu_beta, swiglu_limit)
    for name, value, default in (
        ("swiglu_alpha", swiglu_alpha, DEFAULT_SWIGLU_ALPHA),
        ("swiglu_beta", swiglu_beta, DEFAULT_SWIGLU_BETA),
        ("swiglu_limit", swiglu_limit, DEFAULT_SWIGLU_LIMIT),
    ):
        require(gated or value == default, f"{name} needs activation_type", ValueError)
    for name in present(alpha_up=alpha_up, a_per_token_scale=a_per_token_scale):
        require(gated, f"{name} needs activation_type", ValueError)
    if quantized:
        message = "an NVFP4 output has no nvfp4_4over6, and no switch that turns fast math off"
        require(not nvfp4_recipe(None, nvfp4_4over6), message, ValueError)
    elif out_scale is not None or out_global_scale is not None or nvfp4_4over6 is not UNSET:
        raise ValueError("out_scale, out_global_scale and nvfp4_4over6 need an NVFP4 c_dtype")

    (a, a_scale), (b, b_scale) = _operand("lhs", lhs, format), _operand("rhs", rhs, format)
    (groups, rows, depth), width = a.shape, b.shape[1] // (1 + gated)
    expect("rhs, with its last axis first,", b, b.dtype, [groups, b.shape[1], depth])
    expect("masked_m", masked_m, torch.int32, [groups])
    # FlashInfer does not check it, and its kernel would work on rows outside the group.
    inside = ((masked_m >= 0) & (masked_m <= rows)).all()
    require(inside, f"masked_m must be from 0 to the {rows} rows of lhs")
    expect("alpha_up", alpha_up, torch.float32, [groups], ValueError)
    expect("a_per_token_scale", a_per_token_scale, torch.float32, [groups, rows], ValueError)
    expect("out_global_scale", out_global_scale, torch.float32, [groups], ValueError)
    expect("dst_signals", dst_signals, (torch.int32, torch.uint32), [groups])
    multiple("the width of the output", width, 64 if gated or quantized else traits.block)
    dtype = torch.uint8 if quantized else OUTPUTS[c_dtype]
    expect("out", out, dtype, [rows, width // (1 + quantized), groups], ValueError)
    dense("out, with its last axis first,", out.permute(2, 0, 1), ValueError)
    alpha = b.new_ones(groups, dtype=torch.float32) if alpha is None else alpha.flatten()
    expect("alpha, flattened,", alpha, alpha.dtype, [groups])
    given = present(w13=b, w13_scale=b_scale, format=format, scale_terms="cutedsl")
    given |= {"weight_layout": "cutedsl", "per_token_scale": a_per_token_scale is not None}
    given["w1_alpha"] = (
        alpha.contiguous() if alpha_up is None else torch.stack([alpha, alpha_up], 1)
    )
    given |= activation if gated else {"activation": "identity"}

    valid = torch.arange(rows, device=a.device) < masked_m[:, None]
    ids = valid.nonzero()[:, :1].int()
    scales = moebit.unswizzle(a_scale, (groups, rows, depth * traits.packing // traits.block))
    options = present(
        x_data=a.view(torch.uint8)[valid].view(a.dtype),
        x_scale=scales[valid],
        x_token_scale=None if a_per_token_scale is None else a_per_token_scale[valid],
        topk_ids=ids,
        topk_weights=torch.ones_like(ids, dtype=torch.float32),
    )
    weights = Experts(given, ((_with_second_gemm, width),)).prepared(options)
    stage = "activation" if gated else "gemm1"
    made = moebit.moe_outputs(None, weights, [stage], numerics=numerics_of("cutedsl"), **options)
    if not quantized:
        out.permute(2, 0, 1)[valid] = made[stage].to(dtype)
    elif out_scale is None or out_global_scale is None:
        raise ValueError("an NVFP4 output needs out_scale and out_global_scale")
    else:
        halves = made[stage].new_zeros(groups, rows, width, dtype=torch.bfloat16)
        halves[valid] = made[stage].bfloat16()
        data, scales = scaled_fp4_grouped_quantize(halves, masked_m, out_global_scale, nvfp4_4over6)
        out.copy_(data)
        shape = [groups, swizzled_size(rows, width // 16)]
        scales_in_memory("out_scale", out_scale, shape).copy_(scales_in_memory("", scales, shape))
    if dst_signals is not None:
        blocks = _block_count((groups, rows, b.shape[1]), mma_tiler_mn, cluster_shape_mn, sm_count)
        dst_signals.view(torch.int32).add_(blocks)
