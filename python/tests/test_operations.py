"""Each operation gives the bits of the C API, in every framework and on every device."""

import numpy as np
import pytest
from support import assert_same_bits, normal, placed, solved

import moebit

FORMATS = [name for name in moebit.choices("format") if name != "none"]


@pytest.mark.parametrize(
    "keys",
    [
        *({"format": format} for format in FORMATS),
        {"format": "nvfp4", "scale_layout": "128x4", "numerics": "hopper"},
        {"format": "mxfp4", "scale_layout": "8x4", "numerics": "exact recipe=ocp"},
        {"format": "nvfp4", "per_token_base": 1 / 2688},
        {"format": "mxfp8", "alignment": 96},
        {"format": "fp8_block", "block_rows": 128},
        {"format": "fp8_block", "scale_layout": "transposed"},
        {"format": "fp8_block", "scale_layout": "packed", "numerics": "exact scale_type=ue8m0"},
        {"format": "fp8_token", "amax_limit": 0.5},
    ],
    ids=str,
)
def test_quantize(place, keys):
    case, expected = solved("quantize", place, stages=True, **keys)
    made = moebit.quantize(**case.inputs, **keys)._asdict()
    made |= {"x": made["data"], "x_scale": made["scale"]}
    assert type(made["x"]) is type(case["x"])
    for name, array in expected.items():
        assert_same_bits(made[name], array)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize(place, format):
    case, expected = solved("dequantize", place, format=format, out_dtype="bf16")
    others = case.inputs
    data, scale = others.pop("x"), others.pop("x_scale", None)
    y = moebit.dequantize(data, scale, format, out_dtype="bf16", **others)
    assert_same_bits(y, expected["y"])


@pytest.mark.parametrize("pairing", ["all", "rows"])
def test_dot(place, pairing):
    keys = {"a_format": "mxfp8", "b_format": "mxfp4", "pairing": pairing, "numerics": "hopper"}
    case, expected = solved("dot", place, data="spread", **keys)
    assert_same_bits(moebit.dot(**case.inputs, **keys), expected["d"])


def test_evaluate(place):
    case, expected = solved("evaluate", place, function="tanh_approx")
    assert_same_bits(moebit.evaluate(case["x"], "tanh_approx"), expected["y"])


@pytest.mark.parametrize("method", moebit.choices("routing_method"))
def test_route(place, method):
    keys = {"routing_method": method, "top_k": 2, "num_shared_experts": 1, "index_dtype": "i64"}
    if method in ("deepseek_v3", "grouped_topk"):
        keys |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    case, expected = solved("route", place, shape="16,16,16,2", **keys)
    routes = moebit.route(**case.inputs, **keys)
    assert_same_bits(routes.topk_ids, expected["topk_ids"])
    assert_same_bits(routes.topk_weights, expected["topk_weights"])


def test_route_behind_a_gate(place):
    x, gate = normal(5, 64), normal(8, 64, seed=1)
    case = moebit.Case("route", x=x, gate_weight=gate, top_k=3, routing_method="renormalize")
    routes = moebit.route(None, 3, gate_input=placed(x, place), gate_weight=placed(gate, place))
    assert_same_bits(routes.topk_weights, case.run().results["topk_weights"])


@pytest.mark.parametrize(
    "keys",
    [
        {"variant": "round_then_weight"},
        {"gain_center": 1.0, "residual_rounding": "before"},
        {"format": "nvfp4", "scale_layout": "128x4"},
        {"format": "mxfp8", "column_shards": 2},
    ],
    ids=str,
)
def test_norm(place, keys):
    keys = {"variant": "single_rounding", "eps": 1e-5} | keys
    case, expected = solved("norm", place, **keys)
    made = moebit.norm(**case.inputs, **keys)
    for name, array in zip(("y", "y_scale", "residual"), made, strict=True):
        assert (array is None) == (name not in expected)
        if array is not None:
            assert_same_bits(array, expected[name])


@pytest.mark.parametrize(
    "keys",
    [
        *({"variant": variant} for variant in moebit.choices("finalize_variant")),
        {"variant": "trtllm", "norm_variant": "round_then_weight", "residual_rounding": "before"},
        {"variant": "boundary", "post_eps": 1e-5, "next_eps": 1e-6, "branch_scale": 0.5},
    ],
    ids=str,
)
def test_finalize(place, keys):
    case, expected = solved("finalize", place, stages=True, poisoned=True, **keys)
    others = case.inputs
    names = ("gemm2_permuted", "expanded_idx_to_permuted_idx", "expert_weights")
    sums = [others.pop(name) for name in names]
    made = moebit.finalize(*sums, hidden_size=128, **others, **keys)
    for name, array in zip(("y", "residual", "norm"), made, strict=True):
        assert (array is None) == (name not in expected)
        if array is not None:
            assert_same_bits(array, expected[name])


@pytest.mark.parametrize("layout", moebit.choices("scale_layout"))
def test_swizzle(place, layout):
    scale = np.arange(2 * 5 * 7, dtype=np.uint8).reshape(2, 5, 7)
    case = moebit.Case("layout", kind="swizzle", scale_layout=layout, x_scale=scale)
    swizzled = moebit.swizzle(placed(scale, place), layout)
    assert_same_bits(swizzled, case.run().results["x_scale"])
    assert_same_bits(moebit.unswizzle(swizzled, scale.shape, layout), scale)


@pytest.mark.parametrize(
    ("layout", "format"),
    [
        *((layout, "nvfp4") for layout in moebit.choices("weight_layout")),
        ("trtllm", "fp8_block"),
        ("cutedsl", "fp8_token"),
    ],
)
def test_arrange(place, layout, format):
    keys = {"weight_layout": layout, "format": format, "gated": True}
    case, expected = solved("layout", place, kind="weights", shape="256,128,2,1", **keys)
    arranged = moebit.arrange(case["w13"], case["w13_scale"], case.tensors.get("w13_bias"), **keys)
    assert_same_bits(arranged.data, expected["w13"])
    assert_same_bits(arranged.scale, expected["w13_scale"])
    restored = moebit.restore(*arranged, **keys)
    assert_same_bits(restored.data, case["w13"])
    assert_same_bits(restored.scale, case["w13_scale"])


def test_pack_topk(place):
    ids, weights = np.array([[3, -1]], np.int32), np.array([[1.0, -2.0]], np.float32)
    packed = moebit.pack_topk(placed(ids, place), placed(weights, place))
    assert_same_bits(packed, np.array([[0x00033F80, 0xFFFFC000]], np.uint32).view(np.int32))
    for got, expected in zip(moebit.unpack_topk(packed), (ids, weights), strict=True):
        assert_same_bits(got, expected)


def test_permute(place):
    ids = placed(np.array([[3, 2], [2, 0]], np.int64), place)
    made = moebit.permute(ids, 2, tile_tokens_dim=4, local_expert_offset=2)
    assert made.row_map.tolist() == [[4, 0], [1, -1]]
    assert made.expert_offsets.tolist() == [0, 4, 8]
    assert made.row_tokens.tolist() == [0, 1, -1, -1, 0, -1, -1, -1]
    rows = placed(np.array([[1], [2], [3], [4]], np.float32), place)
    permuted = moebit.permute_rows(rows, made.row_map, 6)
    assert permuted.tolist() == [[2], [3], [0], [0], [1], [0]]
    assert moebit.unpermute_rows(permuted, made.row_map).tolist() == [[1], [2], [3], [0]]


def test_rebalance_and_choose_replicas(place):
    load = np.array([[1, 90, 3, 40]], np.int32)
    keys = {"num_experts": 4, "num_redundant_experts": 2, "ranks": 2}
    expected = moebit.Case("balance", kind="rebalance", expert_load=load, **keys).run().results
    tables = moebit.rebalance(load=placed(load, place), **keys)
    for name, table in tables._asdict().items():
        assert_same_bits(table, expected[name])
    assert moebit.rebalance(4, 2).physical_to_logical.tolist() == [0, 1, 2, 3, 0, 1]

    ids, counts = placed(np.ones((5, 1), np.int64), place), placed(np.ones(6, np.int32), place)
    slots = moebit.choose_replicas(ids, *tables[1:], real_tokens=4, expert_load=counts)
    assert expected["physical_to_logical"][moebit.to_numpy(slots)].tolist() == ids.tolist()
    assert counts.sum() == 6 + 4 and (counts > 1).sum() > 1


def test_tile_tokens_dim():
    assert moebit.tile_tokens_dim(100, 8, 2, 128) == 32
    with pytest.raises(moebit.InvalidError, match="no tile"):
        moebit.tile_tokens_dim(100, 0, 2, 128)
