"""The CuteDSL layer's checks on its activation, and the sizes of its buffers."""

import math
from typing import Any

from torch import Tensor

import moebit

from ..._checks import HALVES, dense, require
from ...tllm_enums import (
    DEFAULT_SWIGLU_ALPHA,
    DEFAULT_SWIGLU_BETA,
    DEFAULT_SWIGLU_LIMIT,
    ActivationType,
)

ACTIVATIONS = {
    ActivationType.Swiglu: "silu",
    ActivationType.GegluTanh: "gelu_tanh",
    ActivationType.Relu2: "relu2",
    ActivationType.ClampedRelu2: "clamped_relu2",
}


def normalize_cute_dsl_moe_activation_type(activation_type: int) -> tuple[ActivationType, bool]:
    """The type, and whether it is gated."""
    activation = ActivationType(activation_type)
    require(
        activation in ACTIVATIONS,
        f"CuteDSL has Swiglu, GegluTanh, Relu2 and ClampedRelu2, not {activation.name}; "
        "SiTU is Swiglu with situ_beta",
        ValueError,
    )
    return activation, activation.is_gated


def validate_cute_dsl_moe_situ_config(
    activation_type: int, situ_beta: float | None, situ_linear_beta: float | None
) -> None:
    if situ_beta is None:
        require(situ_linear_beta is None, "situ_linear_beta requires situ_beta", ValueError)
        return
    swiglu = activation_type == ActivationType.Swiglu
    require(swiglu, "SiTU's betas require ActivationType.Swiglu", ValueError)
    for name, beta in (("situ_beta", situ_beta), ("situ_linear_beta", situ_linear_beta)):
        usable = beta is None or 0 < beta < math.inf
        require(usable, f"{name} ({beta}) must be positive and finite", ValueError)


def swiglu_options(
    alpha: float = DEFAULT_SWIGLU_ALPHA,
    beta: float = DEFAULT_SWIGLU_BETA,
    limit: float = DEFAULT_SWIGLU_LIMIT,
) -> dict[str, Any]:
    """As arguments of moebit.Weights."""
    if (alpha, beta) == (DEFAULT_SWIGLU_ALPHA, DEFAULT_SWIGLU_BETA):
        return {"activation": "silu", "swiglu_limit": float(limit)}
    constants = {"swiglu_alpha": float(alpha), "swiglu_beta": float(beta)}
    return {"activation": "swiglu_oai", "swiglu_limit": float(limit), **constants}


def get_max_num_permuted_tokens(
    num_tokens: int, top_k: int, num_local_experts: int, tile_size: int
) -> int:
    return moebit.permuted_rows(num_tokens * top_k, num_local_experts, tile_size)


def get_max_num_tiles(num_tokens: int, top_k: int, num_local_experts: int, tile_size: int) -> int:
    return get_max_num_permuted_tokens(num_tokens, top_k, num_local_experts, tile_size) // tile_size


def moe_output_memset_inplace(output: Tensor) -> None:
    require(output.dtype in HALVES, "zeroing only supports 16-bit floats", ValueError)
    require(output.ndim == 2, f"output must be a 2D tensor, not {output.ndim}D", ValueError)
    dense("output", output, ValueError).zero_()
