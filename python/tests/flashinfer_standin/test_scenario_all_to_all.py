"""Expert parallelism over the one-sided all-to-all."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from flashinfer_engine import (
    E4M3,
    LINEAR,
    c_results,
    checkpoint,
    fi,
    kept,
    nvfp4_tokens,
    random,
    routes_of,
    share,
    static_scales,
    torch,
    trtllm_fp4_arguments,
    with_routes,
)
from support import assert_same_bits

import moebit

comm, expert_norm = fi.comm, fi.comm.mnnvl_cutedsl_moe_finalize


TOKEN_LIMIT = 8


def all_to_all(rank, ranks, top_k=2, experts=8, **options):
    mapping = comm.Mapping(ranks, rank, tp_size=ranks, moe_ep_size=ranks)
    return comm.MoeAlltoAll(mapping, TOKEN_LIMIT, top_k, experts, **options or {"hidden_size": 256})


def expert_parallel_step(case, exchange, tokens, longest, mode):
    """Yields where it needs the other ranks, and then its output."""
    x, (ids, weights) = case["x"][tokens], (t[tokens] for t in routes_of(case))
    ranks, encode = exchange.ep_size, static_scales(case)[0] if "w13_input_scale" in case else None
    if case.metadata.get("router_weight_on_input") == "x":
        x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
    if mode == "deferred":
        quantized = [x]
    elif mode == "mxfp8":
        data, scales = fi.mxfp8_quantize(x, False, alignment=128)
        quantized = [data, scales.view(len(x), 8)]
    elif mode == "per-token":
        data, scales, by_row = fi.nvfp4_quantize(x, 1 / 2688, LINEAR, per_token_activation=True)
        quantized = [data, scales, by_row[:, None]]
    else:
        quantized = list(nvfp4_tokens(x, encode).values())
    received = exchange.dispatch(
        token_selected_experts=ids,
        input_payloads=[*quantized, ids, weights],
        runtime_max_tokens_per_rank=longest,
        invalid_token_expert_id=-1,
        expert_id_payload_index=len(quantized),
    )
    yield
    *quantized, ids, weights = (payload.flatten(0, 1) for payload in received)
    if mode == "deferred":
        quantized = nvfp4_tokens(quantized[0], encode).values()
    data, scales, *by_row = quantized
    arguments = trtllm_fp4_arguments(case, share(case, exchange.ep_rank, ranks))
    if mode == "swizzled":  # as CUTLASS takes them
        experts = share(case, exchange.ep_rank, ranks)
        stored = {name: t for name, t in case.tensors.items() if name.startswith(("w13", "w2"))}
        y = moebit.moe(
            None,
            moebit.Weights(**stored, keep=range(experts.start, experts.stop)),
            x_data=data,
            x_scale=fi.nvfp4_block_scale_interleave(scales.view(torch.uint8)),
            x_scale_layout="128x4",
            topk_ids=ids,
            topk_weights=weights,
            num_experts=8,
            local_expert_offset=experts.start,
            numerics="trtllm",
        )
    else:
        (y,) = fi.trtllm_fp4_block_scale_routed_moe(
            (ids, weights),
            hidden_states=data,
            hidden_states_scale=scales.view(E4M3),
            per_token_scale=by_row[0][:, 0] if by_row else None,
            **arguments,
        )
    yield exchange.combine(payload=y.view(ranks, longest, -1), runtime_max_tokens_per_rank=longest)


def expected_over_ranks(case, ranks):
    """The ranks' rounded sums; with at most two slots, the order in which they add is no matter."""
    layer = with_routes(case, *routes_of(case)).replace(numerics="trtllm")
    parts = [c_results(layer, **kept(share(case, rank, ranks)))["y"] for rank in range(ranks)]
    return torch.stack(parts).float().sum(0).bfloat16()


def expert_parallel_layer(mode):
    if mode == "on-input":
        return checkpoint("256,128,8,1", 9, router_weight_on_input="x")
    case = checkpoint("256,128,8,2", 9, format="mxfp4" if mode == "mxfp8" else "nvfp4")
    if mode == "per-token":
        ones = dict.fromkeys(("w13_input_scale", "w2_input_scale"), torch.ones(1))
        return case.replace(per_token_scale=True, **ones)
    return case


@pytest.mark.parametrize(
    "mode", ["nvfp4", "swizzled", "per-token", "mxfp8", "deferred", "on-input"]
)
def test_expert_parallelism_over_the_all_to_all(mode):
    case, batches = expert_parallel_layer(mode), torch.arange(9).split([3, 0, 5, 1])
    top_k = int(case.metadata["top_k"])
    size = comm.moe_a2a_get_workspace_size_per_rank(4, TOKEN_LIMIT, 512 + 16 + 8 * top_k, 512)
    exchanges = [all_to_all(rank, 4, top_k, workspace_size_per_rank=size) for rank in range(4)]
    for longest in (5, TOKEN_LIMIT):
        pairs = zip(exchanges, batches, strict=True)
        steps = [expert_parallel_step(case, *pair, longest, mode) for pair in pairs]
        _, outputs = zip(*steps, strict=True)
        assert_same_bits(torch.cat(outputs), expected_over_ranks(case, 4))


def process_of_two(rank, store):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    case, tokens = expert_parallel_layer("nvfp4"), torch.arange(9).split(6)[rank]
    through_backend = comm.mnnvl.MnnvlConfig(comm.mnnvl.TorchDistBackend())
    for config in (None, through_backend):
        exchange = all_to_all(rank, 2, hidden_size=256, mnnvl_config=config)
        _, y = expert_parallel_step(case, exchange, tokens, 6, "nvfp4")
        assert_same_bits(y, expected_over_ranks(case, 2)[tokens])
    workspace = expert_norm.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(
        2, rank, 4, 1024, 2, group=None
    )
    assert workspace.check_support(True) and not workspace.check_support(rank == 0)
    torch.distributed.destroy_process_group()


def test_ranks_in_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(process_of_two, (tmp_path / "store",), nprocs=2)


def test_statistics_are_gathered_and_rows_without_a_token_marked():
    x, ids = random(2, 32), torch.tensor([[0, 7], [2, 3]], dtype=torch.int32)
    exchanges = [all_to_all(r, 4, hidden_size=32, eplb_stats_num_experts=3) for r in range(4)]
    received = [
        exchange.dispatch(ids, [x, ids], 3, 99, 1, torch.full((3,), rank, dtype=torch.int32))
        for rank, exchange in enumerate(exchanges)
    ]
    assert received[1][1][2].tolist() == [[2, 3], [99, 99], [99, 99]]
    assert exchanges[0].eplb_gathered_stats.tolist() == [[rank] * 3 for rank in range(4)]


def test_the_all_to_alls_phases_and_mistakes():
    x, ids = random(2, 256), torch.zeros(2, 2, dtype=torch.int32)
    exchange = all_to_all(0, 1)
    with pytest.raises(AssertionError, match="combine called before successful dispatch"):
        exchange.combine(x[None], 2)
    with pytest.raises(RuntimeError, match="before a dispatch"):
        exchange.get_combine_payload_tensor_in_workspace(2, 256, x.dtype)
    with pytest.raises(AssertionError, match="exceeds max_num_tokens"):
        exchange.dispatch(ids, [x], TOKEN_LIMIT + 1)
    with pytest.raises(ValueError, match="enable_rank_mask"):
        exchange.dispatch(ids, [x], 2, active_rank_mask=torch.ones(1, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="but needs"):
        exchange.dispatch(ids, [x.float()] * 2, TOKEN_LIMIT)
    (received,) = exchange.dispatch(ids, [x], 2)
    with pytest.raises(AssertionError, match="dispatch called twice without combine"):
        exchange.dispatch(ids, [x], 2)
    with pytest.raises(RuntimeError, match="not the workspace's combine region"):
        exchange.combine(received, 2, payload_in_workspace=True)
    assert_same_bits(exchange.combine(received, 2, use_low_precision=True), x.to(E4M3).bfloat16())


def test_ranks_that_cannot_meet_raise_instead_of_hanging():
    x, ids = random(2, 256), torch.zeros(2, 2, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="cannot reach the other 2"):
        all_to_all(0, 3).dispatch(ids, [x], 2)
    first, second = all_to_all(0, 2), all_to_all(1, 2)
    (received,) = first.dispatch(ids, [x], 2)
    with pytest.raises(RuntimeError, match="take turns"):
        first.combine(received, 2)
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="share a thread"):
        pool.submit(second.dispatch, ids, [x], 2).result()
