"""Under default settings, every input counts, nothing passes unexamined and nothing is lost."""

import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, normal

import moebit
from moebit._library import paths
from moebit.testing import Mismatch, UndecidedWarning, assert_matches, check_kernel

OLD_FILES = Path(__file__).parents[2] / "tests" / "frozen" / "refused-1.0"


@pytest.fixture(scope="module")
def case():
    return moebit.Case.generate("moe", shape="128,128,8,2", tokens=16, data="realistic")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        done = subprocess.run([paths.command, *line.split()], capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def y_of(case, **changes):
    return moebit.Layer.from_case(case, **changes)(case["x"], logits=case["logits"])


@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": False},
        {"routed_scaling_factor": 2.5},
        {"routing_bias": np.arange(8, dtype="f")},
        {"scoring": "sigmoid"},
        {"n_group": 4},
        {"swiglu_alpha": 1.702},
        {"activation": "gelu", "swiglu_limit": 0.5},
        {"activation": "swiglu_oai"},
    ],
)
def test_an_option_that_is_not_read_is_refused(case, options):
    for attempt in (lambda: y_of(case, **options), case.replace(**options).run):
        with pytest.raises(moebit.InvalidError, match=f"{[*options][-1]} has no effect"):
            attempt()


@pytest.mark.parametrize(
    "override", ["scale_type=ue8m0", "tanh=approx", "bias2=after", "rsqrt=approx"]
)
def test_an_override_that_is_not_read_is_refused(case, override):
    key, value = override.split("=")
    for attempt in (
        lambda: y_of(case, numerics=override),
        lambda: moebit.quantize(case["x"], numerics=override),
        lambda: moebit.route(case["logits"], 2, numerics=override),
        case.replace(**{key: value}).run,
    ):
        with pytest.raises(moebit.InvalidError, match=f"{key} has no effect"):
            attempt()
    assert_same_bits(case.replace(**{key: value}).upgrade().run()["out.y"], y_of(case))


def test_a_routers_override_goes_with_the_router(case):
    layer = moebit.Layer.from_case(case, numerics="weights_type=bf16")
    routes = moebit.route(case["logits"], 2, numerics="weights_type=bf16")._asdict()
    assert_same_bits(layer(case["x"], **routes), layer(case["x"], logits=case["logits"]))
    with pytest.raises(moebit.InvalidError, match="needs a router"):
        moebit.moe(case["x"], layer.weights, numerics="weights_type=bf16", **routes)


def test_an_unknown_tensor_is_refused_unless_it_is_the_users(case):
    bias = np.ones((8, 256), "f")
    with pytest.raises(moebit.InvalidError, match="did you mean w13_bias"):
        moebit.Layer.from_case(case.replace(gemm1_bias=bias))
    assert_same_bits(y_of(case.replace(**{"user.bias": bias})), y_of(case))


@pytest.mark.parametrize("path", sorted(OLD_FILES.glob("*.safetensors")), ids=lambda p: p.stem)
def test_a_refused_file_of_1_0_opens_whole_and_upgrades_to_its_bits(command, path):
    old = moebit.Case.load(path)
    assert "warning" in command(f"info {path}")
    assert "moebit upgrade" in command(f"check {path}", 2)
    command(f"upgrade {path} -o new")
    assert command("check --exact new").startswith("identical")
    new = moebit.Case.load("new")
    assert new.metadata == old.upgrade().metadata
    assert {name.removeprefix("user.") for name in new.tensors} == old.tensors.keys()
    assert all(
        v in (new.metadata.get(k), new.metadata.get(f"user.{k}")) for k, v in old.metadata.items()
    )


def test_experts_that_exist_nowhere_are_refused(case):
    layer, (ids, weights) = moebit.Layer.from_case(case), moebit.route(case["logits"], 2)
    with pytest.raises(moebit.InvalidError, match="there are 8 experts"):
        layer(case["x"], topk_ids=ids + 8, topk_weights=weights)
    too_far = np.arange(1, 9, dtype=np.int32)
    for attempt in (lambda: y_of(case, expert_map=too_far), case.replace(expert_map=too_far).run):
        with pytest.raises(moebit.InvalidError, match="sends the id 7 to the index 8"):
            attempt()
    with pytest.raises(moebit.InvalidError, match="the router has 16"):
        moebit.moe(case["x"], layer.weights, logits=np.tile(case["logits"], 2), top_k=2)


def test_a_case_is_refused_for_its_ids_on_a_gpu_too(gpu, case):
    ids, weights = moebit.route(case["logits"], 2)
    given = case.replace(logits=None, topk_ids=ids + 8, topk_weights=weights)
    with pytest.raises(moebit.InvalidError, match="there are 8 experts"):
        given.run(context=moebit.Context("cuda"))


def test_a_shape_must_fit_by_more_than_its_count(case):
    with pytest.raises(moebit.InvalidError, match=r"shape \[8, 2\]"):
        case.replace(w13_global_scale=np.ones((2, 8), "f")).run()
    x, logits = case["x"].reshape(2, 8, -1), case["logits"].reshape(8, 2, -1)
    with pytest.raises(moebit.InvalidError, match="one order"):
        moebit.Layer.from_case(case)(x, logits=logits)
    codes, scales, *_ = moebit.quantize(x)
    with pytest.raises(moebit.InvalidError, match="one order"):
        moebit.dequantize(codes, scales.reshape(8, 2, -1))
    with pytest.raises(moebit.InvalidError, match="one order"):
        moebit.quantize(x, data=codes.reshape(8, 2, -1))


def test_a_factor_must_be_finite(case):
    for given in ({}, {"routing_method": "deepseek_v3"}):
        name = "routed_scaling_factor" if given else "routed_scale"
        with pytest.raises(moebit.InvalidError, match=f"{name} .nan. must be finite"):
            y_of(case, **given, **{name: float("nan")})


def test_a_preset_keeps_the_format(command):
    case = moebit.Case.generate("moe", format="fp8_block", scale_type="ue8m0", tokens=2)
    expected = case.replace(numerics="hopper").run().results["y"]
    assert_same_bits(y_of(case, numerics="hopper"), expected)
    layer = moebit.Layer.from_case(case)
    assert_same_bits(layer(case["x"], logits=case["logits"], numerics="hopper"), expected)
    case.save("case")
    command("run case --numerics hopper -o out")
    assert_same_bits(moebit.Case.load("out").results["y"], expected)


@pytest.mark.parametrize("size", [1e-6, 0.002, 1, 1e5])
def test_nvfp4_keeps_weights_of_any_size(size):
    w = normal(64, 64, dtype="f") * np.float32(size)
    made = moebit.quantize(w)
    back = moebit.dequantize(made.data, made.scale, global_scale=made.global_scale)
    assert np.linalg.norm(back - w) < 0.11 * np.linalg.norm(w)
    assert (made.global_scale == 1) == (size == 1)


def test_an_encode_multiplier_is_no_scale_of_weights(case):
    with pytest.raises(moebit.InvalidError, match="encode multiplier"):
        y_of(case, w2_global_scale=2688 / 0.01)


def test_results_are_added_in_one_step(command, case):
    case.save("case")
    y = y_of(case)
    moebit.add_results("case", y * 0, "zeros")
    command("check zeros", 1)
    moebit.add_results("case", y)
    command("check --exact case")
    moebit.Case._of({}, {"y": y}).save("results")
    command("add zeros results")
    command("check --exact zeros")
    with pytest.raises(moebit.InvalidError, match="no result named"):
        moebit.add_results("case", {"output": y})


def test_what_was_not_judged_does_not_pass(command, case):
    solved = case.run(stages=True)
    Path("cases").mkdir()
    solved.save("cases/good.safetensors")
    moebit.Case._of({}, solved.tensors).save("cases/bare.safetensors")
    command("check cases --html page", 2)
    assert "not judged</b> cases/bare" in Path("page").read_text()
    ids_alone = case.with_results({"topk_ids": solved.results["topk_ids"]})
    with pytest.raises(moebit.InvalidError, match=r"out\.y is missing"):
        ids_alone.judge()
    assert ids_alone.replace(partial=True).judge().verdict == "identical"
    with pytest.raises(moebit.InvalidError, match="nothing to judge"):
        moebit.Case.generate("moe", tokens=0).run().judge()


def test_a_rule_does_not_hide_a_token(case):
    y = y_of(case)
    y[np.linalg.norm(y.astype("f"), axis=1).argmin()] = 0
    assert case.replace(compare="rel_l2:0.4").with_results({"y": y}).judge().verdict == "wrong"


def test_a_loose_rule_does_not_replace_the_judge(case):
    y = y_of(case.replace(activation="gelu"))
    judgement = case.replace(compare="rel_l2:0.5").with_results({"y": y}).judge()
    assert judgement.verdict == "wrong" and judgement.causes[0].id == "A4"
    y = y_of(case.replace(gemm1_out="bf16"))
    assert case.replace(compare="rel_l2:0.5").with_results({"y": y}).judge().verdict == "consistent"


@pytest.mark.parametrize("name", ["swiglu_alpha", "swiglu_beta", "swiglu_limit"])
def test_a_tensor_does_not_override_a_key(name):
    case = moebit.Case.generate("moe", activation="swiglu_oai", swiglu_limit=7)
    both = case.replace(**{name: np.full(len(case["w13"]), 0.5, "f")})
    with pytest.raises(moebit.InvalidError, match=f"{name} has no effect as a key"):
        both.run()
    assert not np.array_equal(y_of(both.upgrade()), y_of(case))


@pytest.mark.parametrize(
    ("method", "stated"),
    [
        ("default", {"renormalize": True}),
        ("sigmoid", {"renormalize": True}),
        ("llama4", {"scoring": "softmax"}),
        ("logit_bias_sigmoid", {"renormalize": True}),
        ("logit_bias_sigmoid_renorm", {"scoring": "softmax"}),
    ],
)
def test_a_stated_default_may_not_contradict_the_method(method, stated):
    logits = np.eye(4, dtype="f")
    with pytest.raises(moebit.InvalidError, match="no effect under routing_method"):
        moebit.route(logits, 2, routing_method=method, **stated)
    moebit.route(logits, 2, routing_method="renormalize_naive", **stated)


def test_a_layer_passes_over_the_users_names(case):
    noted = case.replace(**{"user.step": 3, "user.mask": np.ones(2, "f")})
    assert np.array_equal(y_of(noted), y_of(case))


def test_a_case_does_not_lose_small_weights():
    w = (np.random.default_rng(0).standard_normal((32, 64)) * 0.002).astype("f")
    case = moebit.Case("quantize", x=w, format="nvfp4")
    with pytest.raises(moebit.InvalidError, match=r"too small .* give global_scale"):
        case.run()
    assert case.replace(recipe="modelopt").run()["out.x_scale"].view("u1").all()
    old = moebit.quantize(w, "nvfp4", global_scale=1.0)
    assert np.array_equal(case.upgrade().run()["out.x"], old.data)
    assert case.with_results({"x": old.data, "x_scale": old.scale}).judge().verdict == "identical"


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_global_scale_must_be_positive(case, scale):
    given = {"x": case["x"], "format": "nvfp4", "global_scale": np.float32([scale])}
    for attempt in (
        lambda: moebit.quantize(case["x"], global_decode_scale=scale),
        lambda: moebit.quantize(**given),
        lambda: moebit.norm(**given),
        moebit.Case("quantize", **given).run,
    ):
        with pytest.raises(moebit.InvalidError, match="must be positive"):
            attempt()


def test_small_weights_do_not_give_a_layer_of_zeros():
    w13, w2 = (moebit.quantize(normal(2, n, 128, dtype="f") * 0.002) for n in (256, 128))
    tensors = {"w13": w13.data, "w13_scale": w13.scale, "w13_global_scale": w13.global_decode_scale}
    tensors |= {"w2": w2.data, "w2_scale": w2.scale, "w2_global_scale": w2.global_decode_scale}
    call = {"x": normal(4, 128), "logits": normal(4, 2), "top_k": 1}
    keys = {"format": "nvfp4", "act_format": "nvfp4", "activation": "silu"}
    case = moebit.Case("moe", **tensors, **call, **keys, routing_method="renormalize")
    for attempt in (lambda: moebit.Weights(**tensors), case.run):
        with pytest.raises(moebit.InvalidError, match="default w2_input_scale of 1"):
            attempt()
    flushed = case.upgrade().run()["out.y"]
    assert case.with_results({"y": flushed}).judge().verdict == "identical"
    y = moebit.moe(weights=moebit.Weights(**tensors, per_token_scale=True), **call).astype("f")
    assert np.linalg.norm(flushed.astype("f") - y) > 0.5 * np.linalg.norm(y)


def test_a_format_alone_stands_for_the_plain_layer():
    def kernel(case):
        experts = {name: case[name] for name in case.inputs if name.startswith("w")}
        routing = {k: v for k, v in case.inputs.items() if k not in experts}
        layer = moebit.Layer.from_case(case, num_shared_experts=None)
        layer.weights = moebit.Weights(**experts)  # NVFP4 x NVFP4 and SiLU, whatever the keys say
        return layer(**routing)

    report = check_kernel(kernel, "moe", format="nvfp4", rounds=4)
    assert {"strict-nvfp4", "dense-nvfp4", "strict-router"} <= set(report.passed)
    assert {"strict-situ", "dense-nvfp4-bf16", "strict-factor"} <= set(report.left_out)
    with pytest.raises(Mismatch):
        check_kernel(kernel, "moe", format="nvfp4", plain=False, max_kinds=1, max_trials=1)


@pytest.mark.parametrize(
    ("op", "key", "keys"),
    [
        ("quantize", "recipe", {"format": "nvfp4", "recipe": "flashinfer_4over6"}),
        ("quantize", "scale_type", {"format": "fp8_block", "scale_type": "ue8m0"}),
        ("moe", "swiglu_limit", {"format": "mxfp8", "swiglu_limit": 0.5}),
    ],
)
def test_a_kernel_is_held_to_the_keys_that_it_is_checked_with(op, key, keys):
    assert check_kernel(lambda case: case.run().results, op, **keys).passed
    with pytest.raises(Mismatch):
        ignoring = lambda case: case.replace(**{key: None}).run().results  # noqa: E731
        check_kernel(ignoring, op, max_trials=1, max_kinds=1, **keys)


def test_a_key_that_no_case_of_the_suite_reads_is_refused(command):
    with pytest.raises(moebit.InvalidError, match="routed_scaling_factor has no effect"):
        check_kernel(
            lambda case: case.run().results, "route", routing_method="topk", routed_scaling_factor=2
        )
    assert "no effect" in command("gen quantize --suite a --format mxfp8 --set scale_max=256", 2)
    assert "no effect" in command("gen route -o case --format mxfp8", 2)
    command("gen quantize --suite b --format fp8_block --set scale_type=ue8m0")
    assert {moebit.Case.load(p).metadata["scale_type"] for p in Path("b").iterdir()} == {"ue8m0"}


def test_a_quantizer_gets_every_type_of_input():
    def narrowing(case):
        return moebit.quantize(case["x"].astype(normal(1).dtype), "mxfp8")[:2]

    with pytest.raises(Mismatch, match=r"quantize-mxfp8-f(16|32)"):
        check_kernel(narrowing, "quantize", format="mxfp8", max_trials=1)


def test_a_kernels_override_holds_for_the_cases_that_read_it(command):
    def kernel(case):
        return case.run().results

    assert len(check_kernel(kernel, "route", numerics="router_sigmoid=tanh").passed) > 10
    with pytest.raises(moebit.InvalidError, match="scale_type has no effect"):
        check_kernel(kernel, "quantize", format="mxfp8", numerics="scale_type=ue8m0")
    for name in ("sigmoid", "topk"):
        moebit.Case.generate("route", routing_method=name).run().save(name)
    command("check sigmoid topk --set router_sigmoid=tanh")
    assert "no effect" in command("check sigmoid topk --set router_exp=approx", 2)
    assert "no effect" in command("check topk --set router_sigmoid=tanh", 2)


def test_a_kernel_takes_its_part_of_the_suite(command):
    command("gen quantize --suite cases --format mxfp8")
    first, *others = sorted(Path("cases").iterdir())
    assert [moebit.Case.load(path).metadata["format"] for path in others] == ["mxfp8"] * 2
    command(f"run {first} -o {first}")
    command("check cases", 2)
    for path in others:
        command(f"add {path} --decline only-bf16")
    assert "2 declined" in command("check cases --html page")
    assert "declines it: only-bf16" in Path("page").read_text()
    assert "nothing was judged" in command(f"check {others[0]}", 2)
    command(f"add {first} --decline late", 2)
    moebit.add_results(others[0], moebit.Case.load(others[0]).run().results)
    assert "2 identical" in command("check cases")
    assert "declined" not in moebit.Case.load(others[0]).metadata
    command("gen moe --suite none --format e5m2", 2)


def test_run_keeps_a_kernels_results(command, case):
    case.with_results({"y": y_of(case, numerics="cutlass")}).save("case")
    before = Path("case").read_bytes()
    assert "would be lost" in command("run case -o case", 2)
    assert Path("case").read_bytes() == before
    command("run case -o case --replace")
    command("run case -o case --numerics hopper --stages")  # its own results are no loss
    command("run case -o case --numerics exact")


def test_undecided_is_no_pass(case, monkeypatch):
    judgement = case.run().judge()
    judgement.verdict = "undecided"
    monkeypatch.setattr(moebit.Case, "judge", lambda *_, **__: judgement)
    with pytest.raises(Mismatch, match="undecided"):
        assert_matches(y_of(case), case)
    with pytest.warns(UndecidedWarning):
        assert_matches(y_of(case), case, allow_undecided=True)


def test_a_missing_operator_is_a_crash_and_no_decline(torch):
    def kernel(case):
        scale = torch.ones(2).to(torch.float8_e4m3fn)
        return scale + scale

    with pytest.raises(Mismatch, match="raised NotImplementedError"):
        check_kernel(kernel, "quantize", max_trials=1)


def test_a_watch_that_saw_nothing_fails(torch):
    program = (
        "import moebit.flashinfer, moebit.testing\n"
        "moebit.flashinfer.install()\n"
        "with moebit.testing.watch_flashinfer(): pass"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "no call of FlashInfer was watched" in done.stderr


def test_no_output_replaces_its_input(command, case):
    case.save("case")
    before = Path("case").read_bytes()
    Path("link").symlink_to("case")
    for line in (
        "run case --results-only -o link",
        "shrink case -o case",
        "check case --html case",
    ):
        command(line, 2)
    assert Path("case").read_bytes() == before


def test_a_command_takes_only_the_flags_that_it_reads(command):
    for line in ("lint . --backend ref", "selftest --numerics hopper", "info --set top_k=2"):
        assert "has no option" in command(line, 2)


def test_a_loaded_case_outlives_its_file(tmp_path, case):
    case.save(tmp_path / "case")
    loaded = moebit.Case.load(tmp_path / "case")
    (tmp_path / "case").write_bytes(bytes((tmp_path / "case").stat().st_size))
    assert_same_bits(loaded["x"], case["x"])


def test_text_from_a_file_does_not_steer_the_terminal(command, case):
    hostile = case.replace(**{"\x1b[2J\u202e": np.ones(1, "f")})
    hostile.save("case")
    with pytest.raises(moebit.InvalidError) as refusal:
        hostile.run()
    assert not {"\x1b", "\u202e"} & set(f"{refusal.value}{hostile!r}{command('info case')}")


def test_the_combine_type_is_a_key_of_a_case(case):
    assert case.replace(combine_dtype="nvfp4").run().metadata["combine_dtype"] == "nvfp4"


def test_a_child_computes_after_a_fork():
    x, options = normal(256, 1024), {"context": moebit.Context(threads=2)}
    moebit.quantize(x, **options)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=moebit.quantize, args=(x,), kwargs=options)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("backend", ["cpu", "ref"])
def test_ctrl_c_ends_a_long_call(backend):
    rows, sent = normal(8192, 2048), []
    timer = threading.Timer(
        0.2, lambda: (sent.append(time.process_time()), signal.raise_signal(signal.SIGINT))
    )
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        moebit.dot(
            rows, rows[:4096], "bf16", "bf16", numerics="hopper", context=moebit.Context(backend)
        )
    signal.signal(signal.SIGINT, former)
    assert time.process_time() - sent[0] < os.cpu_count()


def test_the_module_is_its_state(torch, case):
    from moebit.nn import MoE

    case = case.to_torch()
    x, logits, w2 = case["x"], case["logits"], case["w2"].clone()
    first, second = (MoE.from_case(case, w2=w2, w2_global_scale=s) for s in (1.0, 2.0))
    w2.zero_()
    first.state_dict()["w2"].zero_()
    second.load_state_dict(first.state_dict())
    for other in (second, copy.deepcopy(first)):
        assert_same_bits(other(x, logits=logits), first(x, logits=logits))


def test_a_replay_with_replaced_weights_fails(torch, gpu, case):
    from moebit.nn import MoE

    block, graph = MoE.from_case(case).to(gpu), torch.cuda.CUDAGraph()
    x, logits = (moebit.to_torch(case[name], gpu) for name in ("x", "logits"))
    expected = block(x, logits=logits)
    with torch.cuda.graph(graph):
        y = block(x, logits=logits)
    graph.replay()
    assert_same_bits(y, expected)
    with pytest.warns(UserWarning, match="capture them again"):
        block.load_state_dict(block.state_dict())
    if hasattr(graph, "get_currently_capturing_graph"):
        with pytest.raises(RuntimeError, match="capture it again"):
            graph.replay()
    torch.cuda.CUDAGraph.replay(graph)
    assert y.isnan().all()
    graph.reset()
    block(x, logits=logits)
    with torch.cuda.graph(graph):
        y = block(x, logits=logits)
    graph.replay()
    assert_same_bits(y, expected)


def test_a_graph_that_pytorch_names_refuses_its_replay(torch, monkeypatch):
    from moebit._graphs import Captures

    class Graph:
        get_currently_capturing_graph = staticmethod(lambda: graph)
        replay = capture_begin = lambda self: "done"

    graph, captures = Graph(), Captures("cpu")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    captures.add(object(), torch.zeros(2))
    assert graph.replay() == "done"
    captures.end()
    with pytest.raises(RuntimeError, match="capture it again"):
        graph.replay()
    graph.capture_begin()
    assert graph.replay() == "done"


def test_one_tiny_block_leaves_the_global_scale_at_one():
    x = normal(8, 64).astype("f")
    x[0, :16] *= 1e-4
    assert moebit.quantize(x, "nvfp4").global_scale[0] == 1
    assert moebit.quantize(x * 1e-3, "nvfp4").global_scale[0] > 1
    assert moebit.quantize(x * 1e4, "nvfp4").global_scale[0] < 1


def test_a_judgement_is_true_only_if_it_passes(case):
    y = case.run().results["y"]
    assert case.with_results({"y": y}).judge()
    assert not case.with_results({"y": y + y}).judge()


def test_a_needless_result_is_refused_and_does_not_make_a_variant_wrong(case):
    y = case.replace(gemm1_out="bf16").run().results["y"]
    with pytest.raises(moebit.InvalidError, match=r"out\.residual does not follow"):
        case.with_results({"y": y, "residual": y}).judge()


def test_ids_that_name_nothing_are_refused():
    def ids(first):
        return np.int32([[first, 1], [2, 3]])

    weights, logits, rows = normal(2, 2), normal(2, 8), normal(4, 16)
    layer = moebit.Case.generate("moe", tokens=2, routing_method="grouped_topk")
    router = {"top_k": 2, "routing_method": "grouped_topk"}
    first = np.int32([0, 1])
    for name, beyond, call in [
        ("topk_ids", 65537, lambda v: moebit.pack_topk(ids(v), weights)),
        ("topk_ids", 32768, lambda v: moebit.permute(ids(v), 8)),
        ("row_map", 4, lambda v: moebit.permute_rows(rows, ids(v), 4)),
        ("row_map", 4, lambda v: moebit.unpermute_rows(rows, ids(v))),
        (
            "hash_table",
            8,
            lambda v: moebit.route(logits, hash_table=ids(v), token_ids=first, **router),
        ),
        ("hash_table", 8, lambda v: layer.replace(hash_table=ids(v), token_ids=first).run()),
        ("token_ids", 2, lambda v: layer.replace(hash_table=ids(0), token_ids=ids(v)[0]).run()),
        ("expert_map", 8, lambda v: layer.replace(expert_map=np.int32([v, *range(1, 8)])).run()),
    ]:
        call(-1)
        for value in (-2, beyond):
            with pytest.raises(moebit.InvalidError, match=f"{name} .* {value}"):
                call(value)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "fp8_token", "int4"])
@pytest.mark.parametrize("name", ["w13_scale", "w2_scale", "w13_bias", "w2_bias"])
def test_a_stack_has_its_experts_along_the_first_axis(format, name):
    case = moebit.Case.generate("moe", format=format, tokens=1)
    case = case.replace(w13_bias=normal(8, 256), w2_bias=normal(8, 256))
    last = 1 if format == "fp8_token" and "scale" in name else case[name].shape[-1]
    case.replace(**{name: case[name].reshape(8, -1, last)}).run()
    with pytest.raises(moebit.InvalidError, match=name):
        case.replace(**{name: case[name].reshape(4, -1, last)}).run()


def test_an_activation_without_a_gate_has_one_global_scale():
    latent = moebit.Case.generate("moe", latent_format="nvfp4", tokens=1)
    assert latent["latent_w13_global_scale"].shape == (1,)
    case = moebit.Case.generate("moe", activation="relu2", tokens=1)
    pairs = case["w13_global_scale"][:, None].repeat(2, 1)
    assert_same_bits(
        case.replace(w13_global_scale=pairs).run().results["y"], case.run().results["y"]
    )
    with pytest.raises(moebit.InvalidError, match="two scales, but relu2 has no gate"):
        case.replace(w13_global_scale=pairs * np.float32([1, 2])).run()


@pytest.mark.parametrize("gain, word", [(1e-4, "small"), (1e4, "large")])
def test_a_fused_norm_loses_nothing_to_the_default_scale(gain, word):
    x, weight = normal(4, 64), np.full(64, gain, "f")
    moebit.norm(x, weight / gain, format="nvfp4")
    residual = x.copy()
    with pytest.raises(moebit.InvalidError, match=f"too {word} .* give global_scale"):
        moebit.norm(x, weight, format="nvfp4", residual=residual, residual_out=residual)
    assert_same_bits(residual, x)
    old = moebit.Case(
        "norm", x=x, weight=weight, format="nvfp4", variant="single_rounding", eps=1e-6
    )
    with pytest.raises(moebit.InvalidError, match=f"too {word}"):
        old.run()
    stated = moebit.norm(x, weight, format="nvfp4", global_scale=1.0)
    assert_same_bits(old.upgrade().run().results["y"], stated.y)


def test_an_output_type_cannot_contradict_the_output():
    x, ids = normal(2, 32), np.int32([[0], [1]])
    layer = moebit.Case.generate("moe", format="bf16", shape="32,32,2,1")
    weights = moebit.Weights(layer["w13"], layer["w2"], format="bf16", act_format="bf16")
    made = moebit.quantize(x, "mxfp4")
    for call in [
        lambda **k: moebit.moe(x, weights, logits=x[:, :2], top_k=1, y=x.copy(), **k),
        lambda **k: moebit.finalize(x, ids, y=x.copy(), **k),
        lambda **k: moebit.dequantize(made.data, made.scale, "mxfp4", y=x.copy(), **k),
        lambda **k: moebit.route(x, 1, topk_weights=normal(2, 1), **k),
    ]:
        call()
        call(out_dtype="bf16")
        with pytest.raises(moebit.InvalidError, match="float32 is asked for"):
            call(out_dtype="f32")


def test_every_random_round_is_played():
    report = check_kernel(lambda case: case.run().results, "moe", format="fp8_block", rounds=10)
    assert report.random_passed == 10


def test_a_layer_is_not_held_to_one_floor_for_the_scales_of_rows():
    case = moebit.Case.generate(
        "moe", format="fp8_token", data="edges", tokens=200, shape="32,32,2,1"
    )
    amax = np.abs(case["x"].astype("f")).max(1)
    assert not ((amax > 1e-30) & (amax < 0.01)).any()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_block", "bf16"])
def test_a_kernel_without_a_router_meets_dense_weights(format):
    def kernel(case):
        if "logits" in case:
            raise NotImplementedError("routes come precomputed")
        rounded = np.exp2(np.log2(case["topk_weights"].astype("f")).round())
        return case.replace(topk_weights=rounded).run().results["y"]

    with pytest.raises(Mismatch, match="case routed-"):
        check_kernel(kernel, "moe", format=format, max_trials=1)


def test_no_result_in_a_folder_or_a_file_is_passed_over(command, case):
    from safetensors.numpy import save_file

    solved = case.run(stages=True)
    y, gemm1 = (solved.results[name].astype("f") for name in ("y", "gemm1"))
    Path("cases").mkdir()
    solved.save("cases/right.safetensors")
    Path("cases/._right.safetensors").write_text("attributes")
    command("check cases")
    case.with_results({"y": 2 * y}).save("cases/.wrong.safetensors")
    command("check cases", 1)

    case.save("case")
    save_file({"out.y": y, "gemm1": gemm1, "user.time": y}, "results")
    command("add case results")
    assert moebit.Case.load("case").results.keys() == {"y", "gemm1"}
    save_file({"out.y": y, "gemm": gemm1}, "results")
    assert "no result named gemm" in command("add case results", 2)


@pytest.mark.parametrize("key", ["tp_size", "token_threshold", "post_eps", "branch_scale"])
def test_a_refusal_names_its_key(case, key):
    with pytest.raises(moebit.InvalidError, match=key):
        case.replace(**{key: 2}).run()
