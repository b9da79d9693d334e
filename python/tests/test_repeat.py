"""The layer reuses its structs for calls of the same shapes, which must change no result."""

import gc
import weakref

import pytest

import moebit


@pytest.fixture(params=["cpu", "cuda"])
def made(request, torch):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    torch.manual_seed(0)
    case = moebit.Case.generate("moe", tokens=5).to_torch(request.param)
    gate = torch.randn(case["logits"].shape[1], case["x"].shape[1], device=request.param)
    return moebit.Layer.from_case(case, gate_weight=gate), case["x"], case["logits"]


def afresh(layer, x, **given):
    return layer.outputs(x, ["y"], **given)["y"]


def test_new_tensors_and_changed_options_are_followed(torch, made):
    layer, x, logits = made
    for step in range(4):
        x, logits = x.roll(1, 0), logits.roll(1, 1)
        for given in ({}, {"logits": logits}, {"logits": logits, "routed_scale": step % 2 + 2.0}):
            assert torch.equal(layer(x, **given), afresh(layer, x, **given))
        layer.options["gate_weight"] = layer.options["gate_weight"].roll(1, 0)
    assert len(layer.weights._repeated) == 4
    layer.numerics = moebit.Numerics("cutedsl")
    for tokens in (x, x, x[:2], x[:2], x.half(), x[::2], x[::2], x[:0], x[:0]):
        assert torch.equal(layer(tokens), afresh(layer, tokens))


def test_tensors_that_were_one_may_differ_later(torch, made):
    layer, x, _ = made
    for shared in (x, -x, x):
        assert torch.equal(layer(x, shared_output=shared), afresh(layer, x, shared_output=shared))


def test_a_call_keeps_no_tensor_alive(made):
    layer, x, _ = made
    tokens = x.clone()
    references = [weakref.ref(tokens), weakref.ref(layer(tokens))]
    del tokens
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_given_y_is_written_and_autograd_sees_it(torch, made):
    layer, x, _ = made
    for tokens in (x, -x, x.roll(1, 0)):
        y = torch.empty_like(x)
        assert moebit.moe(tokens, layer.weights, y=y, **layer.options) is y and y._version == 1
        assert torch.equal(y, layer.outputs(tokens, ["y"], numerics="exact")["y"])
    assert len(layer.weights._repeated) == 1


def test_a_repeated_call_runs_on_the_context_in_use(torch):
    case = moebit.Case.generate("moe", tokens=5).to_torch("cpu")
    layer, context = moebit.Layer.from_case(case), moebit.Context()
    y = layer(case["x"], logits=case["logits"])
    with moebit.use(context):
        assert torch.equal(layer(case["x"], logits=case["logits"]), y)
    assert context.workspace_bytes > 0


def test_a_call_waits_for_one_on_the_default_stream(torch, made, gpu):
    layer, source, _ = made
    if not source.is_cuda:
        pytest.skip("streams are CUDA's")
    x, expected = torch.zeros_like(source), layer(source)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    layer(x.copy_(source))
    with torch.cuda.stream(torch.cuda.Stream()):
        later = layer(x)  # sees the new tokens only if it waits
    torch.cuda.synchronize()
    assert torch.equal(later, expected)
