"""vLLM's CPU worker. Its CUDA wheel lacks the C++ that this worker calls for attention, sampling
and its lists of requests, so that is done here in PyTorch. None of it is MoE arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from moebit._errors import UnsupportedError

Tensor = Any

sampler.apply_top_k_top_p = apply_top_k_top_p_pytorch  # in place of a Triton kernel


class HostWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device)


def _replaces(function: Any) -> Any:
    getattr(_cpu_ops, function.__name__)  # a name that vLLM has dropped must not pass unnoticed
    setattr(_cpu_ops, function.__name__, function)
    return function


def _queries(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, slice]]:
    """Each request's place in the batch, its place in the runner's lists, and its tokens."""
    bounds = starts.tolist()
    for place, request in enumerate(requests.tolist()):
        if request >= 0:
            yield place, request, slice(bounds[place], bounds[place + 1])


def _length(span: slice) -> int:
    return int(span.stop - span.start)


@_replaces
def cpu_attn_get_scheduler_metadata(*_: object, **__: object) -> None:
    """The attention below needs no schedule."""


@_replaces
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    if keys.dtype != key.dtype:
        raise UnsupportedError("a quantized KV cache needs a GPU; give kv_cache_dtype='bfloat16'")
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[blocks, :, offsets], values[blocks, :, offsets] = key[tokens], value[tokens]


@_replaces
def cpu_attention_with_kv_cache(
    *, query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **given: Any
) -> None:
    if given["alibi_slopes"] is not None or given["dynamic_causal"] is not None:
        raise UnsupportedError("attention with ALiBi or a mask for each request needs a GPU")
    lengths, cap, window = given["seq_lens"], given["softcap"], given["sliding_window"]
    for place, _, span in _queries(torch.arange(len(lengths)), given["query_start_loc"]):
        count, own = int(lengths[place]), query[span].transpose(0, 1).float()
        blocks = given["block_table"][place, : -(-count // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :count].float()
            .repeat_interleave(len(own) // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )  # fmt: skip
        scores = own @ keys.mT * given["scale"]
        scores = cap * (scores / cap).tanh() if cap else scores
        back = torch.arange(count - _length(span), count)[:, None] - torch.arange(count)
        hidden = (back < 0) & bool(given["causal"]) | (back.abs() >= window) & (window > 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        if (sinks := given["s_aux"]) is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, _length(span), 1)], -1)
        output[span] = (scores.softmax(-1)[..., :count] @ values).transpose(0, 1)


@_replaces
def gather_block_table_cpu(table: Tensor, output: Tensor, requests: Tensor, *_: object) -> None:
    output[: len(requests)] = table[requests]


@_replaces
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    for _, request, span in _queries(requests, starts) if enabled else ():
        slots[span] = table[request, positions[span] // size] * size + positions[span] % size


@_replaces
def prepare_prefill_inputs_cpu(
    ids: Tensor,
    _lookahead: Tensor,  # only speculative decoding reads it, which this worker refuses
    requests: Tensor,
    starts: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    done: Tensor,
) -> None:
    for _, request, span in _queries(requests, starts):
        if done[request] < prompt_lengths[request]:
            ids[span] = history[request, done[request] :][: _length(span)]


@_replaces
def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, requests: Tensor, done: Tensor, history: Tensor
) -> Tensor:
    """The token that follows each one of the batch."""
    following = torch.zeros(count, dtype=torch.int64)
    for _, request, span in _queries(requests, starts):
        known = history[request, done[request] + 1 :][: _length(span)]
        following[span][: len(known)] = known
    return following


@_replaces
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for place, request, span in _queries(requests, starts):
        lengths[place] = done[request] + _length(span)
        positions[span] = done[request] + torch.arange(_length(span))


@_replaces
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor,
    requests: Tensor,
    sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_drafts: object,
) -> Tensor:
    """Gives the token whose logits each request samples from."""
    for place, request, span in _queries(requests, starts):
        if lengths[place] > prompt_lengths[request]:
            ids[span.stop - 1] = int(sampled[request])
    return starts[1 : len(requests) + 1].long() - 1


@_replaces
def post_update_cpu(
    requests: Tensor,
    done: Tensor,
    last: Tensor,
    token_counts: Tensor,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected: Tensor,
    starts: Tensor,
    history: Tensor,
    totals: Tensor,
) -> None:
    for place, request, span in _queries(requests, starts):
        done[request] += _length(span)
        for token in sampled[place, : sampled_counts[place]].tolist():
            last[request] = history[request, totals[request]] = token
            totals[request] += 1
            if token_counts is not None:
                token_counts[request, token] += 1


@_replaces
def apply_logit_bias_cpu(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    has_grammar: Tensor,
    stops: Tensor,
    _any_has_grammar: bool,
) -> None:
    """Applies allowed_token_ids, logit_bias and min_tokens."""
    tokens = torch.arange(logits.shape[1])
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if count := allowed_counts[request]:
            row[~torch.isin(tokens, allowed[request, :count])] = -torch.inf
        count = bias_counts[request]
        row[biased[request, :count]] += biases[request, :count]
        if position + 1 < least_lengths[request]:
            going_on = row.index_fill(0, stops[request, : stop_counts[request]].long(), -torch.inf)
            if going_on.isfinite().any() or not has_grammar[request]:  # one may leave only a stop
                row.copy_(going_on)


@_replaces
def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divide: bool,
    *_: object,
) -> Tensor:
    """A seed repeats its tokens here, but they are not those that a GPU draws from it."""
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and (temperature := float(temperatures[request])):
            seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
            odds = (logits[row].double() / (temperature if divide else 1)).softmax(-1)
            tokens[row] = odds.multinomial(1, generator=torch.Generator().manual_seed(seed))
    return tokens
