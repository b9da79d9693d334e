"""assert_matches, check_kernel and the pytest plugin, on right and on faulty kernels."""

import os
import signal
import threading

import numpy as np
import pytest
from support import SMALL, assert_same_bits, batch_of, normal, solved

import moebit
from moebit.testing import Mismatch, assert_matches, check_kernel, check_layer

NVFP4 = {"format": "nvfp4", "activation": "silu", "scale_layout": "linear"}


def right(case, **changes):
    if "x_scale" in case:
        raise NotImplementedError("quantized tokens")
    return moebit.Layer.from_case(case, **changes)(case["x"], **batch_of(case))


def test_right_results_pass(place):
    case, _ = solved("moe", place)
    assert assert_matches(right(case), case, exact=True).verdict == "identical"
    stages = moebit.Layer.from_case(case).outputs(case["x"], **batch_of(case))
    assert assert_matches(stages, case).verdict == "identical"
    x = case["x"]
    for format in ("nvfp4", "fp8_token"):
        assert_matches(moebit.quantize(x, format), "quantize", x=x, format=format, exact=True)


def test_exact_refuses_other_numerics():
    case, _ = solved("moe")
    y = right(case, numerics="exact gemm1_out=bf16")
    assert "gemm1_out=bf16" in assert_matches(y, case).numerics
    with pytest.raises(Mismatch):
        assert_matches(y, case, exact=True)


def test_the_message_is_the_diagnosis():
    case = moebit.Case.generate("moe", shape=SMALL, data="realistic")
    y = right(case, activation="gelu")
    with pytest.raises(AssertionError, match=r"(?s)moe is wrong: out\.y.*cause A4 in") as raised:
        assert_matches(y, case)
    assert (raised.value.judgement.stage, raised.value.judgement.causes[0].id) == ("y", "A4")
    kept = y.copy()
    y[:] = 0
    assert_same_bits(raised.value.case.results["y"], kept)


@pytest.mark.parametrize("results", [{}, None, {"y": None}, {"output": normal(5, 128)}])
def test_nothing_to_compare_does_not_pass(results):
    with pytest.raises((TypeError, moebit.InvalidError)):
        assert_matches(results, solved("moe")[0])


def test_a_misnamed_result_does_not_pass():
    x = normal(4, 32)
    results = {"x": moebit.quantize(x).data, "scales": np.zeros((4, 2), np.uint8)}
    with pytest.raises(moebit.InvalidError, match="scales"):
        assert_matches(results, "quantize", x=x, format="nvfp4")


def test_a_right_kernel_passes(place):
    seen = set()
    report = check_kernel(
        lambda case: seen.add(str(case["x"].device)[:4]) or right(case),
        device=place,
        exact=True,
        rounds=2,
        plain=False,
        **NVFP4,
    )
    assert seen == {place or "cpu"}
    assert "strict-nvfp4" in report.passed and "strict-mxfp4" not in report.passed
    assert report.declined == {"dense-swizzled-tokens": "quantized tokens"}
    assert report.random_passed == 2


def test_cases_across_ranks_come_on_request():
    def split(case):
        if "num_shared_experts" not in case.metadata:
            raise NotImplementedError("the others only take time")
        return case.run().results

    assert "ranks-ep" in check_kernel(split, parallel="ep", **NVFP4).passed
    assert "ranks-ep" not in check_kernel(split, plain=False, **NVFP4).passed


def test_a_fault_is_shrunk_and_named():
    def swaps_gate_and_up(case):
        halves = {n: np.roll(case[n], case[n].shape[1] // 2, 1) for n in ("w13", "w13_scale")}
        return right(case.replace(**halves, w13_global_scale=case["w13_global_scale"][:, ::-1]))

    with pytest.raises(
        Mismatch, match=r"(?s)case strict-nvfp4.*cause L1.*shrunk in.*top_k=1"
    ) as raised:
        check_kernel(swaps_gate_and_up, **NVFP4)
    small = raised.value.case
    assert (len(small["x"]), len(small["w13"])) == (1, 1)
    assert small.judge(exact=True).verdict == "wrong"


def quantizer(case):
    return moebit.quantize(**case.inputs, format="mxfp4")


def test_an_exception_is_shrunk_and_chained():
    def fragile(case):
        if len(case["x"]) > 2:
            raise IndexError(f"{len(case['x'])} rows")
        return quantizer(case)

    with pytest.raises(Mismatch, match=r"raised IndexError at fragile.*: 3 rows") as raised:
        check_kernel(fragile, "quantize", format="mxfp4")
    assert isinstance(raised.value.__cause__, IndexError)
    assert len(raised.value.case["x"]) == 3


def test_the_random_search_finds_what_the_suite_lacks():
    def wrong_on_odd_batches(case):
        made = quantizer(case)
        return (made.data ^ np.uint8(0x44 * (len(made.data) % 2))), made.scale

    assert check_kernel(wrong_on_odd_batches, "quantize", format="mxfp4").passed
    with pytest.raises(Mismatch, match="random case"):
        check_kernel(wrong_on_odd_batches, "quantize", format="mxfp4", rounds=20)


def test_a_kernel_that_tries_nothing_fails():
    def declines(case):
        raise NotImplementedError("not today")

    with pytest.raises(AssertionError, match="declined them all: not today"):
        check_kernel(declines, "route")
    with pytest.raises(TypeError, match="not NoneType"):
        check_kernel(lambda case: None, "route")


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_ends_the_search():
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))

    def kernel(case):
        if timer.ident is None:
            timer.start()
        return quantizer(case)

    with pytest.raises(KeyboardInterrupt):
        check_kernel(kernel, "quantize", format="mxfp4", rounds=10**9)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_plugin_saves_failing_cases(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import moebit, moebit.testing, pytest

        @pytest.mark.parametrize("name", ["../a/b", "../a b", "right"])
        def test_kernel(name):
            case = moebit.Case.generate("dot", tokens=2).run()
            moebit.testing.assert_matches(case.results["d"] * (1 + (name != "right")), case)
    """)
    result = pytester.runpytest("-p", "pytest_moebit")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["moebit check */moebit-failures/test_kernel-*.safetensors"])
    folder = pytester.path / "moebit-failures"
    assert [moebit.Case.load(p).judge().verdict for p in folder.glob("*.safetensors")] == 2 * [
        "wrong"
    ]
    assert len(list(folder.glob("*.html"))) == 2
    assert "moebit check" not in str(
        pytester.runpytest("-p", "pytest_moebit", "--moebit-failures=").stdout
    )


def wide_layer(**router):
    """Sixteen tokens reach at most half of its experts."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shapes = {"w13": (64, 64, 128), "w2": (64, 128, 32), "gate_weight": (64, 128)}
    tensors = {name: (torch.randn(shape) / 12).bfloat16() for name, shape in shapes.items()}
    keys = {"format": "bf16", "act_format": "bf16", "activation": "silu", "num_experts": 64}
    return moebit.Case("moe", **tensors, **keys, top_k=2, **router)


@pytest.mark.parametrize("own_gate", [False, True])
@pytest.mark.parametrize("method", ["renormalize_naive", "deepseek_v3"])
def test_check_layer_finds_a_fault_in_any_one_expert(method, own_gate):
    bias = np.linspace(0, 0.1, 64, dtype=np.float32)
    groups = {"n_group": 4, "topk_group": 2, "routing_bias": bias} if "deep" in method else {}
    case = wide_layer(routing_method=method, **groups)

    def check(w2):
        layer = moebit.Layer.from_case(case.replace(w2=w2))
        check_layer(lambda x, logits=None: layer(x, logits=logits), case, own_gate=own_gate)

    check(case["w2"])
    for expert in range(0, 64, 7):
        w2 = case["w2"].clone()
        w2[expert] *= 1.25
        with pytest.raises(Mismatch):
            check(w2)


def checked_against(case, engine, **options):
    layer = moebit.Layer.from_case(engine, numerics="hopper")
    return check_layer(lambda x, logits=None: layer(x, logits=logits), case, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"own_gate": True}, {"tokens": 2}])
@pytest.mark.parametrize(("size", "limit"), [(1, 7.0), (1 / 32, 10.0), (1 / 32, 100.0)])
def test_check_layer_finds_a_dropped_or_spurious_clamp(size, limit, options):
    plain = wide_layer(routing_method="sigmoid_renorm")
    plain = plain.replace(w13=plain["w13"] * size)
    clamped = plain.replace(swiglu_limit=limit)
    for case, engine in ((clamped, plain), (plain, plain.replace(swiglu_limit=10.0))):
        checked_against(case, case, **options)
        with pytest.raises(Mismatch):
            checked_against(case, engine, **options)


def test_check_layer_names_a_limit_that_static_scales_keep_out_of_reach():
    case = wide_layer(routing_method="renormalize", swiglu_limit=10.0)
    case = case.replace(act_format="fp8_tensor", w13_input_scale=0.5 / 448, w2_input_scale=1 / 448)
    with pytest.warns(UserWarning, match="checks swiglu_limit"):
        checked_against(case, case, tokens=8)


def test_check_layer_takes_a_case_without_a_gate_or_a_count_of_experts():
    case = wide_layer(routing_method="renormalize").replace(num_experts=None)
    checked_against(case, case)
    gateless = case.replace(gate_weight=None)
    by_logits = gateless.replace(logits=np.zeros((3, 64), np.float32))
    checked_against(by_logits, gateless)
    with pytest.raises(Mismatch):
        checked_against(by_logits, gateless.replace(w2=case["w2"] * 1.25))
    for lacking, own_gate in ((by_logits, True), (gateless, False), (moebit.Case("route"), False)):
        with pytest.raises(moebit.InvalidError):
            checked_against(lacking, case, own_gate=own_gate)


def test_check_layer_names_the_experts_that_no_token_reaches():
    bias = np.where(np.arange(64) == 9, -2, 0).astype(np.float32)
    case = wide_layer(routing_method="minimax2", routing_bias=bias)
    layer = moebit.Layer.from_case(case)
    with pytest.warns(UserWarning, match=r"experts \[9\]"):
        check_layer(lambda x, logits: layer(x, logits=logits), case)
