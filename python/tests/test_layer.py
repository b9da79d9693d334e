"""The layer: its options, its stages and its weights."""

import gc
import pickle
import sys

import numpy as np
import pytest
from support import assert_same_bits, batch_of, normal, placed, solved

import moebit
from moebit.testing import suite

RENAMED = {
    "x_data": "x",
    "row_map": "expanded_idx_to_permuted_idx",
    **{f"{name}_out": name for name in ("residual", "norm", "topk_ids", "topk_weights")},
}


@pytest.mark.parametrize(
    "keys",
    [
        {"routing_method": "deepseek_v3", "num_shared_experts": 1, "numerics": "hopper"},
        {"format": "mxfp4", "act_format": "bf16", "activation": "swiglu_oai", "swiglu_limit": 2},
        {"format": "fp8_block", "numerics": "exact gemm1_out=bf16"},
        {"format": "fp8_tensor", "activation": "relu2"},
        {"per_token_scale": True, "router_weight_on_input": "x"},
        {"weight_layout": "trtllm", "scale_terms": "trtllm"},
        {"format": "bf16", "weight_layout": "trtllm", "block_bytes": 128},
        {"finalize_variant": "boundary", "post_eps": 1e-5, "next_eps": 1e-6},
        {"norm_variant": "single_rounding", "out_dtype": "f16"},
        {"local_expert_offset": 2},
        {"format": "fp8_token", "act_format": "fp8_token"},
        {"numerics": "deepgemm_nvfp4"},
    ],
    ids=str,
)
def test_every_stage_has_the_bits_of_the_case(place, keys):
    case, expected = solved("moe", place, stages=True, **keys)
    made = moebit.Layer.from_case(case).outputs(case["x"], **batch_of(case))
    assert {RENAMED.get(name, name) for name in made} == expected.keys()
    for name, array in made.items():
        assert_same_bits(array, expected[RENAMED.get(name, name)])


def test_the_suite_s_layers(place):
    tried = 0
    for _, _, case in suite("moe", scale_layout="linear", x_scale_layout="linear"):
        if "parallel" in case.metadata:
            continue
        expected = case.run().results["y"]
        case = case if place is None else case.to_torch(place)
        assert_same_bits(moebit.Layer.from_case(case)(case["x"], **batch_of(case)), expected)
        tried += 1
    assert tried > 20


@pytest.fixture
def routed(place):
    case, expected = solved("moe", place, stages=True, routing_method="renormalize")
    return case, moebit.Layer.from_case(case), expected


def test_each_form_of_routing_and_of_tokens(routed):
    case, layer, expected = routed
    ids, weights = moebit.route(case["logits"], 2)
    assert_same_bits(layer(case["x"], topk_ids=ids, topk_weights=weights), expected["y"])
    tokens = layer.outputs(case["x"], ["x_data", "x_scale"], logits=case["logits"])
    assert_same_bits(layer(None, logits=case["logits"], **tokens), expected["y"])
    packed = moebit.pack_topk(ids, weights)
    rounded = moebit.unpack_topk(packed)._asdict()
    assert_same_bits(layer(case["x"], topk_packed=packed), layer(case["x"], **rounded))


@pytest.mark.parametrize(
    ("numerics", "weighted"), [("exact", False), ("exact router_weight_at=activation", True)]
)
def test_the_unfinalized_triple(routed, numerics, weighted):
    case, layer, _ = routed
    options = {"logits": case["logits"], "numerics": numerics}
    names = ("gemm2", "row_map", "topk_weights_out")
    rows, row_map, weights = layer.outputs(case["x"], names, tile_tokens_dim=8, **options).values()
    assert len(rows) == moebit.permuted_rows(10, 4, 8)
    assert moebit.rows_are_weighted(layer.weights, numerics=numerics) == weighted
    y = moebit.finalize(rows, row_map, None if weighted else weights).y
    assert_same_bits(y, layer(case["x"], **options))


def test_replicas_and_shards_change_no_bit(routed, place):
    case, _, expected = routed
    slots, *tables = (placed(table, place) for table in moebit.rebalance(4, 3))
    layer = moebit.Layer.from_case(case, keep=slots, num_experts=7, shards=2)
    options = dict(zip(("logical_to_physical", "replica_count"), tables, strict=True))
    if place == "cuda":
        options["shard_streams"] = [sys.modules["torch"].cuda.Stream() for _ in range(2)]
    load = placed(np.zeros(7, np.int32), place)
    y = layer(case["x"], logits=case["logits"], expert_load=load, **options)
    assert_same_bits(y, expected["y"])
    assert load.sum() == 10 and load[4:].any()


def test_a_later_first_stage(routed, place):
    case, layer, expected = routed
    gemm1 = placed(expected["gemm1"], place)
    y = layer(None, logits=case["logits"], first_stage="activation", gemm1=gemm1)
    assert_same_bits(y, expected["y"])


def test_leading_axes_no_tokens_and_writing_over_x(routed):
    case, layer, expected = routed
    x, logits = case["x"], case["logits"]
    assert_same_bits(layer(x[None], logits=logits[None]), expected["y"][None])
    assert tuple(layer(x[:0], logits=logits[:0]).shape) == (0, 128)
    assert layer(x, logits=logits, y=x) is x
    assert_same_bits(x, expected["y"])


def test_weights_are_a_copy_and_outlive_their_context():
    case, expected = solved("moe", routing_method="renormalize")
    layer = moebit.Layer.from_case(case, context=moebit.Context("ref"))
    case["w13"][:] = 0
    gc.collect()
    assert layer.weights.context.backend == "ref"
    assert_same_bits(layer(case["x"], logits=case["logits"]), expected["y"])
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(layer.weights)


def test_keep_and_constants_per_expert():
    w13, w2, x = normal(3, 64, 32), normal(3, 32, 32, seed=1), normal(4, 32, seed=2)
    limits = np.array([9, 9, 0.25], np.float32)
    whole = moebit.Weights(w13, w2, format="bf16", swiglu_limit=limits)
    kept = moebit.Weights(w13, w2, format="bf16", swiglu_limit=0.25, keep=[2])
    ids, ones = np.zeros((4, 1), np.int32), np.ones((4, 1), np.float32)
    assert kept.num_local_experts == 1
    assert_same_bits(
        moebit.moe(x, kept, topk_ids=ids, topk_weights=ones),
        moebit.moe(x, whole, topk_ids=ids + 2, topk_weights=ones),
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 9}, ValueError, r"moe: top_k \(9\) exceeds num_experts \(4\)"),
        ({"top_k": 2**32 + 2}, ValueError, "top_k .* is out of range"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"topk": 2}, TypeError, "no argument 'topk'; try 'top_k'"),
        ({"routing_method": "best"}, ValueError, "must be one of default, renormalize"),
        ({"logits": None}, ValueError, "give logits, gate_weight"),
        ({"logits": [[1.0]]}, TypeError, "logits must be a NumPy array or a PyTorch tensor"),
        ({"residual": normal(5, 128)}, ValueError, "moe_outputs returns residual_out"),
        ({"numerics": "exact gemm1out=bf16"}, TypeError, "try 'gemm1_out'"),
        ({"context": "ref"}, TypeError, "context must be a moebit.Context"),
        ({"context": moebit.Context("ref")}, ValueError, "prepared for another backend"),
    ],
)
def test_refusals(options, error, message):
    case, _ = solved("moe", routing_method="renormalize")
    weights, y = moebit.Layer.from_case(case).weights, np.ones((5, 128), np.float32)
    with pytest.raises(error, match=message):
        moebit.moe(case["x"], weights, y=y, **({"logits": case["logits"], "top_k": 2} | options))
    assert (y == 1).all()
