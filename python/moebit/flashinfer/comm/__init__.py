from . import mnnvl, mnnvl_cutedsl_moe_finalize
from ._workspace import AllReduceFusionWorkspace
from .allreduce import allreduce_fusion, create_allreduce_fusion_workspace
from .mapping import Mapping
from .mnnvl_cutedsl_ar import MNNVLCuteDSLAllReduceFusionWorkspace
from .tp_moe_finalize_rmsnorm import (
    init_tp_moe_finalize_rmsnorm,
    supports_tp_moe_finalize_rmsnorm,
    tp_moe_finalize_rmsnorm,
)
from .trtllm_ar import (
    AllReduceFusionPattern,
    QuantizationSFLayout,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
    trtllm_moe_finalize_allreduce_fusion,
)
from .trtllm_moe_alltoall import MoeAlltoAll, moe_a2a_get_workspace_size_per_rank

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "MNNVLCuteDSLAllReduceFusionWorkspace",
    "Mapping",
    "MoeAlltoAll",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "init_tp_moe_finalize_rmsnorm",
    "mnnvl",
    "mnnvl_cutedsl_moe_finalize",
    "moe_a2a_get_workspace_size_per_rank",
    "supports_tp_moe_finalize_rmsnorm",
    "tp_moe_finalize_rmsnorm",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "trtllm_moe_finalize_allreduce_fusion",
]
