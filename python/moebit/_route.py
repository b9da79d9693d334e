"""From router logits to expert ids and weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from moebit import _file
from moebit._arrays import Array, DType, shape_of
from moebit._call import Call, output_type
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._library import c, checked, headers
from moebit._numerics import NumericsLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_EXPERTS = int(headers.constants["MOEBIT_MAX_EXPERTS"])
MAX_SLOTS = int(headers.constants["MOEBIT_MAX_SLOTS"])

# Where case files name a field otherwise than the struct does, Python follows the files.
ROUTE_FIELDS = {"routing_method": "method", "gate_input": "x"}


class RouteOptions(TypedDict, total=False):
    routing_method: str | None
    n_group: int | None
    topk_group: int | None
    routed_scaling_factor: float | None
    scoring: str | None
    renormalize: bool | None
    routing_bias: Array | None
    gate_input: Array | None
    gate_weight: Array | None
    gate_bias: Array | None
    logits_dtype: str | None
    logit_scale: float | None
    logit_softcap: float | None
    group_keys: int | None
    gate_norm_weight: Array | None
    gate_norm_eps: float | None
    per_expert_scale: Array | None
    hash_table: Array | None
    token_ids: Array | None


class Routes(NamedTuple):
    topk_ids: Array
    topk_weights: Array


@functools.cache
def _expect_method_allows(method: str, key: str, value: str) -> None:
    """The struct cannot tell a default from a statement, but a case can."""
    keys = {"moebit": "1", "op": "route", "top_k": "1", "routing_method": method, key: value}
    try:
        with _file.as_file(keys, {}) as handle:
            checked(c.case_check_inputs, handle)
    except InvalidError as error:
        raise InvalidError(str(error).partition(" (`moebit upgrade`")[0]) from None


def route_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(method := options.get("routing_method"), str):
        if options.get("renormalize"):
            _expect_method_allows(method, "renormalize", "1")
        if isinstance(scoring := options.get("scoring"), str):
            _expect_method_allows(method, "scoring", scoring)
    return {ROUTE_FIELDS.get(key, key): value for key, value in options.items()}


def slot_count(top_k: int, shared: int) -> int:
    """Bounded, so that the library refuses a wild count before an array of that size is made."""
    return min(integer("top_k", top_k) + integer("num_shared_experts", shared), MAX_SLOTS)


def route(
    logits: Array | None,
    top_k: int,
    *,
    num_shared_experts: int = 0,
    out_dtype: DType = None,
    index_dtype: DType = None,
    topk_ids: Array | None = None,
    topk_weights: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
    **options: Unpack[RouteOptions],
) -> Routes:
    """Each token's experts and their weights, from `logits` or `gate_input` and `gate_weight`."""
    name, like = ("gate_input", options.get("gate_input")) if logits is None else ("logits", logits)
    if like is None:
        raise InvalidError("route: give logits, or gate_input and gate_weight")
    call = Call(name, like, context)
    shape = (*shape_of(name, like)[:-1], slot_count(top_k, num_shared_experts))
    ids = call.output(topk_ids, shape, output_type(topk_ids, index_dtype, "i32"))
    weights = call.output(topk_weights, shape, output_type(topk_weights, out_dtype, "f32"))
    inputs = {"logits": logits, "top_k": top_k, "num_shared_experts": num_shared_experts}
    outputs = {"topk_ids": ids, "topk_weights": weights}
    call.run("route", {**route_fields(options), "numerics": numerics, **inputs, **outputs})
    return Routes(ids.array, weights.array)
