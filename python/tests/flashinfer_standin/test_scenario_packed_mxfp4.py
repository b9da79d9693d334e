"""MXFP4 experts with biases and a clamped SwiGLU, and packed routing."""

import pytest
from flashinfer_engine import (
    E4M3,
    c_results,
    checkpoint,
    fi,
    random,
    routes_of,
    torch,
    trtllm_fp4_arguments,
    with_routes,
)
from support import assert_same_bits


def packed_by_vllm(ids, weights):
    """The weight's bits are ORed in as a signed number."""
    return ids << 16 | weights.bfloat16().view(torch.int16)


def gpt_oss_step(case, ids, weights, ep_rank=0, ep_size=1, **further):
    count = len(case["w13"]) // ep_size
    experts = slice(ep_rank * count, (ep_rank + 1) * count)
    arguments = trtllm_fp4_arguments(case, experts)
    x, x_scale = case["x"], None
    if case.metadata["act_format"] == "mxfp8":
        x, x_scale = fi.mxfp8_quantize(x, False)
        x_scale = x_scale.view(E4M3).reshape(len(x), -1)
    tile = fi.next_positive_power_of_2(int(ids.numel() // count * 1.3))
    arguments |= {
        "topk_ids": packed_by_vllm(ids, weights),
        "hidden_states": x,
        "hidden_states_scale": x_scale,
        "gemm1_alpha": case["swiglu_alpha"][experts],
        "gemm1_beta": case["swiglu_beta"][experts],
        "gemm1_clamp_limit": case["swiglu_limit"][experts],
        "intermediate_size": arguments["gemm2_weights"].shape[1],
        "tile_tokens_dim": min(max(tile, 8), 64),
        "routing_method_type": 1,
        "do_finalize": True,
        "output": torch.full_like(case["x"], torch.nan),
        "tune_max_num_tokens": 512,
    }
    fi.trtllm_fp4_block_scale_routed_moe(**arguments | further)
    return arguments["output"], torch.arange(experts.start, experts.stop, dtype=torch.int32)


def gpt_oss(act_format, shape="256,256,4,2"):
    case = checkpoint(shape, 6, format="mxfp4", act_format=act_format, activation="swiglu_oai")
    return case.replace(
        w13_bias=random(4, len(case["w13"][0]), seed=1, dtype=torch.float32),
        w2_bias=random(4, len(case["w2"][0]), seed=2, dtype=torch.float32),
        swiglu_alpha=torch.tensor([1.702, 1.0, 1.5, 2.0]),
        swiglu_beta=torch.tensor([1.0, 0.0, 0.5, -1.0]),
        swiglu_limit=torch.tensor([7.0, 0.5, 1.0, 0.25]),
    )


@pytest.mark.parametrize("act_format", ["bf16", "mxfp8"])
@pytest.mark.parametrize(("ep_rank", "ep_size"), [(0, 1), (0, 2), (1, 2)])
def test_mxfp4_experts_with_packed_routing(act_format, ep_rank, ep_size):
    case = gpt_oss(act_format)
    ids, weights = routes_of(case)
    output, kept = gpt_oss_step(case, ids, weights, ep_rank, ep_size)
    routed = with_routes(case, ids, weights.bfloat16())
    expected = c_results(routed, numerics="trtllm", keep=kept, local_expert_offset=int(kept[0]))
    assert_same_bits(output, expected["y"])


@pytest.mark.parametrize("act_format", ["bf16", "mxfp8"])
def test_the_mx_kernels_do_not_read_the_output_scalars(act_format):
    case = gpt_oss(act_format)
    scalars = dict.fromkeys(fi.fused_moe._formats.SCALARS, torch.full((4,), 3.0))
    scaled, _ = gpt_oss_step(case, *routes_of(case), **scalars)
    assert_same_bits(scaled, gpt_oss_step(case, *routes_of(case))[0])


def test_a_chunk_of_tokens_keeps_its_bits():
    case = gpt_oss("mxfp8")
    ids, weights = routes_of(case)
    chunk, _ = gpt_oss_step(case.replace(x=case["x"][4:]), ids[4:], weights[4:])
    assert_same_bits(chunk, gpt_oss_step(case, ids, weights)[0][4:])


def test_a_sign_extended_weight_loses_its_route():
    case = gpt_oss("bf16")
    ids, weights = routes_of(case)
    weights[0, 1], weights[3, 0] = -0.5, -0.0
    output, _ = gpt_oss_step(case, ids, weights)
    ids[0, 1] = ids[3, 0] = -1
    expected = c_results(with_routes(case, ids, weights.bfloat16()), numerics="trtllm")
    assert_same_bits(output, expected["y"])


def test_an_intermediate_size_read_from_the_wrong_axis_is_refused():
    case = gpt_oss("bf16", shape="256,128,4,2")
    with pytest.raises(RuntimeError, match=r"gemm1_weights must have shape \[4, 512, 128\]"):
        gpt_oss_step(case, *routes_of(case))
