"""Grouped sigmoid routing, a deferred finalize and a fused layer boundary."""

import pytest
from flashinfer_engine import (
    c_results,
    checkpoint,
    fi,
    nvfp4_tokens,
    random,
    static_scales,
    torch,
    trtllm_fp4_arguments,
)
from support import assert_same_bits

import moebit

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
