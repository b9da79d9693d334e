"""The TRT-LLM-gen entry points for FP8 weights. Each returns its output, or else a list."""

from torch import Tensor

from .._calls import Call, entry_point
from ..tllm_enums import ActivationType, Fp8QuantizationType
from ._formats import fp8_block_operands, fp8_tensor_operands
from ._request import Request, Routes
from ._trtllm import bare


@entry_point
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Call[Tensor | list[Tensor]]:
    """FP8 experts with one scale to a matrix, routed from logits."""
    return bare(Request.of(locals()), fp8_tensor_operands)


@entry_point
def trtllm_fp8_per_tensor_scale_routed_moe(
    topk_ids: Routes,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Call[Tensor | list[Tensor]]:
    """The same with packed routing words, or a tuple of ids and weights."""
    return bare(Request.of(locals()), fp8_tensor_operands)


@entry_point
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    num_fused_shared_experts: int | None = None,
    activation_type: int = ActivationType.Swiglu,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Call[Tensor | list[Tensor]]:
    """DeepSeek's block FP8 or MXFP8, routed from logits."""
    return bare(Request.of(locals()), fp8_block_operands)


@entry_point
def trtllm_fp8_block_scale_routed_moe(
    topk_ids: Routes,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    activation_type: int = ActivationType.Swiglu,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
) -> Call[Tensor | list[Tensor]]:
    """The same with packed routing words, or a tuple of ids and weights."""
    return bare(Request.of(locals()), fp8_block_operands)
