"""Three ways in which vLLM drives FlashInfer on one rank. test_flashinfer_ranks.py has two more."""

import itertools

import pytest
from flashinfer_engine import (
    E4M3,
    LINEAR,
    c_results,
    checkpoint,
    cutedsl_matrices,
    fi,
    nvfp4_tokens,
    one_scale_for_gate_and_up,
    random,
    routes_of,
    static_scales,
    torch,
    trtllm_fp4_arguments,
    with_routes,
)
from support import assert_same_bits

import moebit

# MXFP4 experts with biases and a clamped SwiGLU, and packed routing.


def packed_by_vllm(ids, weights):
    """The weight's bits are ORed in as a signed number."""
    return ids << 16 | weights.bfloat16().view(torch.int16)


def gpt_oss_step(case, ids, weights, ep_rank=0, ep_size=1):
    count = len(case["w13"]) // ep_size
    experts = slice(ep_rank * count, (ep_rank + 1) * count)
    arguments = trtllm_fp4_arguments(case, experts)
    x, x_scale = case["x"], None
    if case.metadata["act_format"] == "mxfp8":
        x, x_scale = fi.mxfp8_quantize(x, False)
        x_scale = x_scale.view(E4M3).reshape(len(x), -1)
    tile = fi.next_positive_power_of_2(int(ids.numel() // count * 1.3))
    arguments |= {
        "topk_ids": packed_by_vllm(ids, weights),
        "hidden_states": x,
        "hidden_states_scale": x_scale,
        "gemm1_alpha": case["swiglu_alpha"][experts],
        "gemm1_beta": case["swiglu_beta"][experts],
        "gemm1_clamp_limit": case["swiglu_limit"][experts],
        "intermediate_size": arguments["gemm2_weights"].shape[1],
        "tile_tokens_dim": min(max(tile, 8), 64),
        "routing_method_type": 1,
        "do_finalize": True,
        "output": torch.full_like(case["x"], torch.nan),
        "tune_max_num_tokens": 512,
    }
    fi.trtllm_fp4_block_scale_routed_moe(**arguments)
    return arguments["output"], torch.arange(experts.start, experts.stop, dtype=torch.int32)


def gpt_oss(act_format, shape="128,128,4,2"):
    case = checkpoint(shape, 6, format="mxfp4", act_format=act_format, activation="swiglu_oai")
    return case.replace(
        w13_bias=random(4, len(case["w13"][0]), seed=1, dtype=torch.float32),
        w2_bias=random(4, len(case["w2"][0]), seed=2, dtype=torch.float32),
        swiglu_alpha=torch.tensor([1.702, 1.0, 1.5, 2.0]),
        swiglu_beta=torch.tensor([1.0, 0.0, 0.5, -1.0]),
        swiglu_limit=torch.tensor([7.0, 0.5, 1.0, 0.25]),
    )


@pytest.mark.parametrize("act_format", ["bf16", "mxfp8"])
@pytest.mark.parametrize(("ep_rank", "ep_size"), [(0, 1), (0, 2), (1, 2)])
def test_mxfp4_experts_with_packed_routing(act_format, ep_rank, ep_size):
    case = gpt_oss(act_format)
    ids, weights = routes_of(case)
    output, kept = gpt_oss_step(case, ids, weights, ep_rank, ep_size)
    routed = with_routes(case, ids, weights.bfloat16())
    expected = c_results(routed, numerics="trtllm", keep=kept, local_expert_offset=int(kept[0]))
    assert_same_bits(output, expected["y"])


def test_a_chunk_of_tokens_keeps_its_bits():
    case = gpt_oss("mxfp8")
    ids, weights = routes_of(case)
    chunk, _ = gpt_oss_step(case.replace(x=case["x"][4:]), ids[4:], weights[4:])
    assert_same_bits(chunk, gpt_oss_step(case, ids, weights)[0][4:])


def test_a_sign_extended_weight_loses_its_route():
    case = gpt_oss("bf16")
    ids, weights = routes_of(case)
    weights[0, 1], weights[3, 0] = -0.5, -0.0
    output, _ = gpt_oss_step(case, ids, weights)
    ids[0, 1] = ids[3, 0] = -1
    expected = c_results(with_routes(case, ids, weights.bfloat16()), numerics="trtllm")
    assert_same_bits(output, expected["y"])


def test_an_intermediate_size_read_from_the_wrong_axis_is_refused():
    case = gpt_oss("bf16", shape="256,128,4,2")
    with pytest.raises(RuntimeError, match=r"gemm1_weights must have shape \[4, 512, 128\]"):
        gpt_oss_step(case, *routes_of(case))


# Grouped sigmoid routing, a deferred finalize and a fused layer boundary.

ROUTED_SCALE = 2.5
GROUPS = {"n_group": 4, "topk_group": 2}


def gated_layer(logits_dtype="f32", **routing):
    """The layer owns its router, and scales its output and not its weights."""
    case = checkpoint("256,128,8,2", 5)
    gate = random(8, 256, seed=3, dtype=torch.float32 if logits_dtype == "f32" else torch.bfloat16)
    return case.replace(
        logits=None,
        gate_weight=gate / 16,
        logits_dtype=logits_dtype,
        routed_scaling_factor=ROUTED_SCALE,
        apply_routed_scale_to_output=True,
        numerics="trtllm",
        **routing,
    )


def logits_of(case, x):
    gate = case["gate_weight"]
    kind = "fp32" if gate.dtype == torch.float32 else "bf16"
    return moebit.dot(x, gate, "bf16", kind, numerics="trtllm").to(gate.dtype)


def monolithic(case, x, do_finalize, experts=slice(None)):
    keys = case.metadata
    arguments = trtllm_fp4_arguments(case, experts) | nvfp4_tokens(x, static_scales(case)[0])
    arguments |= {
        "routing_logits": logits_of(case, x),
        "routing_bias": case.tensors.get("routing_bias"),
        "routing_method_type": fi.RoutingMethodType.DeepSeekV3,
        **{key: int(keys[key]) for key in GROUPS if key in keys},
    }
    return fi.trtllm_fp4_block_scale_moe(**arguments, do_finalize=do_finalize)


def modular(case, x, do_finalize, physical=None):
    """`physical` lists the logical expert in each slot; odd tokens take an expert's last copy."""
    keys = case.metadata
    ids, weights = moebit.route(
        logits_of(case, x),
        2,
        routing_method="grouped_topk",
        routing_bias=case.tensors.get("routing_bias"),
        scoring=keys["scoring"],
        renormalize=keys["renormalize"] == "1",
        numerics="trtllm",
        **{key: int(keys[key]) for key in GROUPS if key in keys},
    )
    if physical is not None:
        per_expert = ("w13", "w13_scale", "w13_global_scale", "w2", "w2_scale", "w2_global_scale")
        copies = {name: case[name][physical] for name in per_expert}
        case = case.replace(**copies, num_experts=len(physical))
        last = {expert: slot for slot, expert in enumerate(physical)}
        ids[1::2] = ids[1::2].clone().apply_(last.get)
    arguments = trtllm_fp4_arguments(case) | nvfp4_tokens(x, static_scales(case)[0])
    return fi.trtllm_fp4_block_scale_routed_moe(
        (ids, weights), **arguments, do_finalize=do_finalize
    )


def finalized(triple, **options):
    rows, weights, row_map = triple
    assert row_map.ndim == 1 and all(tensor.is_contiguous() for tensor in triple)
    options = {"routed_scale": ROUTED_SCALE, "numerics": "trtllm"} | options
    return moebit.finalize(rows, row_map.view(weights.shape), weights, **options)


@pytest.mark.parametrize("logits_dtype", ["f32", "bf16"])
@pytest.mark.parametrize("groups", [GROUPS, {}], ids=["grouped", "ungrouped"])
@pytest.mark.parametrize("bias", [0.0, 0.3])
def test_the_monolithic_layer_whole_and_deferred(logits_dtype, groups, bias):
    correction = bias * random(8, seed=4, dtype=torch.float32)
    case = gated_layer(
        logits_dtype, routing_method="deepseek_v3", routing_bias=correction, **groups
    )
    expected = c_results(case)["y"]
    (whole,) = monolithic(case, case["x"], do_finalize=True)
    assert_same_bits(whole * ROUTED_SCALE, expected)
    triple = monolithic(case, case["x"], do_finalize=False)
    assert triple[1].dtype == torch.bfloat16
    assert_same_bits(finalized(triple).y, expected)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("physical", [None, [*range(8), 1, 5, 6, 7]], ids=["plain", "redundant"])
def test_the_modular_layer_deferred(scoring, renormalize, physical):
    routing = {"routing_method": "grouped_topk", "scoring": scoring, "renormalize": renormalize}
    case = gated_layer(
        routing_bias=0.3 * random(8, seed=4, dtype=torch.float32), **routing, **GROUPS
    )
    triple = modular(case, case["x"], False, physical)
    assert triple[1].dtype == torch.float32
    assert_same_bits(finalized(triple).y, c_results(case)["y"])


def test_deferral_under_expert_parallelism():
    case = gated_layer(routing_method="deepseek_v3", **GROUPS)
    triple = monolithic(case, case["x"], False, slice(4, 8))
    assert (triple[2] == -1).any() and (triple[2] >= 0).any()
    expected = c_results(case, keep=torch.arange(4, 8, dtype=torch.int32), local_expert_offset=4)
    assert_same_bits(finalized(triple).y, expected["y"])


BOUNDARIES = [
    {},
    {"post_eps": 1e-5},
    {"post_eps": 1e-5, "post_weight": 1, "branch_scale": 0.5, "residual_scale": 1.25},
    {"next_eps": 1e-6},
    {"post_eps": 1e-5, "post_weight": 1, "next_eps": 1e-6, "next_weight": 2, "branch_scale": 3.0},
]


@pytest.mark.parametrize("options", BOUNDARIES, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("ranks", [1, 4], ids=["local", "sequence-parallel"])
def test_the_fused_boundary(options, ranks):
    """With four ranks and five tokens, the last rank has nothing but padding."""
    case = gated_layer(routing_method="deepseek_v3", **GROUPS)
    options = {k: random(256, seed=v) if k.endswith("weight") else v for k, v in options.items()}
    residual, chunk = random(5, 256, seed=5), -(-5 // ranks)
    x, padded_residual = (
        torch.cat([tensor, tensor.new_zeros(chunk * ranks - 5, 256)]).split(chunk)
        for tensor in (case["x"], residual)
    )
    parts = [
        finalized(monolithic(case, tokens, False), variant="boundary", residual=kept, **options)
        for tokens, kept in zip(x, padded_residual, strict=True)
    ]
    expected = c_results(case, finalize_variant="boundary", residual=residual, **options)
    assert_same_bits(torch.cat([part.residual_out for part in parts])[:5], expected["residual"])
    if "next_eps" in options:
        assert_same_bits(torch.cat([part.norm_out for part in parts])[:5], expected["norm"])


# CuteDSL NVFP4 experts: four activations, per-token scales and per-die shards.

PER_TOKEN_BASE = 1 / 2688
OAI = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 0.75}
ACTIVATIONS = {
    "silu": ("silu", 3, {}),
    "clamped": ("silu", 3, {"swiglu_limit": 0.75}),
    "gpt-oss": ("swiglu_oai", 3, OAI),
    "relu2": ("relu2", 6, {}),
    "situ": ("situ", 3, {"situ_beta": 0.5}),
    "situ-linear": ("situ", 3, {"situ_beta": 0.5, "situ_linear_beta": 0.75}),
    "gelu": ("gelu_tanh", 8, {}),
}


def cutedsl_layer(activation, per_token=False):
    name, _, constants = ACTIVATIONS[activation]
    case = checkpoint("256,128,4,3", activation=name, per_token_scale=per_token, **constants)
    case = case.replace(**dict.fromkeys(OAI) | {"situ_linear_beta": None} | constants)
    case = case.replace(w13_bias=None, w2_bias=None, numerics="cutedsl")
    case = one_scale_for_gate_and_up(case) if case["w13_global_scale"].ndim == 2 else case
    return with_routes(case, *routes_of(case))


def cutedsl_step(case, activation, experts=slice(0, 4), **further):
    _, activation_type, constants = ACTIVATIONS[activation]
    if case.metadata.get("per_token_scale") == "1":
        x, x_sf, row_scales = fi.nvfp4_quantize(
            case["x"], PER_TOKEN_BASE, sfLayout=LINEAR, per_token_activation=True
        )
        a13 = a2 = 1
        scales = {"per_token_scale": row_scales, "fc2_input_scale": torch.tensor([PER_TOKEN_BASE])}
    else:
        a13, a2 = case["w13_input_scale"].max(), case["w2_input_scale"].max()
        x, x_sf = fi.nvfp4_quantize(case["x"], 1 / a13, sfLayout=LINEAR)
        scales = {"fc2_input_scale": (1 / a2).reshape(1)}
    stacks = (case[name][experts] for name in ("w13", "w13_scale", "w2", "w2_scale"))
    output = torch.full_like(case["x"], torch.nan, dtype=further.pop("dtype", torch.bfloat16))
    arguments = {
        "x": x,
        "x_sf": x_sf.unsqueeze(-1),
        "token_selected_experts": case["topk_ids"],
        "token_final_scales": case["topk_weights"],
        **cutedsl_matrices(*stacks, gated=activation != "relu2"),
        "w1_alpha": case["w13_global_scale"][experts] * a13,
        "w2_alpha": case["w2_global_scale"][experts] * a2,
        "num_experts": 4,
        "top_k": 3,
        "num_local_experts": experts.stop - experts.start,
        "local_expert_offset": experts.start,
        "output_dtype": output.dtype,
        "moe_output": output,
        "autotune_use_cuda_graph": True,
        "activation_type": activation_type,
    }
    fi.cute_dsl_fused_moe_nvfp4(**arguments | scales | constants | further)
    return output


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("per_token", [False, True], ids=["static", "per-token"])
def test_cutedsl_activations(activation, per_token):
    case = cutedsl_layer(activation, per_token)
    # The tokens come from the CUDA quantizer, and the intermediate from CuteDSL's.
    recipes = {"recipe": "flashinfer", "requantize_recipe": "vllm" if per_token else "cutedsl"}
    assert_same_bits(cutedsl_step(case, activation), c_results(case, **recipes)["y"])


def test_cutedsl_on_the_second_rank_in_fp16_and_in_two_stages():
    case = cutedsl_layer("silu")
    rank = {"keep": torch.tensor([2, 3], dtype=torch.int32), "local_expert_offset": 2}
    assert_same_bits(cutedsl_step(case, "silu", slice(2, 4)), c_results(case, **rank)["y"])
    half = cutedsl_step(case, "silu", dtype=torch.float16)
    assert_same_bits(half, c_results(case, out_dtype="f16")["y"])
    ordered = cutedsl_step(case, "silu", use_fused_finalize=False)
    assert_same_bits(ordered, c_results(case, combine="ordered")["y"])
    assert not torch.equal(ordered, cutedsl_step(case, "silu"))


@pytest.mark.parametrize(("freed", "overlap"), list(itertools.product([False, True], repeat=2)))
def test_cutedsl_with_per_die_shards(freed, overlap):
    """Each die has half of each GEMM's output rows, cut before they are laid out."""
    case = cutedsl_layer("gpt-oss")
    shards = [
        cutedsl_matrices(
            *(
                case[n].unflatten(1, (2, 2, -1))[:, :, die].flatten(1, 2)
                for n in ("w13", "w13_scale")
            ),
            *(case[n].chunk(2, 1)[die] for n in ("w2", "w2_scale")),
        )
        for die in range(2)
    ]
    options = {
        "localized_weights": shards,
        "localized_streams": [object(), object()],
        "localized_sm_count": 100,
        "localized_allow_nonlocalized": not freed,
        "localized_memset_stream": object() if overlap else None,
    }
    if freed:
        options |= cutedsl_matrices(
            *(case[n].clone() for n in ("w13", "w13_scale", "w2", "w2_scale"))
        )
        for name in shards[0]:
            options[name] = torch.empty_like(options[name], device="meta")
    assert_same_bits(cutedsl_step(case, "gpt-oss", **options), c_results(case)["y"])


def test_situ_is_not_an_activation_type_of_cutedsl():
    case = cutedsl_layer("situ")
    with pytest.raises(ValueError, match="SiTU is Swiglu with situ_beta"):
        cutedsl_step(case, "situ", activation_type=10)
    with pytest.raises(ValueError, match="situ_linear_beta requires situ_beta"):
        cutedsl_step(case, "situ-linear", situ_beta=None)
