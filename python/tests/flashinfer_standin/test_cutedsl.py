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
    first = case["w13"], case["w13_scale"].view(torch.uint8)
    if "swap_ab" in options:
        first = fi.fused_moe.interleave_cute_dsl_moe_weights(*map(up_first, first), **options)
    a1, a2 = (case[f"{name}_input_scale"].max().reshape(1) for name in ("w13", "w2"))
    tiled = fi.cute_dsl.utils.convert_row_major_sf_to_mma_layout
    y = fi.CuteDslMoEWrapper(4, 2, 256, 128, use_fused_finalize=False, **options).run(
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
    preset = "cutedsl_swap_ab" if options.get("swap_ab") else "cutedsl"
    expected = c_results(case, numerics=preset, finalize_variant="cutedsl_two_stage")
    assert_same_bits(y, expected["y"])
