"""The sum over ranks of each expert's row, a norm on it, and the weighted sum over slots."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moebit

from .._arithmetic import add
from .._checks import FLOATS, require
from .._numerics import numerics_of
from ._ranks import Member

K_EXPERTS, H_DIM = 8, 4096

# The process's one workspace, once it has been initialized: its group and its rank, if it has one.
_workspace: dict[str, Any] = {}


def _check_backend(backend: str) -> None:
    known = backend in ("auto", "cake", "cute")
    require(known, f'backend must be "auto", "cake" or "cute", not {backend!r}', ValueError)


def init_tp_moe_finalize_rmsnorm(group: Any = None, backend: str = "auto") -> bool:
    """Whether the kernel serves the group, whose size must be 2, 4 or 8."""
    _check_backend(backend)
    if not _workspace:
        ranks, rank = dist.get_world_size(group), dist.get_rank(group)
        served = ranks > 1 and K_EXPERTS % ranks == 0
        _workspace["member"] = Member("tp-finalize", rank, ranks, group) if served else None
        _workspace["group"] = group or dist.group.WORLD
    same = group is None or group is _workspace["group"]
    require(same, "TP MoE finalize is already initialized for another group")
    return _workspace["member"] is not None


def supports_tp_moe_finalize_rmsnorm(
    gemm2_permuted: Tensor,
    expert_weights: Tensor,
    expanded_idx_to_permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
    backend: str = "auto",
) -> bool:
    _check_backend(backend)
    routes, halves = (*output.shape[:1], K_EXPERTS), (torch.bfloat16,)
    width = gemm2_permuted.shape[-1]
    return (
        _workspace.get("member") is not None
        and width >= H_DIM
        and width % 8 == 0
        and all(
            tensor.dtype in dtypes and tensor.shape == shape and tensor.is_contiguous()
            for tensor, dtypes, shape in (
                (gemm2_permuted, halves, (len(gemm2_permuted), width)),
                (expert_weights, FLOATS, routes),
                (expanded_idx_to_permuted_idx, (torch.int32,), routes),
                (norm_weight, halves, (H_DIM,)),
                (output, halves, (routes[0], H_DIM)),
            )
        )
    )


def tp_moe_finalize_rmsnorm(
    gemm2_permuted: Tensor,
    expert_weights: Tensor,
    expanded_idx_to_permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
    *,
    eps: float,
    gain_center: float,
    weight_before_norm: bool,
    backend: str = "auto",
) -> None:
    """Each rank has its own order of rows, and an index that names no row gives zeros."""
    row_map = expanded_idx_to_permuted_idx
    tensors = (gemm2_permuted, expert_weights, row_map, norm_weight, output)
    fit = supports_tp_moe_finalize_rmsnorm(*tensors, backend)
    require(fit, "tensors do not satisfy the TP MoE finalize contract", ValueError)
    member: Member = _workspace["member"]
    own = moebit.finalize(gemm2_permuted, row_map.view(-1, 1), hidden_size=H_DIM).y
    parts = own.new_empty(member.ranks, *own.shape)

    def finish() -> None:
        moebit.finalize(
            add(*parts, dtype=torch.bfloat16),
            torch.arange(len(own), dtype=torch.int32, device=own.device).view(row_map.shape),
            expert_weights,
            variant="expert_norm",
            numerics=numerics_of("cutedsl"),
            norm_weight=norm_weight,
            eps=eps,
            gain_center=gain_center,
            weight_before_norm=weight_before_norm,
            y=output,
        )

    member.run(own, lambda comm: comm.all_gather(own, y=parts.flatten(0, 1)))
    member.when_done(finish)
