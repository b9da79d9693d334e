"""A rank's place among the kinds of parallelism."""

from .._checks import refuse, require

AUTOMATIC = -1


class Mapping:
    """Tensor-parallel ranks are adjacent, then come the context-parallel, then the pipeline."""

    def __init__(
        self,
        world_size: int = 1,
        rank: int = 0,
        gpus_per_node: int = 8,
        *,
        cp_size: int = 1,
        cp_config: object = None,
        tp_size: int = 1,
        pp_size: int = 1,
        moe_cluster_size: int = AUTOMATIC,
        moe_tp_size: int = AUTOMATIC,
        moe_ep_size: int = AUTOMATIC,
        attn_tp_size: int = AUTOMATIC,
        attn_cp_size: int = AUTOMATIC,
        auto_parallel: bool = False,
        enable_attention_dp: bool = False,
    ) -> None:
        if auto_parallel or moe_cluster_size not in (AUTOMATIC, 1):
            raise refuse("auto_parallel or moe_cluster_size")
        require(0 <= rank < world_size, f"there is no rank {rank} among {world_size}", ValueError)
        require(
            tp_size * cp_size * pp_size == world_size,
            f"world_size ({world_size}) must be tp_size * cp_size * pp_size "
            f"({tp_size} * {cp_size} * {pp_size})",
            ValueError,
        )
        if moe_ep_size == AUTOMATIC:
            moe_ep_size = 1 if moe_tp_size == AUTOMATIC else tp_size // max(moe_tp_size, 1)
        if moe_tp_size == AUTOMATIC:
            moe_tp_size = tp_size // max(moe_ep_size, 1)
        require(
            moe_ep_size > 0 and moe_tp_size * moe_ep_size == tp_size,
            f"tp_size ({tp_size}) must be moe_tp_size * moe_ep_size "
            f"({moe_tp_size} * {moe_ep_size})",
            ValueError,
        )
        self.world_size, self.rank, self.gpus_per_node = world_size, rank, gpus_per_node
        self.tp_size, self.cp_size, self.pp_size = tp_size, cp_size, pp_size
        self.moe_tp_size, self.moe_ep_size = moe_tp_size, moe_ep_size
        self.enable_attention_dp = enable_attention_dp
        outer, self.tp_rank = divmod(rank, tp_size)
        self.pp_rank, self.cp_rank = divmod(outer, cp_size)
        self.moe_tp_rank, self.moe_ep_rank = divmod(self.tp_rank, moe_ep_size)
        self.node_rank, self.local_rank = divmod(rank, gpus_per_node)
