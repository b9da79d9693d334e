"""A norm on each expert's row, then the weighted sum over slots and ranks."""

from typing import Any

import torch
from torch import Tensor

from .._checks import FLOATS, dense, expect, require
from .._numerics import numerics_of
from ._workspace import AllReduceFusionWorkspace


class MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(AllReduceFusionWorkspace):
    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        top_k: int,
        *,
        group: Any,
        enable_pdl: bool = True,
    ) -> None:
        require(tp_size >= 2, f"tp_size ({tp_size}) must be at least 2", ValueError)
        require(
            hidden_dim % 1024 == 0, f"hidden_dim ({hidden_dim}) is no multiple of 1024", ValueError
        )
        super().__init__("expert-norm", tp_size, tp_rank, max_token_num, hidden_dim, group)
        self.top_k = top_k

    def compile(
        self,
        *,
        row_stride: int,
        weight_dtype: torch.dtype,
        eps: float,
        gain_center: float = 0.0,
        weight_before_norm: bool = True,
    ) -> None:
        """Nothing is compiled, so a later call may have other constants."""
        _ = self.member
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        require(not capturing, "compile the workspace before a CUDA graph is captured")

    def check_support(self, local_supported: bool) -> bool:
        """Whether every rank passed true. Ranks that take turns cannot ask, and keep their own."""
        if self.member.emulated:
            return bool(local_supported)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        own = torch.tensor([[bool(local_supported)]], dtype=torch.uint8, device=device)
        answers = own.new_empty(self.world_size, 1)
        self.member.run(own, lambda comm: comm.all_gather(own, y=answers))
        return bool(answers.all())


def _check(
    workspace: MNNVLCuteDSLMoEFinalizeAllReduceWorkspace,
    rows: Tensor,
    weights: Tensor,
    row_map: Tensor,
    norm_weight: Tensor,
    output: Tensor,
) -> None:
    tokens, hidden, limit = len(output), workspace.hidden_dim, workspace.max_token_num
    require(1 <= tokens <= limit, f"{tokens} tokens are not in [1, {limit}]", ValueError)
    require(
        rows.ndim == 2 and rows.shape[1] >= hidden and rows.shape[1] % 8 == 0,
        f"routed_rows {list(rows.shape)} must have at least {hidden} columns, a multiple of 8",
        ValueError,
    )
    for name, tensor, dtypes, shape in (
        ("routed_rows", rows, torch.bfloat16, None),
        ("route_weights", weights, FLOATS, [tokens, workspace.top_k]),
        ("permuted_idx", row_map, torch.int32, [tokens, workspace.top_k]),
        ("norm_weight", norm_weight, torch.bfloat16, [hidden]),
        ("output", output, torch.bfloat16, [tokens, hidden]),
    ):
        expect(name, dense(name, tensor, ValueError), dtypes, shape, ValueError)


def supports_moe_finalize_rmsnorm_allreduce(
    workspace: MNNVLCuteDSLMoEFinalizeAllReduceWorkspace,
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
) -> bool:
    try:
        _check(workspace, routed_rows, route_weights, permuted_idx, norm_weight, output)
    except ValueError:
        return False
    return True


def moe_finalize_rmsnorm_allreduce(
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
    workspace: MNNVLCuteDSLMoEFinalizeAllReduceWorkspace,
    *,
    eps: float,
    gain_center: float = 0.0,
    weight_before_norm: bool = True,
) -> None:
    _check(workspace, routed_rows, route_weights, permuted_idx, norm_weight, output)
    workspace.finalize(
        routed_rows,
        permuted_idx,
        route_weights,
        variant="expert_norm",
        numerics=numerics_of("cutedsl"),
        norm_weight=norm_weight,
        eps=eps,
        gain_center=gain_center,
        weight_before_norm=weight_before_norm,
        y=output,
    )
