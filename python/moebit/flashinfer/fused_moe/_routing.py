"""FlashInfer's routing methods: their names here, what each reads, and the kernels' limits."""

import functools
from typing import Any

import torch
from torch import Tensor

import moebit

from .._checks import FLOATS, expect, require
from .._graph import replayable
from .._numerics import numerics_of
from ..tllm_enums import RoutingMethodType

_NAMES = {name.replace("_", ""): name for name in moebit.choices("routing_method")}
METHODS = {kind: name for kind in RoutingMethodType if (name := _NAMES.get(kind.name.lower()))}
MAX_EXPERTS, MAX_TOP_K = 2048, 32


@functools.cache
def _unread(method: str) -> frozenset[str]:
    """The library says which, by setting them aside in a case that gives them all."""
    keys = {"n_group": 2, "topk_group": 2, "routed_scaling_factor": 2.0, "renormalize": False}
    zeros = torch.zeros(1, 8, dtype=torch.float32, device="cpu")
    tensors = {"logits": zeros, "routing_bias": zeros[0]}
    case = moebit.Case("route", routing_method=method, top_k=1, **keys, **tensors).upgrade()
    return frozenset({*keys, *tensors} - {*case.metadata, *case.tensors})


def router_options(method: RoutingMethodType, **given: Any) -> dict[str, Any]:
    """The kernels ignore what their method does not read, and moebit refuses it."""
    name = METHODS[method]
    if name.startswith("logit_bias"):
        require(given["routing_bias"] is not None, f"{method.name} requires routing_bias")
    read = {k: v for k, v in given.items() if v is not None and k not in _unread(name)}
    return read | {"routing_method": name}


def check_limits(
    method: RoutingMethodType, experts: int, top_k: int, groups: int, kept: int
) -> None:
    """Those of the routing kernels, for every format of weights."""
    most_experts, most_slots = MAX_EXPERTS, MAX_TOP_K
    if method == RoutingMethodType.Llama4:
        most_experts, most_slots = 128, 1
    elif method == RoutingMethodType.DeepSeekV3 and groups > 1:
        most_experts, most_slots = 512, 22
        require(groups <= 8, f"n_group ({groups}) must be at most 8")
        require(0 < kept <= 4, f"topk_group ({kept}) must be from 1 to 4")
        require(experts % 4 == 0, f"num_experts ({experts}) must be a multiple of 4")
    require(
        experts <= most_experts and top_k <= most_slots,
        f"{method.name} routes to at most {most_slots} of at most {most_experts} experts, "
        f"not to {top_k} of {experts}",
    )


def check_block_fp8_limits(method: int, experts: int, top_k: int, groups: int, kept: int) -> None:
    """The launcher of block FP8 and MXFP8 adds its own, also for routes that are given."""
    require(experts % 4 == 0, f"num_experts ({experts}) must be a multiple of 4")
    require(experts > top_k, f"num_experts ({experts}) must be greater than top_k ({top_k})")
    if method != RoutingMethodType.DeepSeekV3:
        require(max(groups, kept) <= 1, "only the routing method DeepSeekV3 takes groups")
        return
    require(groups > 0 and kept > 0, "DeepSeekV3 needs n_group and topk_group")
    most = min(8 if experts <= 384 else 22, kept * experts // groups - 1)
    require(top_k <= most, f"top_k ({top_k}) must be at most {most} with these groups")


@replayable
def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    """DeepSeek-V3's router on its own. `scores` are logits."""
    expect("topk_values", topk_values, (*FLOATS, torch.float16), [len(scores), topk])
    expect("topk_indices", topk_indices, torch.int32, topk_values.shape)
    ids, weights = moebit.route(
        scores,
        topk,
        routing_method="deepseek_v3",
        routing_bias=bias,
        n_group=n_group,
        topk_group=topk_group,
        routed_scaling_factor=routed_scaling_factor,
        numerics=numerics_of("cutlass"),
    )
    topk_indices.copy_(ids)
    topk_values.copy_(weights)
    if routing_replay_out is not None:
        routing_replay_out[: len(ids)] = ids
