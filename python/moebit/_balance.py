"""Redundant experts: P physical slots, each a copy of one of E logical experts."""

from __future__ import annotations

from typing import NamedTuple

from moebit._arrays import Array, allocate, shape_of
from moebit._call import Call, Output
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import integer
from moebit._route import MAX_EXPERTS


class Placement(NamedTuple):
    physical_to_logical: Array  # [P]; a rank's part of it is the `keep` of its Weights
    logical_to_physical: Array  # [E, P - E + 1], padded with -1
    replica_count: Array  # [E]


def rebalance(
    num_experts: int,
    num_redundant_experts: int,
    load: Array | None = None,
    *,
    placement: Array | None = None,
    ranks: int = 1,
    nodes: int = 1,
    groups: int = 1,
    context: Context | None = None,
) -> Placement:
    """Places the experts as vLLM's default policy does. It runs on the host and waits.

    `load` is [S, E], or [S, P] with the `placement` in use. Without either array the tables are
    those of the first placement, in NumPy.
    """
    experts = integer("num_experts", num_experts)
    spare = integer("num_redundant_experts", num_redundant_experts)
    if not 0 < experts <= experts + spare <= MAX_EXPERTS:
        raise InvalidError(f"rebalance: there cannot be {experts} experts and {spare} more slots")
    name, like = ("placement", placement) if load is None else ("load", load)
    call = Call(name, allocate(None, [0], "U8") if like is None else like, context, takes_host=True)
    shapes = ([experts + spare], [experts, spare + 1], [experts])
    tables = [call.output(None, shape, "I32") for shape in shapes]
    inputs = {
        "load": load,
        "placement": placement,
        "ranks": ranks,
        "nodes": nodes,
        "groups": groups,
    }
    call.run("rebalance", inputs | dict(zip(Placement._fields, tables, strict=True)))
    return Placement(*(table.array for table in tables))


def choose_replicas(
    topk_ids: Array,
    logical_to_physical: Array,
    replica_count: Array,
    *,
    real_tokens: int | None = None,
    expert_load: Array | None = None,
    context: Context | None = None,
) -> Array:
    """Each route's physical slot. Each of the first `real_tokens` adds to `expert_load` [P]."""
    call = Call("topk_ids", topk_ids, context)
    output = call.output(None, shape_of("topk_ids", topk_ids), "I32")
    load = None if expert_load is None else Output(expert_load)
    tables = {"logical_to_physical": logical_to_physical, "replica_count": replica_count}
    inputs = {"topk_ids": topk_ids, "real_tokens": real_tokens, "expert_load": load}
    call.run("choose_replicas", {**tables, **inputs, "physical_ids": output})
    return output.array
