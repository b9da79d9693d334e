from ..tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingInputMode,
    RoutingMethodType,
    WeightLayout,
)
from ._bf16 import (
    trtllm_bf16_moe,
    trtllm_bf16_routed_moe,
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from ._cutlass import cutlass_fused_moe
from ._fp4 import trtllm_fp4_block_scale_moe, trtllm_fp4_block_scale_routed_moe
from ._fp8 import (
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from ._layout import (
    _maybe_get_cached_w3_w1_permute_indices,
    convert_to_block_layout,
    get_reorder_rows_for_gated_act_gemm_row_indices,
    get_w2_permute_indices_with_cache,
    reorder_rows_for_gated_act_gemm,
)
from ._metadata import TrtllmMoERoutingMetadataSlot
from ._trtllm import trtllm_fused_moe_workspace_size

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "RoutingInputMode",
    "RoutingMethodType",
    "TrtllmMoERoutingMetadataSlot",
    "WeightLayout",
    "_maybe_get_cached_w3_w1_permute_indices",
    "convert_to_block_layout",
    "cutlass_fused_moe",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_w2_permute_indices_with_cache",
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
]
