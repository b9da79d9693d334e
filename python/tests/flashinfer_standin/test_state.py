"""What the stand-in keeps between calls: prepared weights, its import name and the device."""

import gc
import importlib
import importlib.util
import os
import sys
import types
import weakref

import pytest
from flashinfer_engine import checkpoint, fi, on_device, torch, trtllm_nvfp4_call
from support import assert_same_bits

import moebit


@pytest.fixture
def prepared(monkeypatch):
    """Weak references to the weights that are prepared during a test."""
    made, prepare = [], moebit.Weights

    def counted(**arguments):
        weights = prepare(**arguments)
        made.append(weakref.ref(weights))
        return weights

    monkeypatch.setattr(moebit, "Weights", counted)
    return made


@pytest.fixture(params=["cpu", "cuda"])
def arguments(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return on_device(trtllm_nvfp4_call(checkpoint()), request.param)


def layer(arguments):
    return fi.trtllm_fp4_block_scale_moe(**arguments)[0]


def cloned(arguments):
    return {k: v.clone() if torch.is_tensor(v) else v for k, v in arguments.items()}


def test_weights_are_prepared_once_and_freed_with_their_tensor(arguments, prepared):
    first = layer(arguments)
    fresh = {"gemm1_weights": arguments["gemm1_weights"].view(4, 256, 128)}
    fresh["output2_scale_scalar"] = arguments["output2_scale_scalar"].clone()
    assert_same_bits(layer(arguments | fresh), first)
    assert len(prepared) == 1 and prepared[0]() is not None
    del fresh, arguments["gemm1_weights"]
    gc.collect()
    assert prepared[0]() is None


@pytest.mark.parametrize("name", ["gemm1_weights", "gemm2_weights_scale", "output2_scale_scalar"])
@pytest.mark.parametrize("inference", [False, True])
def test_a_write_that_no_version_counter_sees_is_noticed(arguments, prepared, name, inference):
    with torch.inference_mode(inference):
        arguments = cloned(arguments)
        before = layer(arguments)
        arguments[name].data.view(torch.uint8).view(4, -1)[:, 2::4] ^= 8
        after = layer(arguments)
    assert len(prepared) == 2 and prepared[0]() is None
    assert not torch.equal(after, before)
    assert_same_bits(after, layer(cloned(arguments)))


@pytest.mark.parametrize("form", ["logits", "packed", "tuple"])
def test_an_expert_is_read_when_a_token_first_needs_it(prepared, form):
    arguments = trtllm_nvfp4_call(checkpoint("256,128,8,2"))
    arguments = {
        k: v[4:].clone() if k.startswith(("gemm", "output")) and v is not None else v
        for k, v in arguments.items()
    }
    arguments |= {"local_expert_offset": 4, "local_num_experts": 4}
    logits = arguments.pop("routing_logits")

    def run(given, *experts):
        scores = logits.index_fill(1, torch.tensor(experts), 99)
        if form == "logits":
            return fi.trtllm_fp4_block_scale_moe(scores, **given)[0]
        routes = tuple(moebit.route(scores, 2))
        routes = routes if form == "tuple" else moebit.pack_topk(*routes)
        return fi.trtllm_fp4_block_scale_routed_moe(routes, **given)[0]

    before = run(arguments, 2, 6)
    arguments["gemm2_weights"].numpy()[2, -1, -1] ^= 0x7F
    run(arguments, 2, 5)
    assert len(prepared) == 1
    after = run(arguments, 2, 6)
    assert len(prepared) == 2 and not torch.equal(after, before)
    assert_same_bits(after, run(cloned(arguments), 2, 6))


def test_a_write_by_another_process_is_noticed():
    arguments = trtllm_nvfp4_call(checkpoint())
    shared = arguments["gemm2_weights"].share_memory_().numpy()
    before = layer(arguments)
    if not (child := os.fork()):
        shared[:, 0] ^= 0x11
        os._exit(0)
    os.waitpid(child, 0)
    after = layer(arguments)
    assert not torch.equal(after, before)
    assert_same_bits(after, layer(cloned(arguments)))


@pytest.mark.parametrize("name", ["hidden_states", "routing_logits"])
def test_strides_that_the_kernel_would_ignore_are_refused(arguments, name):
    with pytest.raises(RuntimeError, match=f"{name} must be contiguous"):
        layer(arguments | {name: arguments[name].T.contiguous().T})


def test_threads_digest_as_one_does(monkeypatch):
    monkeypatch.setattr(fi._digest, "BYTES_PER_THREAD", 1)
    stacks = [torch.arange(40).view(4, 10)]
    alone, shared = (fi._digest.digest_experts(stacks, [3, 0, 1], n) for n in (1, 2))
    assert alone == shared and len(set(alone)) == 3


def test_the_gpus_digest_sees_single_bits_and_moves():
    data = torch.randint(256, (3 * 65536 + 5,), dtype=torch.uint8)
    condense = fi._digest.condense
    seen = {condense(data).numpy().tobytes()}
    changes = [[0], [65535], [3 * 65536 + 4], [3, 7], [3, 65539]]
    for places in changes:
        changed = data.clone()
        changed[places] ^= 128
        seen.add(condense(changed).numpy().tobytes())
    seen |= {condense(data.roll(shift)).numpy().tobytes() for shift in (4, 65536)}
    assert len(seen) == 3 + len(changes)
    assert_same_bits(condense(data[1:]), condense(data[1:].clone()))


def test_a_gpu_gives_the_cpus_bits_also_in_a_graph(gpu):
    host = trtllm_nvfp4_call(checkpoint())
    arguments, graph = on_device(host, gpu), torch.cuda.CUDAGraph()
    assert_same_bits(layer(arguments), layer(host))
    with torch.cuda.graph(graph):
        captured = layer(arguments)
        with pytest.raises(RuntimeError, match="first call the layer once"):
            layer(cloned(arguments))
    host["routing_logits"].neg_()
    arguments["routing_logits"].neg_()
    arguments["gemm2_weights"].zero_()
    layer(arguments)  # prepares anew, and must leave the graph its weights
    graph.replay()
    assert_same_bits(captured, layer(host))


def test_one_call_makes_flashinfer_resolve_to_the_stand_in():
    fi.install()
    try:
        fi.install()
        from flashinfer.cute_dsl.rmsnorm_fp4quant import rmsnorm_fp4quant
        from flashinfer.fp4_quantization import nvfp4_block_scale_interleave
        from flashinfer.fused_moe.core import ActivationType

        assert importlib.import_module("flashinfer") is fi
        assert importlib.util.find_spec("flashinfer.comm") is not None
        assert rmsnorm_fp4quant is fi.rmsnorm_fp4quant is fi.cute_dsl.rmsnorm_fp4quant
        assert nvfp4_block_scale_interleave is fi.block_scale_interleave
        assert ActivationType is fi.ActivationType
        with pytest.raises(ImportError):
            importlib.import_module("flashinfer.decode")
    finally:
        fi.uninstall()
    assert not [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]


def test_it_does_not_replace_a_flashinfer_in_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", types.ModuleType("flashinfer"))
    with pytest.raises(RuntimeError, match="imported already"):
        fi.install()


def test_code_for_a_b200_runs_here():
    real, query = torch.cuda.is_available(), torch.cuda.get_device_capability
    host = trtllm_nvfp4_call(checkpoint())
    with fi.as_b200(), fi.autotune(True):
        assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0)
        assert torch.cuda.get_device_properties(0).major == 10
        made = [torch.ones(1, device="cuda:0"), torch.ones(1).cuda(), torch.ones(1).to(0)]
        assert [tensor.is_cuda for tensor in made] == [real] * 3
        with torch.cuda.stream(torch.cuda.Stream()):
            y = layer(on_device(host, torch.device("cuda")))
        torch.cuda.synchronize()
    assert_same_bits(y, layer(host))
    assert torch.cuda.is_available() == real and torch.cuda.get_device_capability is query


def test_a_call_may_follow_one_whose_stream_is_destroyed(gpu):
    runtime = pytest.importorskip("cuda.bindings.runtime")
    arguments = on_device(trtllm_nvfp4_call(checkpoint()), gpu)
    _, stream = runtime.cudaStreamCreate()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        first = layer(arguments).cpu()
    runtime.cudaStreamDestroy(stream)
    assert_same_bits(layer(arguments), first)


def test_a_compiled_function_may_call_the_layer():
    arguments = trtllm_nvfp4_call(checkpoint())
    compiled = torch.compile(lambda: layer(arguments) * 2, backend="eager")
    assert_same_bits(compiled(), layer(arguments) * 2)
