"""CuteDSL NVFP4 experts: four activations, per-token scales and per-die shards."""

import itertools

import pytest
from flashinfer_engine import (
    LINEAR,
    c_results,
    checkpoint,
    cutedsl_matrices,
    fi,
    one_scale_for_gate_and_up,
    routes_of,
    torch,
    with_routes,
)
from support import assert_same_bits

PER_TOKEN_BASE = 1 / 2688
OAI = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 0.75}
ACTIVATIONS = {
    "silu": ("silu", 3, {}),
    "clamped": ("silu", 3, {"swiglu_limit": 0.75}),
    "gpt-oss": ("swiglu_oai", 3, OAI),
    "relu2": ("relu2", 6, {}),
    "situ": ("situ", 3, {"situ_beta": 0.5}),
    "situ-linear": ("situ", 3, {"situ_beta": 0.5, "situ_linear_beta": 0.75}),
    "gelu": ("gelu_tanh", 8, {}),
}


def cutedsl_layer(activation, per_token=False):
    name, _, constants = ACTIVATIONS[activation]
    case = checkpoint("256,128,4,3", activation=name, per_token_scale=per_token, **constants)
    case = case.replace(**dict.fromkeys(OAI) | {"situ_linear_beta": None} | constants)
    case = case.replace(w13_bias=None, w2_bias=None, numerics="cutedsl")
    case = one_scale_for_gate_and_up(case) if case["w13_global_scale"].ndim == 2 else case
    return with_routes(case, *routes_of(case))


def cutedsl_step(case, activation, experts=slice(0, 4), **further):
    _, activation_type, constants = ACTIVATIONS[activation]
    if case.metadata.get("per_token_scale") == "1":
        x, x_sf, row_scales = fi.nvfp4_quantize(
            case["x"], PER_TOKEN_BASE, sfLayout=LINEAR, per_token_activation=True
        )
        a13 = a2 = 1
        scales = {"per_token_scale": row_scales, "fc2_input_scale": torch.tensor([PER_TOKEN_BASE])}
    else:
        a13, a2 = case["w13_input_scale"].max(), case["w2_input_scale"].max()
        x, x_sf = fi.nvfp4_quantize(case["x"], 1 / a13, sfLayout=LINEAR)
        scales = {"fc2_input_scale": (1 / a2).reshape(1)}
    stacks = (case[name][experts] for name in ("w13", "w13_scale", "w2", "w2_scale"))
    output = torch.full_like(case["x"], torch.nan, dtype=further.pop("dtype", torch.bfloat16))
    arguments = {
        "x": x,
        "x_sf": x_sf.unsqueeze(-1),
        "token_selected_experts": case["topk_ids"],
        "token_final_scales": case["topk_weights"],
        **cutedsl_matrices(*stacks, gated=activation != "relu2"),
        "w1_alpha": case["w13_global_scale"][experts] * a13,
        "w2_alpha": case["w2_global_scale"][experts] * a2,
        "num_experts": 4,
        "top_k": 3,
        "num_local_experts": experts.stop - experts.start,
        "local_expert_offset": experts.start,
        "output_dtype": output.dtype,
        "moe_output": output,
        "autotune_use_cuda_graph": True,
        "activation_type": activation_type,
    }
    fi.cute_dsl_fused_moe_nvfp4(**arguments | scales | constants | further)
    return output


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("per_token", [False, True], ids=["static", "per-token"])
def test_cutedsl_activations(activation, per_token):
    case = cutedsl_layer(activation, per_token)
    # The tokens come from the CUDA quantizer, and the intermediate from CuteDSL's.
    recipes = {"recipe": "flashinfer", "requantize_recipe": "vllm" if per_token else "cutedsl"}
    assert_same_bits(cutedsl_step(case, activation), c_results(case, **recipes)["y"])


def test_cutedsl_on_the_second_rank_in_fp16_and_in_two_stages():
    case = cutedsl_layer("silu")
    rank = {"keep": torch.tensor([2, 3], dtype=torch.int32), "local_expert_offset": 2}
    assert_same_bits(cutedsl_step(case, "silu", slice(2, 4)), c_results(case, **rank)["y"])
    half = cutedsl_step(case, "silu", dtype=torch.float16)
    assert_same_bits(half, c_results(case, out_dtype="f16")["y"])
    ordered = cutedsl_step(case, "silu", use_fused_finalize=False)
    assert_same_bits(ordered, c_results(case, combine="ordered")["y"])
    assert not torch.equal(ordered, cutedsl_step(case, "silu"))


@pytest.mark.parametrize(("freed", "overlap"), list(itertools.product([False, True], repeat=2)))
def test_cutedsl_with_per_die_shards(freed, overlap):
    """Each die has half of each GEMM's output rows, cut before they are laid out."""
    case = cutedsl_layer("gpt-oss")
    shards = [
        cutedsl_matrices(
            *(
                case[n].unflatten(1, (2, 2, -1))[:, :, die].flatten(1, 2)
                for n in ("w13", "w13_scale")
            ),
            *(case[n].chunk(2, 1)[die] for n in ("w2", "w2_scale")),
        )
        for die in range(2)
    ]
    options = {
        "localized_weights": shards,
        "localized_streams": [object(), object()],
        "localized_sm_count": 100,
        "localized_allow_nonlocalized": not freed,
        "localized_memset_stream": object() if overlap else None,
    }
    if freed:
        options |= cutedsl_matrices(
            *(case[n].clone() for n in ("w13", "w13_scale", "w2", "w2_scale"))
        )
        for name in shards[0]:
            options[name] = torch.empty_like(options[name], device="meta")
    assert_same_bits(cutedsl_step(case, "gpt-oss", **options), c_results(case)["y"])


def test_bf16_tokens_through_each_front_end():
    from moebit.flashinfer.fused_moe.cute_dsl.blackwell import moe_w4a16

    case = cutedsl_layer("silu")
    case = case.replace(act_format="bf16", w13_input_scale=None, w2_input_scale=None)
    arguments = {
        "x": case["x"],
        "token_selected_experts": case["topk_ids"],
        "token_final_scales": case["topk_weights"],
        **cutedsl_matrices(*(case[name] for name in ("w13", "w13_scale", "w2", "w2_scale"))),
        "w1_alpha": case["w13_global_scale"],
        "w2_alpha": case["w2_global_scale"],
    }
    expected, output = c_results(case)["y"], torch.full_like(case["x"], torch.nan)
    wrapper = fi.CuteDslMoEWrapper(4, 3, 256, 128, quant_mode="w4a16")
    assert moe_w4a16.DEFAULT_W4A16_MOE_TACTIC in wrapper.get_valid_tactics()
    assert_same_bits(wrapper.run(x_sf=None, fc2_input_scale=None, **arguments), expected)
    arguments |= {"num_experts": 4, "num_local_experts": 4, "local_expert_offset": 0}
    arguments |= {"use_fused_finalize": True, "enable_pdl": False, "activation_type": 3}
    moe_w4a16.launch_w4a16_moe(moe_output=output, swiglu_alpha=1.0, **arguments)
    assert_same_bits(output, expected)


def test_situ_is_not_an_activation_type_of_cutedsl():
    case = cutedsl_layer("situ")
    with pytest.raises(ValueError, match="SiTU is Swiglu with situ_beta"):
        cutedsl_step(case, "situ", activation_type=10)
    with pytest.raises(ValueError, match="situ_linear_beta requires situ_beta"):
        cutedsl_step(case, "situ-linear", situ_beta=None)
