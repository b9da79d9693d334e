"""What models put around their experts, against cases and against transformers' own blocks."""

import importlib

import numpy as np
import pytest
from support import assert_same_bits, normal, solved

import moebit

torch = pytest.importorskip("torch")

HIDDEN, TOKENS = 64, 12


@pytest.mark.parametrize(
    "keys",
    [
        {"shared_format": "fp8_block", "format": "mxfp4"},
        {"shared_activation": "relu2", "latent_format": "fp8_tensor", "latent_norm_eps": 0.25},
        {"format": "int4_g128", "routing_method": "grouped_topk", "scoring": "sqrtsoftplus"},
    ],
    ids=str,
)
def test_a_layer_and_a_module_follow_the_case(keys):
    case, results = solved("moe", **keys)
    assert_same_bits(moebit.Layer.from_case(case)(case["x"], logits=case["logits"]), results["y"])
    case = case.to_torch("cpu")
    module = importlib.import_module("moebit.nn").MoE.from_case(case)
    module.load_state_dict(module.state_dict())
    assert_same_bits(module(case["x"], logits=case["logits"]), results["y"])


@pytest.mark.parametrize("act_format", ["mxfp8", "bf16"])
def test_unstated_keys_follow_the_routed_experts_as_in_a_case(act_format):
    case, _ = solved("moe", format="mxfp4", shared_format="fp8_block", swiglu_limit=0.5)
    unstated = ("shared_act_format", "shared_activation", "shared_scale_terms")
    case = case.replace(act_format=act_format, **dict.fromkeys(unstated))
    y = moebit.Layer.from_case(case)(case["x"], logits=case["logits"])
    assert_same_bits(y, case.run().results["y"])
    stated = {"shared_act_format": "bf16" if act_format == "bf16" else "fp8_block"}
    assert_same_bits(y, case.replace(shared_swiglu_limit=0.5, **stated).run().results["y"])


def block_of(family, block, config, *arguments, **settings):
    """A block with random weights that BF16 holds exactly, and those weights."""
    transformers = pytest.importorskip("transformers")
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = getattr(transformers, config)(hidden_size=HIDDEN, **settings)
    config._experts_implementation = "eager"
    made = getattr(module, block)(config, *arguments).eval()
    torch.manual_seed(0)
    state = {}
    for name, tensor in made.state_dict().items():
        if tensor.is_floating_point():
            scale = 0.15 if tensor.ndim > 1 and "norm" not in name else 0.5
            tensor.copy_((torch.randn_like(tensor) * scale).bfloat16())
        state[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
    return made, state


def experts_of(state):
    return {"w13": state["experts.gate_up_proj"], "w2": state["experts.down_proj"]}


def shared_of(state, name):
    gate, up, down = (state[f"{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
    return {"shared_w13": torch.cat([gate, up])[None], "shared_w2": down[None]}


def assert_matches(block, arguments, **inputs):
    x = torch.randn(1, TOKENS, HIDDEN).bfloat16()
    with torch.no_grad():
        expected = block(x.float(), *inputs.values())
    y = importlib.import_module("moebit.nn").MoE(format="bf16", top_k=2, **arguments)(x, **inputs)
    assert ((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.015


def test_muse_spark():
    sizes = {"moe_hidden_size": 32, "moe_intermediate_size": 48, "num_local_experts": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    block, state = block_of(
        "muse_spark", "MuseSparkMoE", "MuseSparkTextConfig", num_experts_per_tok=2, **sizes
    )
    arguments = experts_of(state) | {
        "routing_method": "minimax2",
        "gate_weight": state["gate.weight"],
        "routing_bias": state["gate.e_score_correction_bias"],
        "logit_scale": block.config.output_multiplier,
        "routed_scaling_factor": block.config.routed_scaling_factor,
        "latent_w13": state["pre_expert_proj.weight"][None],
        "latent_w2": state["post_expert_proj.weight"][None],
        "latent_in_norm_weight": 1 + state["pre_expert_norm.weight"].float(),
        "latent_norm_eps": block.config.rms_norm_eps,
        "finalize_variant": "expert_norm",
        "norm_weight": state["experts.post_expert_norm.weight"],
        "gain_center": 1,
        "weight_before_norm": True,
        "eps": block.config.post_norm_eps,
    }
    assert_matches(block, arguments)


def test_qwen_gates_its_shared_expert():
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 80, "num_experts": 8}
    block, state = block_of(
        "qwen2_moe", "Qwen2MoeSparseMoeBlock", "Qwen2MoeConfig", num_experts_per_tok=2, **sizes
    )
    arguments = experts_of(state) | shared_of(state, "shared_expert")
    arguments |= {"routing_method": "default", "gate_weight": state["gate.weight"]}
    assert_matches(block, arguments | {"shared_gate_weight": state["shared_expert_gate.weight"]})


def test_deepseek_v4_routes_by_a_hash():
    sizes = {"moe_intermediate_size": 32, "n_routed_experts": 8, "vocab_size": 20}
    block, state = block_of(
        "deepseek_v4",
        "DeepseekV4SparseMoeBlock",
        "DeepseekV4Config",
        0,
        num_experts_per_tok=2,
        swiglu_limit=1.0,
        **sizes,
    )
    block.gate.tid2eid.copy_(torch.rand(20, 8).argsort()[:, :2])
    arguments = experts_of(state) | shared_of(state, "shared_experts")
    arguments |= {
        "routing_method": "grouped_topk",
        "scoring": "sqrtsoftplus",
        "gate_weight": state["gate.weight"],
        "hash_table": block.gate.tid2eid,
        "routed_scaling_factor": block.gate.routed_scaling_factor,
        "swiglu_limit": 1.0,
    }
    assert_matches(block, arguments, token_ids=torch.randint(20, (1, TOKENS)))


def test_ergo_gives_each_expert_its_own_norm():
    sizes = {"moe_intermediate_size": 32, "shared_intermediate_size": 48, "num_experts": 8}
    block, state = block_of("ergo", "ErgoMoE", "ErgoConfig", num_experts_per_tok=2, **sizes)
    arguments = {
        "activation": "relu2",
        "w13": state["experts.up_proj"].mT.contiguous(),
        "w2": state["experts.down_proj"].mT.contiguous(),
        "expert_norm_weight": state["experts.post_expert_norm.weight"],
        "shared_w13": state["shared_experts.up_proj.weight"][None],
        "shared_w2": state["shared_experts.down_proj.weight"][None],
        "shared_expert_norm_weight": state["shared_experts.norm.weight"][None],
        "finalize_variant": "expert_norm",
        "eps": block.experts.post_expert_norm.eps,
        "routing_method": "minimax2",
        "gate_weight": state["gate.linear.weight"],
        "routing_bias": state["gate.e_score_correction_bias"],
        "routed_scaling_factor": block.gate.routed_scaling_factor,
    }
    assert_matches(block, arguments)


@pytest.mark.parametrize(
    ("format", "dtype", "group"),
    [("int4", torch.bfloat16, 32), ("int4_g128_fp16", torch.float16, 128)],
)
def test_int4_has_the_bits_of_compressed_tensors(format, dtype, group):
    tools = pytest.importorskip("compressed_tensors.quantization")
    utils = importlib.import_module("compressed_tensors.quantization.utils")
    torch.manual_seed(0)
    x = (torch.randn(64, 256) * torch.logspace(-6, 2, 64)[:, None]).to(dtype)
    x[3, :group] = 0
    scheme = tools.QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=group)
    scale, zero = utils.calculate_qparams(*x.view(64, -1, group).aminmax(dim=-1), scheme)
    codes = tools.quantize(x, scale, zero, scheme, dtype=torch.int8)
    ours = moebit.quantize(x, format)
    assert_same_bits(ours.scale, scale)
    nibbles = (codes + 8).to(torch.uint8)
    assert_same_bits(ours.data, nibbles[:, ::2] | nibbles[:, 1::2] << 4)
    values = moebit.dequantize(ours.data, ours.scale, format, out_dtype=dtype)
    assert_same_bits(values, codes * scale.repeat_interleave(group, 1))


@pytest.mark.parametrize("scheme", moebit.choices("scheme"))
def test_a_hash_and_a_gated_shared_expert_run_across_ranks(scheme):
    router = {"routing_method": "grouped_topk", "scoring": "sqrtsoftplus"}
    case, _ = solved("moe", format="bf16", shared_format="bf16", tokens=7, **router)
    case = case.replace(
        hash_table=np.array([[0, 3], [2, 1], [3, 2]]),
        token_ids=np.array([2, 0, 1, 1, 0, 2, 1]),
        shared_gate_weight=normal(1, 128) / 8,
    )
    whole = case.run().results["y"].astype(np.float32)
    split = case.replace(parallel=scheme, ranks=2).run().results["y"].astype(np.float32)
    assert (np.linalg.norm(split - whole, axis=1) < 0.01 * np.linalg.norm(whole, axis=1)).all()


def test_latent_projections_are_refused_across_ranks():
    case, _ = solved("moe", latent_format="bf16")
    with pytest.raises(moebit.UnsupportedError, match="a latent projection does not run across"):
        case.replace(parallel="ep", ranks=2).run()


def test_the_parts_decide_which_inputs_are_read():
    case, _ = solved("moe", format="mxfp4", shared_format="fp8_block", latent_format="nvfp4")
    powers = case.replace(scale_type="ue8m0")
    assert powers.run().results["y"].tobytes() != case.run().results["y"].tobytes()
    with pytest.raises(moebit.InvalidError, match="scale_type has no effect"):
        powers.replace(shared_act_format="bf16").run()
    with pytest.raises(moebit.InvalidError, match="latent_w13_input_scale has no effect"):
        case.replace(latent_act_format="bf16").run()
