from . import core, utils
from ._layout import interleave_cute_dsl_moe_weights
from ._routing import fused_topk_deepseek
from ._sm90 import (
    interleave_moe_scales_for_sm90_mixed_gemm,
    interleave_moe_weights_for_sm90_mixed_gemm,
)
from .api import QuantFormat
from .core import (
    ActivationType,
    Fp8QuantizationType,
    RoutingInputMode,
    RoutingMethodType,
    WeightLayout,
    convert_to_block_layout,
    cutlass_fused_moe,
    reorder_rows_for_gated_act_gemm,
    trtllm_bf16_moe,
    trtllm_bf16_routed_moe,
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
    trtllm_fused_moe_workspace_size,
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from .cute_dsl import CuteDslMoEWrapper, cute_dsl_fused_moe, cute_dsl_fused_moe_nvfp4

__all__ = [
    "ActivationType",
    "CuteDslMoEWrapper",
    "Fp8QuantizationType",
    "QuantFormat",
    "RoutingInputMode",
    "RoutingMethodType",
    "WeightLayout",
    "convert_to_block_layout",
    "core",
    "cute_dsl_fused_moe",
    "cute_dsl_fused_moe_nvfp4",
    "cutlass_fused_moe",
    "fused_topk_deepseek",
    "interleave_cute_dsl_moe_weights",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "reorder_rows_for_gated_act_gemm",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
    "trtllm_fused_moe_workspace_size",
    "trtllm_mxint4_block_scale_moe",
    "trtllm_mxint4_block_scale_routed_moe",
    "utils",
]
