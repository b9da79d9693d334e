"""cutlass_fused_moe, and the masked grouped GEMM."""

import pytest
from flashinfer_engine import (
    E4M3,
    c_results,
    checkpoint,
    cutedsl_matrices,
    fi,
    kept,
    one_scale_for_gate_and_up,
    random,
    routes_of,
    torch,
    up_first,
    with_routes,
)
from support import assert_same_bits

import moebit
from moebit.flashinfer._switches import NVFP44Over6Config
from moebit.flashinfer.cute_dsl.blockscaled_gemm import grouped_gemm_nt_masked
from moebit.flashinfer.fused_moe._fp16 import staged_layer
from moebit.testing import watch_flashinfer

KINDS = fi.ActivationType


def routed(shape="256,128,4,2", **keys):
    case = checkpoint(shape, **keys)
    case = one_scale_for_gate_and_up(case) if "w13_global_scale" in case else case
    return with_routes(case, *routes_of(case))


def call_of(case, experts=slice(None), quantized=True, swizzled=True):
    format, x = case.metadata["format"], case["x"]
    gated = case["w13"].shape[1] != case["w2"].shape[2] * moebit.describe_format(format).packing

    def stack(name):
        tensor = case[name][experts]
        bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return (up_first(bits) if gated and "w13" in name else bits).view(tensor.dtype)

    def blocks(name):
        linear = stack(name).view(torch.uint8)
        return fi.block_scale_interleave(linear).view(linear.shape).view(torch.int32)

    call = {"input": x, "output_dtype": x.dtype, "quant_scales": [], "swizzled_input_sf": swizzled}
    call |= {"token_selected_experts": case["topk_ids"], "token_final_scales": case["topk_weights"]}
    for stem, name in (("fc1", "w13"), ("fc2", "w2")):
        data = stack(name)
        call[f"{stem}_expert_weights"] = data.view(torch.long) if "fp4" in format else data
        if f"{name}_bias" in case:
            call[f"{stem}_expert_biases"] = stack(f"{name}_bias").to(x.dtype)
    if format in ("nvfp4", "fp8_tensor"):
        a1, a2 = (case[f"{name}_input_scale"].max() for name in ("w13", "w2"))
        g1, g2 = a1 * case["w13_global_scale"][experts], a2 * case["w2_global_scale"][experts]
    if format == "fp8_tensor":
        call["input"] = moebit.quantize(x, format, global_decode_scale=a1.reshape(1)).data
        call["quant_scales"] = [g1, 1 / a2, g2, a1]
    elif format == "nvfp4":
        call["quant_scales"] = [1 / a1, blocks("w13_scale"), g1, 1 / a2, blocks("w2_scale"), g2]
        if quantized:
            call["input"], call["input_sf"] = fi.fp4_quantize(x, 1 / a1, 16, False, swizzled)
    elif format in ("mxfp4", "mxfp8"):
        ones = torch.ones(len(call["fc1_expert_weights"]))
        call["quant_scales"] = [blocks("w13_scale"), ones, blocks("w2_scale"), ones]
        call["input"], call["input_sf"] = fi.mxfp8_quantize(x, swizzled)
        call["use_mxfp8_act_scaling"] = True
    return call


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"format": "nvfp4"}, {}),
        ({"format": "nvfp4"}, {"swizzled": False}),
        ({"format": "nvfp4"}, {"quantized": False}),
        ({"format": "mxfp4", "act_format": "mxfp8"}, {}),
        ({"format": "mxfp8"}, {}),
        ({"format": "fp8_tensor"}, {}),
        ({"format": "bf16"}, {}),
    ],
    ids=str,
)
def test_each_format_has_the_checkpoints_bits(keys, options):
    case = routed(**keys)
    expected = c_results(case, numerics="cutlass")["y"]
    assert_same_bits(fi.cutlass_fused_moe(**call_of(case, **options))[0], expected)


@pytest.mark.parametrize(
    ("kind", "activation", "constants", "defaults"),
    [
        (KINDS.Swiglu, "silu", {"swiglu_limit": 0.5}, {}),
        (
            KINDS.Swiglu,
            "swiglu_oai",
            {"swiglu_alpha": 1.5, "swiglu_beta": 1, "swiglu_limit": 1},
            {},
        ),
        (KINDS.SwigluStep, "swiglu_step", {"swiglu_limit": 0.5}, {}),
        (KINDS.Situ, "situ", {}, {"situ_beta": 4, "situ_linear_beta": 25}),
        (KINDS.Geglu, "gelu", {}, {}),
        (KINDS.GegluTanh, "gelu_tanh", {}, {}),
        (KINDS.Relu2, "relu2", {}, {}),
        (KINDS.Silu, "silu_no_mul", {}, {}),
    ],
)
def test_activations(kind, activation, constants, defaults):
    case = routed(format="bf16", activation=activation, **constants, **defaults)
    given = {name: torch.full((4,), float(value)) for name, value in constants.items()}
    (y,) = fi.cutlass_fused_moe(**call_of(case), activation_type=kind, **given)
    assert_same_bits(y, c_results(case, numerics="cutlass")["y"])


def test_a_rank_has_its_experts_and_only_the_first_slice_the_last_bias():
    case = routed(format="mxfp4", act_format="mxfp8")
    case = case.replace(w13_bias=random(4, 256).float(), w2_bias=random(4, 256, seed=1).float())
    call, output = call_of(case, slice(2, 4)) | {"ep_size": 2, "ep_rank": 1}, random(5, 256)
    assert fi.cutlass_fused_moe(**call, output=output)[0] is output
    assert_same_bits(output, c_results(case, numerics="cutlass", **kept(slice(2, 4)))["y"])
    expected = c_results(case, numerics="cutlass", w2_bias=None, **kept(slice(2, 4)))["y"]
    assert_same_bits(fi.cutlass_fused_moe(**call, tp_size=2, tp_rank=1)[0], expected)


def test_fp16_tokens_and_output():
    case = routed()
    case = case.replace(x=case["x"].half())
    (y,) = fi.cutlass_fused_moe(**call_of(case))
    assert y.dtype == torch.float16
    assert_same_bits(y, c_results(case, numerics="cutlass", out_dtype="f16")["y"])


def test_a_call_can_be_watched():
    call = call_of(routed())
    fi.install()
    try:
        with watch_flashinfer(functions=["cutlass_fused_moe"]) as calls:
            fi.cutlass_fused_moe(**call)
    finally:
        fi.uninstall()
    assert [watched.judgement.verdict for watched in calls] == ["identical"]


def test_deepseeks_router_on_its_own():
    logits, bias = random(3, 16, dtype=torch.float32), random(16, seed=1, dtype=torch.float32)
    weights, ids = torch.empty(3, 2), torch.empty(3, 2, dtype=torch.int32)
    fi.fused_moe.fused_topk_deepseek(logits, bias, 4, 2, 2, 2.5, weights, ids)
    keys = (logits.sigmoid() + bias).view(3, 4, 4)
    losers = keys.topk(2).values.sum(2).topk(2, largest=False).indices
    keys = keys.scatter(1, losers[..., None].expand(3, 2, 4), -99).flatten(1)
    assert ids.tolist() == keys.topk(2).indices.tolist()
    chosen = logits.sigmoid().gather(1, ids.long())
    torch.testing.assert_close(weights, 2.5 * chosen / chosen.sum(1, keepdim=True))


def test_hoppers_block_fp8():
    case = routed("256,256,4,2", format="fp8_block")
    call = call_of(case) | {"quant_scales": [up_first(case["w13_scale"]), case["w2_scale"]]}
    (y,) = fi.cutlass_fused_moe(**call, use_deepseek_fp8_block_scale=True)
    assert_same_bits(y, c_results(case, numerics="cutlass_hopper")["y"])
    with fi.as_b200(), pytest.raises(NotImplementedError, match="implemented for Blackwell"):
        fi.cutlass_fused_moe(**call, use_deepseek_fp8_block_scale=True)


def test_hoppers_mxfp4():
    case, layouts = routed(format="mxfp4", act_format="bf16"), fi.fused_moe
    weights = (up_first(case["w13"]), case["w2"])
    weights = [layouts.interleave_moe_weights_for_sm90_mixed_gemm(w) for w in weights]
    scales = (up_first(case["w13_scale"].view(torch.uint8)), case["w2_scale"].view(torch.uint8))
    scales = [layouts.interleave_moe_scales_for_sm90_mixed_gemm(s) for s in scales]
    routes = (case["x"], case["topk_ids"], case["topk_weights"])
    (y,) = fi.cutlass_fused_moe(
        *routes, *weights, torch.bfloat16, scales, use_w4_group_scaling=True
    )
    assert_same_bits(y, c_results(case, numerics="cutlass_hopper")["y"])
    with fi.as_b200(), pytest.raises(RuntimeError, match=r"use_w4_group_scaling .* needs Hopper"):
        fi.cutlass_fused_moe(*routes, *weights, torch.bfloat16, scales, use_w4_group_scaling=True)


def test_hoppers_layout_puts_a_code_where_the_kernel_reads_it():
    weight = torch.zeros(1, 16, 32, dtype=torch.uint8)
    weight[0, 9, 22] = 0x81  # the fourth byte of the word at row 1, column 24
    words = fi.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(weight).view(torch.int32)
    assert words.nonzero().tolist() == [[0, 1, 6]] and words[0, 1, 6] == (1 << 30 | 1 << 13)


def test_what_a_b200_refuses_is_refused():
    with pytest.raises(RuntimeError, match=r"inter_size \(192\) must be a multiple of 128"):
        fi.cutlass_fused_moe(
            **call_of(routed("256,128,4,2", format="mxfp4", act_format="mxfp8"))
            | {"fc2_expert_weights": torch.zeros(4, 256, 12, dtype=torch.long)}
        )
    call = call_of(routed())
    with pytest.raises(NotImplementedError, match="not implemented for Blackwell"):
        fi.cutlass_fused_moe(**call, min_latency_mode=True)
    with pytest.raises(RuntimeError, match="nvfp4 takes 6"):
        fi.cutlass_fused_moe(**call | {"quant_scales": call["quant_scales"][:4]})
    with pytest.raises(RuntimeError, match="input_sf, which is 128x4"):
        fi.cutlass_fused_moe(**call_of(routed(), swizzled=False) | {"swizzled_input_sf": True})
    for name in ("input", "token_selected_experts", "token_final_scales", "fc2_expert_weights"):
        with pytest.raises(ValueError, match=f"{name} must be contiguous"):
            fi.cutlass_fused_moe(**call | {name: call[name].mT.contiguous().mT})
    for way in ("tp", "ep"):
        with pytest.raises(RuntimeError, match=rf"{way}_rank \(2\) must be from 0"):
            fi.cutlass_fused_moe(**call | {f"{way}_size": 2, f"{way}_rank": 2})
    with pytest.raises(RuntimeError, match="give both fc1_expert_biases"):
        fi.cutlass_fused_moe(**call | {"fc1_expert_biases": torch.zeros(4, 256).bfloat16()})


def test_what_flashinfer_ignores_is_ignored_but_checked():
    call, small = call_of(routed(format="bf16")), torch.full((4,), 0.1)
    for kind, ignored in (
        (KINDS.Geglu, {"swiglu_limit": small}),
        (KINDS.Swiglu, {"situ_beta": small}),
        (KINDS.Swiglu, {"use_mxfp8_act_scaling": True, "input_sf": torch.zeros(128, 8).byte()}),
    ):
        ys = (fi.cutlass_fused_moe(**call, activation_type=kind, **o)[0] for o in (ignored, {}))
        assert_same_bits(*ys)
    clamped = {"activation_type": KINDS.ClampedRelu2, "clamped_relu2_limit": small[:1]}
    relu2 = call_of(routed(format="fp8_tensor", activation="relu2"))
    for error, message, options in (
        (RuntimeError, "situ_beta must have shape", {"situ_beta": small[:1]}),
        (RuntimeError, "swiglu_beta must be contiguous", {"swiglu_beta": small[:1].expand(4)}),
        (ValueError, "not swiglu_limit", relu2 | clamped | {"swiglu_limit": small}),
        (NotImplementedError, "ClampedRelu2 needs BF16", relu2 | clamped),
        (ValueError, "nvfp4_4over6 needs NVFP4", {"nvfp4_4over6": NVFP44Over6Config()}),
        (ValueError, "no backend 'other'", {"backend": "other"}),
    ):
        with pytest.raises(error, match=message):
            fi.cutlass_fused_moe(**call | options)


NVFP4 = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "sf_vec_size": 16}
MXFP8 = {"ab_dtype": "float8_e4m3fn", "sf_dtype": "float8_e8m0fnu", "sf_vec_size": 32}


@pytest.mark.parametrize(("format", "types"), [("nvfp4", NVFP4), ("mxfp8", MXFP8)])
def test_the_masked_gemm_writes_only_the_rows_that_count(format, types):
    a, b, alpha = random(3, 6, 128), random(3, 64, 128, seed=1), torch.tensor([0.3, 1, 7])
    mask, out = torch.tensor([6, 0, 2], dtype=torch.int32), torch.full((3, 6, 64), 9.0).bfloat16()
    if format == "nvfp4":
        lhs, rhs = (fi.scaled_fp4_grouped_quantize(m, mask, torch.ones(3)) for m in (a, b))
    else:
        lhs, rhs = (fi.mxfp8_grouped_quantize(m, mask) for m in (a, b))
    expected, unit = out.clone(), {"global_scale": 1.0} if format == "nvfp4" else {}
    grouped_gemm_nt_masked(
        lhs, rhs, out.permute(1, 2, 0), mask, **types, c_dtype="bfloat16", alpha=alpha.view(1, 1, 3)
    )
    for group, rows in enumerate(mask.tolist()):
        x, w = (moebit.quantize(m[group], format, numerics="trtllm", **unit) for m in (a, b))
        scales = {"a_scale": x.scale, "b_scale": w.scale}
        sums = moebit.dot(x.data, w.data, format, format, **scales, numerics="cutedsl")
        expected[group, :rows] = (sums * alpha[group])[:rows]
    assert_same_bits(out, expected)
    groups_last = out.permute(1, 2, 0).contiguous()
    with pytest.raises(ValueError, match="out, with its last axis first, must be contiguous"):
        grouped_gemm_nt_masked(lhs, rhs, groups_last, mask, **types, c_dtype="bfloat16")


GATED, TO_FP4 = {"activation_type": KINDS.Swiglu}, {"c_dtype": "float4_e2m1fn"}


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (RuntimeError, "masked_m must be from 0 to the 6", {"masked_m": torch.tensor([7]).int()}),
        (ValueError, "swiglu_limit needs activation_type", {"swiglu_limit": 1.0}),
        (ValueError, "alpha_up needs activation_type", {"alpha_up": torch.ones(1)}),
        (ValueError, "out_global_scale and", {"out_global_scale": torch.ones(1)}),
        (NotImplementedError, "is Swiglu", {"activation_type": KINDS.Geglu}),
        (NotImplementedError, "no dst_signals", GATED | {"dst_signals": torch.zeros(1).int()}),
        (ValueError, "alpha_dtype", GATED | {"alpha": torch.ones(1)}),
        (ValueError, "alpha_up must have shape", GATED | {"alpha_up": torch.ones(2)}),
        (ValueError, "multiple of 256", GATED | {"mma_tiler_mn": (128, 256)}),
        (ValueError, "no nvfp4_4over6", TO_FP4 | {"nvfp4_4over6": NVFP44Over6Config()}),
    ],
)
def test_what_the_masked_gemm_refuses(error, message, options):
    mask, out = torch.tensor([6]).int(), random(1, 6, 128).permute(1, 2, 0)
    operands = [fi.mxfp8_grouped_quantize(random(1, rows, 128), mask) for rows in (6, 128)]
    options = MXFP8 | {"c_dtype": "bfloat16", "masked_m": mask} | options
    with pytest.raises(error, match=message):
        grouped_gemm_nt_masked(*operands, out, **options)


def test_the_masked_gemm_fuses_the_activation_and_its_quantizer():
    case = checkpoint("256,128,2,1", swiglu_limit=1.0)
    ids, mask = torch.tensor([[0], [0], [0], [1], [1]]).int(), torch.tensor([3, 2]).int()
    case = with_routes(case, ids, torch.ones(5, 1))
    a1, a2 = (case[f"{name}_input_scale"].max().expand(2) for name in ("w13", "w2"))
    tokens = torch.stack([case["x"][:3], case["x"][2:].roll(-1, 0)])
    first = cutedsl_matrices(*(case[name] for name in ("w13", "w13_scale", "w2", "w2_scale")))
    operands = (
        fi.scaled_fp4_grouped_quantize(tokens, mask, 1 / a1),
        (first["w1_weight"].permute(1, 2, 0), first["w1_weight_sf"]),
    )
    gate, up = (a1 * scales for scales in case["w13_global_scale"].T)
    options = NVFP4 | {"alpha": gate, "alpha_up": up, "activation_type": 3, "swiglu_limit": 1.0}
    options["alpha_dtype"] = "float32"
    out = torch.zeros(2, 3, 128).bfloat16()
    grouped_gemm_nt_masked(*operands, out.permute(1, 2, 0), mask, c_dtype="bfloat16", **options)
    expected = c_results(case, True, numerics="cutedsl recipe=flashinfer")["activation"]
    assert_same_bits(out.flatten(0, 1)[:5], expected.bfloat16())

    codes, scales = (
        torch.empty(2, 3, 64).byte().permute(1, 2, 0),
        torch.empty(2, 1, 2, 32, 4, 4).to(E4M3),
    )
    options |= {"c_dtype": "float4_e2m1fn", "out_scale": scales, "out_global_scale": 1 / a2}
    grouped_gemm_nt_masked(*operands, codes, mask, **options)
    quantized = fi.scaled_fp4_grouped_quantize(out, mask, 1 / a2)
    assert_same_bits(codes, quantized[0])
    assert_same_bits(scales.permute(3, 4, 1, 5, 2, 0), quantized[1])


@pytest.mark.parametrize(("sm_count", "blocks"), [(4, 4), (None, 6)])
def test_each_thread_block_of_the_masked_gemm_signals_each_group(sm_count, blocks):
    mask, signals = torch.tensor([6, 0, 2], dtype=torch.int32), torch.ones(3, dtype=torch.uint32)
    operands = [fi.mxfp8_grouped_quantize(random(3, rows, 128), mask) for rows in (6, 256)]
    out = random(3, 6, 256).permute(1, 2, 0)
    options = MXFP8 | {"c_dtype": "bfloat16", "dst_signals": signals, "sm_count": sm_count}
    grouped_gemm_nt_masked(*operands, out, mask, **options)
    assert signals.tolist() == [1 + blocks] * 3


@pytest.mark.parametrize(
    "keys",
    [
        {"activation": "swiglu_oai", "swiglu_alpha": 1.5, "swiglu_beta": 1, "swiglu_limit": 1},
        {"activation": "gelu_tanh"},
        {"activation": "relu2"},
    ],
    ids=lambda keys: keys["activation"],
)
def test_the_stages_for_fp16_are_those_of_the_bf16_layer(keys):
    case = routed(format="bf16", **keys)
    rows = case["w13"].shape[1]
    case = case.replace(w13_bias=random(4, rows).float(), w2_bias=random(4, 256, seed=1).float())
    call = call_of(case, slice(1, 3))
    given = keys | {"format": "bf16"}
    for stem, name in (("fc1", "w13"), ("fc2", "w2")):
        given |= {name: call[f"{stem}_expert_weights"]}
        given |= {f"{name}_bias": call[f"{stem}_expert_biases"]}
    options = {name: case[name] for name in ("topk_ids", "topk_weights")}
    options |= {"x_data": case["x"], "local_expert_offset": 1, "out_dtype": "bf16"}
    y = staged_layer(given, options, None, moebit.Numerics("cutlass"))
    assert_same_bits(y, c_results(case, numerics="cutlass", **kept(slice(1, 3)))["y"])


def test_fp16_weights_keep_their_bits():
    """With the identity, and whole numbers of 11 bits, nothing rounds."""
    x, eye = torch.arange(2048 - 32, 2048).half().view(2, 16), torch.eye(16).half()
    w1, w2 = torch.stack([eye, eye.flip(0)]), torch.stack([eye, eye * 1025 / 1024])
    x[1] = 2.0 ** torch.arange(-8, 8)
    ids, identity = torch.tensor([[0], [1]], dtype=torch.int32), KINDS.Identity
    (y,) = fi.cutlass_fused_moe(x, ids, None, w1, w2, x.dtype, [], activation_type=identity)
    assert_same_bits(y, torch.stack([x[0], x[1].flip(0) * (1025 / 1024)]))
