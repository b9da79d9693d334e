from .._switches import (
    FLOAT4_E2M1_MAX,
    FLOAT8_E4M3_MAX,
    NVFP44Over6Config,
    NVFP44Over6ErrMode,
    current_nvfp4_4over6_config,
    env_flag_enabled,
    make_nvfp4_global_scale,
    nvfp4_e4m3_max,
    nvfp4_per_token_scale_inv,
)

__all__ = [
    "FLOAT4_E2M1_MAX",
    "FLOAT8_E4M3_MAX",
    "NVFP44Over6Config",
    "NVFP44Over6ErrMode",
    "current_nvfp4_4over6_config",
    "env_flag_enabled",
    "make_nvfp4_global_scale",
    "nvfp4_e4m3_max",
    "nvfp4_per_token_scale_inv",
]
