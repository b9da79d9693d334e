"""The judge's verdicts on correct and on faulty results, and the names that it gives."""

import collections
import pathlib

import pytest

import moebit
from moebit.testing import suite

REPORTED = pathlib.Path(__file__).parents[2] / "tests/judge/reported"
PASSES = ("identical", "consistent")
WIDE = "2048,768,8,8"


def judged(case, computed_by, stages=False):
    """`case` with the results of another."""
    return case.with_results(computed_by.run(stages=stages).results).judge()


@pytest.mark.parametrize("tokens", [1, 16])
def test_correct_styles_pass_and_uncatalogued_faults_do_not(torch, tokens):
    import measure_judge

    counts = {False: collections.Counter(), True: collections.Counter()}
    for seed, form in enumerate(("nvfp4", "mxfp4", "fp8_block", "bf16"), 2000):
        for name, size, judgement in measure_judge.runs(
            "tiny",
            tokens,
            form,
            seed,
            measure_judge.FAULTS,
            every=2 if tokens == 1 else 3,
            causes=False,
        ):
            counts[size > 0][judgement.verdict] += 1
            assert size > 0 or judgement.verdict in PASSES, f"{form}, {name}: {judgement}"
    faulty = counts[True]
    assert faulty.total() >= 30
    assert faulty["wrong"] >= (0.98 if tokens == 16 else 0.9) * faulty.total()


@pytest.mark.parametrize("form", ["fp8_block", "fp8_token"])
def test_outliers_do_not_make_a_bf16_reference_wrong(torch, form):
    from torch_layer import STYLES, Layer

    for seed in range(6):
        case = moebit.Case.generate(
            "moe", format=form, data="outliers", shape="384,256,4,3", tokens=5, seed=seed
        )
        judgement = case.with_results({"y": Layer(case.to_torch())(STYLES["bfloat16"])}).judge()
        assert judgement.verdict != "wrong", f"seed {seed}: {judgement}"


@pytest.mark.parametrize(
    ("form", "shape", "tokens", "seed", "style"),
    [
        ("fp8_token", "384,128,8,2", 9, 146, "bfloat16 operands"),  # two outliers cancel in a sum
        ("fp8_block", "640,256,4,1", 9, 335, "softmax of all"),  # a scale moves, and no code
        ("fp8_block", "128,128,4,2", 3, 364, "bfloat16"),  # as many doubts as columns
    ],
)
def test_rare_outliers_leave_a_reference_consistent(torch, form, shape, tokens, seed, style):
    from torch_layer import STYLES, Layer

    inputs = {"shape": shape, "tokens": tokens, "seed": seed}
    case = moebit.Case.generate("moe", format=form, data="outliers", **inputs)
    y = Layer(case.to_torch())(STYLES[style])
    assert case.with_results({"y": y}).judge().verdict == "consistent"


@pytest.mark.parametrize("form", ["fp8_block", "fp8_token"])
def test_the_element_that_sets_a_scale_cannot_flip(torch, form):
    from torch_layer import STYLES, Layer

    def shrink_largest(h):
        return torch.where(h.abs() == h.abs().amax(-1, keepdim=True), h * (416 / 448), h)

    case = moebit.Case.generate("moe", format=form, tokens=4)
    y = Layer(case)(STYLES["float32"], ("h", shrink_largest))
    assert "4 of 4 tokens are wrong" in str(case.with_results({"y": y}).judge())


def test_a_row_may_lean_as_far_as_bf16_routing_weights_take_it(torch):
    from torch_layer import STYLES, Layer

    case = moebit.Case.generate("moe", format="nvfp4", data="spread", seed=41, tokens=8)
    y = Layer(case)(STYLES["softmax of all"]).float()
    verdicts = [case.with_results({"y": y * gain}).judge().verdict for gain in (1, 1.02)]
    assert verdicts == ["consistent", "wrong"]


@pytest.mark.parametrize(
    ("form", "verdict"), [("bf16", "wrong"), ("nvfp4", "wrong"), ("fp8_block", "identical")]
)
def test_only_block_fp8_may_quantize_its_sums_unasked(form, verdict):
    case = moebit.Case.generate("moe", format=form)
    lossy = case.replace(gemm1_out="fp8_block").run()
    assert lossy.judge().verdict == "identical"
    assert case.with_results(lossy.results).judge().verdict == verdict


def test_a_lone_token_gets_no_cause_that_anything_would_fit():
    case = moebit.Case.generate("moe", format="bf16", tokens=1, routing_method="sigmoid")
    case = case.replace(logits=-abs(case["logits"]) / 8)
    w2 = case["w2"].copy()
    w2[..., :8] *= -1
    y = case.run().results["y"].astype("f")
    for result in (case.replace(w2=w2).run().results["y"], y * 1.12):
        judgement = case.with_results({"y": result}).judge()
        assert judgement.verdict == "wrong"
        assert not {"R4", "R5"} & {cause.id for cause in judgement.causes}, judgement


def test_one_token_of_a_bf16_reference_gets_no_cause_by_chance(torch):
    from torch_layer import STYLES, Layer

    for seed in range(25):
        case = moebit.Case.generate("moe", tokens=1, data="realistic", seed=seed)
        judgement = case.with_results({"y": Layer(case)(STYLES["bfloat16"])}).judge()
        assert judgement.verdict in PASSES, f"seed {seed}: {judgement}"


def test_a_tie_in_x_too_small_to_fit_is_tried_both_ways(torch):
    from torch_layer import STYLES, Layer

    case = moebit.Case.generate("moe", tokens=12, data="realistic", seed=50)
    assert case.with_results({"y": Layer(case)(STYLES["bfloat16"])}).judge().verdict == "consistent"


def test_at_real_widths_flips_are_explained_and_a_channel_is_found(torch):
    from torch_layer import FAULTS, STYLES, Layer

    case = moebit.Case.generate("moe", shape=WIDE, tokens=2, data="realistic", seed=3)
    layer, style = Layer(case), STYLES["bfloat16"]
    right = case.with_results({"y": layer(style)}).judge()
    assert right.verdict == "consistent" and right.findings[0].median > 0.02
    assert "flipped codes leave 0.00" in right.detail and "a fault of up to 2" in right.detail
    for fault, words in {
        "last channel dropped": "channel 767 of",
        "last two weights exchanged": "",
        "one slot 5% too large": "expert",
    }.items():
        judgement = case.with_results({"y": layer(style, FAULTS[fault])}).judge(causes=False)
        assert judgement.verdict == "wrong" and words in judgement.detail, f"{fault}: {judgement}"


@pytest.mark.parametrize(
    ("op", "form", "key", "value"),
    [
        (op, *rest)
        for op in ("moe", "quantize")
        for rest in (("fp8_block", "scale_type", "ue8m0"), ("nvfp4", "recipe", "flashinfer_4over6"))
    ],
)
def test_a_key_that_defines_the_format_is_held_both_ways(op, form, key, value):
    plain = moebit.Case.generate(op, format=form, data="realistic")
    other = plain.replace(**{key: value})
    assert judged(other, plain).verdict == judged(plain, other).verdict == "wrong"
    kernel = other.replace(numerics="hopper")
    assert judged(other, kernel).verdict == "identical"


def test_a_numerics_key_that_the_case_sets_is_held_and_its_preset_is_not():
    case = moebit.Case.generate("moe", shape="128,64,64,8", routing_method="deepseek_v3")
    case = case.replace(routing_bias=case["routing_bias"].astype("f") + 12)
    kernel = case.replace(bias_type="bf16")
    assert judged(case, kernel).verdict == "identical"
    assert judged(case.replace(numerics="cutlass"), kernel).verdict == "identical"
    assert judged(case.replace(bias_type="f32"), kernel).verdict == "wrong"


def test_another_function_is_wrong_even_below_a_rounding():
    case = moebit.Case.generate("moe", shape="64,64,8,2", format="bf16", activation="gelu_tanh")
    judgement = judged(case, case.replace(activation="gelu"))
    assert judgement.verdict == "wrong" and judgement.causes[0].id == "A4"
    assert judgement.findings[0].worst < 0.006


def test_a_slope_and_a_routers_temperature_are_wrong_on_the_suites_dense_case():
    case = next(case for name, _, case in suite("moe", format="nvfp4") if name == "dense-nvfp4")
    y = case.run().results["y"]
    for slope in (1.01, 1.015):
        scaled = (y.astype("f") * slope).astype(y.dtype)
        assert case.with_results({"y": scaled}).judge().verdict == "wrong"
    assert judged(case, case.replace(logits=case["logits"].astype("f") * 1.05)).verdict == "wrong"


def test_bf16_values_are_judged_as_such_in_any_type(torch):
    torch.manual_seed(0)
    a, b = torch.randn(2, 16, 256).bfloat16()
    dot = moebit.Case("dot", a=a, b=b, a_format="bf16", b_format="bf16")
    for d in (a @ b.T, (a @ b.T).float()):
        assert dot.with_results({"d": d}).judge().verdict == "consistent"
    logits = torch.randn(4096, 128).bfloat16() * 2
    weights, ids = logits.softmax(-1).topk(8)
    results = {"topk_ids": ids, "topk_weights": weights / weights.sum(-1, keepdim=True)}
    route = moebit.Case("route", logits=logits, top_k=8, routing_method="renormalize")
    assert route.with_results(results).judge().verdict == "consistent"


def test_decoding_is_held_to_each_value():
    judgement = moebit.Case.load(REPORTED / "e8m0-ends.safetensors").judge()
    assert judgement.verdict == "wrong" and "row 0, " in judgement.detail
    assert "row 1, " in judgement.detail and "not nan" in judgement.detail.replace("-nan", "nan")


def test_a_recorded_kernel_that_floors_its_scales_is_named():
    judgement = moebit.Case.load(REPORTED / "correct-vllm-scale-floor-1.safetensors").judge()
    assert judgement.verdict == "identical" and "vLLM's Triton MoE on Hopper" in judgement.detail


@pytest.mark.parametrize("stages", [False, True])
@pytest.mark.parametrize(
    ("preset", "keys", "title"),
    [
        ("deepgemm_hopper", {"format": "fp8_block"}, "DeepGEMM on Hopper (deepgemm_hopper)"),
        ("marlin", {"format": "nvfp4", "act_format": "bf16"}, "Marlin on Hopper (marlin)"),
        ("vllm_triton", {"format": "fp8_block"}, "Triton MoE on Hopper (vllm_triton)"),
    ],
)
def test_a_kernel_is_named_without_a_numerics_key(preset, keys, title, stages):
    case = moebit.Case.generate("moe", tokens=4, data="realistic", **keys)
    results = case.replace(numerics=preset).run(stages=stages).results
    judgement = case.with_results(results).judge()
    assert judgement.verdict == "identical" and title in judgement.detail, str(judgement)
    # Only the sums of GEMM1 tell which operand Triton scales first.
    assert ("SWAP_AB (vllm_triton" in judgement.detail) == (preset == "vllm_triton" and not stages)


def test_a_stage_with_equal_bits_says_identical():
    case = moebit.Case.generate("moe", data="realistic")
    results = dict(case.run(stages=True).results)
    results["y"] = results["y"][::-1].copy()
    verdicts = {at.result: at.verdict for at in case.with_results(results).judge().findings}
    assert verdicts.pop("y") == "wrong" and set(verdicts.values()) == {"identical"}


def test_the_partial_sums_of_stream_k_are_named_wherever_it_cuts(torch):
    from torch_layer import Layer, Style

    cuts = (128, 512, 384, 256)

    class StreamK(Layer):
        def gemm(self, operand, outer, name, expert, style):
            codes, scale, factor = self.matrix(name, expert)
            tiles = []
            for rows, cut in zip(torch.arange(len(codes)).chunk(len(cuts)), cuts, strict=True):
                parts = zip(operand.split(cut, 1), (codes * scale)[rows].split(cut, 1), strict=True)
                tiles.append(sum((a @ b.T * factor[rows].T).bfloat16() for a, b in parts))
            return torch.cat(tiles, 1).float()

    keys = {"format": "nvfp4", "act_format": "bf16", "shape": "512,256,5,4", "tokens": 4}
    case = moebit.Case.generate("moe", data="strict", **keys)
    y = StreamK(case)(Style(activation=torch.bfloat16))
    judgement = case.with_results({"y": y}).judge()
    assert judgement.verdict == "wrong" and "stream-K" in judgement.causes[0].description
    case = moebit.Case.generate("moe", data="realistic", **keys)
    assert case.with_results({"y": StreamK(case)(Style())}).judge().verdict == "consistent"


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ("512,256,3,2", {"format": "nvfp4"}),
        ("512,256,3,2", {"format": "nvfp4", "act_format": "bf16"}),
        ("512,256,3,2", {"format": "mxfp4", "act_format": "bf16", "activation": "swiglu_oai"}),
        ("512,256,3,2", {"format": "mxfp8"}),
        ("512,256,3,2", {"format": "fp8_token"}),
        ("201,70,3,2", {"format": "bf16"}),
    ],
)
def test_strict_inputs_hold_for_slices_in_bf16_that_the_case_states(shape, keys):
    slices = {"stream_k1": 64, "stream_k2": 64, "stream_k_sum": "bf16"}
    case = moebit.Case.generate("moe", shape=shape, data="strict", **keys, **slices)
    y = case.replace(**dict.fromkeys(slices)).run().results["y"]
    for length in (64, 128):
        sliced = case.replace(stream_k1=length).run().results["y"]
        assert sliced.tobytes() == y.tobytes()


def test_inputs_that_expose_slices_in_bf16_do_not_accuse_a_kernel_that_states_them():
    case = moebit.Case.generate("moe", shape="1024,128,3,2", data="strict", act_format="bf16")
    y = case.replace(stream_k1=128, stream_k_sum="bf16").run().results["y"]
    stated = case.replace(stream_k1=256, stream_k_sum="bf16")
    assert "on strict inputs" not in stated.with_results({"y": y}).judge().detail


def test_a_factor_is_not_taken_for_flips_and_the_stated_bound_is_true(torch):
    import measure_judge

    factors = {f"y times {f}": ("y", lambda y, f=f: y * f) for f in (0.975, 0.985, 1.01, 1.025)}
    factors |= {f"up times {f}": ("up", lambda u, f=f: u * f) for f in (0.985, 1.025)}
    missed = 0
    for seed, form in ((108, "fp8_block"), (109, "fp8_token"), (110, "fp8_tensor")):
        runs = measure_judge.runs("tiny", 1, form, seed, factors, least=0, causes=False)
        for name, size, judgement in runs:
            if size and judgement.verdict in PASSES:
                missed += size > 0.02
                assert size <= measure_judge.hidden_size(judgement), f"{name}: {judgement}"
    assert missed <= 4  # of 9


def test_a_large_layer_names_the_faults_that_it_tries_on_one_route_first(torch):
    from torch_layer import STYLES, Layer

    case = moebit.Case.generate("moe", shape="1024,256,8,8", tokens=3, data="realistic", seed=7)
    tensors = case.to_torch().tensors
    faults = {
        "S1": {"w13_global_scale": tensors["w13_global_scale"][:, :1].repeat(1, 2)},
        "S4": {"w2_global_scale": tensors["w2_global_scale"] ** 2},
        "B4": {"w2_scale": tensors["w2_scale"].view(torch.uint8).roll(1, -1)},
    }
    for cause, changes in faults.items():
        y = Layer(case.replace(**changes))(STYLES["bfloat16"])
        assert case.with_results({"y": y}).judge().causes[0].id == cause
    assert judged(case, case.replace(gemm1_out="bf16", combine="rounded")).verdict == "identical"
