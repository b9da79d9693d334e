"""The CUTLASS layer. Block FP8 and MXFP4 with BF16 tokens are Hopper's, and the rest a B200's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import Call, entry_point, present
from .._checks import HALVES, dense, dense_bytes, expect, multiple, refuse, require
from .._experts import Experts
from .._numerics import numerics_of, nvfp4_recipe
from .._switches import UNSET, NVFP44Over6Config
from ..quantization._scales import swizzled_size
from ..tllm_enums import ActivationType
from ._case import layer_case
from ._fp16 import staged_layer
from ._request import STEP_LIMIT
from ._sm90 import undo_interleave

E4M3 = torch.float8_e4m3fn
SWIGLU = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
CONSTANTS = (*SWIGLU, "situ_beta", "situ_linear_beta")
CONTIGUOUS = (
    *("input", "token_selected_experts", "token_final_scales", "output"),
    *(f"{stem}_expert_{kind}" for stem in ("fc1", "fc2") for kind in ("weights", "biases")),
)
# Each activation's name here, and the constants that it reads, with their defaults.
ACTIVATIONS: dict[ActivationType, tuple[str, dict[str, float | None]]] = {
    ActivationType.Swiglu: ("silu", dict.fromkeys(SWIGLU)),
    ActivationType.SwigluBias: ("silu", dict.fromkeys(SWIGLU)),
    ActivationType.SwigluStep: ("swiglu_step", {"swiglu_limit": STEP_LIMIT}),
    ActivationType.Geglu: ("gelu", {}),
    ActivationType.GegluTanh: ("gelu_tanh", {}),
    ActivationType.Situ: ("situ", {"situ_beta": 4.0, "situ_linear_beta": 25.0}),
    ActivationType.Relu2: ("relu2", {}),
    ActivationType.ClampedRelu2: ("clamped_relu2", {}),
    ActivationType.Silu: ("silu_no_mul", {}),
    ActivationType.Gelu: ("gelu_no_mul", {}),
    ActivationType.Identity: ("identity", {}),
}
# For the formats of weights and tokens: what quant_scales holds, and the multiple of both sizes.
_MX_SCALES = ("w13_scale", "w1_alpha", "w2_scale", "w2_alpha")
_NVFP4_SCALES = ("fc1_input_scale", *_MX_SCALES[:2], "fc2_input_scale", *_MX_SCALES[2:])
W4A16, BLOCK_FP8 = ("mxfp4", "bf16"), ("fp8_block", "fp8_block")
FORMATS = {
    ("bf16", "bf16"): ((), 16),
    ("fp16", "fp16"): ((), 16),
    ("fp8_tensor", "fp8_tensor"): (("w1_alpha", "fc2_input_scale", "w2_alpha", None), 32),
    ("nvfp4", "nvfp4"): (_NVFP4_SCALES, 32),
    ("mxfp4", "mxfp8"): (_MX_SCALES, 128),
    ("mxfp8", "mxfp8"): (_MX_SCALES, 64),
    W4A16: (("w13_scale", "w2_scale"), 128),
    BLOCK_FP8: (("w13_scale", "w2_scale"), 128),
}


def _on_blackwell() -> bool:
    """As PyTorch reports it, so also under as_b200(). Elsewhere Hopper's kernels are served too."""
    return bool(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10)


def _formats(call: Mapping[str, Any]) -> tuple[str, str]:
    """Of weights and tokens. FP4 weights for a B200 come as int64."""
    weights, tokens = call["fc1_expert_weights"].dtype, call["input"].dtype
    if call["use_deepseek_fp8_block_scale"] and _on_blackwell():
        raise NotImplementedError(
            "FP8 block scaling not yet implemented for Blackwell: use_deepseek_fp8_block_scale "
            "needs Hopper; call trtllm_fp8_block_scale_moe"
        )
    if call["use_deepseek_fp8_block_scale"] and (weights, tokens) == (E4M3, torch.bfloat16):
        return BLOCK_FP8
    if call["use_w4_group_scaling"] and (weights, tokens) == (torch.uint8, torch.bfloat16):
        require(not _on_blackwell(), "use_w4_group_scaling with BF16 tokens needs Hopper")
        return W4A16
    for name in ("use_deepseek_fp8_block_scale", "use_w4_group_scaling"):
        if call[name]:
            raise refuse(f"CUTLASS with {name} on {weights} x {tokens}")
    if call["use_mxfp8_act_scaling"] and tokens == E4M3 and weights in (torch.int64, E4M3):
        return "mxfp8" if weights == E4M3 else "mxfp4", "mxfp8"
    if weights == torch.int64 and tokens in (torch.uint8, *HALVES):
        return "nvfp4", "nvfp4"
    if weights == torch.int64 and tokens == E4M3:
        raise refuse("CUTLASS with MXFP4 weights and per-tensor FP8 tokens")
    names = {torch.bfloat16: "bf16", torch.float16: "fp16", E4M3: "fp8_tensor"}
    require(weights == tokens and weights in names, f"no kernel takes {weights} x {tokens}")
    return names[weights], names[weights]


def _activation(call: Mapping[str, Any], experts: int) -> dict[str, Any]:
    kind, limit = ActivationType(call["activation_type"]), call["clamped_relu2_limit"]
    if kind not in ACTIVATIONS:
        raise refuse(f"CUTLASS with ActivationType.{kind.name}")
    clamped = kind == ActivationType.ClampedRelu2
    require(
        clamped == (limit is not None), "clamped_relu2_limit goes with ClampedRelu2", ValueError
    )
    expect("clamped_relu2_limit", limit, torch.float32, [1], ValueError)
    name, defaults = ACTIVATIONS[kind]
    # FlashInfer checks every constant, and then ignores those of other activations.
    for key in (key for key in CONSTANTS if call[key] is not None):
        require(not clamped, f"ClampedRelu2 takes clamped_relu2_limit, not {key}", ValueError)
        expect(key, call[key], torch.float32, [experts])
        dense(key, call[key])
    if clamped:
        fits = call["use_mxfp8_act_scaling"] or call["fc1_expert_weights"].dtype == torch.bfloat16
        message = "ClampedRelu2 needs BF16 or MXFP8, and no fc1_expert_biases"
        require(fits and call["fc1_expert_biases"] is None, message, NotImplementedError)
    constants = present(**defaults) | present(**{key: call[key] for key in defaults})
    if constants.keys() & SWIGLU[:2]:
        name = "swiglu_oai"
    return {"activation": name, **constants} | ({"swiglu_limit": float(limit)} if clamped else {})


def _experts(call: Mapping[str, Any], format: str, act_format: str) -> dict[str, Any]:
    traits, (names, tile) = moebit.describe_format(format), FORMATS[format, act_format]
    scales, dtype = call["quant_scales"] or (), call["fc1_expert_weights"].dtype
    count = f"quant_scales has {len(scales)} tensors; {format} takes {len(names)}"
    require(len(scales) == len(names) or not names, count)
    given = {name: scale for name, scale in zip(names, scales, strict=False) if name}
    for key, name in (("w13", "fc1_expert_weights"), ("w2", "fc2_expert_weights")):
        expect(name, call[name], dtype)
        require(call[name].ndim == 3, f"{name} must have 3 axes")
        given[key] = call[name].view(torch.uint8 if dtype == torch.int64 else dtype)
    experts, hidden, width = given["w2"].shape
    inner = width * traits.packing
    multiple("hidden_size", hidden, tile)
    multiple("inter_size", inner, tile)
    paired = (call["fc1_expert_biases"] is None) == (call["fc2_expert_biases"] is None)
    require(paired, "give both fc1_expert_biases and fc2_expert_biases, or neither")
    halves = 1 + ActivationType(call["activation_type"]).is_gated
    for key, stem, rows, depth in (
        ("w13", "fc1", halves * inner, hidden),
        ("w2", "fc2", hidden, inner),
    ):
        shape = [experts, rows, depth // traits.packing]
        expect(f"{stem}_expert_weights, in bytes or elements,", given[key], given[key].dtype, shape)
        bias = call[f"{stem}_expert_biases"]
        expect(f"{stem}_expert_biases", bias, call["output_dtype"], [experts, rows])
        given |= present(**{f"{key}_bias": bias})
        name, scale = f"the block scales of {stem}", given.get(f"{key}_scale")
        if (format, act_format) == BLOCK_FP8:
            expect(name, scale, torch.float32, [experts, rows // 128, depth // 128])
        elif (format, act_format) == W4A16:
            folded = [experts, rows // 64, depth // 128, 16, 16 // given[f"{key}_scale"].itemsize]
            expect(name, scale, (torch.uint8, torch.int32), folded)
            given[f"{key}_scale"] = given[f"{key}_scale"].view(torch.uint8)
        elif scale is not None:
            expect(name, scale, torch.int32)
            size = swizzled_size(rows, depth // traits.block)
            given[f"{key}_scale"] = dense_bytes(name, scale.view(torch.uint8), [experts, size])
    for name in given.keys() & {"w1_alpha", "w2_alpha", "fc1_input_scale", "fc2_input_scale"}:
        scalar = "input" in name and given[name].ndim == 0
        expect(f"{name} in quant_scales", given[name], torch.float32, [] if scalar else [experts])
        given[name] = given[name].reshape(-1).contiguous()
    layout = {"weight_layout": "cutlass", "scale_terms": "cutlass"}
    return (
        given | layout | {"format": format, "act_format": act_format} | _activation(call, experts)
    )


def _tokens(call: Mapping[str, Any], given: dict[str, Any], numerics: Any) -> dict[str, Any]:
    """Takes the tokens' encode multiplier out of `given`, and quantizes them if need be."""
    x, scale, encode = call["input"], call["input_sf"], given.pop("fc1_input_scale", None)
    traits, hidden = moebit.describe_format(given["act_format"]), given["w2"].shape[1]
    if traits.block and x.dtype in HALVES:
        expect("input", x, x.dtype, [len(x), hidden])
        if encode is not None and not bool((encode == encode[0]).all()):
            raise refuse("CUTLASS quantizing its tokens with another global scale for each expert")
        encode = None if encode is None else encode[:1]
        made = moebit.quantize(x, traits.name, global_scale=encode, numerics=numerics)
        return {"x_data": made.data, "x_scale": made.scale}
    expect("input", x, x.dtype, [len(x), hidden // traits.packing])
    if not traits.block:
        return {"x_data": x}
    require(scale is not None, "input_sf is missing")
    layout = "128x4" if call["swizzled_input_sf"] else "linear"
    shape = (len(x), hidden // traits.block)
    padded = moebit.padded_scale_shape(layout, *shape)
    # The kernel takes a pointer, so a longer buffer will do.
    scale = dense("input_sf", scale).view(torch.uint8).view(-1)[: padded[0] * padded[1]]
    scale = dense_bytes(f"input_sf, which is {layout},", scale, padded)
    return {"x_data": x, "x_scale": moebit.unswizzle(scale, shape, layout)}


def _translate(call: Mapping[str, Any]) -> Call[list[Tensor]]:
    for name in ("use_packed_weights", "use_wfp4afp8_humming", "min_latency_mode"):
        require(not call[name], f"{name} is not implemented for Blackwell", NotImplementedError)
    if call["backend"] == "cake":
        raise refuse("cutlass_fused_moe with backend='cake'")
    require(call["backend"] == "cutlass", f"there is no backend {call['backend']!r}", ValueError)
    require(call["cluster_size"] == 1, "cluster_size needs min_latency_mode")
    for way in ("tp", "ep"):
        rank, size = call[f"{way}_rank"], call[f"{way}_size"]
        require(
            0 <= rank < size, f"{way}_rank ({rank}) must be from 0 to {way}_size - 1 ({size - 1})"
        )
    for name in CONTIGUOUS:
        if call[name] is not None:
            dense(name, call[name], ValueError)
    require(call["input"].ndim == 2, f"input must have 2 axes, not {call['input'].ndim}")
    format, act_format = _formats(call)
    given, dtype, output = _experts(call, format, act_format), call["output_dtype"], call["output"]
    if call["tp_rank"] != 0:
        given.pop("w2_bias", None)  # so that the ranks' sum has it once
    pinned = call["nvfp4_4over6"] not in (None, UNSET)
    require(format == "nvfp4" or not pinned, f"nvfp4_4over6 needs NVFP4, not {format}", ValueError)
    recipe = nvfp4_recipe(None, call["nvfp4_4over6"]) if format == "nvfp4" else {}
    numerics = numerics_of(
        "cutlass_hopper" if (format, act_format) in (W4A16, BLOCK_FP8) else "cutlass", **recipe
    )
    ids, weights = call["token_selected_experts"], call["token_final_scales"]
    expect("token_selected_experts", ids, torch.int32, [len(call["input"]), ids.shape[-1]])
    expect("token_final_scales", weights, torch.float32, ids.shape)
    require(dtype in HALVES, f"output_dtype cannot be {dtype}")
    local, hidden = given["w2"].shape[:2]
    expect("output", output, dtype, [len(ids), hidden], ValueError)
    options: dict[str, Any] = _tokens(call, given, numerics) | {
        "topk_ids": ids.masked_fill((ids < 0) | (ids >= local * call["ep_size"]), -1),
        "topk_weights": torch.ones_like(ids, dtype=torch.float32) if weights is None else weights,
        "num_experts": local * call["ep_size"],
        "local_expert_offset": local * call["ep_rank"],
        "out_dtype": "bf16" if dtype == torch.bfloat16 else "f16",
    }
    if format == "fp16":
        require(dtype == torch.float16, f"no kernel makes {dtype} of FP16 weights")
        return Call("moe", lambda: [staged_layer(given, options, output, numerics)])
    experts = Experts(given, ((undo_interleave,),) if (format, act_format) == W4A16 else ())
    return Call(
        "moe",
        lambda: [
            moebit.moe(None, experts.prepared(options), y=output, numerics=numerics, **options)
        ],
        lambda: layer_case(experts, options, numerics),
        lambda returned: {"y": returned[0]},
    )


@entry_point
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: object = None,
    workspace_buffer: Tensor | None = None,
    *,
    clamped_relu2_limit: Tensor | None = None,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
) -> Call[list[Tensor]]:
    """Experts on given routes, with up rows before gate rows. Returns [output].

    It sums as the separate finalize kernel does. The fused one is a tactic that tuning may choose.
    """
    return _translate(locals())
