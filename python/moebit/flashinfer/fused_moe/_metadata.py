"""The tables of TRT-LLM-gen's routing kernels, which an engine may fill by a kernel of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import FLOATS, expect, require
from .._experts import capturing


@dataclass(frozen=True)
class TrtllmMoERoutingMetadataSlot:
    """A CTA multiplies `tile_n` permuted rows, up to its limit, with one local expert."""

    tile_n: int
    total_num_padded_tokens: Tensor
    expanded_idx_to_permuted_idx: Tensor
    permuted_idx_to_token_idx: Tensor  # it ends in a guard element
    expert_weights: Tensor
    expert_count_histogram: Tensor
    num_tokens_per_expert: Tensor
    cta_idx_xy_to_batch_idx: Tensor
    cta_idx_xy_to_mn_limit: Tensor
    num_non_exiting_ctas: Tensor

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(vars(self).values())[1:]


def routes_in(
    slot: TrtllmMoERoutingMetadataSlot, tokens: int, top_k: int, first_expert: int
) -> tuple[Tensor, Tensor]:
    """The ids and weights that the GEMMs would follow. They do not read the call's topk_ids."""
    require(slot.tile_n > 0, "the tile_n of routing_metadata must be positive", ValueError)
    for name, table in tuple(vars(slot).items())[1:]:
        expect(name, table, FLOATS if name == "expert_weights" else torch.int32)
    for name in ("expanded_idx_to_permuted_idx", "expert_weights"):
        count = getattr(slot, name).numel()
        require(count == tokens * top_k, f"{name} has {count} elements, not {tokens * top_k}")
    rows = slot.expanded_idx_to_permuted_idx.view(tokens, top_k)
    token_of, limits = slot.permuted_idx_to_token_idx, slot.cta_idx_xy_to_mn_limit
    ctas = (rows // slot.tile_n).clamp(0, len(limits) - 1)
    if not capturing(rows):
        computed = (rows // slot.tile_n < slot.num_non_exiting_ctas) & (rows < limits[ctas])
        own = token_of[rows.clamp(0, len(token_of) - 1)] == torch.arange(tokens).to(rows)[:, None]
        require(
            ((rows < 0) | (computed & own & (rows < len(token_of) - 1))).all(),
            "routing_metadata gives a route a row that no CTA computes from the route's token",
        )
    ids = slot.cta_idx_xy_to_batch_idx[ctas] + first_expert
    return ids.masked_fill(rows < 0, -1), slot.expert_weights.view(tokens, top_k)
