"""The one-sided and two-sided all-to-alls of expert parallelism."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import present
from .._checks import HALVES, expect, multiple, refuse, require
from ..comm._ranks import Member, Step
from ..comm.mapping import Mapping
from ..comm.mnnvl import MnnvlConfig
from ..comm.trtllm_moe_alltoall import MoeAlltoAll, moe_a2a_get_workspace_size_per_rank
from ..fused_moe.api import QuantFormat
from ..utils import ceil_div
from ._config import BootstrapConfig

# The bits of an element, and the bytes of a scale with the elements that share it.
_SIZES = {
    QuantFormat.BF16: (16, 0, 1),
    QuantFormat.FP16: (16, 0, 1),
    QuantFormat.FP8PerTensor: (8, 0, 1),
    QuantFormat.DeepSeekFp8: (8, 4, 128),
    QuantFormat.MXFP8: (8, 1, 32),
    QuantFormat.NVFP4: (4, 1, 16),
    QuantFormat.MXFP4: (4, 1, 32),
}


@dataclass(frozen=True)
class MoEEpCommParams:
    num_experts: int
    top_k: int
    max_tokens_per_rank: int
    hidden_size: int
    dtype: torch.dtype | None = None
    dispatch_format: QuantFormat | None = None
    invalid_expert_id: int = -1

    def __post_init__(self) -> None:
        format, experts = self.dispatch_format, self.num_experts
        require(0 < self.top_k <= experts, f"top_k must be from 1 to {experts}", ValueError)
        require(format in (None, *_SIZES), f"tokens cannot be dispatched as {format}", ValueError)
        foreign = not 0 <= self.invalid_expert_id < experts
        require(foreign, "invalid_expert_id must be no expert's id", ValueError)

    @property
    def token_dtype(self) -> torch.dtype:
        return self.dtype or torch.bfloat16

    @property
    def dispatch_bytes_per_token(self) -> int:
        if self.dispatch_format is None:
            return self.hidden_size * int(self.token_dtype.itemsize)
        bits, scale_bytes, block = _SIZES[self.dispatch_format]
        return ceil_div(self.hidden_size * bits, 8) + scale_bytes * ceil_div(
            self.hidden_size, block
        )


@dataclass
class NVLinkOneSidedConfig:
    backend_name: str = "nvlink_one_sided"
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    enable_rank_mask: bool = False
    use_low_precision_combine: bool = False
    comm_backend: Any = None
    timeout_sec: int = field(default=300, kw_only=True)


@dataclass
class NVLinkTwoSidedConfig:
    backend_name: str = "nvlink_two_sided"
    comm_backend: Any = None


@dataclass(frozen=True)
class MoEEpDispatchResult:
    """Each has `tokens_per_rank` rows for each rank. Rows without a token have invalid ids."""

    hidden_states: Tensor
    topk_ids: Tensor
    topk_weights: Tensor | None
    tokens_per_rank: int
    hidden_states_scale: Tensor | None = None
    eplb_gathered_stats: Tensor | None = None


def _tokens_per_rank(params: MoEEpCommParams, given: int | None) -> int:
    most = params.max_tokens_per_rank
    rows = most if given is None else given
    require(0 < rows <= most, f"{rows} tokens a rank are not in [1, {most}]", ValueError)
    return rows


class NVLinkOneSidedAlltoAll:
    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: NVLinkOneSidedConfig | None = None,
    ) -> None:
        self.bootstrap, self.params = bootstrap, params
        self.config = config = config or NVLinkOneSidedConfig()
        self.ep_rank, self.ep_size = bootstrap.rank, bootstrap.world_size
        multiple("num_experts", params.num_experts, self.ep_size, ValueError)
        self.num_local_experts = params.num_experts // self.ep_size
        extra = 8 * params.top_k + config.extra_payload_bytes_per_token
        self._row_bytes = params.dispatch_bytes_per_token + extra
        size = moe_a2a_get_workspace_size_per_rank(
            self.ep_size,
            params.max_tokens_per_rank,
            self._row_bytes,
            params.hidden_size * max(params.token_dtype.itemsize, 2),
            config.eplb_stats_num_experts,
        )
        self._exchange = MoeAlltoAll(
            Mapping(self.ep_size, self.ep_rank, tp_size=self.ep_size, moe_ep_size=self.ep_size),
            params.max_tokens_per_rank,
            params.top_k,
            params.num_experts,
            size,
            mnnvl_config=MnnvlConfig(bootstrap.process_group or config.comm_backend),
            eplb_stats_num_experts=config.eplb_stats_num_experts,
            enable_rank_mask=config.enable_rank_mask,
        )
        self._rows = 0

    def dispatch(
        self,
        hidden_states: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        hidden_states_scale: Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: Tensor | None = None,
        active_rank_mask: Tensor | None = None,
    ) -> MoEEpDispatchResult:
        most, ids = self.params.max_tokens_per_rank, topk_ids.int()
        rows = _tokens_per_rank(self.params, runtime_max_tokens_per_rank)
        # The widest types come first, which keeps all aligned.
        sent = present(topk_ids=ids, topk_weights=topk_weights, hidden_states=hidden_states)
        sent |= present(hidden_states_scale=hidden_states_scale)
        needed = sum(tensor.shape[-1] * tensor.itemsize for tensor in sent.values())
        room = self._row_bytes * most // rows
        require(needed <= room, f"a token has {needed} bytes, and the workspace {room} for it")
        invalid = self.params.invalid_expert_id
        received = self._exchange.dispatch(
            ids, list(sent.values()), rows, invalid, 0, eplb_local_stats, active_rank_mask
        )
        self._rows = rows
        fields: dict[str, Any] = {"topk_weights": None, "tokens_per_rank": rows}
        fields |= {name: part.flatten(0, 1) for name, part in zip(sent, received, strict=True)}
        return MoEEpDispatchResult(**fields, eplb_gathered_stats=self._exchange.eplb_gathered_stats)

    def get_combine_input_buffer(self, dtype: torch.dtype) -> Tensor:
        shape = (self._rows, self.params.hidden_size)
        return self._exchange.get_combine_payload_tensor_in_workspace(*shape, dtype).flatten(0, 1)

    def combine(
        self,
        expert_output: Tensor,
        *,
        output: Tensor | None = None,
        active_rank_mask: Tensor | None = None,
    ) -> Tensor:
        require(self._rows, "combine called before dispatch")
        rows, self._rows = self._rows, 0
        return self._exchange.combine(
            expert_output.view(self.ep_size, rows, expert_output.shape[-1]),
            rows,
            output=output,
            use_low_precision=self.config.use_low_precision_combine,
            active_rank_mask=active_rank_mask,
        )

    def destroy(self) -> None:
        """Its memory goes with the object."""

    def checkpoint_prepare(self) -> None:
        """No memory is shared between processes, so none has to be unmapped or mapped again."""

    def checkpoint_restore(self, comm_backend: object) -> None:
        """See checkpoint_prepare."""


class NVLinkTwoSidedAlltoAll:
    """Received tokens come without gaps between the ranks', and the rows without one last."""

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: NVLinkTwoSidedConfig | None = None,
    ) -> None:
        self.bootstrap, self.params = bootstrap, params
        self.config = config or NVLinkTwoSidedConfig()
        self.ep_rank, self.ep_size = bootstrap.rank, bootstrap.world_size
        multiple("num_experts", params.num_experts, 4, ValueError)
        multiple("num_experts", params.num_experts, self.ep_size, ValueError)
        self.num_local_experts = params.num_experts // self.ep_size
        group = bootstrap.process_group or self.config.comm_backend
        self._member = Member(("two-sided", params), self.ep_rank, self.ep_size, group)
        # The last dispatch's tokens, and where in the library's order each received row lies.
        self._dispatched: tuple[int, Tensor] | None = None

    def dispatch(
        self,
        hidden_states: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        hidden_states_scale: Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: Tensor | None = None,
    ) -> MoEEpDispatchResult:
        require(self._dispatched is None, "dispatch called twice without an intervening combine")
        params, ranks = self.params, self.ep_size
        rows = _tokens_per_rank(params, runtime_max_tokens_per_rank)
        ids = topk_ids.int().masked_fill(topk_ids >= params.num_experts, -1)
        expect("topk_ids", ids, torch.int32, [len(hidden_states), params.top_k])
        expect("eplb_local_stats", eplb_local_stats, torch.int32, [params.num_experts])
        weights = None if topk_weights is None else topk_weights.float()
        sent = present(topk_ids=ids, topk_weights=weights, hidden_states=hidden_states)
        sent |= present(hidden_states_scale=hidden_states_scale)
        fields = {name: part.new_empty(ranks * rows, part.shape[1]) for name, part in sent.items()}
        places = [part.view(torch.uint8).view(ranks, rows, -1) for part in fields.values()]
        payloads = [part.contiguous().view(torch.uint8) for part in sent.values()]
        counts, order = [], ids.new_empty(ranks * rows, dtype=torch.int64)

        def send(comm: moebit.Comm) -> None:
            made = comm.dispatch(ids, payloads, params.num_experts, rows, received=places)
            counts.append(made[1])

        def close_gaps() -> None:
            unused = torch.arange(rows, device=ids.device) >= counts[0][:, None]
            received = fields["topk_ids"]
            received.masked_fill_(unused.view(-1, 1) | (received < 0), params.invalid_expert_id)
            order.copy_(unused.flatten().argsort(stable=True))
            for place in places:
                place.copy_(place.flatten(0, 1)[order].view_as(place))

        steps: list[Step] = [send]
        if eplb_local_stats is not None:
            gathered = fields["eplb_gathered_stats"] = ids.new_empty(ranks, params.num_experts)
            steps.append(lambda comm: comm.all_gather(eplb_local_stats[None], y=gathered))
        self._member.run(ids, *steps)
        self._member.when_done(close_gaps)
        self._dispatched = (len(ids), order)
        return MoEEpDispatchResult(**{"topk_weights": None} | fields, tokens_per_rank=rows)

    def combine(self, expert_output: Tensor, *, output: Tensor | None = None) -> Tensor:
        if self._dispatched is None:
            raise RuntimeError("combine called before dispatch")
        (tokens, order), answers = self._dispatched, expert_output.flatten(0, -2)
        expect("expert_output", answers, (*HALVES, torch.float32), [len(order), answers.shape[1]])
        payload = answers[order.argsort()].unflatten(0, (self.ep_size, -1))
        y = answers.new_empty(tokens, answers.shape[1]) if output is None else output
        self._member.run(y, lambda comm: comm.combine_rows(payload, y=y))
        self._dispatched = None
        return y

    def destroy(self) -> None:
        """Its memory goes with the object."""


_BACKENDS = {
    NVLinkOneSidedConfig.backend_name: NVLinkOneSidedAlltoAll,
    NVLinkTwoSidedConfig.backend_name: NVLinkTwoSidedAlltoAll,
}


def create_communication(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, backend: Any, **options: Any
) -> Any:
    if (name := getattr(backend, "backend_name", backend)) not in _BACKENDS:
        raise refuse(f"the communication backend {name!r}")
    options |= {} if isinstance(backend, str) else {"config": backend}
    return _BACKENDS[name](bootstrap, params, **options)
