"""Faults of engines and kernels, made by editing a layer's inputs or its result. Each is named
under any preset, and one that the catalogue lacks is not blamed on another."""

import os
import zlib

import numpy as np
import pytest

import moebit

ml_dtypes = pytest.importorskip("ml_dtypes")

# With MOEBIT_TEST_VARIANTS, each fault meets that many seeds and presets.
DRAWS = range(int(os.environ.get("MOEBIT_TEST_VARIANTS", "1")))
DEEPSEEK = {"routing_method": "deepseek_v3", "routed_scaling_factor": 2.5}
GROUPS = DEEPSEEK | {"n_group": 4, "topk_group": 2}
SHARED = DEEPSEEK | {"num_shared_experts": 1}
FP8, MX = {"format": "fp8_block"}, {"format": "mxfp4"}
BIASED = MX | {"bias1": "before", "bias2": "before", "gemm1_out": "bf16"}


def y_of(case, **edits):
    return case.replace(**edits).run().results["y"].astype("f")


def edit(names, change):
    return lambda case: y_of(case, **{n: change(case[n]) for n in names.split()})


def keys(**edits):
    return lambda case: y_of(case, **edits)


def with_routes(case, change):
    stages = case.run(stages=True).results
    top_k = int(case.metadata["top_k"])
    ids, weights = change(stages["topk_ids"][:, :top_k], stages["topk_weights"][:, :top_k])
    router = dict.fromkeys(("logits", "routing_bias", "routed_scaling_factor"))
    return y_of(case, topk_ids=ids.copy(), topk_weights=weights.copy(), **router)


def times_shared(factor):
    def kernel(case):
        routed = y_of(
            case, w2_scale=case["w2_scale"] * (np.arange(9) < 8)[:, None, None].astype("f")
        )
        return routed + factor * (y_of(case) - routed)

    return kernel


def unswizzled(layout):
    """The loader orders the rows as the kernel wants them, but leaves the scales linear."""

    def kernel(case):
        edits, format = {"weight_layout": layout}, case.metadata["format"]
        for name in ("w13", "w2"):
            scale = case[f"{name}_scale"]
            made = moebit.arrange(
                case[name], scale, weight_layout=layout, format=format, gated=name == "w13"
            )
            linear = moebit.unswizzle(made.scale, scale.shape, "128x4")
            edits |= {name: made.data, f"{name}_scale": linear.reshape(made.scale.shape)}
        return y_of(case, **edits)

    return kernel


def regrouped(stored, read):
    def change(rows):
        experts, _, cols = rows.shape
        laid = rows.reshape(experts, 2, -1, stored, cols).swapaxes(1, 2)
        return laid.reshape(experts, -1, 2, read, cols).swapaxes(1, 2).reshape(rows.shape)

    return edit("w13 w13_scale", change)


def stale_rows(case):
    y = y_of(case)
    y[-4:] += 0.6 * y_of(case, x=case["x"][:, ::-1].copy())[-4:]
    return y


def garbage(case):
    return np.random.default_rng(0).normal(size=case["x"].shape).astype("f")


def power_of_two(scales):
    return np.exp2(np.ceil(np.log2(scales)))


def every_second(values):
    return np.where(np.arange(values.shape[-1]) % 2, -values, values).astype(values.dtype)


def zero_channels(w2):
    return np.where(np.arange(w2.shape[-1]) // 4 == 3, 0, w2).astype(w2.dtype)


def first_expert(tensor):
    return np.repeat(tensor[:1], len(tensor), 0)


def exchange_input_scales(case):
    x, h = (case[name].max(keepdims=True).ravel() for name in ("w13_input_scale", "w2_input_scale"))
    return y_of(case, w13_input_scale=h, w2_input_scale=x)


FAULTS = {
    "gate's scale": ("S1", {}, edit("w13_global_scale", lambda s: s[:, [0, 0]].copy())),
    "FP8 gate's scale": (
        "S1",
        {"format": "fp8_tensor"},
        edit("w13_global_scale", lambda s: s[:, [0, 0]].copy()),
    ),
    "down scale twice": ("S4", {}, edit("w2_global_scale", np.square)),
    "down scale inverted": ("S4", {"act_format": "bf16"}, edit("w2_global_scale", np.reciprocal)),
    "halves' scales exchanged": ("S10", {}, edit("w13_global_scale", lambda s: s[:, ::-1].copy())),
    "first expert's scale": ("S10", {}, edit("w2_global_scale", first_expert)),
    "input scales exchanged": ("S10", {}, exchange_input_scales),
    "powers of two": ("B9", FP8, keys(scale_type="ue8m0")),
    "no powers of two": ("B9", FP8 | {"scale_type": "ue8m0"}, keys(scale_type="f32")),
    "nothing quantized": ("Q6", MX, keys(act_format="bf16")),
    "no up bias": ("G6", BIASED, edit("w13_bias", np.zeros_like)),
    "no down bias": ("G6", BIASED, edit("w2_bias", np.zeros_like)),
    "first expert's biases": ("G6", BIASED, edit("w13_bias w2_bias", first_expert)),
    "w2 scales rounded": ("B1", FP8, edit("w2_scale", power_of_two)),
    "row scales rounded": ("B1", {"format": "fp8_token"}, edit("w13_scale w2_scale", power_of_two)),
    "w2 scales zero": ("B2", MX, edit("w2_scale", np.zeros_like)),
    "w13 scales zero": ("B2", {}, edit("w13_scale", np.zeros_like)),
    "scales inverted": ("B3", FP8, edit("w2_scale", np.reciprocal)),
    "exponent bias": ("B3", MX, edit("w13_scale w2_scale", lambda s: s - 1)),
    "next block's scale": ("B4", {}, edit("w13_scale", lambda s: np.roll(s, -1, -1))),
    "no TRT-LLM swizzle": ("L3", {}, unswizzled("trtllm")),
    "no TRT-LLM swizzle of MX": ("L3", MX, unswizzled("trtllm")),
    "no CUTLASS swizzle": ("L3", {}, unswizzled("cutlass")),
    "64 read as 16": ("L2", MX, regrouped(64, 16)),
    "1 read as 32": ("L2", MX, regrouped(1, 32)),
    "shared missing": ("E1", FP8 | SHARED, times_shared(0)),
    "shared times the factor": ("E1", FP8 | SHARED, times_shared(2.5)),
    "shared on three ranks": ("D2", FP8 | SHARED, times_shared(3)),
    "shared gated": ("E2", FP8 | SHARED, times_shared(np.linspace(0.1, 0.9, 12)[:, None])),
    "groups ignored": ("R9", GROUPS, keys(n_group=None, topk_group=None)),
    "sigmoid for softmax": ("R11", {}, keys(routing_method="sigmoid_renorm")),
    "bias ten times": ("R8", DEEPSEEK, edit("routing_bias", lambda b: 10 * b)),
    "logits moved": ("R8", {}, edit("logits", lambda v: np.roll(v, 1, -1))),
    "stale rows": ("P3", {}, stale_rows),
    "garbage": ("P4", MX, garbage),
}

OTHERS = {
    "signs of x": ({}, edit("x", every_second)),
    "x reversed": (MX, edit("x", lambda x: x[:, ::-1].copy())),
    "x of the token before": ({}, edit("x", lambda x: np.roll(x, 1, 0))),
    "x doubled": (FP8, edit("x", lambda x: x + x)),
    "rows of w2 reversed": ({}, edit("w2 w2_scale", lambda w: w[:, ::-1].copy())),
    "columns of w2 moved": ({}, edit("w2", lambda w: np.roll(w, 3, -1))),
    "columns of w13 moved": (FP8, edit("w13", lambda w: np.roll(w, 5, -1))),
    "w2 of the next expert": (MX, edit("w2 w2_scale", lambda w: np.roll(w, 1, 0))),
    "w13 of the next expert": ({}, edit("w13 w13_scale", lambda w: np.roll(w, 1, 0))),
    "scales of the next expert": ({}, edit("w13_scale", lambda s: np.roll(s, 1, 0))),
    "channels lost": ({}, edit("w2", zero_channels)),
    "a tenth": (FP8, lambda case: y_of(case) / 10),
    "a thousand times": ({}, lambda case: y_of(case) * 1000),
    "gate times 1.3": ({}, edit("w13_global_scale", lambda s: s * np.float32([1.3, 1]))),
    "equal weights": ({}, lambda case: with_routes(case, lambda i, w: (i, w * 0 + 0.5))),
    "clamped": (FP8, lambda case: np.clip(y_of(case), -0.3, 0.3)),
}


def judged(name, draw, layer, kernel):
    seed = zlib.crc32(name.encode()) + draw
    presets = moebit.choices("preset")
    case = moebit.Case.generate("moe", shape="256,128,8,2", tokens=12, seed=seed, **layer)
    case = case.replace(numerics=presets[seed % len(presets)])
    judgement = case.with_results({"y": kernel(case).astype(ml_dtypes.bfloat16)}).judge()
    assert judgement.verdict == "wrong", f"{case.metadata['numerics']}: {judgement}"
    return judgement, f"{case.metadata['numerics']}: {judgement}"


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_first(name, draw):
    cause, layer, kernel = FAULTS[name]
    judgement, text = judged(name, draw, layer, kernel)
    assert [found.id for found in judgement.causes[:1]] == [cause], text


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("name", OTHERS)
def test_another_fault_gets_no_cause(name, draw):
    judgement, text = judged(name, draw, *OTHERS[name])
    assert not judgement.causes, text


@pytest.mark.parametrize("apart", [False, True])
def test_a_gated_shared_expert_has_its_causes(apart):
    case = moebit.Case.generate("moe", format="bf16", num_shared_experts=int(not apart))
    if apart:
        own = moebit.Case.generate("moe", format="bf16", shape="256,64,1,1", seed=2)
        formats = {"shared_format": "bf16", "shared_act_format": "bf16"}
        case = case.replace(shared_w13=own["w13"], shared_w2=own["w2"], **formats)
    gate = np.linspace(0.1, 0.9, 16, dtype="f")[:, None]
    for used, cause, words in [(2 * gate, "D2", "on 2 ranks"), (None, "E2", "gate is left out")]:
        results = case.replace(shared_weights=used).run().results
        judgement = case.replace(shared_weights=gate).with_results(results).judge()
        assert judgement.causes[0].id == cause and words in str(judgement), str(judgement)


@pytest.mark.parametrize("change, words", [(np.ones_like, "left out"), (np.reciprocal, "inverted")])
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_a_scale_that_saturates_h_is_not_taken_for_another(activation, change, words):
    case = moebit.Case.generate("moe", activation=activation)
    results = case.replace(w13_global_scale=change(case["w13_global_scale"])).run().results
    (cause,) = case.with_results(results).judge().causes
    assert cause.id == "S4" and words in cause.description
    assert (", or " in cause.description) == (activation == "relu2")  # whose results are the same


@pytest.mark.parametrize("layer", [{}, FP8])
def test_an_error_in_all_channels_is_not_put_into_some(layer):
    for seed in range(3):
        case = moebit.Case.generate("moe", seed=seed, **layer)
        y = y_of(case, x=case["x"] + np.roll(case["x"], 1, 0) / 8).astype(ml_dtypes.bfloat16)
        judgement = case.with_results({"y": y}).judge()
        assert judgement.verdict == "wrong" and "channel" not in judgement.detail, str(judgement)
