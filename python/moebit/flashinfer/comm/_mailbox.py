"""One rank's side of the all-to-all, with what it receives in its workspace."""

from collections.abc import Sequence

import torch
from torch import Tensor

import moebit

from .._checks import HALVES, expect, refuse, require
from ..utils import round_up
from ._ranks import Member, Step

ALIGNMENT = 128
MAX_PAYLOADS = 6


def view_of(memory: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    end = start + torch.Size(shape).numel() * dtype.itemsize
    require(end <= len(memory), f"the workspace has {len(memory)} bytes a rank, but needs {end}")
    require(start % dtype.itemsize == 0, f"a {dtype} payload would start at the odd offset {start}")
    return memory[start:end].view(dtype).view(*shape)


def check_mask(mask: Tensor | None, enabled: bool, ranks: int) -> None:
    if mask is None:
        return
    require(enabled, "active_rank_mask needs enable_rank_mask", ValueError)
    if ~int(mask.view(torch.int64)[0]) & ((1 << ranks) - 1):
        raise refuse("an exchange in which some ranks are inactive")


class Mailbox:
    def __init__(self, member: Member, max_tokens: int, statistics: int) -> None:
        self.member, self.max_tokens, self.statistics = member, max_tokens, statistics
        self._counts: list[Tensor] = []  # the tokens from each rank, once they have come

    def dispatch(
        self,
        memory: Tensor,
        ids: Tensor,
        payloads: Sequence[Tensor],
        rows: int,
        top_k: int,
        num_experts: int,
        statistics: Tensor | None,
    ) -> tuple[list[Tensor], int, Tensor | None]:
        """The received payloads, the offset of the combine region, and all ranks' statistics."""
        ranks, start, received = self.member.ranks, 0, []
        expect("token_selected_experts", ids, torch.int32, [len(ids), top_k])
        require(
            0 < rows <= self.max_tokens, f"{rows} tokens a rank are not in [1, {self.max_tokens}]"
        )
        require(0 < len(payloads) <= MAX_PAYLOADS, f"there must be 1 to {MAX_PAYLOADS} payloads")
        for payload in payloads:
            require(
                payload.ndim == 2 and len(payload) == len(ids),
                f"a payload must be a matrix of {len(ids)} rows, not {list(payload.shape)}",
            )
            received.append(view_of(memory, start, [ranks, rows, payload.shape[1]], payload.dtype))
            start += received[-1].nbytes

        def send(comm: moebit.Comm) -> None:
            sent = [payload.contiguous().view(torch.uint8) for payload in payloads]
            places = [place.view(torch.uint8) for place in received]
            self._counts = [comm.dispatch(ids, sent, num_experts, rows, received=places)[1]]

        steps: list[Step] = [send]
        gathered = None
        if statistics is not None:
            expect("eplb_local_stats", statistics, torch.int32, [self.statistics])
            gathered = statistics.new_empty(ranks, self.statistics)
            steps.append(lambda comm: comm.all_gather(statistics[None], y=gathered))
        self.member.run(ids, *steps)
        return received, round_up(start, ALIGNMENT), gathered

    def sanitize(self, ids: Tensor, invalid_id: int) -> None:
        """Fills the rows that no token was sent to."""
        expect("the payload of expert ids", ids, torch.int32)
        rows = torch.arange(ids.shape[1], device=ids.device)[:, None]
        self.member.when_done(
            lambda: ids.masked_fill_(rows >= self._counts[0][:, None, None], invalid_id)
        )

    def combine(
        self,
        memory: Tensor,
        offset: int,
        tokens: int,
        *,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool,
        output: Tensor | None,
        use_low_precision: bool,
    ) -> Tensor:
        hidden = payload.shape[-1]
        shape = [self.member.ranks, runtime_max_tokens_per_rank, hidden]
        expect("payload", payload, (*HALVES, torch.float32), shape)
        region = view_of(memory, offset, shape, payload.dtype)
        require(
            not payload_in_workspace or payload.data_ptr() == region.data_ptr(),
            "payload_in_workspace is set, but the payload is not the workspace's combine region",
        )
        dtype = torch.bfloat16 if use_low_precision else payload.dtype
        expect("output", output, dtype, [tokens, hidden])
        y = payload.new_empty([tokens, hidden], dtype=dtype) if output is None else output
        self.member.run(
            payload, lambda comm: comm.combine_rows(payload, fp8=use_low_precision, y=y)
        )
        return y
