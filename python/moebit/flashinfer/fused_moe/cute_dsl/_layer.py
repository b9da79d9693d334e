"""The CuteDSL layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import moebit
from moebit._activate import activate

from ..._arithmetic import scale_rows
from ..._calls import TRANSLATIONS, Call, entry_point, present
from ..._checks import HALVES, dense_bytes, expect, multiple, require
from ..._experts import MATRICES, Experts, Step
from ..._numerics import numerics_of, nvfp4_recipe
from ..._switches import UNSET, NVFP44Over6Config
from ...cute_dsl.utils import scales_in_memory
from ...quantization._scales import swizzled_size
from ...tllm_enums import (
    DEFAULT_SWIGLU_ALPHA,
    DEFAULT_SWIGLU_BETA,
    DEFAULT_SWIGLU_LIMIT,
    ActivationType,
)
from .._case import layer_case
from .._steps import join_shards, separate_halves, shard_rows, shard_tensors
from .moe_utils import (
    ACTIVATIONS,
    normalize_cute_dsl_moe_activation_type,
    swiglu_options,
    validate_cute_dsl_moe_situ_config,
)

MATRIX_ARGUMENTS = ("w1_weight", "w1_weight_sf", "w2_weight", "w2_weight_sf")
# The formats of weights and tokens, and the type of x.
MODES = {
    "w4a4": ("nvfp4", "nvfp4", torch.uint8),
    "nvfp4": ("nvfp4", "nvfp4", torch.uint8),
    "w4a16": ("nvfp4", "bf16", torch.bfloat16),
    "w4a8": ("mxfp4", "mxfp8", torch.float8_e4m3fn),
}


def mode_of(quant_mode: str) -> tuple[str, str, torch.dtype]:
    known = quant_mode.lower() in MODES
    require(known, f"quant_mode is one of {', '.join(MODES)}, not {quant_mode!r}", ValueError)
    return MODES[quant_mode.lower()]


def _activation(call: Mapping[str, Any]) -> dict[str, Any]:
    """As in the kernel, the SwiGLU constants mean nothing to other activations, SiTU included."""
    activation, _ = normalize_cute_dsl_moe_activation_type(call["activation_type"])
    betas = present(situ_beta=call["situ_beta"], situ_linear_beta=call["situ_linear_beta"])
    validate_cute_dsl_moe_situ_config(activation, call["situ_beta"], call["situ_linear_beta"])
    if betas:
        return {"activation": "situ", **betas}
    limit, clamped = call["clamped_relu2_limit"], activation == ActivationType.ClampedRelu2
    require(
        clamped == (limit is not None), "clamped_relu2_limit goes with ClampedRelu2", ValueError
    )
    expect("clamped_relu2_limit", limit, torch.float32, [1], ValueError)
    if clamped:
        return {"activation": ACTIVATIONS[activation], "swiglu_limit": float(limit)}
    if activation != ActivationType.Swiglu:
        return {"activation": ACTIVATIONS[activation]}
    return swiglu_options(call["swiglu_alpha"], call["swiglu_beta"], call["swiglu_limit"])


def _matrices(call: Mapping[str, Any], experts: int, format: str, gated: bool) -> dict[str, Any]:
    """With shards, the full weights are not read: their storage may be gone."""
    parts = [(call[name],) for name in MATRIX_ARGUMENTS]
    if call["localized_weights"] is not None:
        parts = shard_tensors(
            call["localized_weights"], call["localized_streams"], MATRIX_ARGUMENTS
        )
    shards, block = dict(zip(MATRICES, parts, strict=True)), moebit.describe_format(format).block
    require(call["w2_weight"].ndim == 3, "w2_weight must be [experts, hidden, intermediate / 2]")
    hidden, inner = call["w2_weight"].shape[1], 2 * call["w2_weight"].shape[2]
    gemms = (("w13", "w1_weight", inner * (1 + gated), hidden), ("w2", "w2_weight", hidden, inner))
    for key, name, rows, depth in gemms:
        rows = shard_rows(name, rows, len(shards[key]))
        for data in shards[key]:
            expect(name, data, torch.uint8, [experts, rows, depth // 2])
        shape = [experts, swizzled_size(rows, depth // block)]
        shards[f"{key}_scale"] = tuple(
            scales_in_memory(f"{name}_sf", scales, shape) for scales in shards[f"{key}_scale"]
        )
    return shards


def _experts(call: Mapping[str, Any], format: str, act_format: str) -> Experts:
    activation, gated = _activation(call), ActivationType(call["activation_type"]).is_gated
    count = call["num_experts"] if call["num_local_experts"] is None else call["num_local_experts"]
    for name in ("w1_alpha", "w2_alpha"):
        expect(name, call[name], torch.float32, [count])
    expect("fc2_input_scale", call["fc2_input_scale"], torch.float32)
    given = present(
        format=format,
        act_format=act_format,
        weight_layout="cutedsl",
        scale_terms="cutedsl",
        per_token_scale=call["per_token_scale"] is not None,
        **{name: call[name] for name in ("w1_alpha", "w2_alpha", "fc2_input_scale")},
        **_matrices(call, count, format, gated),
        **activation,
    )
    steps: tuple[Step, ...] = ((join_shards,),)
    if gated:
        group = 16 if call["swap_ab"] else 64
        multiple("the intermediate size", 2 * call["w2_weight"].shape[2], group, ValueError)
        steps += ((separate_halves, group, True),) if call["swap_ab"] else ()
    return Experts(given, steps)


def _tokens(call: Mapping[str, Any], act_format: str, dtype: torch.dtype) -> dict[str, Any]:
    x, x_sf, ids = call["x"], call["x_sf"], call["token_selected_experts"]
    traits, mode = moebit.describe_format(act_format), f"quant_mode={call['quant_mode']!r}"
    expect(f"x in {mode}", x, dtype, error=TypeError)
    needed = {"x_sf": traits.block > 0, "fc2_input_scale": act_format == "nvfp4"}
    if act_format != "nvfp4":
        needed["per_token_scale"] = False
    for name, wanted in needed.items():
        rule = "is required" if wanted else "must be None"
        require((call[name] is not None) == wanted, f"{name} {rule} in {mode}", ValueError)

    tokens, hidden = len(ids), call["w2_weight"].shape[1]
    expect("x", x, dtype, [tokens, hidden // traits.packing])
    expect("token_selected_experts", ids, torch.int32, [tokens, call["top_k"]])
    expect("token_final_scales", call["token_final_scales"], torch.float32, ids.shape)
    expect("per_token_scale", call["per_token_scale"], torch.float32, [tokens], ValueError)
    if x_sf is not None:
        x_sf = dense_bytes("x_sf", x_sf, [tokens, hidden // traits.block])
    return present(
        x_data=x,
        x_scale=x_sf,
        x_token_scale=call["per_token_scale"],
        topk_ids=ids.masked_fill(ids >= call["num_experts"], -1),  # padding, which the kernel skips
        topk_weights=call["token_final_scales"],
        num_experts=call["num_experts"],
        local_expert_offset=call["local_expert_offset"],
        finalize_variant="cutedsl_atomic" if call["use_fused_finalize"] else "cutedsl_two_stage",
    )


def _weighted_before_fc2(call: Mapping[str, Any], experts: Experts, options: Any) -> Tensor:
    """The kernel rounds each step of the activation to BF16, which no activation form does."""
    half, limit = torch.bfloat16, call["clamped_relu2_limit"]
    numerics = numerics_of("cutedsl", scale_folding="real")
    weights, routed = experts.prepared(options), options["topk_weights"]
    options = options | {"topk_weights": torch.ones_like(routed), "numerics": numerics}
    sums = moebit.moe_outputs(None, weights, ["gemm1"], **options)["gemm1"]
    ratios = scale_rows(moebit.quantize(sums, "bf16").data, moebit.evaluate(limit, "rcp_approx"))
    clamped = scale_rows(moebit.evaluate(ratios, "tanh_approx"), limit, half)
    squares = activate(clamped, None, "exact intermediate=bf16", activation="relu2")
    h = scale_rows(moebit.quantize(squares, "bf16").data, routed, half).float()
    options |= {"first_stage": "requantize", "activation": h, "x_data": None, "x_scale": None}
    return moebit.moe(None, weights, y=call["moe_output"], **options)


def _translate(call: Mapping[str, Any]) -> Call[Tensor]:
    format, act_format, dtype = mode_of(call["quant_mode"])
    options = _tokens(call, act_format, dtype)
    experts = _experts(call, format, act_format)
    output, out_dtype = call["moe_output"], call["output_dtype"]
    require(out_dtype in HALVES, f"output_dtype cannot be {out_dtype}", ValueError)
    shape = [len(call["x"]), call["w2_weight"].shape[1]]
    expect("moe_output", output, out_dtype, shape, AssertionError)
    options["out_dtype"] = "bf16" if out_dtype == torch.bfloat16 else "f16"
    if call["routing_weights_before_fc2"]:
        require(
            act_format == "nvfp4"
            and out_dtype == torch.bfloat16
            and call["clamped_relu2_limit"] is not None
            and not call["swap_ab"]
            and call["per_token_scale"] is call["localized_weights"] is None,
            "routing_weights_before_fc2 needs W4A4, ClampedRelu2 and BF16 output, and goes with "
            "none of swap_ab, per_token_scale and localized_weights",
            ValueError,
        )
        multiple("the hidden size", shape[1], 128, ValueError)
        multiple("the intermediate size", call["w1_weight"].shape[1], 128, ValueError)
        return Call("moe", lambda: _weighted_before_fc2(call, experts, options))
    recipe = nvfp4_recipe(None, call["nvfp4_4over6"]) if "x_token_scale" in options else {}
    numerics = numerics_of(
        "cutedsl_swap_ab" if call["swap_ab"] and act_format != "bf16" else "cutedsl", **recipe
    )
    return Call(
        "moe",
        lambda: moebit.moe(None, experts.prepared(options), y=output, numerics=numerics, **options),
        lambda: layer_case(experts, options, numerics),
        lambda y: {"y": y},
    )


@entry_point
def cute_dsl_fused_moe_nvfp4(
    x: Tensor,
    x_sf: Tensor | None,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w1_weight_sf: Tensor,
    w1_alpha: Tensor,
    fc2_input_scale: Tensor | None,
    w2_weight: Tensor,
    w2_weight_sf: Tensor,
    w2_alpha: Tensor,
    num_experts: int,
    top_k: int,
    num_local_experts: int | None = None,
    local_expert_offset: int = 0,
    output_dtype: torch.dtype = torch.bfloat16,
    use_fused_finalize: bool = True,
    moe_output: Tensor | None = None,
    aux_stream: object = None,
    enable_pdl: bool = True,
    activation_type: int = ActivationType.Swiglu,
    swiglu_alpha: float = DEFAULT_SWIGLU_ALPHA,
    swiglu_beta: float = DEFAULT_SWIGLU_BETA,
    swiglu_limit: float = DEFAULT_SWIGLU_LIMIT,
    situ_beta: float | None = None,
    situ_linear_beta: float | None = None,
    *,
    quant_mode: str = "w4a4",
    per_token_scale: Tensor | None = None,
    tactic: object = None,
    autotune_use_cuda_graph: bool = False,
    localized_weights: Sequence[Mapping[str, Tensor]] | None = None,
    localized_streams: Sequence[object] | None = None,
    localized_sm_count: object = None,
    localized_memset_stream: object = None,
    localized_allow_nonlocalized: bool = False,
    localized_options: object = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    clamped_relu2_limit: Tensor | None = None,
    swap_ab: bool = False,
    routing_weights_before_fc2: bool = False,
) -> Call[Tensor]:
    """FP4 experts on given routes. The fused finalize adds in BF16, by rising expert id."""
    return _translate(locals())


cute_dsl_fused_moe = cute_dsl_fused_moe_nvfp4
TRANSLATIONS["cute_dsl_fused_moe"] = TRANSLATIONS["cute_dsl_fused_moe_nvfp4"]
