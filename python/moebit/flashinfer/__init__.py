"""FlashInfer's MoE, quantizer, norm and communication functions, computed by moebit.

`install()` makes `import flashinfer` resolve to this package.
"""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("moebit.flashinfer needs PyTorch: pip install torch") from error

from . import comm, moe_ep
from ._device import as_b200
from ._install import install, uninstall
from ._numerics import set_numerics
from ._switches import NVFP44Over6Config, NVFP44Over6ErrMode
from .activation import (
    silu_and_mul,
    silu_and_mul_mxfp8_experts_quantize,
    silu_and_mul_nvfp4_quantize,
    silu_and_mul_scaled_nvfp4_experts_quantize,
)
from .autotuner import autotune
from .cute_dsl import add_rmsnorm_fp4quant, rmsnorm_fp4quant
from .fused_moe import (
    CuteDslMoEWrapper,
    cute_dsl_fused_moe,
    cute_dsl_fused_moe_nvfp4,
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
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from .norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
    rmsnorm_quant,
)
from .quantization import (
    SfLayout,
    block_scale_interleave,
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    mxfp4_dequantize,
    mxfp4_quantize,
    mxfp8_dequantize_host,
    mxfp8_grouped_quantize,
    mxfp8_quantize,
    nvfp4_batched_quantize,
    nvfp4_block_scale_interleave,
    nvfp4_quantize,
    scaled_fp4_grouped_quantize,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from .tllm_enums import ActivationType, RoutingMethodType, is_gated_activation
from .utils import next_positive_power_of_2

# The release of FlashInfer whose interface this is.
__version__ = "0.7.6"

__all__ = [
    "ActivationType",
    "CuteDslMoEWrapper",
    "NVFP44Over6Config",
    "NVFP44Over6ErrMode",
    "RoutingMethodType",
    "SfLayout",
    "add_rmsnorm_fp4quant",
    "as_b200",
    "autotune",
    "block_scale_interleave",
    "comm",
    "cute_dsl_fused_moe",
    "cute_dsl_fused_moe_nvfp4",
    "cutlass_fused_moe",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "install",
    "is_gated_activation",
    "moe_ep",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "mxfp8_dequantize_host",
    "mxfp8_grouped_quantize",
    "mxfp8_quantize",
    "next_positive_power_of_2",
    "nvfp4_batched_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "reorder_rows_for_gated_act_gemm",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_quant",
    "scaled_fp4_grouped_quantize",
    "set_numerics",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "silu_and_mul",
    "silu_and_mul_mxfp8_experts_quantize",
    "silu_and_mul_nvfp4_quantize",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
    "trtllm_mxint4_block_scale_moe",
    "trtllm_mxint4_block_scale_routed_moe",
    "uninstall",
]
