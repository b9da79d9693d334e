"""A quantizer is judged in two steps, and a search lists each of its faults once."""

import numpy as np
import pytest

import moebit
from moebit.testing import Mismatch, check_kernel

ml_dtypes = pytest.importorskip("ml_dtypes")
E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16


def nvfp4(case, fault=""):
    blocks = case["x"].astype("d").reshape(len(case["x"]), -1, 16) * float(case["global_scale"][0])
    amax = np.maximum(blocks.max(2), 0) if fault == "signed" else abs(blocks).max(2)
    wanted = amax / {"undivided": 1, "doubled": 3}.get(fault, 6)
    scales = np.clip(wanted, 2**-4 if "floor" in fault else 0, 448).astype("f").astype(E4M3)
    divisor = wanted if fault == "unrounded" else scales.astype("d")
    scaled = np.clip(blocks / np.where(divisor == 0, np.inf, divisor)[..., None], -6, 6).astype("f")
    if fault == "through bf16":
        scaled = scaled.astype(BF16).astype("f")
    if "flushed" in fault:
        scaled = np.where(abs(scaled) < 0.75, scaled * 0, scaled)
    codes = scaled.astype(E2M1).view(np.uint8).reshape(len(scaled), -1)
    return {"x": codes[:, ::2] | codes[:, 1::2] << 4, "x_scale": scales.view(np.uint8)}


def judged(fault, data="realistic", **keys):
    case = moebit.Case.generate("quantize", tokens=48, seed=3, data=data)
    return case.replace(**keys).with_results(nvfp4(case, fault)).judge()


@pytest.mark.parametrize("data", ["realistic", "spread", "edges"])
def test_other_arithmetic_passes(data):
    assert judged("", data).verdict in ("identical", "consistent")


@pytest.mark.parametrize(
    ("fault", "data", "cause", "words"),
    [
        ("signed", "realistic", "B5", "not of their magnitudes"),
        ("undivided", "realistic", "B5", "not divided by the largest element"),
        ("doubled", "realistic", "B5", "twice too high"),
        ("floor", "edges", "B8", "a floor of 0.0625"),
        ("unrounded", "realistic", "Q9", "before it was rounded"),
        ("through bf16", "realistic", "Q10", "rounded to BF16"),
        ("flushed", "realistic", "Q4", "subnormal elements"),
    ],
)
def test_a_fault_is_put_in_its_step(fault, data, cause, words):
    judgement = judged(fault, data)
    assert [found.id for found in judgement.causes] == [cause], judgement
    assert words in judgement.causes[0].description
    assert ("the scales follow the recipe" in judgement.detail) == (cause[0] == "Q")
    assert ("every element is the nearest" in judgement.detail) == (cause[0] == "B")


def test_a_stated_recipe_is_held_and_the_true_one_named():
    case = moebit.Case.generate("quantize", format="mxfp8", recipe="even")
    judgement = case.with_results(case.replace(recipe="ceil").run().results).judge()
    assert (judgement.verdict, judgement.causes[0].id) == ("wrong", "B6")
    assert "follow the recipe ceil" in judgement.causes[0].description


def test_a_small_block_beside_large_ones_counts():
    x = np.ones((1, 64), "f")
    x[0, 32:] = 1e-20
    case = moebit.Case("quantize", format="mxfp8", x=x)
    results = case.run().results
    results["x"] = results["x"].copy()
    results["x"].view(np.uint8)[0, 40] -= 2
    judgement = case.with_results(results).judge()
    assert judgement.verdict == "wrong" and "in column 40" in judgement.detail


def test_a_search_goes_on_and_lists_each_kind_once():
    def kernel(case):
        if case.metadata.get("scale_layout", "linear") != "linear":
            raise NotImplementedError
        if len(case["x"]) > 100:
            raise IndexError("too many rows")
        return nvfp4(case, "floor, flushed")

    with pytest.raises(Mismatch, match="3 kinds of failure") as caught:
        check_kernel(kernel, "quantize", format="nvfp4", rounds=40)
    kinds = [failure.kind.split()[0] for failure in (caught.value, *caught.value.others)]
    assert kinds == ["B8", "Q4", "IndexError"]
    with pytest.raises(Mismatch) as caught:
        check_kernel(kernel, "quantize", format="nvfp4", rounds=40, max_kinds=1)
    assert not caught.value.others
