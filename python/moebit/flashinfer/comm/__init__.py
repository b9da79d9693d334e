from . import mnnvl, mnnvl_cutedsl_moe_finalize
from ._workspace import AllReduceFusionWorkspace
from .allreduce import allreduce_fusion, create_allreduce_fusion_workspace
from .mapping import Mapping
from .mnnvl_cutedsl_ar import MNNVLCuteDSLAllReduceFusionWorkspace
from .trtllm_ar import (
    AllReduceFusionPattern,
    QuantizationSFLayout,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
    trtllm_moe_finalize_allreduce_fusion,
)
from .trtllm_moe_alltoall import (
    MoeAlltoAll,
    moe_a2a_active_rank_mask,
    moe_a2a_combine,
    moe_a2a_dispatch,
    moe_a2a_get_workspace_size_per_rank,
    moe_a2a_initialize,
    moe_a2a_sanitize_expert_ids,
    moe_a2a_wrap_payload_tensor_in_workspace,
)

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "MNNVLCuteDSLAllReduceFusionWorkspace",
    "Mapping",
    "MoeAlltoAll",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "mnnvl",
    "mnnvl_cutedsl_moe_finalize",
    "moe_a2a_active_rank_mask",
    "moe_a2a_combine",
    "moe_a2a_dispatch",
    "moe_a2a_get_workspace_size_per_rank",
    "moe_a2a_initialize",
    "moe_a2a_sanitize_expert_ids",
    "moe_a2a_wrap_payload_tensor_in_workspace",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "trtllm_moe_finalize_allreduce_fusion",
]
