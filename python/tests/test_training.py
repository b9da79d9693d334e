"""Straight-through gradients, against autograd on a fake-quantized layer written in PyTorch."""

import runpy
from pathlib import Path

import pytest

import moebit

torch = pytest.importorskip("torch")
from moebit.nn import MoE, TrainableMoE  # noqa: E402

E, H, WIDTH, T, K = 4, 256, 128, 12, 2
SCALES = {
    "nvfp4": {"w13_input_scale": 6 / 2688, "w2_input_scale": 30 / 2688},
    "fp8_tensor": {"w13_input_scale": 6 / 448, "w2_input_scale": 30 / 448},
}


def masters(rows=2 * WIDTH):
    torch.manual_seed(0)
    return {
        "w13": torch.randn(E, rows, H) / H**0.5,
        "w2": torch.randn(E, H, WIDTH) / WIDTH**0.5,
        "gate_weight": torch.randn(E, H) / H**0.5,
    }


def fake_quantized(x, format, scale=None, block_rows=1):
    if format == "nvfp4" and scale is None:
        scale = float(x.detach().abs().max()) / 2688
    made = moebit.quantize(x.detach(), format, global_decode_scale=scale, block_rows=block_rows)
    outer = scale if format == "nvfp4" else None
    values = moebit.dequantize(
        made.data, made.scale, format, global_decode_scale=outer, block_rows=block_rows
    )
    return x + (values - x).detach()


def reference(x, w13, w2, gate_weight, format, act_format):
    """Every expert on every token, and a dense matrix of routing weights."""
    top = (x @ gate_weight.T).topk(K)
    weights = torch.zeros(T, E).scatter(1, top.indices, top.values.softmax(-1))
    scales, rows = SCALES.get(act_format, {}), 128 if format == "fp8_block" else 1
    tokens, y = fake_quantized(x, act_format, scales.get("w13_input_scale")), 0
    for expert in range(E):
        gate, up = (tokens @ fake_quantized(w13[expert], format, None, rows).T).chunk(2, -1)
        h = gate * gate.sigmoid() * up
        if act_format == "fp8_token":  # scales for each token are taken from BF16 values
            h = h + (h.bfloat16() - h).detach()
        h = fake_quantized(h, act_format, scales.get("w2_input_scale"))
        y = y + weights[:, expert, None] * (h @ fake_quantized(w2[expert], format, None, rows).T)
    return y


def distance(ours, theirs):
    return float((ours.float() - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("preset", ["exact", "trtllm", "deepgemm"])
@pytest.mark.parametrize(
    "pair",
    [
        "nvfp4 nvfp4",
        "mxfp4 mxfp8",
        "mxfp8 mxfp8",
        "fp8_block fp8_block",
        "fp8_token fp8_token",
        "fp8_tensor fp8_tensor",
        "bf16 bf16",
        "nvfp4 bf16",
    ],
)
def test_gradients_are_those_of_a_fake_quantized_layer(pair, preset):
    format, act_format = pair.split()
    weights = masters()
    formats = {"format": format, "act_format": act_format}
    layer = TrainableMoE(
        **weights, **formats, **SCALES.get(act_format, {}), top_k=K, numerics=preset
    )
    x, dy = torch.randn(T, H).bfloat16().float().requires_grad_(), torch.randn(T, H)
    y = layer(x)
    assert torch.equal(y, layer.quantized().layer(x.detach()))
    ours = torch.autograd.grad(y, [x, layer.w13, layer.w2, layer.gate_weight], dy)
    leaves = [x, *(tensor.requires_grad_() for tensor in weights.values())]
    theirs = torch.autograd.grad(reference(*leaves, **formats), leaves, dy)
    # Another preset rounds elsewhere, and so quantizes some values to other codes.
    limit = 2e-3 if preset == "exact" else 0.2 if act_format == "nvfp4" else 0.06
    assert max(map(distance, ours, theirs)) < limit


def slope_agrees(layer, x, **routing):
    """The gradient along itself, against a difference of the library's own forward passes."""
    inputs = [x, *(t for t in routing.values() if t.is_floating_point())]
    dy = torch.randn(x.shape)
    gradients = torch.autograd.grad(layer(x, **routing), inputs, dy)
    for tensor, gradient in zip(inputs, gradients, strict=True):
        step = 0.03 * gradient / gradient.square().mean().sqrt().clamp(min=1e-9)
        ends = []
        with torch.no_grad():
            for move in (1, -2):
                tensor += move * step
                ends.append(float((layer(x, **routing) * dy).sum()))
            tensor += step
        assert (ends[0] - ends[1]) / 2 == pytest.approx(float((gradient * step).sum()), rel=0.05)


def spaced_logits():
    """So far apart that a small step chooses the same experts."""
    return torch.stack([torch.randperm(E) * 0.6 - 0.5 for _ in range(T)]).requires_grad_()


def fixed_layer(rows=2 * WIDTH, **options):
    weights = masters(rows)
    return MoE(
        weights["w13"].bfloat16(), weights["w2"].bfloat16(), format="bf16", top_k=K, **options
    )


@pytest.mark.parametrize("activation", moebit.choices("activation"))
def test_every_activation_has_its_gradient(activation):
    constants = {
        "silu": {"swiglu_limit": 1.0},
        "swiglu_oai": {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.0},
        "swiglu_step": {"swiglu_limit": 1.0},
        "situ": {"situ_beta": 1.0, "situ_linear_beta": 2.0},
        "clamped_relu2": {"swiglu_limit": 1.0},
    }.get(activation, {})
    ungated = activation.endswith(("relu2", "no_mul", "identity"))
    layer = fixed_layer(WIDTH if ungated else 2 * WIDTH, activation=activation, **constants)
    slope_agrees(layer, torch.randn(T, H, requires_grad=True), logits=spaced_logits())


@pytest.mark.parametrize(
    "options",
    [
        *({"routing_method": method} for method in moebit.choices("routing_method")),
        *(
            {"routing_method": "grouped_topk", "scoring": s, "renormalize": False}
            for s in moebit.choices("scoring")
        ),
        {"routing_method": "deepseek_v3", "routed_scaling_factor": 2.5},
        {
            "routing_method": "deepseek_v3",
            "routed_scaling_factor": 2.5,
            "apply_routed_scale_to_output": True,
        },
        {"router_weight_on_input": "x"},
        {"router_weight_on_input": "accumulator"},
        {"logit_scale": 0.5, "logit_softcap": 1.0},
        {"w13_bias": torch.ones(E, 2 * WIDTH), "w2_bias": torch.ones(E, H), "routed_scale": 0.5},
        {"w2_bias": torch.ones(E, H), "numerics": "exact router_weight_at=activation"},
    ],
    ids=lambda options: " ".join(str(v)[:20] for v in options.values()),
)
def test_every_router_has_its_gradient(options):
    layer = fixed_layer(**options)
    slope_agrees(layer, torch.randn(T, H, requires_grad=True), logits=spaced_logits())


@pytest.mark.parametrize("scoring", moebit.choices("scoring"))
def test_a_masked_expert_has_no_gradient(scoring):
    layer, x = fixed_layer(routing_method="grouped_topk", scoring=scoring), torch.randn(T, H)
    logits = torch.rand(T, E) + 0.5
    logits[:, :2] = torch.tensor([-torch.inf, -200])
    layer(x, logits=logits.requires_grad_()).square().sum().backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, :2].any()


@pytest.mark.parametrize("format", ["int4", "int4_g128", "int4_fp16"])
def test_integer_weights_take_bf16_tokens_by_default(format):
    weights, x = masters(), torch.randn(T, H)
    layers = [
        TrainableMoE(**weights, top_k=K, format=format, act_format=act) for act in (None, "bf16")
    ]
    assert torch.equal(*(layer(x) for layer in layers))
    layers[0](x).square().sum().backward()
    assert layers[0].w13.grad.any()


def test_given_routes_and_a_shared_expert():
    layer, ids = (
        fixed_layer(num_shared_experts=1),
        torch.tensor([[0, 2], [1, -1]] * 6).view(3, 4, K),
    )
    x, weights = torch.randn(3, 4, H, requires_grad=True), torch.rand(3, 4, K, requires_grad=True)
    slope_agrees(layer, x, topk_ids=ids, topk_weights=weights)


def test_a_compiled_module_has_the_same_gradients():
    layer, x = (
        fixed_layer(gate_weight=masters()["gate_weight"]),
        torch.randn(T, H, requires_grad=True),
    )
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    ours, theirs = (torch.autograd.grad(module(x).sum(), x)[0] for module in (compiled, layer))
    assert torch.equal(ours, theirs)


def test_a_parameter_that_would_not_be_trained_is_refused():
    bias = torch.nn.Parameter(torch.zeros(E, H))
    with pytest.raises(moebit.UnsupportedError, match="w2_bias requires a gradient"):
        TrainableMoE(**masters(), format="mxfp4", top_k=K, w2_bias=bias)


def test_what_has_no_gradient_is_refused_by_name():
    layer = fixed_layer(local_expert_offset=E, num_experts=2 * E)
    y = layer(torch.randn(T, H, requires_grad=True), logits=torch.randn(T, 2 * E))
    with pytest.raises(moebit.UnsupportedError, match="local_expert_offset"):
        y.sum().backward()


def trainable(format="nvfp4", **options):
    return TrainableMoE(**masters(), format=format, top_k=K, **SCALES.get(format, {}) | options)


def gradient_of(layer, x, between=lambda: None):
    x = x.clone().requires_grad_()
    y = layer(x)
    between()
    return torch.autograd.grad(y.square().sum(), x)[0]


@pytest.mark.parametrize("format", SCALES)
@pytest.mark.parametrize("missing", SCALES["nvfp4"])
def test_static_input_scales_must_be_given(format, missing):
    with pytest.raises(moebit.InvalidError, match=r"w13_input_scale and w2_input_scale.*calibrate"):
        trainable(format, **{missing: None})


def test_both_mends_keep_small_tokens():
    plain, x = trainable("bf16"), torch.randn(T, H) / 1000
    h = plain.quantized().layer.outputs(x, ["activation"])["activation"]
    calibrated = {"w13_input_scale": x.abs().max() / 2688, "w2_input_scale": h.abs().max() / 2688}
    for mend in (calibrated, {"per_token_scale": True}):
        layer = TrainableMoE(**masters(), format="nvfp4", top_k=K, **mend)
        assert distance(layer(x).detach(), plain(x).detach()) < 0.3


def test_the_weights_scales_have_no_other_terms():
    with pytest.raises(TypeError, match="scale_terms follows from the master weights"):
        trainable(scale_terms="compressed_tensors")


def test_the_state_holds_what_was_given_as_numbers():
    first, x = trainable(swiglu_limit=0.7), torch.randn(T, H)
    second = trainable(swiglu_limit=2, w2_input_scale=1.0)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x), first(x))
    assert torch.equal(second.quantized()(x), first(x))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*swiglu_limit"):
        trainable().load_state_dict(first.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_reaches_only_the_parameters(dtype):
    layer = trainable(w2_input_scale=torch.full((E,), 1e-3), w2_bias=torch.randn(E, H))
    before = dict(layer.named_buffers())
    torch.nn.Sequential(layer).to(dtype)
    assert layer.w13.dtype == dtype and len(before) == 3
    for name, tensor in layer.named_buffers():
        assert tensor.dtype == before[name].dtype and torch.equal(tensor, before[name])


def test_an_assignment_takes_effect_or_is_refused():
    layer, other, x = trainable(), trainable(w2_input_scale=1.0), torch.randn(T, H)
    assert not torch.equal(layer(x), other(x))
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    layer.w2_input_scale = 1.0
    assert torch.equal(layer(x), other(x))
    layer.w2 = torch.nn.Parameter(torch.zeros_like(layer.w2))
    assert not layer(x).any()
    for name in ("top_k", "numerics", "weight_numerics", "format", "w2_bias", "swiglu_limit"):
        with pytest.raises(AttributeError, match=f"{name} cannot be set.*make a new one"):
            setattr(layer, name, 1)
    layer.w2_input_scale = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(moebit.UnsupportedError, match="w2_input_scale requires a gradient"):
        layer(x)


def test_the_backward_pass_has_the_routing_bias_of_the_forward_pass():
    layer = trainable("bf16", routing_method="deepseek_v3", routing_bias=torch.zeros(E))
    x = torch.randn(T, H)
    expected = gradient_of(layer, x)
    assert torch.equal(gradient_of(layer, x, lambda: layer.routing_bias[:2].add_(9)), expected)


def test_autocast_and_compiling_change_no_gradient():
    layer, x = trainable(), torch.randn(T, H)
    expected = gradient_of(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(gradient_of(layer, x), expected)
        assert torch.equal(gradient_of(layer.quantized(), x), expected)
    assert torch.equal(gradient_of(torch.compile(layer, backend="aot_eager"), x), expected)


def test_the_example_learns():
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_layer.py"), run_name="__main__")
