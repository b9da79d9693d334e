"""The TRT-LLM-gen entry points: formats, options, other releases' keywords and refusals."""

import pytest
from flashinfer_engine import (
    E4M3,
    LINEAR,
    c_results,
    checkpoint,
    fi,
    nvfp4_tokens,
    one_scale_for_gate_and_up,
    random,
    routes_of,
    shuffled,
    static_scales,
    torch,
    trtllm_fp4_arguments,
    trtllm_nvfp4_call,
    up_first,
    with_routes,
)
from support import assert_same_bits

import moebit

SIZES = {
    "num_experts": 4,
    "top_k": 2,
    "n_group": None,
    "topk_group": None,
    "intermediate_size": 128,
    "local_expert_offset": 0,
    "local_num_experts": 4,
    "routed_scaling_factor": None,
    "routing_method_type": 1,
}


def blocked(stack):
    pieces = [fi.fused_moe.convert_to_block_layout(m.view(torch.uint8), 128) for m in stack]
    return torch.stack(pieces).view(stack.dtype)


def assert_both_forms(case, family, arguments):
    """From logits, from packed words and from a tuple."""
    expected = c_results(case, numerics="trtllm")["y"]
    bias = {} if family == "bf16" else {"routing_bias": None}
    whole = getattr(fi, f"trtllm_{family}_moe")(case["logits"], None, **SIZES | arguments)
    assert_same_bits(whole, expected)
    routes = moebit.route(case["logits"], 2, numerics="trtllm")
    for given in (tuple(routes), moebit.pack_topk(*routes)):
        routed = getattr(fi, f"trtllm_{family}_routed_moe")(given, **bias, **SIZES | arguments)
        assert_same_bits(routed, expected)


@pytest.mark.parametrize("on_input", [False, True])
def test_fp8_per_tensor(on_input):
    case = checkpoint(
        format="fp8_tensor", router_weight_on_input="accumulator" if on_input else None
    )
    x = moebit.quantize(case["x"], "fp8_tensor", global_decode_scale=case["w13_input_scale"]).data
    arguments = {
        name.replace("_scale_", "_scales_"): s for name, s in static_scales(case)[1].items()
    }
    arguments |= {
        "hidden_states": x,
        "gemm1_weights": shuffled(case, "w13")[0].view(E4M3),
        "gemm2_weights": shuffled(case, "w2")[0].view(E4M3),
        "use_routing_scales_on_input": on_input,
    }
    assert_both_forms(case, "fp8_per_tensor_scale", arguments)


@pytest.mark.parametrize(("shuffle", "layout"), [(False, 0), (True, 0), (True, 2)])
def test_deepseek_fp8(shuffle, layout):
    case = checkpoint(format="fp8_block")
    x, scales, *_ = moebit.quantize(case["x"], "fp8_block", numerics="trtllm")
    stacks = [up_first(case["w13"].view(torch.uint8)).view(E4M3), case["w2"]]
    if shuffle:
        stacks = [torch.stack([fi.shuffle_matrix_a(m, 64) for m in stack]) for stack in stacks]
    arguments = {
        "hidden_states": x,
        "hidden_states_scale": scales.t().contiguous(),
        "gemm1_weights": blocked(stacks[0]) if layout else stacks[0],
        "gemm1_weights_scale": up_first(case["w13_scale"]),
        "gemm2_weights": blocked(stacks[1]) if layout else stacks[1],
        "gemm2_weights_scale": case["w2_scale"],
        "use_shuffled_weight": shuffle,
        "weight_layout": layout,
    }
    assert_both_forms(case, "fp8_block_scale", arguments)


def test_mxfp8_without_a_gate():
    case = checkpoint(format="mxfp8", activation="relu2")
    x, scales = fi.mxfp8_quantize(case["x"], False)
    (w13, w13_scale, _), (w2, w2_scale, _) = shuffled(case, "w13"), shuffled(case, "w2")
    arguments = {
        "hidden_states": x,
        "hidden_states_scale": scales.view(5, -1),
        "gemm1_weights": w13.view(E4M3),
        "gemm1_weights_scale": w13_scale.view(torch.uint8),
        "gemm2_weights": w2.view(E4M3),
        "gemm2_weights_scale": w2_scale.view(torch.uint8),
        "use_shuffled_weight": True,
        "fp8_quantization_type": fi.fused_moe.Fp8QuantizationType.MxFp8,
        "activation_type": fi.ActivationType.Relu2,
    }
    assert_both_forms(case, "fp8_block_scale", arguments)


def bf16_arguments(case):
    w13, w2 = (blocked(shuffled(case, name)[0]).view(torch.bfloat16) for name in ("w13", "w2"))
    return {"hidden_states": case["x"], "gemm1_weights": w13, "gemm2_weights": w2}


def test_bf16():
    case = checkpoint(format="bf16")
    assert_both_forms(case, "bf16", bf16_arguments(case))


def test_mxint4_is_bf16_after_widening():
    case, arguments = checkpoint("256,256,4,2", format="bf16"), {}
    for gemm, name in (("gemm1", "w13"), ("gemm2", "w2")):
        codes = (case[name] * 200).round().clamp(-8, 7)
        scales = random(*codes.shape[:2], 8, seed=1) / 100
        case = case.replace(**{name: codes * scales.repeat_interleave(32, -1)})
        nibbles = codes.to(torch.int8).view(torch.uint8) & 15
        pairs = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        data, rows = (shuffled(case.replace(**{name: t}), name)[0] for t in (pairs, scales))
        arguments[f"{gemm}_weights"] = blocked(data)
        arguments[f"{gemm}_weights_scale"] = fi.block_scale_interleave(rows.view(torch.bfloat16))
    arguments |= dict.fromkeys(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"))
    arguments |= SIZES | {"intermediate_size": 256}
    (y,) = fi.trtllm_mxint4_block_scale_moe(case["logits"], None, case["x"], **arguments)
    assert_same_bits(y, c_results(case, numerics="trtllm")["y"])


@pytest.mark.parametrize(
    "method",
    [m for m in fi.RoutingMethodType if m.name != "Unspecified"],
    ids=lambda method: method.name,
)
def test_routing_methods_and_replay(method):
    case = checkpoint("256,128,8,1" if method.name == "Llama4" else "256,128,8,2")
    bias, replay = random(8, seed=1), torch.full((7, int(case.metadata["top_k"])), -1).short()
    options = {"routing_method_type": method, "routing_bias": bias, "routed_scaling_factor": 2.5}
    options |= {"routing_replay_out": replay, "norm_topk_prob": False}
    (y,) = fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case) | options)
    keys = {"routing_bias": bias, "routed_scaling_factor": 2.5, "renormalize": False}
    name = moebit.choices("routing_method")[method]
    expected = c_results(case, True, numerics="trtllm", routing_method=name, **keys)
    assert_same_bits(y, expected["y"])
    assert replay.tolist() == [*expected["topk_ids"].tolist(), *[[-1] * replay.shape[1]] * 2]


def test_fused_shared_experts():
    groups = {"n_group": 2, "topk_group": 1}
    case = checkpoint("256,128,8,2", routing_method="deepseek_v3", num_shared_experts=2, **groups)
    options = {"routing_method_type": 2, "routing_bias": case["routing_bias"], **groups}
    options |= {"local_num_experts": 8, "num_fused_shared_experts": 2}
    (y,) = fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case) | options)
    assert_same_bits(y, c_results(case, numerics="trtllm")["y"])


def test_situ_and_its_defaults():
    case = one_scale_for_gate_and_up(checkpoint(activation="situ", situ_beta=1, situ_linear_beta=1))
    arguments = trtllm_nvfp4_call(case) | {"activation_type": fi.ActivationType.Situ}
    assert_same_bits(
        fi.trtllm_fp4_block_scale_moe(**arguments)[0], c_results(case, numerics="trtllm")["y"]
    )
    arguments |= {"gemm1_alpha": torch.full((4,), 4.0), "gemm1_beta": torch.full((4,), 0.5)}
    expected = c_results(case, numerics="trtllm", situ_beta=4, situ_linear_beta=0.5)
    assert_same_bits(fi.trtllm_fp4_block_scale_moe(**arguments)[0], expected["y"])


@pytest.mark.parametrize("recipe", ["flashinfer", "flashinfer_4over6"])
def test_per_token_scales(recipe, monkeypatch):
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", str(int("4over6" in recipe)))
    case = checkpoint().replace(w13_input_scale=torch.ones(1), w2_input_scale=torch.ones(1))
    x, scales, rows = fi.nvfp4_quantize(case["x"], 1 / 2688, LINEAR, per_token_activation=True)
    tokens = {"hidden_states": x, "hidden_states_scale": scales.view(E4M3), "per_token_scale": rows}
    (y,) = fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case) | tokens)
    assert_same_bits(
        y, c_results(case, numerics="trtllm", per_token_scale=True, recipe=recipe)["y"]
    )


def test_a_lora_delta_that_is_equal_for_all_routes_is_a_bias():
    case, bias = checkpoint(format="bf16"), random(256, seed=1)
    routes = tuple(routes_of(case))
    delta = bias.roll(128).expand(5, 2, 256).contiguous()
    y, row_map, h = fi.trtllm_bf16_routed_moe(
        routes, **SIZES, **bf16_arguments(case), gemm1_lora_delta=delta
    )
    biased = with_routes(case, *routes).replace(w13_bias=bias.float().expand(4, 256))
    expected = c_results(biased, True, numerics="trtllm")
    assert_same_bits(y, expected["y"])
    assert_same_bits(h[row_map], expected["h"])


@pytest.mark.parametrize("limit", [None, 0.25])
def test_swiglu_step_takes_its_limit_in_the_units_of_the_sums(limit):
    case = checkpoint(activation="swiglu_step", swiglu_limit=limit or 7.0)
    case = one_scale_for_gate_and_up(case.replace(w13_global_scale=case["w13_global_scale"] * 8))
    arguments = trtllm_nvfp4_call(case) | {"activation_type": fi.ActivationType.SwigluStep}
    arguments["gemm1_clamp_limit"] = limit and limit / arguments["output1_scale_gate_scalar"]
    (y,) = fi.trtllm_fp4_block_scale_moe(**arguments)
    assert_same_bits(y, c_results(case, numerics="trtllm")["y"])
    assert not torch.equal(y, c_results(case, numerics="trtllm", swiglu_limit=None)["y"])


def test_the_input_of_gemm2_can_be_kept():
    case, base = checkpoint(), 1 / 2688
    case = case.replace(w13_input_scale=torch.ones(1), w2_input_scale=torch.ones(1))
    x, scales, token_scales = fi.nvfp4_quantize(case["x"], base, LINEAR, per_token_activation=True)
    kept = torch.zeros(6, 2, 64).byte(), torch.zeros(6, 2, 8).to(E4M3), torch.zeros(6, 2)
    tokens = {"hidden_states": x, "hidden_states_scale": scales, "per_token_scale": token_scales}
    fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case) | tokens, fc2_input_out=kept)
    expected = c_results(case, True, numerics="trtllm", per_token_scale=True, recipe="flashinfer")
    for tensor, name in zip(kept, ("h", "h_scale", "h_token_scale"), strict=True):
        assert_same_bits(tensor[:5].flatten(0, 1).view(expected[name].dtype), expected[name])


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ("384,128,4,2", {}, r"hidden size \(384\) must be a multiple of 256"),
        (
            "256,128,4,2",
            {"intermediate_size": 96},
            r"intermediate_size \(96\) must be a multiple of 64",
        ),
        ("256,64,48,40", {}, "at most 32 of"),
        ("256,64,4,2", {"routing_method_type": 3}, "at most 1 of"),
        ("256,64,6,2", {"routing_method_type": 2, "n_group": 2, "topk_group": 1}, "multiple of 4"),
        ("256,64,16,2", {"routing_method_type": 2, "n_group": 8, "topk_group": 5}, "from 1 to 4"),
    ],
)
def test_shapes_that_the_kernels_refuse_are_refused(shape, change, message):
    arguments = trtllm_nvfp4_call(checkpoint(shape))
    with pytest.raises(RuntimeError, match=message):
        fi.trtllm_fp4_block_scale_moe(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 6}, "multiple of 4"),
        ({"top_k": 4}, "greater than top_k"),
        ({"n_group": 2}, "takes groups"),
        ({"routing_method_type": 2}, "needs n_group"),
        ({"routing_method_type": 2, "n_group": 2, "topk_group": 1}, "at most 1 with these groups"),
    ],
)
def test_block_fp8_has_limits_of_its_own(change, message):
    tensors = [torch.zeros(5, 256).to(E4M3)] * 8
    with pytest.raises(RuntimeError, match=message):
        fi.trtllm_fp8_block_scale_moe(*tensors, **SIZES | change)


def test_padding_beyond_the_valid_sizes_is_not_read():
    padded = checkpoint()
    halves = {
        n: padded[n].unflatten(1, (2, -1))[:, :, :96].flatten(1, 2) for n in ("w13", "w13_scale")
    }
    valid = padded.replace(
        x=padded["x"][:, :192],
        w13=halves["w13"][..., :96],
        w13_scale=halves["w13_scale"][..., :12],
        w2=padded["w2"][:, :192, :48],
        w2_scale=padded["w2_scale"][:, :192, :6],
    )
    sizes = {"valid_hidden_size": 192, "valid_intermediate_size": 96}
    (y,) = fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(padded), **sizes)
    assert_same_bits(y, c_results(valid, numerics="trtllm")["y"])


def test_mxfp8_with_biases_and_a_second_gemm_of_the_valid_width():
    padded = checkpoint(format="mxfp8").replace(w13_bias=random(4, 256).float())
    narrow = {name: padded[name][:, :128].contiguous() for name in ("w2", "w2_scale")}
    padded = padded.replace(**narrow, w2_bias=random(4, 128, seed=1).float())
    arguments = {"fp8_quantization_type": 2, "use_shuffled_weight": True, "valid_hidden_size": 128}
    for gemm, name in (("gemm1", "w13"), ("gemm2", "w2")):
        data, scale, bias = shuffled(padded, name)
        arguments |= {f"{gemm}_weights": data.view(E4M3), f"{gemm}_bias": bias}
        arguments[f"{gemm}_weights_scale"] = scale
    tokens = fi.mxfp8_quantize(padded["x"], False)
    y = fi.trtllm_fp8_block_scale_moe(padded["logits"], None, *tokens, **SIZES | arguments)
    valid = padded.replace(
        x=padded["x"][:, :128], w13=padded["w13"][..., :128], w13_scale=padded["w13_scale"][..., :4]
    )
    assert_same_bits(y, c_results(valid, numerics="trtllm")["y"])


def test_per_die_shards():
    arguments = trtllm_nvfp4_call(checkpoint())
    names = [name for name in arguments if "_weights" in name]
    shards = [{n: arguments[n].chunk(2, 1)[die].contiguous() for n in names} for die in range(2)]
    freed = {name: torch.empty_like(arguments[name], device="meta") for name in names}
    (y,) = fi.trtllm_fp4_block_scale_moe(**arguments | freed, localized_weights=shards)
    assert_same_bits(y, fi.trtllm_fp4_block_scale_moe(**arguments)[0])


def test_a_narrow_output_and_no_tokens():
    case, output = checkpoint(), torch.empty(5, 200, dtype=torch.bfloat16)
    assert fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case), output=output)[0] is output
    assert_same_bits(output, c_results(case, numerics="trtllm")["y"][:, :200])
    empty = trtllm_nvfp4_call(case.replace(x=case["x"][:0], logits=case["logits"][:0]))
    assert fi.trtllm_fp4_block_scale_moe(**empty)[0].shape == (0, 256)
    assert fi.trtllm_fp4_block_scale_moe(**empty, do_finalize=False)[2].shape == (0,)


def test_set_numerics_overrides_the_preset():
    case = checkpoint()
    fi.set_numerics(intermediate="bf16")
    try:
        (y,) = fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case))
    finally:
        fi.set_numerics()
    assert_same_bits(y, c_results(case, numerics="trtllm intermediate=bf16")["y"])
    assert not torch.equal(y, fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(case))[0])


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "'tile_size'", {"tile_size": 8}),
        (ValueError, "cannot be torch.float16", {"hidden_states": torch.zeros(5, 256).half()}),
        (
            RuntimeError,
            "of mxfp4 weights",
            {"hidden_states": random(5, 256), "hidden_states_scale": None},
        ),
        (RuntimeError, "linear scales", {"hidden_states_scale": torch.zeros(128, 16).to(E4M3)}),
        (RuntimeError, "output2_scale_scalar is required", {"output2_scale_scalar": None}),
        (RuntimeError, r"must have shape \[4\]", {"output2_scale_scalar": torch.ones(1)}),
        (RuntimeError, "contiguous", {"output2_scale_scalar": torch.ones(1).expand(4)}),
        (RuntimeError, r"top_k \(5\)", {"top_k": 5}),
        (RuntimeError, "from offset 1", {"local_expert_offset": 1}),
        (RuntimeError, "Unspecified", {"routing_method_type": 10}),
        (ValueError, "int16", {"routing_replay_out": torch.zeros(5, 2).int()}),
        (ValueError, "at least 5", {"routing_replay_out": torch.zeros(4, 2).short()}),
        (ValueError, "DeepSeekV3", {"num_fused_shared_experts": 1}),
        (ValueError, "parallelism", {"num_fused_shared_experts": 1, "num_experts": 8}),
        (ValueError, "only for", {"activation_type": 4, "gemm1_alpha": torch.ones(4)}),
        (AssertionError, "at most 256", {"output": random(5, 264)}),
        (NotImplementedError, "PowLU", {"activation_type": 13}),
        (NotImplementedError, "swizzled", {"hidden_states_scale_layout": 0}),
        (NotImplementedError, "multiples of 16", {"valid_hidden_size": 200}),
    ],
)
def test_what_cannot_be_honoured_raises(error, message, change):
    with pytest.raises(error, match=message):
        fi.trtllm_fp4_block_scale_moe(**trtllm_nvfp4_call(checkpoint()) | change)


def test_routes_of_the_wrong_kind_are_refused():
    case = checkpoint()
    arguments = trtllm_fp4_arguments(case) | nvfp4_tokens(case["x"], static_scales(case)[0])
    ids, weights = routes_of(case)
    for routes in ((ids.long(), weights), (ids, weights.half()), ids.long()):
        with pytest.raises(AssertionError, match="topk_ids"):
            fi.trtllm_fp4_block_scale_routed_moe(routes, **arguments)
    with pytest.raises(TypeError, match="unless a tuple"):
        fi.trtllm_fp4_block_scale_routed_moe([ids, weights], **arguments)


def test_an_nvfp4_lora_delta_is_rounded_in_the_units_of_the_sums():
    case = one_scale_for_gate_and_up(checkpoint())
    arguments, routes = trtllm_nvfp4_call(case), tuple(routes_of(case))
    del arguments["routing_logits"]
    bias, units = random(256, seed=1), arguments["output1_scale_gate_scalar"][:, None]
    delta = bias.roll(128).expand(5, 2, 256).contiguous()
    y, *_ = fi.trtllm_fp4_block_scale_routed_moe(routes, **arguments, gemm1_lora_delta=delta)
    in_units = (bias.float() * (1 / units)).bfloat16().float()
    arguments["gemm1_bias"] = shuffled(case.replace(w13_bias=in_units), "w13")[2]
    assert_same_bits(y, fi.trtllm_fp4_block_scale_routed_moe(routes, **arguments)[0])


def routing_tables(ids, weights, first, experts, tile):
    """As an engine's kernel may fill them: the last expert and the last route come first."""
    rows, tokens, batches, limits = torch.full_like(ids, -1), [], [], []
    for expert in reversed(range(experts)):
        for routes in (ids == first + expert).nonzero().flip(0).split(tile):
            for token, slot in routes.tolist():
                rows[token, slot] = len(tokens)
                tokens.append(token)
            batches, limits = [*batches, expert], [*limits, len(tokens)]
            tokens += [-1] * (len(batches) * tile - len(tokens))
    lists = ([len(tokens)], [*tokens, 0], [0], [0], batches, limits, [len(batches)])
    total, tokens, *rest = (torch.tensor(table, dtype=torch.int32) for table in lists)
    slot = fi.fused_moe.core.TrtllmMoERoutingMetadataSlot
    return slot(tile, total, rows.view(-1), tokens, weights, *rest)


def test_the_layer_follows_routing_metadata_and_not_its_ids():
    case = checkpoint()
    arguments = trtllm_fp4_arguments(case, slice(1, 4))
    arguments |= nvfp4_tokens(case["x"], static_scales(case)[0])
    ids, weights = routes_of(case)
    slot, layer = routing_tables(ids, weights, 1, 3, 2), fi.trtllm_fp4_block_scale_routed_moe
    stale = arguments | {"topk_ids": (ids.roll(1, 0), weights * 2), "routing_metadata": slot}
    assert_same_bits(layer(**stale)[0], layer((ids, weights), **arguments)[0])

    rows, given_weights, row_map = layer(**stale, do_finalize=False)
    assert given_weights is weights and row_map is slot.expanded_idx_to_permuted_idx
    own_rows, _, own_map = layer((ids, weights), **arguments, do_finalize=False)
    assert_same_bits(rows[row_map[row_map >= 0]], own_rows[own_map[own_map >= 0]])

    for table in (slot.cta_idx_xy_to_mn_limit, slot.permuted_idx_to_token_idx, slot.tensors()[-1]):
        table -= 1
        with pytest.raises(RuntimeError, match="no CTA computes"):
            layer(**stale)
        table += 1
