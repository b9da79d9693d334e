"""The CuteDSL layer's other row order and its clamped activation."""

import pytest
from flashinfer_engine import (
    c_results,
    checkpoint,
    fi,
    one_scale_for_gate_and_up,
    routes_of,
    torch,
    up_first,
    with_routes,
)
from support import assert_same_bits

import moebit


def run(case, **options):
    first = case["w13"], case["w13_scale"].view(torch.uint8)
    if "swap_ab" in options:
        first = fi.fused_moe.interleave_cute_dsl_moe_weights(*map(up_first, first), **options)
    a1, a2 = (case[f"{name}_input_scale"].max().reshape(1) for name in ("w13", "w2"))
    tiled = fi.cute_dsl.utils.convert_row_major_sf_to_mma_layout
    return fi.CuteDslMoEWrapper(4, 2, 256, 128, use_fused_finalize=False, **options).run(
        *fi.fp4_quantize(case["x"], 1 / a1, is_sf_swizzled_layout=False),
        case["topk_ids"],
        case["topk_weights"],
        first[0],
        tiled(first[1], first[0].shape[1], 256, 4, 16),
        a1 * case["w13_global_scale"].view(4),
        1 / a2,
        case["w2"],
        tiled(case["w2_scale"], 256, 128, 4, 16),
        a2 * case["w2_global_scale"],
    )


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"swap_ab": False}),
        ({}, {"swap_ab": True}),
        (
            {"activation": "clamped_relu2", "swiglu_limit": 0.5},
            {"activation_type": 12, "clamped_relu2_limit": torch.tensor([0.5])},
        ),
    ],
)
def test_the_wrapper_has_the_checkpoints_bits(keys, options):
    case = one_scale_for_gate_and_up(checkpoint(**keys))
    case = with_routes(case, *routes_of(case))
    preset = "cutedsl_swap_ab" if options.get("swap_ab") else "cutedsl"
    expected = c_results(case, numerics=preset, finalize_variant="cutedsl_two_stage")
    assert_same_bits(run(case, **options), expected["y"])


def test_routing_weights_before_fc2_rounds_each_step():
    case = one_scale_for_gate_and_up(checkpoint(activation="clamped_relu2", swiglu_limit=0.7))
    ids, weights = routes_of(case)
    case, limit = with_routes(case, ids, weights), torch.tensor([0.7])
    options = {"activation_type": 12, "clamped_relu2_limit": limit}
    y = run(case, **options, routing_weights_before_fc2=True)

    keys = {"numerics": "cutedsl", "finalize_variant": "cutedsl_two_stage"}
    g = c_results(case, True, **keys)["gemm1"].bfloat16().float()
    tanh = moebit.evaluate(g * moebit.evaluate(limit, "rcp_approx"), "tanh_approx")
    h = ((limit * tanh).bfloat16().relu().square() * weights.view(-1, 1)).bfloat16().float()
    rest = with_routes(case, ids, weights**0).replace(first_stage="requantize", **keys)
    layer = moebit.Layer.from_case(rest, numerics="cutedsl")
    given = {"topk_ids": ids, "topk_weights": weights**0, "activation": h}
    assert_same_bits(y, layer(None, first_stage="requantize", **given))
    assert not torch.equal(y, run(case, **options))
    with pytest.raises(ValueError, match="needs W4A4, ClampedRelu2"):
        run(case, activation_type=6, routing_weights_before_fc2=True)
