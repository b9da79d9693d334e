"""TensorRT-LLM's finalize fused with an all-reduce, a residual and a norm."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .._checks import HALVES, expect, refuse, require
from .._numerics import numerics_of
from ._workspace import AllReduceFusionWorkspace

MAX_COMM_SIZE = 2**31 - 2**21


class QuantizationSFLayout(IntEnum):
    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


class AllReduceFusionPattern(IntEnum):
    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5
    kMoEReductionARResidualRMSNorm = 6
    kMoEFinalizeARResidualRMSNorm = 7


def trtllm_create_ipc_workspace_for_all_reduce_fusion(
    tp_rank: int,
    tp_size: int,
    max_token_num: int,
    hidden_dim: int,
    use_fp32_lamport: bool = False,
    group: Any = None,
    create_metadata: bool = False,
    comm_backend: Any = None,
    use_symm_dev_mem: bool = False,
) -> tuple[Any, ...]:
    """A handle to destroy, and a tensor that stands for the kernels' table of pointers."""
    require(create_metadata or not use_symm_dev_mem, "use_symm_dev_mem needs metadata", ValueError)
    sizes = {"max_token_num": max_token_num, "hidden_dim": hidden_dim}
    group = comm_backend if group is None else group
    workspace = AllReduceFusionWorkspace("trtllm", tp_size, tp_rank, group=group, **sizes)
    pointers = torch.zeros(3 * tp_size + 1, dtype=torch.int64)
    pointers.moebit_workspace = workspace
    if not create_metadata:
        return [workspace], pointers
    metadata = {"tp_rank": tp_rank, "tp_size": tp_size, "use_fp32_lamport": use_fp32_lamport}
    return [workspace], pointers, *[[]] * use_symm_dev_mem, metadata | sizes


def trtllm_destroy_ipc_workspace_for_all_reduce_fusion(
    workspace: list[AllReduceFusionWorkspace], group: Any = None
) -> None:
    for handle in workspace:
        handle.destroy()


def check_routes(rows: Tensor, row_map: Tensor, weights: Tensor | None, residual: Tensor) -> None:
    expect("the experts' rows", rows, HALVES, [len(rows), residual.shape[-1]], ValueError)
    require(row_map.ndim == 2, "expanded_idx_to_permuted_idx must be [tokens, top_k]", ValueError)
    shape = [len(residual), row_map.shape[1]]
    expect("expanded_idx_to_permuted_idx", row_map, torch.int32, shape, ValueError)
    # The kernels would read the bytes of any other type as this one.
    expect("expert_scale_factor", weights, rows.dtype, shape, ValueError)


def trtllm_moe_finalize_allreduce_fusion(
    allreduce_in: Tensor,
    residual_in: Tensor,
    norm_weight: Tensor,
    expanded_idx_to_permuted_idx: Tensor,
    norm_out: Tensor | None,
    residual_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    workspace_ptrs: Tensor,
    launch_with_pdl: bool,
    world_rank: int,
    world_size: int,
    eps: float,
    shared_expert_output: Tensor | None,
    expert_scale_factor: Tensor | None,
    routed_scaling_factor: float | None,
    weight_bias: float | None = None,
) -> None:
    if quant_out is not None or scale_out is not None:
        raise refuse("quant_out, whose global scale FlashInfer never sets")
    require(norm_out is not None or residual_out is not None, "give an output")
    size = residual_in.nbytes * world_size
    require(size <= MAX_COMM_SIZE, f"{size} bytes exceed the limit of {MAX_COMM_SIZE}", ValueError)
    workspace = getattr(workspace_ptrs, "moebit_workspace", None)
    if workspace is None or (workspace.rank, workspace.world_size) != (world_rank, world_size):
        raise ValueError(f"workspace_ptrs was not made for rank {world_rank} of {world_size}")
    fits = workspace.is_buffer_size_sufficient(world_size, *residual_in.shape)
    require(fits, f"the workspace is too small for {list(residual_in.shape)}", ValueError)
    check_routes(allreduce_in, expanded_idx_to_permuted_idx, expert_scale_factor, residual_in)
    workspace.finalize(
        allreduce_in,
        expanded_idx_to_permuted_idx,
        expert_scale_factor,
        variant="trtllm_allreduce",
        numerics=numerics_of("trtllm"),
        routed_scale=routed_scaling_factor,
        shared_output=shared_expert_output,
        residual=residual_in,
        norm_weight=norm_weight,
        eps=eps,
        gain_center=weight_bias,
        residual_out=residual_out,
        norm_out=norm_out,
    )
