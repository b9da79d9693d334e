"""The torch.nn.Module, and CUDA's streams and graphs."""

import copy
import gc
import io
import threading

import pytest
from support import assert_same_bits, normal, solved

import moebit

torch = pytest.importorskip("torch")
from moebit.nn import MoE  # noqa: E402


def gated_case(seed=0):
    case = moebit.Case.generate(
        "moe", shape="128,128,4,2", tokens=6, seed=seed, routing_method="renormalize"
    )
    return case.replace(logits=None, gate_weight=normal(4, 128, seed=seed), numerics="hopper")


def expected_of(case, x):
    return case.replace(x=x).run().results["y"]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")


def tokens(count, device, seed=1):
    return moebit.to_torch(normal(count, 128, seed=seed), device)


def test_moving_casting_and_copying_keep_the_bits(device):
    case, x = gated_case(), tokens(6, device)
    model = torch.nn.Sequential(MoE.from_case(case)).to(device, torch.float16)
    assert model[0].layer.weights.device == device.index
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    for twin in (model, copy.deepcopy(model), torch.load(saved, weights_only=False)):
        assert_same_bits(twin(x), expected_of(case, x))
    assert_same_bits(model.cpu()(x.cpu()), expected_of(case, x))


def test_given_logits_and_routes_replace_the_gate(device):
    case, x = gated_case(), tokens(6, device)
    module, logits = MoE.from_case(case, device=device), moebit.to_torch(normal(6, 4), device)
    expected = expected_of(case.replace(gate_weight=None, logits=logits), x)
    assert_same_bits(module(x, logits=logits), expected)
    assert_same_bits(module(x, *moebit.route(logits, 2, numerics="hopper")), expected)


def test_state_dict(device):
    first, second, x = gated_case(), gated_case(seed=1), tokens(6, device)
    model = torch.nn.Sequential(MoE.from_case(first, device=device))
    state = torch.nn.Sequential(MoE.from_case(second)).state_dict()
    model.load_state_dict(state)
    assert_same_bits(model(x), expected_of(second, x))
    with pytest.raises(RuntimeError, match=r"0\.w2 is \[1, "):
        model.load_state_dict(state | {"0.w2": state["0.w2"][:1]})
    assert model.load_state_dict({"0.other": x}, strict=False).unexpected_keys == ["0.other"]


def test_an_assignment_that_would_be_ignored_is_refused():
    case, x = gated_case(), tokens(6, "cpu")
    module, layer = MoE.from_case(case), moebit.Layer.from_case(case)
    for name in ("w2", "top_k", "swiglu_limit", "shared_w2", "context"):
        for owner in (module, layer):
            with pytest.raises(AttributeError, match=f"{name} cannot be set.*make a new one"):
                setattr(owner, name, 1)
    for name in ("numerics", "layer", "device"):
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(module, name, None)
    with pytest.raises(AttributeError, match=r"w2 cannot be set.*load_state_dict"):
        torch.func.functional_call(module, {"w2": module.state_dict()["w2"]}, x)
    module.layer_idx = 3  # a model may keep notes of its own there
    assert_same_bits(module(x), expected_of(case, x))
    layer.numerics, layer.options["top_k"] = "exact", 1
    assert_same_bits(layer(x), expected_of(case.replace(numerics="exact", top_k=1), x))
    assert_same_bits(layer(x, numerics="hopper"), expected_of(case.replace(top_k=1), x))


def compiled_model(module, **options):
    torch.compiler.reset()
    return torch.compile(lambda x: -module(-x), fullgraph=True, **options)


def test_compiling_without_a_break(device):
    first, second = gated_case(), gated_case(seed=1)
    module = MoE.from_case(first, device=device)
    compiled = compiled_model(module, backend="aot_eager" if device.type == "cpu" else "inductor")
    for count in (6, 3, 9):
        x = tokens(count, device).requires_grad_()
        assert_same_bits(-compiled(x), expected_of(first, -x))
    module.load_state_dict(MoE.from_case(second).state_dict())
    assert_same_bits(-compiled(x), expected_of(second, -x))


def test_compiling_into_cuda_graphs(gpu):
    first, second = gated_case(), gated_case(seed=1)
    module = MoE.from_case(first, device=gpu)
    compiled = compiled_model(module, mode="reduce-overhead")
    for case in (first, second):
        module.load_state_dict(MoE.from_case(case).state_dict())
        for seed in range(4):
            x = tokens(6, gpu, seed)
            assert_same_bits(-compiled(x), expected_of(case, -x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_graph_replays_with_new_tokens(gpu):
    case, x = gated_case(), tokens(6, gpu)
    module, doomed = MoE.from_case(case, device=gpu), [MoE.from_case(case, device=gpu)]
    graph = torch.cuda.CUDAGraph()

    def capture():
        module(x)
        with torch.cuda.graph(graph):
            doomed.clear()
            gc.collect()
            x.copy_(module(x))

    thread = threading.Thread(target=capture)
    thread.start()
    thread.join()
    module(tokens(4000, gpu))  # the workspace grows
    for seed in (2, 3):
        x.copy_(tokens(6, gpu, seed))
        graph.replay()
        assert_same_bits(x, expected_of(case, tokens(6, gpu, seed)))


def test_a_capture_without_a_warm_up_is_refused(gpu):
    layer = moebit.Layer.from_case(gated_case(), context=moebit.Context("cuda"))
    x = tokens(4000, gpu)  # a few would fit the workspace that preparing the weights has left
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(moebit.InvalidError, match="run or reserve the call beforehand"):
            layer(x)


def test_calls_follow_the_current_stream_and_do_not_wait(gpu):
    case = gated_case()
    module, source = MoE.from_case(case, device=gpu), tokens(6, gpu)
    x, first, second = torch.zeros_like(source), torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (first, second):
        with torch.cuda.stream(stream):
            module(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(10**9)
        y = module(x.copy_(source))
    with torch.cuda.stream(second):
        later = module(x)  # sees the new tokens only if it waits for the first call
    assert not first.query()
    torch.cuda.synchronize()
    assert_same_bits(y, expected_of(case, source))
    assert_same_bits(later, y)


def test_devices_are_not_mixed(gpu):
    case, _ = solved("moe", routing_method="renormalize")
    on_gpu = case.to_torch(gpu)
    with pytest.raises(moebit.InvalidError, match=r"logits is on the CPU, but .* runs on cuda:0"):
        moebit.Layer.from_case(on_gpu)(on_gpu["x"], logits=case["logits"])
    with pytest.raises(moebit.InvalidError, match=r"is on cuda:0, but .* runs on the CPU"):
        moebit.Layer.from_case(case)(on_gpu["x"], logits=on_gpu["logits"])
