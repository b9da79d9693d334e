"""vLLM's own quantizers, routers and activations, computed by moebit under vLLM's schemas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import moebit
from moebit._activate import activate

Tensor = Any
NUMERICS = "vllm_fused_experts"  # the preset that is made of these kernels
QUANTIZER = f"{NUMERICS} recipe=vllm"
IMAGE_TOKENS = 5  # the ids that stand for parts of an image

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C")}


def _operator(schema: str, library: str = "_C") -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _libraries[library].define(schema)
        # A composite would also get the fake tensors of torch.compile, which have no memory.
        key = "CPU" if "Tensor" in schema else "CompositeExplicitAutograd"
        _libraries[library].impl(schema.partition("(")[0], function, key)
        return function

    return register


def _refuse(what: str) -> Exception:
    return moebit.UnsupportedError(f"moebit.vllm does not compute {what}")


# vLLM's own CUTLASS GEMMs are not here, so its oracles must pass them over.
for _name in (
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
    "mxfp4_experts_quant_supported",
):
    _operator(f"{_name}(int capability) -> bool")(lambda capability: False)
_operator("init_cpu_memory_env(int[] nodes) -> ()")(lambda nodes: None)


# Quantizers.


@_operator("scaled_fp4_quant(Tensor input, Tensor scale, bool swizzled) -> (Tensor, Tensor)")
def _nvfp4(x: Tensor, scale: Tensor, swizzled: bool) -> tuple[Tensor, Tensor]:
    made = moebit.quantize(
        x,
        "nvfp4",
        global_scale=scale.flatten()[:1].float(),
        scale_layout="128x4" if swizzled else "linear",
        numerics=QUANTIZER,
    )
    return made.data, made.scale


@_operator(
    "scaled_fp4_quant.out(Tensor input, Tensor scale, bool swizzled, *, Tensor(a!) output,"
    " Tensor(b!) output_scale) -> ()"
)
def _(x: Tensor, scale: Tensor, swizzled: bool, *, output: Tensor, output_scale: Tensor) -> None:
    padded = torch.nn.functional.pad(x, (0, 2 * output.shape[1] - x.shape[1]))
    codes, scales = _nvfp4(padded, scale, swizzled)
    output.copy_(codes)
    output_scale.view(torch.uint8).view(-1).copy_(scales.flatten())


def _fp8(result: Tensor, x: Tensor, format: str, **options: Any) -> Tensor:
    """Rows of `result` beyond those of `x` are padding."""
    if result.dtype != torch.float8_e4m3fn:
        raise _refuse(f"quantization to {result.dtype}")
    options.setdefault("numerics", QUANTIZER)
    made = moebit.quantize(x.contiguous(), format, **options)
    result[: len(x)] = made.data.view(result.dtype)
    return made.scale


@_operator(
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None)"
    " -> ()"
)
def _(result: Tensor, x: Tensor, scale: Tensor, group_shape: object = None) -> None:
    if scale.numel() != 1:
        raise _refuse("static FP8 scales for groups")
    _fp8(result, x, "fp8_tensor", global_decode_scale=scale.flatten())


@_operator("dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale) -> ()")
def _(result: Tensor, x: Tensor, scale: Tensor) -> None:
    scale.copy_(_fp8(result, x, "fp8_tensor").view(scale.shape))


@_operator(
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale,"
    " Tensor? scale_ub) -> ()"
)
def _(result: Tensor, x: Tensor, scale: Tensor, bound: Tensor) -> None:
    limit = None if bound is None else float(bound)
    scale.view(-1)[: math.prod(x.shape[:-1])] = _fp8(
        result, x, "fp8_token", amax_limit=limit
    ).flatten()


@_operator(
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size,"
    " float eps, float fp8_min, float fp8_max, bool scale_ue8m0, bool transposed, bool aligned)"
    " -> ()"
)
def _(
    x: Tensor, codes: Tensor, scales: Tensor, group: int, eps: float, *rest: float | bool
) -> None:
    if group > 128 or not math.isclose(eps, 1e-10):
        raise _refuse(f"FP8 groups of {group} with the floor {eps:g}")
    # Zeros fill a shorter group out to a block, and do not move its maximum.
    blocks = torch.nn.functional.pad(x.reshape(-1, group), (0, 128 - group))
    wide = torch.empty_like(blocks, dtype=codes.dtype)
    numerics = f"{QUANTIZER} scale_type={'ue8m0' if rest[2] else 'f32'}"
    scales.copy_(_fp8(wide, blocks, "fp8_block", numerics=numerics).view(scales.shape))
    codes.copy_(wide[:, :group].reshape(codes.shape))


# Routers.


def _route(logits: Tensor, top_k: int, padding: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """A NaN score counts as 0, and scores that are all 0 are not renormalized."""
    spoilt = torch.zeros(len(logits), dtype=torch.bool)
    if "scoring" not in options:  # a softmax
        spoilt = ~logits.amax(-1).isfinite()
    logits = logits.masked_fill(logits.isnan(), -math.inf).masked_fill(spoilt[:, None], 0)
    options.setdefault("numerics", NUMERICS)
    ids, weights = moebit.route(logits, top_k, routing_method="grouped_topk", **options)
    weights[spoilt[:, None] | weights.isnan()] = 0
    if padding is not None:
        ids[padding[: len(ids)]], weights[padding[: len(ids)]] = -1, 0
    return weights, ids


def _route_into(
    outputs: tuple[Tensor, ...], logits: Tensor, padding: Tensor, **options: Any
) -> None:
    tokens, top_k = outputs[0].shape
    sources = torch.arange(top_k * tokens).view(top_k, tokens).T
    for output, made in zip(
        outputs, (*_route(logits, top_k, padding, **options), sources), strict=True
    ):
        output.copy_(made)


_TOP_K = "Tensor! weights, Tensor! ids, Tensor! sources, Tensor logits, bool renormalize"


@_operator(f"topk_softmax({_TOP_K}, Tensor? bias, Tensor? is_padding) -> ()", "_moe_C")
def _(*given: Any) -> None:
    logits, renormalize, bias, padding = given[3:]
    _route_into(given[:3], logits, padding, renormalize=renormalize, routing_bias=bias)


@_operator(
    f"topk_sigmoid({_TOP_K}, Tensor? bias, float factor, Tensor? is_padding) -> ()", "_moe_C"
)
def _(*given: Any) -> None:
    logits, renormalize, bias, factor, padding = given[3:]
    options = {"renormalize": renormalize, "routing_bias": bias, "routed_scaling_factor": factor}
    _route_into(given[:3], logits, padding, scoring="sigmoid", **options)


@_operator(
    f"topk_softplus_sqrt({_TOP_K}, float factor, Tensor? bias, Tensor? input_ids, Tensor? tid2eid,"
    " Tensor? is_padding, Tensor? bias_vl=None, int image_sentinel_lo=0) -> ()",
    "_moe_C",
)
def _(*given: Any) -> None:
    logits, renormalize, factor, bias, token_ids, table, padding = given[3:10]
    image_bias, lowest = given[10:] + (None, 0)[len(given) - 10 :]  # PyTorch drops defaults
    options = {"scoring": "sqrtsoftplus", "renormalize": renormalize}
    options["routed_scaling_factor"] = factor
    text = {"routing_bias": bias}
    if image_bias is not None:
        images = (token_ids >= lowest) & (token_ids < lowest + IMAGE_TOKENS)
        token_ids = token_ids.masked_fill(images, 0)  # they may lie beyond the table
    if table is not None:
        text = {"hash_table": table, "token_ids": token_ids}
    _route_into(given[:3], logits, padding, **text, **options)
    if image_bias is not None:
        made = _route(logits, given[0].shape[1], padding, routing_bias=image_bias, **options)
        for output, routed in zip(given[:2], made, strict=True):
            output.copy_(routed.where(images[:, None], output.to(routed.dtype)))


@_operator(
    "grouped_topk(Tensor scores, int n_group, int topk_group, int topk, bool renormalize,"
    " float factor, Tensor bias, int scoring_func, Tensor? is_padding=None) -> (Tensor, Tensor)",
    "_moe_C",
)
def _(scores: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
    groups, kept, top_k, renormalize, factor, bias, sigmoid, *padding = given
    options = {"n_group": groups, "topk_group": kept, "scoring": "sigmoid" if sigmoid else "none"}
    options |= {"renormalize": renormalize, "routed_scaling_factor": factor}
    if renormalize:
        order = "scale_first" if groups > 1 else "factor_first"
        options["numerics"] = f"{NUMERICS} sum_order=butterfly normalize={order}"
    padded = padding[0] if padding else None
    weights, ids = _route(scores, top_k, padded, routing_bias=bias, **options)
    # An expert whose logit is not finite comes last, whatever its bias, and has no weight.
    for token in (~scores.isfinite().all(-1) & (ids[:, 0] >= 0)).nonzero()[:, 0].tolist():
        out = ~scores[token].isfinite()
        row = scores[token].masked_fill(out, -math.inf if sigmoid else 0)[None]
        last = bias.float().masked_fill(out, -(2.0**100))
        (weights[token],), (ids[token],) = _route(row, top_k, None, routing_bias=last, **options)
        if renormalize and out.all():
            weights[token] = 1 / top_k
    return weights, ids


@_operator(
    "muse_spark_routing(Tensor! weights, Tensor! ids, Tensor logits, Tensor bias, float multiplier,"
    " float route_scale, float division_eps, Tensor? is_padding) -> ()",
    "_moe_C",
)
def _(weights: Tensor, ids: Tensor, logits: Tensor, bias: Tensor, *given: Any) -> None:
    multiplier, factor, eps, padding = given
    if eps > 1e-15:  # the library's is 1e-20, and either is lost beside a sum above 1e-7
        raise _refuse(f"a router that adds {eps:g} to its sum")
    options = {"logit_scale": multiplier, "routed_scaling_factor": factor, "routing_bias": bias}
    options["numerics"] = f"{NUMERICS} router_sigmoid=exp division=approx normalize=factor_first"
    made = _route(logits, ids.shape[1], padding, scoring="sigmoid", renormalize=True, **options)
    weights.copy_(made[0])
    ids.copy_(made[1])


# Activations.


def _activate(result: Tensor, gate: Tensor, up: Tensor, activation: str, **constants: Any) -> None:
    """The preset's roundings are to BF16, so other types are rounded only at the end."""
    wide = "" if result.dtype == torch.bfloat16 else " gate_type=f32 intermediate=f32"
    result.copy_(activate(gate, up, NUMERICS + wide, activation=activation, **constants))


def _gated(activation: str) -> Callable[[Tensor, Tensor], None]:
    return lambda result, x: _activate(result, x.chunk(2, -1)[0], x.chunk(2, -1)[1], activation)


for _name in ("silu", "gelu", "gelu_tanh"):
    _operator(f"{_name}_and_mul(Tensor! result, Tensor input) -> ()")(_gated(_name))


@_operator("relu_squared(Tensor! out, Tensor input) -> ()")
def _(result: Tensor, x: Tensor) -> None:
    _activate(result, x, None, "relu2")


@_operator(
    "silu_and_mul_with_clamp(Tensor! result, Tensor input, float limit, float alpha=1.0,"
    " float beta=0.0) -> ()"
)
def _(result: Tensor, x: Tensor, limit: float, alpha: float = 1, beta: float = 0) -> None:
    gate, up = x.chunk(2, -1)
    if (alpha, beta) == (1, 0):
        _activate(result, gate, up, "silu", swiglu_limit=limit)
    else:
        constants = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
        _activate(result, gate, up, "swiglu_oai", **constants)


@_operator("swigluoai_and_mul(Tensor! out, Tensor input, float alpha=1.702, float limit=7.0) -> ()")
def _(result: Tensor, x: Tensor, alpha: float = 1.702, limit: float = 7) -> None:
    constants = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": 1}
    _activate(result, x[..., ::2], x[..., 1::2], "swiglu_oai", **constants)


@_operator("situ_and_mul(Tensor! out, Tensor input, float beta=1.0, float linear_beta=-1.0) -> ()")
def _(result: Tensor, x: Tensor, beta: float = 1, linear_beta: float = -1) -> None:
    gate, up = x.chunk(2, -1)
    linear = linear_beta if linear_beta > 0 else None
    _activate(result, gate, up, "situ", situ_beta=beta, situ_linear_beta=linear)


# The sum over a token's slots.


@_operator(
    "moe_unpermute(Tensor rows, Tensor weights, Tensor row_map, Tensor? offsets, int topk,"
    " Tensor! out) -> ()",
    "_moe_C",
)
def _(rows: Tensor, weights: Tensor, row_map: Tensor, offsets: Tensor, k: int, y: Tensor) -> None:
    row_map = row_map.view(-1, k)
    if offsets is not None:
        row_map = row_map.where(row_map < offsets[-1], -1)
    moebit.finalize(rows, row_map, weights, y=y, numerics=f"{NUMERICS} combine=ordered")


@_operator(
    "moe_sum(Tensor input, Tensor! output, Tensor? topk_ids=None, Tensor? expert_map=None) -> ()",
    "_moe_C",
)
def _(rows: Tensor, y: Tensor, ids: Tensor = None, local: Tensor = None) -> None:
    row_map = torch.arange(rows.shape[0] * rows.shape[1], dtype=torch.int32).view(rows.shape[:2])
    if ids is not None:
        row_map = row_map.where((ids >= 0) & (True if local is None else local[ids] >= 0), -1)
    moebit.finalize(rows.flatten(0, 1), row_map, y=y, numerics=f"{NUMERICS} combine=ordered")
