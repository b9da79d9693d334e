"""One rank's side of the all-to-all, with its results where FlashInfer's workspace has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import moebit

from .._checks import HALVES, dense_bytes, expect, refuse, require
from .._numerics import numerics_of, nvfp4_recipe
from ..quantization._scales import layout_name
from ..utils import round_up
from ._ranks import Member, Step

ALIGNMENT = 128
MAX_TOP_K = 22
MAX_PAYLOADS = 6


def offsets_of(ranks: int, max_tokens: int, statistics: int) -> list[int]:
    """Where four counters, two sets of flags, two tables, statistics and payloads start."""
    offsets = [0, 4, 8, 8 + 4 * ranks]
    table = max_tokens * MAX_TOP_K
    for words in (ranks, ranks, ranks, table, table, ranks * statistics):
        offsets.append(round_up(offsets[-1] + 4 * words, ALIGNMENT))
    return offsets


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
        self.offsets = offsets_of(member.ranks, max_tokens, statistics)

    def _counts(self, memory: Tensor) -> Tensor:
        return view_of(memory, self.offsets[3], [self.member.ranks], torch.int32)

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
        ranks, start, received = self.member.ranks, self.offsets[-1], []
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
            counts.append(comm.dispatch(ids, sent, num_experts, rows, received=places)[1])

        counts: list[Tensor] = []
        steps: list[Step] = [send, lambda _: self._counts(memory).copy_(counts[0])]
        gathered = None
        if statistics is not None:
            expect("eplb_local_stats", statistics, torch.int32, [self.statistics])
            gathered = view_of(memory, self.offsets[-2], [ranks, self.statistics], torch.int32)
            steps.append(lambda comm: comm.all_gather(statistics[None], y=gathered))
        self.member.run(ids, *steps)
        return received, round_up(start, ALIGNMENT), gathered

    def sanitize(self, memory: Tensor, ids: Tensor, invalid_id: int) -> None:
        """Fills the rows that no token was sent to."""
        expect("the payload of expert ids", ids, torch.int32)
        rows = torch.arange(ids.shape[1], device=ids.device)[:, None]
        counts = self._counts(memory)[:, None, None]
        self.member.when_done(lambda: ids.masked_fill_(rows >= counts, invalid_id))

    def combine(
        self,
        memory: Tensor,
        offset: int,
        tokens: int,
        *,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool,
        output_dtype: torch.dtype | None,
        output_scales: Tensor | None,
        output_scalar_scale: float,
        sf_layout: int,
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
        summed = torch.bfloat16 if use_low_precision else payload.dtype
        dtype = output_dtype or summed
        shape = [tokens, hidden // 2 if dtype == torch.uint8 else hidden]
        expect("output", output, dtype, shape)
        result = payload.new_empty(shape, dtype=dtype) if output is None else output
        quantizer = None
        if output_scales is None:
            require(dtype == summed, f"without output_scales the output is {summed}, not {dtype}")
        else:
            quantizer = _quantizer(result, output_scales, output_scalar_scale, sf_layout, hidden)
        y = result if quantizer is None else payload.new_empty([tokens, hidden], dtype=summed)
        self.member.run(
            payload, lambda comm: comm.combine_rows(payload, fp8=use_low_precision, y=y)
        )
        if quantizer is not None:
            self.member.when_done(lambda: moebit.quantize(y, **quantizer))
        return result


def _quantizer(
    data: Tensor, scales: Tensor, global_scale: float, layout: int, hidden: int
) -> dict[str, Any]:
    """The types of the two outputs tell the format."""
    expect("a quantized output", data, (torch.float8_e4m3fn, torch.uint8))
    if data.dtype == torch.float8_e4m3fn:
        format = "mxfp8"
    else:
        format = "mxfp4" if scales.dtype == torch.uint8 else "nvfp4"
    name, block = layout_name(layout), moebit.describe_format(format).block
    shape = moebit.padded_scale_shape(name, len(data), hidden // block)
    return {
        "format": format,
        "scale_layout": name,
        "global_scale": global_scale if format == "nvfp4" else None,
        "numerics": numerics_of("trtllm", **(nvfp4_recipe() if format == "nvfp4" else {})),
        "data": data,
        "scale": dense_bytes("output_scales", scales, shape),
    }
