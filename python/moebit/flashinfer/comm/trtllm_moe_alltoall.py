"""The all-to-all of expert parallelism. `moe_ep` has its later interface."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import require
from ..utils import round_up
from ._mailbox import ALIGNMENT, Mailbox, check_mask, view_of
from ._ranks import Member
from .mapping import Mapping
from .mnnvl import MnnvlConfig


def moe_a2a_get_workspace_size_per_rank(
    ep_size: int,
    max_num_tokens: int,
    total_dispatch_payload_size_per_token: int,
    combine_payload_size_per_token: int,
    eplb_stats_num_experts: int = 0,
) -> int:
    row_bytes = (total_dispatch_payload_size_per_token, combine_payload_size_per_token)
    regions = (round_up(ep_size * max_num_tokens * size, ALIGNMENT) for size in row_bytes)
    return sum(regions)


class MoeAlltoAll:
    """Dispatches and combines alternate. Received tensors are valid until the next dispatch."""

    def __init__(
        self,
        mapping: Mapping,
        max_num_tokens: int,
        top_k: int,
        num_experts: int,
        workspace_size_per_rank: int | None = None,
        hidden_size: int | None = None,
        mnnvl_config: MnnvlConfig | None = None,
        eplb_stats_num_experts: int = 0,
        enable_rank_mask: bool = False,
    ) -> None:
        for name, count in (("top_k", top_k), ("num_experts", num_experts)):
            require(
                isinstance(count, int) and count > 0, f"{name} must be a positive int", ValueError
            )
        self.ep_size, self.ep_rank = mapping.moe_ep_size, mapping.moe_ep_rank
        if workspace_size_per_rank is None:
            if hidden_size is None:
                raise AssertionError("give workspace_size_per_rank or hidden_size")
            workspace_size_per_rank = self.get_moe_workspace_size_per_rank(
                self.ep_size, top_k, max_num_tokens, hidden_size, 0, eplb_stats_num_experts
            )
        self.workspace_size_per_rank, self.max_num_tokens = workspace_size_per_rank, max_num_tokens
        self.top_k, self.num_experts, self.enable_rank_mask = top_k, num_experts, enable_rank_mask
        self.eplb_gathered_stats: Tensor | None = None
        kind = ("all-to-all", mapping.rank // self.ep_size, max_num_tokens, top_k, num_experts)
        member = Member(
            kind, self.ep_rank, self.ep_size, mnnvl_config and mnnvl_config.comm_backend
        )
        self._mailbox = Mailbox(member, max_num_tokens, eplb_stats_num_experts)
        self._memory: Tensor | None = None
        self._dispatched: tuple[Tensor, int, int] | None = None  # the memory, offset and tokens

    @staticmethod
    def get_moe_workspace_size_per_rank(
        ep_size: int,
        top_k: int,
        max_num_tokens: int,
        hidden_size: int,
        extra_payload_bytes_per_token: int = 0,
        eplb_stats_num_experts: int = 0,
    ) -> int:
        """For 16-bit tokens that travel with their ids and fp32 weights."""
        sent = 2 * hidden_size + 8 * top_k + extra_payload_bytes_per_token
        return moe_a2a_get_workspace_size_per_rank(
            ep_size, max_num_tokens, sent, 2 * hidden_size, eplb_stats_num_experts
        )

    def _check(self, rows: int, mask: Tensor | None) -> None:
        message = "runtime_max_tokens_per_rank exceeds max_num_tokens"
        require(rows <= self.max_num_tokens, message, AssertionError)
        check_mask(mask, self.enable_rank_mask, self.ep_size)

    def dispatch(
        self,
        token_selected_experts: Tensor,
        input_payloads: Sequence[Tensor],
        runtime_max_tokens_per_rank: int,
        invalid_token_expert_id: int | None = None,
        expert_id_payload_index: int | None = None,
        eplb_local_stats: Tensor | None = None,
        active_rank_mask: Tensor | None = None,
    ) -> list[Tensor]:
        """Each payload as [ranks, runtime_max_tokens_per_rank, columns]."""
        ids, rows = token_selected_experts, runtime_max_tokens_per_rank
        require(not self._dispatched, "dispatch called twice without combine", AssertionError)
        self._check(rows, active_rank_mask)
        if self._memory is None:
            self._memory = ids.new_zeros(self.workspace_size_per_rank, dtype=torch.uint8)
        received, offset, self.eplb_gathered_stats = self._mailbox.dispatch(
            self._memory, ids, input_payloads, rows, self.top_k, self.num_experts, eplb_local_stats
        )
        self._dispatched = (self._memory, offset, len(ids))
        if invalid_token_expert_id is not None:
            if expert_id_payload_index is None:
                raise AssertionError("invalid_token_expert_id needs expert_id_payload_index")
            received_ids = received[expert_id_payload_index]
            self._mailbox.sanitize(received_ids, invalid_token_expert_id)
        return received

    def combine(
        self,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool = False,
        *,
        output: Tensor | None = None,
        use_low_precision: bool = False,
        active_rank_mask: Tensor | None = None,
    ) -> Tensor:
        """The sum, for each of this rank's tokens, of the ranks' answers. No weight is applied."""
        if self._dispatched is None:
            raise AssertionError("combine called before successful dispatch")
        self._check(runtime_max_tokens_per_rank, active_rank_mask)
        result = self._mailbox.combine(
            *self._dispatched,
            payload=payload,
            runtime_max_tokens_per_rank=runtime_max_tokens_per_rank,
            payload_in_workspace=payload_in_workspace,
            output=output,
            use_low_precision=use_low_precision,
        )
        self._dispatched = None
        return result

    def get_combine_payload_tensor_in_workspace(
        self, runtime_max_tokens_per_rank: int, hidden_size: int, dtype: torch.dtype
    ) -> Tensor:
        if self._dispatched is None:
            raise RuntimeError("the combine region has no place before a dispatch")
        memory, offset, _ = self._dispatched
        return view_of(
            memory, offset, [self.ep_size, runtime_max_tokens_per_rank, hidden_size], dtype
        )
