"""The factors that a report gives for a token's experts."""

import re

import numpy as np

import moebit


def test_a_route_of_negligible_weight_gets_no_factor():
    case = moebit.Case.generate("moe", format="bf16", shape="512,128,8,4", tokens=8)
    ids = np.argsort(-case["logits"].astype("f"))[:, :4].astype("i4")
    weights = np.tile(np.float32([1, 1e-20, 1e-20, 1e-20]), (8, 1))
    router = dict.fromkeys(("logits", "top_k", "routing_method"))
    case = case.replace(**router, topk_ids=ids, topk_weights=weights)
    factors = np.linspace(0.53, 0.8, 8, dtype="f")[:, None]
    y = case.replace(topk_weights=weights * factors).run().results["y"]
    detail = case.with_results({"y": y}).judge().detail
    [factor] = re.findall(r"expert \d+ times ([^,)]+)", detail)
    assert 0.52 < float(factor) < 0.81


def test_a_scale_fault_is_not_said_to_be_one_of_the_weights():
    case = moebit.Case.generate("moe", shape="512,128,64,8", tokens=4)
    factors = np.linspace(0.6, 0.9, 64, dtype="f")
    kernel = case.replace(w2_global_scale=case["w2_global_scale"] * factors)
    detail = case.with_results(kernel.run().results).judge(causes=False).detail
    assert "right but for their sizes (token" in detail
