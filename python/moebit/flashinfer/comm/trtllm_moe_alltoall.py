"""The all-to-all of expert parallelism, as a class that keeps its phase and as free functions."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._checks import expect, require
from ..tllm_enums import SfLayout
from ..utils import round_up
from ._mailbox import ALIGNMENT, Mailbox, check_mask, offsets_of, view_of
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
    return offsets_of(ep_size, max_num_tokens, eplb_stats_num_experts)[-1] + sum(regions)


def moe_a2a_active_rank_mask(active_ranks: Iterable[int], ep_size: int) -> Tensor:
    ranks = {int(rank) for rank in active_ranks}
    require(ranks <= set(range(ep_size)), f"a rank is outside [0, {ep_size})", AssertionError)
    return torch.tensor([sum(1 << rank for rank in ranks)], dtype=torch.uint64, device="cpu")


def moe_a2a_wrap_payload_tensor_in_workspace(
    workspace: Tensor,
    leading_shape: Sequence[int],
    slice_start: int,
    slice_end: int,
    dtype: torch.dtype,
) -> Tensor:
    """The offsets count bytes from the start of `workspace`, which is [ranks, size] or one row."""
    rows = torch.atleast_2d(workspace).view(torch.uint8)
    rank, start = divmod(slice_start, rows.stride(0))
    values = view_of(rows[rank], start, [(slice_end - slice_start) // dtype.itemsize], dtype)
    return values.view(*leading_shape, -1)


# By the workspace's address, and the rank.
_mailboxes: dict[tuple[int, int], Mailbox] = {}


def moe_a2a_initialize(
    workspace: Tensor,
    ep_rank: int,
    ep_size: int,
    max_num_tokens: int,
    eplb_stats_num_experts: int = 0,
) -> Tensor:
    """Returns the offsets of the workspace's fields. A rank uses only its own row."""
    expect("workspace", workspace, torch.uint8, [ep_size, workspace.shape[-1]])
    key = (workspace.data_ptr(), ep_rank)
    member = Member(("all-to-all at", key[0]), ep_rank, ep_size)
    mailbox = _mailboxes[key] = Mailbox(member, max_num_tokens, eplb_stats_num_experts)
    weakref.finalize(workspace.untyped_storage(), _mailboxes.pop, key, None).atexit = False
    workspace[ep_rank].zero_()
    return torch.tensor(mailbox.offsets, dtype=torch.int64, device="cpu")


def _mailbox_of(workspace: Tensor, ep_rank: int) -> Mailbox:
    key = (workspace.data_ptr(), ep_rank)
    require(key in _mailboxes, f"moe_a2a_initialize has not seen rank {ep_rank} of this workspace")
    return _mailboxes[key]


def moe_a2a_dispatch(
    token_selected_experts: Tensor,
    input_payloads: Sequence[Tensor],
    workspace: Tensor,
    metainfo: Tensor,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    num_experts: int,
    enable_pdl: bool | None = None,
    eplb_local_stats: Tensor | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: Tensor | None = None,
) -> tuple[list[Tensor], int, Tensor | None]:
    check_mask(active_rank_mask, enable_rank_mask, ep_size)
    return _mailbox_of(workspace, ep_rank).dispatch(
        workspace[ep_rank],
        token_selected_experts,
        input_payloads,
        runtime_max_tokens_per_rank,
        top_k,
        num_experts,
        eplb_local_stats,
    )


def moe_a2a_sanitize_expert_ids(
    expert_ids: Tensor,
    workspace: Tensor,
    metainfo: Tensor,
    ep_rank: int,
    invalid_expert_id: int,
    enable_pdl: bool | None = None,
) -> None:
    _mailbox_of(workspace, ep_rank).sanitize(workspace[ep_rank], expert_ids, invalid_expert_id)


def moe_a2a_combine(
    payload: Tensor,
    local_num_tokens: int,
    workspace: Tensor,
    metainfo: Tensor,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    combine_payload_offset: int,
    payload_in_workspace: bool = False,
    output_dtype: torch.dtype | None = None,
    output_scales: Tensor | None = None,
    output_scalar_scale: float = 1.0,
    sf_layout: SfLayout = SfLayout.layout_linear,
    output: Tensor | None = None,
    *,
    use_low_precision: bool = False,
    enable_pdl: bool | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: Tensor | None = None,
) -> Tensor:
    check_mask(active_rank_mask, enable_rank_mask, ep_size)
    return _mailbox_of(workspace, ep_rank).combine(
        workspace[ep_rank],
        combine_payload_offset,
        local_num_tokens,
        payload=payload,
        runtime_max_tokens_per_rank=runtime_max_tokens_per_rank,
        payload_in_workspace=payload_in_workspace,
        output_dtype=output_dtype,
        output_scales=output_scales,
        output_scalar_scale=output_scalar_scale,
        sf_layout=sf_layout,
        output=output,
        use_low_precision=use_low_precision,
    )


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
            self._mailbox.sanitize(self._memory, received_ids, invalid_token_expert_id)
        return received

    def combine(
        self,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool = False,
        output_dtype: torch.dtype | None = None,
        output_scales: Tensor | None = None,
        output_scalar_scale: float = 1.0,
        sf_layout: SfLayout = SfLayout.layout_linear,
        output: Tensor | None = None,
        *,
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
            output_dtype=output_dtype,
            output_scales=output_scales,
            output_scalar_scale=output_scalar_scale,
            sf_layout=sf_layout,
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
