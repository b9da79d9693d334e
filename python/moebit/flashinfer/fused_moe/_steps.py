"""From weights in a form that moebit.Weights does not take to one that it does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import moebit

from .._arithmetic import divide
from .._checks import require
from .._experts import MATRICES

SCALE_TILE_ROWS = 128
MXINT4_BLOCK = 32
BLOCK_BYTES = 128


def shard_tensors(
    shards: Sequence[Mapping[str, Tensor]], streams: Sequence[object] | None, keys: Sequence[str]
) -> list[tuple[Tensor, ...]]:
    """For each key, the per-die shards' tensors."""
    require(shards, "localized_weights is empty", ValueError)
    require(
        streams is None or len(streams) == len(shards),
        f"localized_streams must have a stream for each of the {len(shards)} shards",
        ValueError,
    )
    for shard in shards:
        require(
            set(shard) == set(keys),
            f"a shard of localized_weights has the keys {sorted(shard)}, not {sorted(keys)}",
            ValueError,
        )
    return [tuple(shard[key] for shard in shards) for key in keys]


def shard_rows(name: str, rows: int, shards: int) -> int:
    require(
        shards == 1 or rows % (shards * SCALE_TILE_ROWS) == 0,
        f"the {rows} rows of {name} do not make {shards} shards of whole 128-row tiles",
        ValueError,
    )
    return rows // shards


def join_shards(given: dict[str, Any]) -> dict[str, Any]:
    """Shards are whole tiles of rows, so each kernel's layout of the whole is theirs in turn."""
    joined = {name: torch.cat(given[name], 1) for name in MATRICES if len(given[name]) > 1}
    return given | {name: given[name][0] for name in MATRICES} | joined


def scale_default_limit(given: dict[str, Any]) -> dict[str, Any]:
    """A limit that is a number is a real one, and TRT-LLM-gen's are in units of the gate's sums."""
    limit, unit = given.get("swiglu_limit"), given.get("output1_scale_gate_scalar")
    if isinstance(limit, float) and unit is not None:
        return given | {"swiglu_limit": divide(limit, unit)}
    return given


def offset_mxint4(given: dict[str, Any]) -> dict[str, Any]:
    """Signed nibbles as the codes of int4, and linear scales. The rows stay shuffled."""
    changed = dict(given)
    for name in ("w13", "w2"):
        experts, rows, cols = given[name].shape
        changed[name] = given[name] ^ 0x88
        shape = (experts, rows, 2 * cols // MXINT4_BLOCK)
        changed[f"{name}_scale"] = moebit.unswizzle(given[f"{name}_scale"], shape)
    return changed


def drop_padding(
    given: dict[str, Any], hidden: int, intermediate: int, has_gate: bool
) -> dict[str, Any]:
    """The first `hidden` and `intermediate` rows and columns, in plain order."""
    traits = moebit.describe_format(given["format"])
    cropped = given | {"weight_layout": "gate_up", "epilogue_tile_m": None, "block_bytes": None}
    for name, rows, cols in (("w13", intermediate, hidden), ("w2", hidden, intermediate)):
        gated, widths = (
            name == "w13" and has_gate,
            (cols // traits.packing, cols // traits.block, None),
        )
        names = (name, f"{name}_scale", f"{name}_bias")
        plain = moebit.restore(
            *map(given.get, names), weight_layout="trtllm", format=given["format"], gated=gated
        )
        for key, tensor, width in zip(names, plain, widths, strict=True):
            if tensor is not None:
                halves = tensor[..., :width].unflatten(1, (1 + gated, -1))
                cropped[key] = halves[:, :, :rows].flatten(1, 2).contiguous()
    return cropped


def interleave_halves(tensor: Tensor, group: int) -> Tensor:
    """Takes `group` rows of [experts, rows, columns] from each half in turn."""
    rows = tensor.view(torch.uint8).unflatten(1, (2, -1, group))
    return rows.transpose(1, 2).flatten(1, 3).contiguous().view(tensor.dtype)


def separate_halves(given: dict[str, Any], group: int, up_first: bool) -> dict[str, Any]:
    """Undoes that for w13, and makes 128x4 scales linear."""
    traits = moebit.describe_format(given["format"])
    plain: dict[str, Any] = given | {"weight_layout": "gate_up"}
    for name in ("w13", "w2"):
        experts, rows, cols = given[name].shape
        shape = (experts, rows, cols * traits.packing // traits.block)
        plain[f"{name}_scale"] = moebit.unswizzle(given[f"{name}_scale"], shape)
    for name in ("w13", "w13_scale"):
        halves = plain[name].view(torch.uint8).unflatten(1, (-1, 2, group)).transpose(1, 2)
        halves = halves.flip(1) if up_first else halves
        plain[name] = halves.flatten(1, 3).contiguous().view(plain[name].dtype)
    return plain
