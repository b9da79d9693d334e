"""The layer's activation on its own."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from moebit._context import Context, context_for
from moebit._moe import moe_outputs
from moebit._numerics import NumericsLike, shared
from moebit._weights import Weights

_WIDTH = 128


@functools.lru_cache(maxsize=32)
def _constants(context: Context, gated: bool, **options: Any) -> Weights:
    """One expert without weights to speak of, which carries the activation's constants."""
    import ml_dtypes

    w13 = np.zeros((1, _WIDTH * (1 + gated), _WIDTH), ml_dtypes.bfloat16)
    return Weights(w13, w13[:, :_WIDTH], format="bf16", context=context, **options)


def activate(gate: Any, up: Any, numerics: NumericsLike, **options: Any) -> Any:
    """`options` are those of `Weights`. Takes PyTorch tensors of one shape, and gives fp32."""
    import torch

    count, device = gate.numel(), gate.device
    rows = torch.cat(
        [
            torch.nn.functional.pad(half.float().flatten(), (0, -count % _WIDTH)).view(-1, _WIDTH)
            for half in (gate, up)
            if half is not None
        ],
        dim=1,
    )
    context = context_for(None, None if device.type == "cpu" else device.index)
    made = moe_outputs(
        None,
        _constants(context, up is not None, **options),
        ["activation"],
        first_stage="activation",
        gemm1=rows,
        topk_ids=torch.zeros(len(rows), 1, dtype=torch.int32, device=device),
        topk_weights=torch.ones(len(rows), 1, device=device),
        numerics=shared(numerics or "exact"),
    )
    return made["activation"].flatten()[:count].view(gate.shape)
