"""Finalize fused with an all-reduce."""

import sys

import pytest
from flashinfer_engine import (
    c_results,
    fi,
    random,
    torch,
)
from support import assert_same_bits

import moebit

comm = fi.comm


def all_reduce_case(variant):
    case = moebit.Case.generate(
        "finalize", shape="256,16,8,4", tokens=3, variant=variant
    ).to_torch()
    rows, ranks = case["gemm2_permuted"][..., :256].contiguous(), len(case["gemm2_permuted"])
    return ranks, case.replace(
        gemm2_permuted=rows,
        expert_weights=case["expert_weights"].bfloat16(),
        shared_output=random(ranks, 3, 256, seed=1),
        routed_scale=2.5,
        gain_center=1,
        eps=1e-5,
        numerics=variant.removesuffix("_allreduce"),
    )


def test_trtllm_finalize_all_reduce():
    ranks, case = all_reduce_case("trtllm_allreduce")
    create, outputs = (
        comm.trtllm_create_ipc_workspace_for_all_reduce_fusion,
        random(ranks, 2, 3, 256),
    )
    for rank, (_, pointers) in enumerate([create(rank, ranks, 3, 256) for rank in range(ranks)]):
        comm.trtllm_moe_finalize_allreduce_fusion(
            *(case["gemm2_permuted"][rank], case["residual"], case["norm_weight"]),
            *(case["expanded_idx_to_permuted_idx"][rank], *outputs[rank], None, None, pointers),
            *(
                False,
                rank,
                ranks,
                1e-5,
                case["shared_output"][rank],
                case["expert_weights"],
                2.5,
                1.0,
            ),
        )
    expected = c_results(case)
    for norm, residual in outputs:
        assert_same_bits(norm, expected["norm"])
        assert_same_bits(residual, expected["residual"])


@pytest.mark.parametrize("backend", ["trtllm", "cutedsl"])
def test_allreduce_fusion_takes_its_arithmetic_from_the_workspace(backend):
    ranks, case = all_reduce_case(f"{backend}_allreduce")
    if backend == "trtllm":
        case = case.replace(routed_scale=None)
        create = comm.create_allreduce_fusion_workspace
        workspaces = [create("auto", ranks, rank, 3, 256, torch.bfloat16) for rank in range(ranks)]
    else:
        built = {"top_k": 4, "rms_eps": 1e-5, "routed_scaling_factor": 2.5, "weight_bias": 1.0}
        create = comm.MNNVLCuteDSLAllReduceFusionWorkspace
        workspaces = [create(ranks, rank, 3, 256, torch.bfloat16, **built) for rank in range(ranks)]
    norm = {"residual_in": case["residual"], "rms_gamma": case["norm_weight"]}
    norm |= {"rms_eps": 1e-5, "weight_bias": 1.0}
    results = [
        comm.allreduce_fusion(
            case["gemm2_permuted"][rank],
            workspace,
            comm.AllReduceFusionPattern.kMoEFinalizeARResidualRMSNorm,
            expanded_idx_to_permuted_idx=case["expanded_idx_to_permuted_idx"][rank],
            expert_scale_factor=case["expert_weights"],
            shared_expert_output=case["shared_output"][rank],
            **norm,
        )
        for rank, workspace in enumerate(workspaces)
    ]
    assert_same_bits(results[0], c_results(case)["norm"])
    with pytest.raises(NotImplementedError, match="pattern 3"):
        comm.allreduce_fusion(case["residual"], workspaces[0], 3, **norm)


@pytest.mark.parametrize("fp32_acc", [False, True])
def test_the_plain_all_reduce_and_its_norm(fp32_acc):
    x, residual, gain = random(4, 3, 256), random(3, 256, seed=1), random(256, seed=2)
    workspaces = [comm.create_allreduce_fusion_workspace("trtllm", 4, r, 3, 256) for r in range(4)]
    terms = x.float() if fp32_acc else x
    expected = (terms[0] + terms[1] + terms[2] + terms[3]).bfloat16()
    pairs = list(zip(x, workspaces, strict=True))
    sums = [comm.allreduce_fusion(*pair, 0, fp32_acc=fp32_acc) for pair in pairs]
    assert_same_bits(sums[0], expected)
    options = {"fp32_acc": fp32_acc, "residual_in": residual, "rms_gamma": gain}
    norms = [comm.allreduce_fusion(*pair, 1, **options) for pair in pairs]
    assert_same_bits(norms[0], fi.rmsnorm(expected + residual, gain))


def test_tensor_parallel_rows_are_summed_before_their_norm(monkeypatch):
    module = sys.modules[comm.tp_moe_finalize_rmsnorm.__module__]
    rows, weights, gain = random(4, 20, 4104), random(2, 8, seed=1), random(4096, seed=2)
    row_maps = torch.stack([torch.arange(20).roll(3 * rank)[:16] for rank in range(4)]).int()
    row_maps[1, 5], outputs, workspaces = -1, random(4, 2, 4096), [{} for _ in range(4)]
    calls = [(rows[r], weights, row_maps[r].view(2, 8), gain, outputs[r]) for r in range(4)]
    monkeypatch.setattr(module.dist, "get_world_size", lambda group: 4)
    for rank, workspace in enumerate(workspaces):
        monkeypatch.setattr(module, "_workspace", workspace)
        monkeypatch.setattr(module.dist, "get_rank", lambda group, rank=rank: rank)
        assert not comm.supports_tp_moe_finalize_rmsnorm(*calls[rank])
        assert comm.init_tp_moe_finalize_rmsnorm()
    norm = {"eps": 1e-5, "gain_center": 1.0, "weight_before_norm": False}
    for call, workspace in zip(calls, workspaces, strict=True):
        monkeypatch.setattr(module, "_workspace", workspace)
        comm.tp_moe_finalize_rmsnorm(*call, **norm)

    parts = [rows[r, row_maps[r], :4096].float() * (row_maps[r, :, None] >= 0) for r in range(4)]
    order = torch.arange(16).int().view(2, 8)
    norm |= {"variant": "expert_norm", "norm_weight": gain, "numerics": "cutedsl"}
    for output in outputs:
        assert_same_bits(output, moebit.finalize(sum(parts).bfloat16(), order, weights, **norm).y)
    assert not comm.supports_tp_moe_finalize_rmsnorm(rows[0, :, :2048], *calls[0][1:])
