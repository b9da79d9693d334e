"""The CuteDSL layer for BF16 tokens, as a function that needs its output."""

from typing import Any

from torch import Tensor

from ....tllm_enums import ActivationType
from .._layer import cute_dsl_fused_moe

DEFAULT_W4A16_MOE_TACTIC = (((256, 128, 256), (2, 1), True),) * 2


def launch_w4a16_moe(
    x: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w1_weight_sf: Tensor,
    w1_alpha: Tensor,
    w2_weight: Tensor,
    w2_weight_sf: Tensor,
    w2_alpha: Tensor,
    num_experts: int,
    num_local_experts: int,
    local_expert_offset: int,
    moe_output: Tensor,
    use_fused_finalize: bool,
    enable_pdl: bool,
    activation_type: ActivationType,
    **constants: Any,
) -> Tensor:
    """`constants` are those of the activation, and the tactic."""
    arguments = dict(locals(), **constants)
    del arguments["constants"]
    arguments |= {"top_k": token_selected_experts.shape[-1], "output_dtype": moe_output.dtype}
    return cute_dsl_fused_moe(x_sf=None, fc2_input_scale=None, quant_mode="w4a16", **arguments)
