"""Holding an engine's layer against the checkpoint that it was loaded from."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

from moebit._arrays import Array, is_array, to_torch
from moebit._case import Case
from moebit._checkpoint import Checkpoint
from moebit._errors import InvalidError
from moebit._formats import GLOBAL_SCALE_RANGES
from moebit._judgement import Judgement
from moebit._layer import _parsed
from moebit._moe import ROUTE_KEYS
from moebit._route import route
from moebit.testing._assert import assert_matches

_PEAK_DEVIATIONS = 4.5
_LEAST_TOKENS = 16
_LEANS = (0, 0, 1, 2, 3, 4, 6, 12)  # in standard deviations of a logit
_FAIR_SHARE = 0.5  # of a token's mean routing weight; a fault would hide behind far less
_LOUD = slice(1, 8, 2)  # the tokens that are made large enough to meet a clamp
_USUAL_LIMIT = 10.0  # models clamp at about 7 to 10
_NO_LIMIT = 1e30


def _largest_input(layer: Case, uncalibrated: float) -> float:
    """Tokens beyond the calibrated range would saturate, and hide what else is wrong."""
    limit = GLOBAL_SCALE_RANGES.get(layer.metadata.get("act_format", ""))
    if limit is None or "w13_input_scale" not in layer:
        return uncalibrated
    scales = to_torch(layer["w13_input_scale"]).float()
    inverse = layer.metadata.get("scale_terms") == "compressed_tensors"
    return limit * float((1 / scales if inverse else scales).max())


def _with_gate(layer: Case, own_gate: bool, random: Any) -> Case:
    """The layer without its batch. One that routes by logits gets a gate to make them with."""
    if layer.op != "moe" or "w2" not in layer or "top_k" not in layer.metadata:
        raise InvalidError("a layer is a case of the operation moe, with its weights and top_k")
    if "gate_weight" not in layer:
        if own_gate or "logits" not in layer:
            raise InvalidError(f"the case lacks gate_weight{'' if own_gate else ' or logits'}")
        shape = (layer["logits"].shape[1], layer["w2"].shape[1])
        gate = to_torch(layer["logits"], "cpu").float().new_empty(shape)
        layer = layer.replace(gate_weight=gate.normal_(0, shape[1] ** -0.5, generator=random))
    return layer.with_results({}).replace(logits=None, x_scale=None, x_token_scale=None)


def _logits(layer: Case, x: Array) -> Array:
    """Engines hold logits in BF16 or in fp32, and both hold these."""
    logits = x.float() @ to_torch(layer["gate_weight"]).float().T
    logits += to_torch(layer["gate_bias"]) if "gate_bias" in layer else 0
    return logits.bfloat16().float()


def _with_batch(layer: Case, x: Array, token_ids: Array | None, own_gate: bool) -> Case:
    if own_gate:
        return layer.replace(x=x, token_ids=token_ids)
    of_gate = dict.fromkeys(("gate_weight", "gate_bias", "gate_norm_weight", "gate_norm_eps"))
    logits = _logits(layer, x)
    return layer.replace(x=x, token_ids=token_ids, logits=logits, logits_dtype=None, **of_gate)


def _louder(layer: Case, x: Array, ids: Array | None, random: Any) -> Array:
    """The tokens with so much noise added that many of their gate and up values pass a clamp."""
    torch = importlib.import_module("torch")
    probe = _with_batch(layer.replace(w13_bias=None), x, ids, False).run(stages=True)
    gain = float(to_torch(probe.results["gemm1"]).std() / x.float().std())
    if not gain > 0:
        return x
    limit = layer.tensors.get("swiglu_limit", [layer.metadata.get("swiglu_limit", 0)])
    limit = max([_USUAL_LIMIT, *(float(one) for one in limit if float(one) < _NO_LIMIT)])
    noise = torch.empty_like(x, dtype=torch.float32).normal_(0, limit / gain, generator=random)
    # The gate must not see it, or its scores would saturate and tie.
    seen = torch.linalg.qr(to_torch(layer["gate_weight"]).float().T).Q[:, : x.shape[1] // 2]
    largest = _largest_input(layer, _NO_LIMIT)
    return (x + noise - noise @ seen @ seen.T).clamp(-largest, largest).bfloat16()


def _warn_of_an_idle_clamp(batch: Case) -> None:
    """Static scales can keep it out of reach, or saturate whatever it would change."""
    if "swiglu_limit" in batch or 0 < float(batch.metadata.get("swiglu_limit", 0)) < _NO_LIMIT:
        unclamped = batch.replace(swiglu_limit=None).replace(swiglu_limit=_NO_LIMIT).run()
        if batch.with_results(unclamped.results).judge(causes=False).verdict != "wrong":
            warnings.warn("no token was found that checks swiglu_limit", stacklevel=4)


def _covering(batch: Case, experts: int, first: int) -> list[int]:
    """The first tokens, and few others, so that each expert has a fair share of some token."""
    case = batch.to_torch()
    router = {key: _parsed(key, text) for key, text in case.metadata.items() if key in ROUTE_KEYS}
    router |= {name: tensor for name, tensor in case.inputs.items() if name in ROUTE_KEYS}
    if "logits" not in router:
        router |= {"logits": None, "gate_input": case["x"]}
    ids, weights = route(**router)
    fair = weights.abs() * ids.shape[1] >= weights.abs().sum(1, keepdim=True) * _FAIR_SHARE
    reaches = fair.new_zeros(len(ids), experts).scatter_(1, ids.long(), fair)
    chosen, missed = list(range(first)), ~reaches[:first].any(0)
    while (gains := (reaches & missed).sum(1)).any():
        chosen.append(int(gains.argmax()))
        missed &= ~reaches[chosen[-1]]
    if missed.any():
        names = missed.nonzero()[:, 0].tolist()
        warnings.warn(f"no token was found that checks the experts {names}", stacklevel=4)
    return chosen


def with_tokens(layer: Case, tokens: int | None, seed: int, own_gate: bool = False) -> Case:
    """The layer with tokens of unequal sizes, and its gate's logits unless it is `own_gate`.

    Without a count, there are as many as it takes to reach every expert.
    """
    torch = importlib.import_module("torch")
    random = torch.Generator().manual_seed(seed)
    layer = _with_gate(layer, own_gate, random)
    gate = to_torch(layer["gate_weight"]).float()
    host = {"device": "cpu", "dtype": torch.float32}  # engines change PyTorch's defaults
    count, size = _LEAST_TOKENS if tokens is None else tokens, gate.shape[1]
    largest = _largest_input(layer, 2 * _PEAK_DEVIATIONS)
    sizes = torch.logspace(0, -1, count, **host) * largest / _PEAK_DEVIATIONS
    x = torch.randn(count, size, generator=random, **host) * sizes[:, None]
    if tokens is None:  # candidates, which lean towards one expert's row of the gate each
        rows = torch.nn.functional.normalize(gate)
        leans = torch.cat([rows * deviations for deviations in _LEANS])
        x = torch.cat(
            [x, (torch.randn(leans.shape, generator=random, **host) + leans) * sizes[0] / 2]
        )
    x, ids = x.bfloat16(), None
    if "hash_table" in layer:
        ids = torch.randint(len(layer["hash_table"]), (len(x),), generator=random, device="cpu")
    if count > _LOUD.start:
        x[_LOUD] = _louder(layer, x[_LOUD], None if ids is None else ids[_LOUD], random)
    if tokens is None:
        chosen = _covering(_with_batch(layer, x, ids, own_gate), len(gate), count)
        x, ids = x[chosen], None if ids is None else ids[chosen]
    batch = _with_batch(layer, x, ids, own_gate)
    _warn_of_an_idle_clamp(batch)
    return batch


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
    tokens: int | None = None,
    seed: int = 0,
    device: Any = "cpu",
    **options: Any,
) -> Judgement:
    """Raises `Mismatch` unless `function(x, logits)` computes that layer of the checkpoint.

    Weights, routing and activation are judged together, so this finds faults in how an engine
    prepares and calls a kernel. With `own_gate` the call is `function(x)`. A layer that routes by
    a hash table also gets the tokens' ids. Unless `tokens` gives a count, there are enough to
    reach every expert. A few are large enough to meet a clamp, and a warning names an expert or
    a limit that none of them checks. `options` are those of `Checkpoint.read`.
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
