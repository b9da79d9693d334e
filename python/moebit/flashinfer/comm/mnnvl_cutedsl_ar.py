"""The workspace that makes allreduce_fusion take the arithmetic of the CuteDSL kernels."""

from typing import Any

import torch

from .._checks import require
from ._workspace import AllReduceFusionWorkspace


class MNNVLCuteDSLAllReduceFusionWorkspace(AllReduceFusionWorkspace):
    """`config` picks a protocol in FlashInfer. Here the ranks are always added in order."""

    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        dtype: torch.dtype,
        *,
        group: Any = None,
        top_k: int = 10,
        rms_eps: float = 1e-6,
        routed_scaling_factor: float = 1.0,
        weight_bias: float = 0.0,
        include_shared_expert: bool = True,
        add_residual: bool = True,
        write_residual_output: bool = True,
        config: object = None,
    ) -> None:
        require(dtype == torch.bfloat16, f"dtype must be bfloat16, not {dtype}", ValueError)
        super().__init__("mnnvl-cutedsl", tp_size, tp_rank, max_token_num, hidden_dim, group)
        self.top_k, self.routed_scaling_factor = top_k, routed_scaling_factor
        self.rms_eps, self.weight_bias = rms_eps, weight_bias
        self.include_shared_expert = include_shared_expert
        self.add_residual, self.write_residual_output = add_residual, write_residual_output

    def check_call(self, **given: object) -> None:
        """FlashInfer compiles these choices into its kernels."""
        for name, value in given.items():
            built = getattr(self, name)
            require(
                value == built, f"the workspace has {name}={built}, the call {value}", ValueError
            )
