"""The TRT-LLM-gen entry points for FP4 weights."""

from collections.abc import Sequence

from torch import Tensor

from .._calls import Call, entry_point
from .._switches import UNSET, NVFP44Over6Config
from ..tllm_enums import ActivationType, SfLayout
from ._formats import fp4_operands
from ._metadata import TrtllmMoERoutingMetadataSlot
from ._request import Request, Routes, Shards
from ._trtllm import listed


@entry_point
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    num_fused_shared_experts: int | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    hidden_states_scale_layout: SfLayout | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    localized_weights: Shards | None = None,
    localized_streams: Sequence[object] | None = None,
    localized_sm_count: object = None,
    fc2_input_out: Sequence[Tensor] | None = None,
) -> Call[list[Tensor]]:
    """NVFP4 or MXFP4 experts, routed from logits. Returns [output] or the unfinalized triple."""
    return listed(Request.of(locals()), fp4_operands)


@entry_point
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: Routes,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    gemm1_lora_delta: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    num_fused_shared_experts: int | None = None,
    hidden_states_scale_layout: SfLayout | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    routing_metadata: TrtllmMoERoutingMetadataSlot | None = None,
    localized_weights: Shards | None = None,
    localized_streams: Sequence[object] | None = None,
    localized_sm_count: object = None,
    fc2_input_out: Sequence[Tensor] | None = None,
    *,
    tile_tokens_dim: int | None = None,
) -> Call[list[Tensor]]:
    """The same with packed routing words, or a tuple of ids and weights."""
    return listed(Request.of(locals()), fp4_operands)
