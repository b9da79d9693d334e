"""The CuteDSL layer as a function, and as an object that holds its settings."""

from typing import Any

import torch
from torch import Tensor

from ..._checks import expect, refuse
from ..._switches import UNSET, NVFP44Over6Config
from ...tllm_enums import (
    DEFAULT_SWIGLU_ALPHA,
    DEFAULT_SWIGLU_BETA,
    DEFAULT_SWIGLU_LIMIT,
    ActivationType,
)
from ._layer import cute_dsl_fused_moe, cute_dsl_fused_moe_nvfp4, mode_of
from .moe_utils import normalize_cute_dsl_moe_activation_type, validate_cute_dsl_moe_situ_config
from .tuner import CuteDslFusedMoENvfp4Runner

__all__ = ["CuteDslMoEWrapper", "cute_dsl_fused_moe", "cute_dsl_fused_moe_nvfp4"]


class CuteDslMoEWrapper:
    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        use_cuda_graph: bool = False,
        max_num_tokens: int | None = None,
        num_local_experts: int | None = None,
        local_expert_offset: int = 0,
        tile_size: int = 128,
        sf_vec_size: int = 16,
        output_dtype: torch.dtype = torch.bfloat16,
        device: str = "cuda",
        enable_pdl: bool = True,
        activation_type: int = ActivationType.Swiglu,
        swiglu_alpha: float = DEFAULT_SWIGLU_ALPHA,
        swiglu_beta: float = DEFAULT_SWIGLU_BETA,
        swiglu_limit: float = DEFAULT_SWIGLU_LIMIT,
        situ_beta: float | None = None,
        situ_linear_beta: float | None = None,
        use_fused_finalize: bool = True,
        quant_mode: str = "w4a4",
        clamped_relu2_limit: Tensor | None = None,
        swap_ab: bool = False,
        *,
        routing_weights_before_fc2: bool = False,
    ) -> None:
        activation, _ = normalize_cute_dsl_moe_activation_type(activation_type)
        validate_cute_dsl_moe_situ_config(activation, situ_beta, situ_linear_beta)
        if mode_of(quant_mode)[0] == "nvfp4" and sf_vec_size != 16:
            raise refuse(f"NVFP4 with sf_vec_size={sf_vec_size}")
        self.num_experts, self.top_k = num_experts, top_k
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_local_experts = num_experts if num_local_experts is None else num_local_experts
        self._runner = CuteDslFusedMoENvfp4Runner(
            num_experts=num_experts,
            top_k=top_k,
            num_local_experts=self.num_local_experts,
            local_expert_offset=local_expert_offset,
            use_fused_finalize=use_fused_finalize,
            output_dtype=output_dtype,
            activation_type=activation,
            swiglu_alpha=swiglu_alpha,
            swiglu_beta=swiglu_beta,
            swiglu_limit=swiglu_limit,
            situ_beta=situ_beta,
            situ_linear_beta=situ_linear_beta,
            quant_mode=quant_mode,
            clamped_relu2_limit=clamped_relu2_limit,
            swap_ab=swap_ab,
            routing_weights_before_fc2=routing_weights_before_fc2,
        )

    def run(
        self,
        x: Tensor,
        x_sf: Tensor | None,
        token_selected_experts: Tensor,
        token_final_scales: Tensor,
        w1_weight: Tensor,
        w1_weight_sf: Tensor,
        w1_alpha: Tensor,
        fc2_input_scale: Tensor | None,
        w2_weight: Tensor,
        w2_weight_sf: Tensor,
        w2_alpha: Tensor,
        tactic: object = None,
        *,
        per_token_scale: Tensor | None = None,
        nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    ) -> Tensor:
        shape = [self.num_local_experts, self.hidden_size, self.intermediate_size // 2]
        expect("w2_weight", w2_weight, torch.uint8, shape)
        tokens = (x, x_sf, token_selected_experts, token_final_scales)
        first = (w1_weight, w1_weight_sf, w1_alpha)
        second = (fc2_input_scale, w2_weight, w2_weight_sf, w2_alpha)
        return self._runner(
            (*tokens, *first, *second), per_token_scale=per_token_scale, nvfp4_4over6=nvfp4_4over6
        )

    def get_valid_tactics(self) -> list[Any]:
        return self._runner.get_valid_tactics()
