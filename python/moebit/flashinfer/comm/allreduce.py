"""The all-reduce with a residual and a norm, whose workspace decides the arithmetic."""

from typing import Any

import torch
from torch import Tensor

from .._calls import present
from .._checks import refuse, require
from .._numerics import numerics_of
from ._workspace import AllReduceFusionWorkspace
from .mnnvl_cutedsl_ar import MNNVLCuteDSLAllReduceFusionWorkspace
from .trtllm_ar import AllReduceFusionPattern, check_routes

PLAIN = AllReduceFusionPattern.kAllReduce
NORM = AllReduceFusionPattern.kARResidualRMSNorm
FINALIZE = AllReduceFusionPattern.kMoEFinalizeARResidualRMSNorm
PATTERNS = {
    "trtllm": (PLAIN, NORM, FINALIZE),
    "mnnvl": (PLAIN, NORM),
    "mnnvl-cutedsl": (NORM, FINALIZE),
}


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: Any = None,
    force_oneshot_support: bool = False,
    group: Any = None,
) -> AllReduceFusionWorkspace:
    """The automatic choice of a backend is trtllm."""
    require(backend in ("auto", "trtllm", "mnnvl"), f"there is no backend {backend!r}", ValueError)
    if world_size is None or rank is None or max_token_num is None or hidden_dim is None:
        raise ValueError("world_size, rank, max_token_num and hidden_dim are required")
    backend, group = backend.replace("auto", "trtllm"), comm_backend if group is None else group
    return AllReduceFusionWorkspace(backend, world_size, rank, max_token_num, hidden_dim, group)


def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
) -> Tensor:
    """The sum for the pattern kAllReduce, and otherwise the norm. Patterns 0, 1 and 7 are here."""
    if pattern not in PATTERNS[workspace.backend] or quant_out is not None or scale_out is not None:
        raise refuse(
            f"the pattern {pattern}, or quantized outputs, on a {workspace.backend} workspace"
        )
    row_map, weights, shared = (
        expanded_idx_to_permuted_idx,
        expert_scale_factor,
        shared_expert_output,
    )
    if pattern != FINALIZE:
        given = present(map=row_map, weights=weights, shared=shared)
        require(not given, "the experts' map, weights and shared output need pattern 7", ValueError)
        row_map = torch.arange(len(input), dtype=torch.int32, device=input.device)[:, None]
    elif row_map is None:
        raise ValueError("pattern 7 needs expanded_idx_to_permuted_idx")
    shape = (len(row_map), input.shape[-1])
    fits = workspace.is_buffer_size_sufficient(workspace.world_size, *shape)
    require(fits, f"the workspace is too small for {list(shape)}", ValueError)

    # Without fp32_acc, and always after a finalize, TensorRT-LLM rounds after each rank.
    rounds = workspace.backend == "trtllm" and (pattern == FINALIZE or not fp32_acc)
    options: dict[str, Any] = {"variant": "trtllm_allreduce" if rounds else "trtllm"}
    options |= {"numerics": numerics_of("trtllm"), "residual_rounding": "before"}
    needs_residual = pattern != PLAIN
    if isinstance(workspace, MNNVLCuteDSLAllReduceFusionWorkspace):
        needs_residual = workspace.add_residual
        workspace.check_call(rms_eps=rms_eps, weight_bias=weight_bias)
        workspace.check_call(add_residual=residual_in is not None)
        options = {"variant": "cutedsl_allreduce", "numerics": numerics_of("cutedsl")}
        if pattern == FINALIZE:
            workspace.check_call(top_k=row_map.shape[-1], include_shared_expert=shared is not None)
            options["routed_scale"] = workspace.routed_scaling_factor
    require(residual_in is not None or not needs_residual, "residual_in is missing", ValueError)
    require(rms_gamma is not None or pattern == PLAIN, "rms_gamma is missing", ValueError)
    residual = residual_in if needs_residual else input.new_zeros(shape)
    check_routes(input, row_map, weights, residual)

    result = output if pattern == PLAIN else norm_out
    result = input.new_empty(shape) if result is None else result
    if pattern == PLAIN:
        options["y"] = result
    else:
        options |= {"norm_weight": rms_gamma, "eps": rms_eps, "gain_center": weight_bias}
        options |= {"residual_out": residual_out, "norm_out": result}
    workspace.finalize(input, row_map, weights, shared_output=shared, residual=residual, **options)
    return result
