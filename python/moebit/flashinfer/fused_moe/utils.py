"""The token counts at which FlashInfer tunes, which engines also use for their warm-up."""

import torch
from torch import Tensor

from ..utils import next_positive_power_of_2, round_up


def map_to_hybrid_bucket_uncapped(x: int) -> int:
    """Powers of two, but steps of 256 from 256 to 2048 and of 512 from there to 4096."""
    if 256 < x <= 4096:
        return round_up(x, 256 if x <= 2048 else 512)
    return next_positive_power_of_2(x)


def map_to_hybrid_bucket(x: int, max_num_tokens: int) -> int:
    return min(map_to_hybrid_bucket_uncapped(x), max_num_tokens)


def get_hybrid_num_tokens_buckets(max_num_tokens: int) -> tuple[int, ...]:
    buckets = [1]
    while buckets[-1] < max_num_tokens:
        buckets.append(map_to_hybrid_bucket(buckets[-1] + 1, max_num_tokens))
    return tuple(buckets)


def make_random_topk_ids(
    num_experts: int, num_tokens: int, top_k: int, device: torch.device | str
) -> Tensor:
    """Distinct ids for each token, drawn evenly."""
    keys = torch.rand(num_tokens, max(num_experts, top_k), device=device)
    return keys.topk(top_k).indices.to(torch.int32)
