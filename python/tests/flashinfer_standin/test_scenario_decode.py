"""Small-batch decode with a norm before the experts and on each one's output."""

import pytest
from flashinfer_engine import (
    E4M3,
    c_results,
    checkpoint,
    fi,
    kept,
    random,
    routes_of,
    share,
    static_scales,
    torch,
    trtllm_fp4_arguments,
    with_routes,
)
from support import assert_same_bits

import moebit

expert_norm = fi.comm.mnnvl_cutedsl_moe_finalize


THRESHOLD, HIDDEN = 4, 1024
PRE_NORM = {"eps": 1e-5, "gain_center": 0.5}


def decode_step(case, rank, ranks, workspace, pre_weight, post_weight, post_norm):
    experts, tokens = share(case, rank, ranks), len(case["x"])
    x_buffer = torch.full((THRESHOLD, HIDDEN // 2), 0xFF, dtype=torch.uint8)
    scale_buffer = torch.full((THRESHOLD, HIDDEN // 16), 0x7F, dtype=torch.uint8)
    x, scales, _ = moebit.norm(
        case["x"],
        pre_weight,
        format="nvfp4",
        global_scale=static_scales(case, experts)[0],
        y=x_buffer[:tokens],
        y_scale=scale_buffer[:tokens],
        numerics="trtllm",
        **PRE_NORM,
    )
    ids, weights = routes_of(case)
    arguments = trtllm_fp4_arguments(case, experts) | {"n_group": 0, "topk_group": 0}
    rows, route_weights, row_map = fi.trtllm_fp4_block_scale_routed_moe(
        topk_ids=(ids, weights),
        hidden_states=x,
        hidden_states_scale=scales.view(E4M3),
        routing_method_type=7,
        do_finalize=False,
        tune_max_num_tokens=THRESHOLD,
        **arguments,
    )
    y = torch.empty_like(case["x"])
    given = (rows, route_weights.view(tokens, -1), row_map.view(tokens, -1), post_weight, y)
    assert workspace.check_support(
        expert_norm.supports_moe_finalize_rmsnorm_allreduce(workspace, *given)
    )
    expert_norm.moe_finalize_rmsnorm_allreduce(*given, workspace, **post_norm)
    return y


def expected_decode(case, ranks, pre_weight, post_weight, post_norm):
    """Each rank quantizes with the largest input scale among its own experts."""
    norm = moebit.Case(
        "norm", x=case["x"], weight=pre_weight, variant="single_rounding", **PRE_NORM
    )
    layer, parts = with_routes(case, *routes_of(case)), []
    for experts in (share(case, rank, ranks) for rank in range(ranks)):
        scale = 1 / case["w13_input_scale"][experts].max()
        x = c_results(norm, format="nvfp4", global_scale=scale, numerics="trtllm")
        tokens = {"x": x["y"], "x_scale": x["y_scale"], "last_stage": "gemm2"}
        parts.append(c_results(layer, numerics="trtllm", **tokens, **kept(experts)))
    finalize = moebit.Case(
        "finalize",
        variant="expert_norm",
        gemm2_permuted=torch.stack([part["gemm2"] for part in parts]),
        expanded_idx_to_permuted_idx=torch.stack(
            [p["expanded_idx_to_permuted_idx"] for p in parts]
        ),
        expert_weights=layer["topk_weights"],
        norm_weight=post_weight,
    )
    return c_results(finalize, numerics="cutedsl", **post_norm)["y"]


def decode_layer(tokens):
    case = checkpoint(f"{HIDDEN},64,8,2", tokens)
    spread = 1 + torch.arange(16).view(8, 2) / 8
    return case.replace(
        w13_input_scale=case["w13_input_scale"].max() * spread,
        w2_input_scale=case["w2_input_scale"].max() * spread[:, 0],
    )


@pytest.mark.parametrize(("ranks", "tokens"), [(4, 1), (8, THRESHOLD)])
@pytest.mark.parametrize(("center", "weight_first"), [(0.0, True), (0.25, True), (1.0, False)])
def test_decode_with_a_norm_on_each_expert(ranks, tokens, center, weight_first):
    case, gains = decode_layer(tokens), (random(HIDDEN, seed=1), random(HIDDEN, seed=2))
    post_norm = {"eps": 1e-4, "gain_center": center, "weight_before_norm": weight_first}
    workspaces = [
        expert_norm.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(
            ranks, rank, THRESHOLD, HIDDEN, 2, group=None
        )
        for rank in range(ranks)
    ]
    for workspace in workspaces:  # with the norm's type, although the routing weights are fp32
        workspace.compile(row_stride=HIDDEN, weight_dtype=torch.bfloat16, **post_norm)
    expected = expected_decode(case, ranks, *gains, post_norm)
    for _ in range(2):
        results = [
            decode_step(case, r, ranks, w, *gains, post_norm) for r, w in enumerate(workspaces)
        ]
        for y in results:
            assert_same_bits(y, expected)


def test_above_the_threshold_megamoe_reads_the_same_weights():
    case = decode_layer(THRESHOLD + 1)
    case, gain = with_routes(case, *routes_of(case)), random(HIDDEN, seed=2)
    prepared = trtllm_fp4_arguments(case.replace(top_k=2))
    weights = moebit.Weights(
        prepared["gemm1_weights"],
        prepared["gemm2_weights"],
        w13_scale=prepared["gemm1_weights_scale"].view(torch.uint8),
        w2_scale=prepared["gemm2_weights_scale"].view(torch.uint8),
        weight_layout="trtllm",
        **{
            name: case[name]
            for name in case.tensors
            if name.endswith(("global_scale", "input_scale"))
        },
    )
    options = {"numerics": "deepgemm_nvfp4", "finalize_variant": "expert_norm", "norm_weight": gain}
    routes = {name: case[name] for name in ("topk_ids", "topk_weights")}
    assert_same_bits(
        moebit.moe(case["x"], weights, **routes, **options), c_results(case, **options)["y"]
    )

    workspace = expert_norm.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(
        4, 0, THRESHOLD, HIDDEN, 2, group=None
    )
    given = (random(8, HIDDEN), routes["topk_weights"], routes["topk_ids"], gain, case["x"])
    assert not expert_norm.supports_moe_finalize_rmsnorm_allreduce(workspace, *given)
    with pytest.raises(ValueError, match=r"5 tokens are not in \[1, 4\]"):
        expert_norm.moe_finalize_rmsnorm_allreduce(*given, workspace, eps=1e-6)
    workspace.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        workspace.compile(row_stride=HIDDEN, weight_dtype=torch.float32, eps=1e-6)
    for ranks, hidden in ((1, HIDDEN), (4, 512)):
        with pytest.raises(ValueError, match=r"tp_size|hidden_dim"):
            expert_norm.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(
                ranks, 0, 4, hidden, 2, group=None
            )
