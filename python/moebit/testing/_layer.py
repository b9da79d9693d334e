"""Holding an engine's layer against the checkpoint that it was loaded from."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from moebit._arrays import Array, is_array, to_torch
from moebit._case import Case
from moebit._checkpoint import Checkpoint
from moebit._formats import GLOBAL_SCALE_RANGES
from moebit._judgement import Judgement
from moebit.testing._assert import assert_matches

_PEAK_DEVIATIONS = 4.5


def _largest_input(layer: Case) -> float:
    """Tokens beyond the calibrated range would saturate, and hide what else is wrong."""
    limit = GLOBAL_SCALE_RANGES.get(layer.metadata.get("act_format", ""))
    if limit is None or "w13_input_scale" not in layer:
        return 2 * _PEAK_DEVIATIONS
    scales = to_torch(layer["w13_input_scale"]).float()
    inverse = layer.metadata.get("scale_terms") == "compressed_tensors"
    return limit * float((1 / scales if inverse else scales).max())


def with_tokens(layer: Case, tokens: int, seed: int, own_gate: bool = False) -> Case:
    """The layer with tokens of unequal sizes, and its gate's logits unless it is `own_gate`."""
    torch = importlib.import_module("torch")
    random, gate = torch.Generator().manual_seed(seed), to_torch(layer["gate_weight"]).float()
    host = {"device": "cpu", "dtype": torch.float32}  # engines change PyTorch's defaults
    sizes = torch.logspace(0, -1, tokens, **host) * _largest_input(layer) / _PEAK_DEVIATIONS
    x = (torch.randn(tokens, gate.shape[1], generator=random, **host) * sizes[:, None]).bfloat16()
    if "hash_table" in layer:
        ids = torch.randint(len(layer["hash_table"]), (tokens,), generator=random, device="cpu")
        layer = layer.replace(token_ids=ids)
    if own_gate:
        return layer.replace(x=x)
    logits = x.float() @ gate.T + (to_torch(layer["gate_bias"]) if "gate_bias" in layer else 0)
    # Engines hold logits in BF16 or in fp32, and both hold these.
    of_gate = dict.fromkeys(("gate_weight", "gate_bias", "gate_norm_weight", "gate_norm_eps"))
    return layer.replace(x=x, logits=logits.bfloat16().float(), logits_dtype=None, **of_gate)


def run_layer(function: Callable[..., Array], case: Case, device: Any) -> Array:
    """The function gets copies, since engines write to their inputs."""
    names = [name for name in ("x", "logits", "token_ids") if name in case]
    inputs = [to_torch(case[name], device).clone() for name in names]
    batched = type(function).__module__.startswith("transformers")  # its blocks take [B, T, H]
    y = function(*(tensor[None] if batched else tensor for tensor in inputs))
    y = y[0] if isinstance(y, tuple) and y else y  # the router's scores may follow
    if not is_array(y):
        raise TypeError(f"the layer returned {type(y).__name__}, and not its output as an array")
    y = to_torch(y).detach().cpu().contiguous()
    return y.flatten(0, -2) if batched else y


def check_layer(
    function: Callable[..., Array],
    checkpoint: Case | Checkpoint | str | os.PathLike[str],
    layer: int | None = None,
    *,
    own_gate: bool = False,
    tokens: int = 16,
    seed: int = 0,
    device: Any = "cpu",
    **options: Any,
) -> Judgement:
    """Raises `Mismatch` unless `function(x, logits)` computes that layer of the checkpoint.

    Weights, routing and activation are judged together, so this finds faults in how an engine
    prepares and calls a kernel. With `own_gate` the call is `function(x)`. A layer that routes by
    a hash table also gets the tokens' ids. `options` are those of `Checkpoint.read`.
    """
    __tracebackhide__ = True
    if not isinstance(checkpoint, Case | Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    if isinstance(checkpoint, Checkpoint):
        checkpoint = checkpoint.read(layer, **options)
    elif options or layer is not None:
        raise TypeError("a Case is one layer already, and takes no options of Checkpoint.read")
    case = with_tokens(checkpoint, tokens, seed, own_gate)
    return assert_matches(run_layer(function, case, device), case)
