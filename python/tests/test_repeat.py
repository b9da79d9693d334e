"""A Layer reuses its structs for calls of the same shapes, which must change no result."""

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
    assert len(layer._repeated) == 4
    assert all(call.usable for call in layer._repeated.values())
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
