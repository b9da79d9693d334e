"""Expert parallelism: the all-to-alls, and the MegaMoE layers."""

from ._alltoall import (
    MoEEpCommParams,
    MoEEpDispatchResult,
    NVLinkOneSidedAlltoAll,
    NVLinkOneSidedConfig,
    NVLinkTwoSidedAlltoAll,
    NVLinkTwoSidedConfig,
    create_communication,
)
from ._config import (
    BootstrapConfig,
    DeepGemmMegaMoeConfig,
    FleetParams,
    MegaConfig,
    MoEEpTensors,
    MoEWeightPack,
    Mxfp8CutedslMegaMoeConfig,
    Nvfp4CutedslMegaMoeConfig,
    PrequantizedMoEWeights,
    Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig,
    Sm90PullFp8MegaMoeConfig,
    Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig,
    Sm107_Mxfp8_Mxfp4_Bf16_Cutedsl_MegaMoeConfig,
    Sm107_Nvfp4_Nvfp4_Bf16_Cutedsl_MegaMoeConfig,
)
from ._mega import MoEEpMegaLayer
from ._weights import (
    preprocess_bf16_nvfp4_cutedsl_mega_weights,
    preprocess_mega_weights,
    preprocess_mxfp8_cutedsl_mega_weights,
    preprocess_nvfp4_cutedsl_mega_weights,
)

__all__ = [
    "BootstrapConfig",
    "DeepGemmMegaMoeConfig",
    "FleetParams",
    "MegaConfig",
    "MoEEpCommParams",
    "MoEEpDispatchResult",
    "MoEEpMegaLayer",
    "MoEEpTensors",
    "MoEWeightPack",
    "Mxfp8CutedslMegaMoeConfig",
    "NVLinkOneSidedAlltoAll",
    "NVLinkOneSidedConfig",
    "NVLinkTwoSidedAlltoAll",
    "NVLinkTwoSidedConfig",
    "Nvfp4CutedslMegaMoeConfig",
    "PrequantizedMoEWeights",
    "Sm90PullFp8MegaMoeConfig",
    "Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig",
    "Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig",
    "Sm107_Mxfp8_Mxfp4_Bf16_Cutedsl_MegaMoeConfig",
    "Sm107_Nvfp4_Nvfp4_Bf16_Cutedsl_MegaMoeConfig",
    "create_communication",
    "preprocess_bf16_nvfp4_cutedsl_mega_weights",
    "preprocess_mega_weights",
    "preprocess_mxfp8_cutedsl_mega_weights",
    "preprocess_nvfp4_cutedsl_mega_weights",
]
