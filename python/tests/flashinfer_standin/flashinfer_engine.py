"""What an engine does around FlashInfer, for the tests of the stand-in.

Weights go from checkpoint order through FlashInfer's layout functions. Expected bits come from the
checkpoint itself, as a case that C runs on the reference backend.
"""

import pytest

import moebit

torch = pytest.importorskip("torch")

import moebit.flashinfer as fi  # noqa: E402

E4M3 = torch.float8_e4m3fn
LINEAR = fi.SfLayout.layout_linear


def checkpoint(shape="256,128,4,2", tokens=5, seed=0, **keys):
    case = moebit.Case.generate("moe", shape=shape, tokens=tokens, seed=seed, **keys).to_torch()
    return case.replace(**{name: tensor.clone() for name, tensor in case.tensors.items()})


def one_scale_for_gate_and_up(case):
    scales = case["w13_global_scale"]
    return case.replace(w13_global_scale=scales.reshape(len(scales), -1)[:, 0].contiguous())


def with_routes(case, ids, weights):
    absent = dict.fromkeys(("logits", "routing_bias", "routing_method", "top_k"))
    return case.replace(**absent, topk_ids=ids, topk_weights=weights)


def routes_of(case):
    return moebit.route(case["logits"], int(case.metadata["top_k"]))


def c_results(case, stages=False, **items):
    # FlashInfer ignores what its kernel does not read.
    solved = case.replace(**items).upgrade().run(stages=stages, context=moebit.Context("ref"))
    return solved.to_torch().results


def random(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def up_first(tensor):
    return tensor.roll(tensor.shape[1] // 2, 1)


def local(case, name, experts):
    """Per-expert input scales are the rank's; one for the layer is everyone's."""
    return case[name] if len(case[name]) == 1 else case[name][experts]


def static_scales(case, experts=slice(None)):
    """The tokens' encode multiplier, and TRT-LLM-gen's three scalars."""
    a13, a2 = (local(case, f"{name}_input_scale", experts).max() for name in ("w13", "w2"))
    pairs = case["w13_global_scale"].view(len(case["w13"]), -1)[experts]
    linear_up = case.metadata["activation"] not in ("situ", "relu2")
    return (1 / a13).reshape(1), {
        "output1_scale_scalar": (a13 * pairs[:, -1] if linear_up else pairs[:, -1] ** 0) / a2,
        "output1_scale_gate_scalar": a13 * pairs[:, 0],
        "output2_scale_scalar": a2 * case["w2_global_scale"][experts],
    }


def shuffled(case, name, experts=slice(None)):
    """Data, scales and biases through the cached indices."""
    gated = name == "w13" and case.metadata["activation"] != "relu2"
    core, cache, prepared = fi.fused_moe.core, {}, []
    for part in ("", "_scale", "_bias"):
        if name + part not in case:
            prepared.append(None)
            continue
        stack = case[name + part][experts]
        stack = stack.float()[..., None] if part == "_bias" else stack.view(torch.uint8)
        stack = up_first(stack) if gated else stack
        if name == "w13":
            order = core._maybe_get_cached_w3_w1_permute_indices(cache, stack[0], 128, None, gated)
        else:
            order = core.get_w2_permute_indices_with_cache(cache, stack[0], 128)
        stack = stack[:, order].contiguous()
        if part == "_scale":
            stack = fi.block_scale_interleave(stack).view(E4M3).view(len(stack), len(order), -1)
        prepared.append(stack[..., 0] if part == "_bias" else stack)
    return prepared


def trtllm_fp4_arguments(case, experts=slice(None)):
    """All but the tokens and the routing."""
    arguments = dict.fromkeys(("routing_bias", "n_group", "topk_group", "routed_scaling_factor"))
    arguments |= dict.fromkeys(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"))
    arguments |= dict.fromkeys(fi.fused_moe._formats.SCALARS)
    for gemm, name in (("gemm1", "w13"), ("gemm2", "w2")):
        keys = (f"{gemm}_weights", f"{gemm}_weights_scale", f"{gemm}_bias")
        arguments |= zip(keys, shuffled(case, name, experts), strict=True)
    if case.metadata["format"] == "nvfp4":
        arguments |= static_scales(case, experts)[1]
    return arguments | {
        "num_experts": int(case.metadata["num_experts"]),
        "top_k": int(case.metadata["top_k"]),
        "intermediate_size": 2 * case["w2"].shape[2],
        "local_expert_offset": experts.start or 0,
        "local_num_experts": len(arguments["gemm1_weights"]),
    }


def nvfp4_tokens(x, encode_scale):
    data, scales = fi.fp4_quantize(x, encode_scale, is_sf_swizzled_layout=False)
    return {"hidden_states": data, "hidden_states_scale": scales.view(E4M3)}


def trtllm_nvfp4_call(case):
    """The arguments of trtllm_fp4_block_scale_moe for a case that routes by renormalize."""
    tokens = nvfp4_tokens(case["x"], static_scales(case)[0])
    routing = {"routing_logits": case["logits"], "routing_method_type": 1}
    return trtllm_fp4_arguments(case) | tokens | routing


def cutedsl_matrices(w13, w13_scale, w2, w2_scale, gated=True, block=16):
    """From gate rows and then up rows."""
    matrices = {}
    for name, data, scale in (("w1_weight", w13, w13_scale), ("w2_weight", w2, w2_scale)):
        data, scale = data.contiguous(), scale.view(torch.uint8).contiguous()
        if gated and name == "w1_weight":
            data, scale = (
                up_first(tensor).unflatten(1, (2, -1, 64)).transpose(1, 2).flatten(1, 3)
                for tensor in (data, scale)
            )
        experts, rows, cols = data.shape
        matrices[name] = data.contiguous()
        matrices[f"{name}_sf"] = fi.cute_dsl.utils.convert_sf_to_mma_layout(
            fi.block_scale_interleave(scale.contiguous()), rows, 2 * cols, experts, block
        )
    return matrices


def on_device(arguments, device):
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


def share(case, rank, ranks):
    count = len(case["w13"]) // ranks
    return slice(rank * count, (rank + 1) * count)


def kept(experts):
    ids = torch.arange(experts.start, experts.stop, dtype=torch.int32)
    return {"keep": ids, "local_expert_offset": experts.start}
