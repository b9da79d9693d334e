"""The CuteDSL layer bound to its settings, and the tactics that callers may list and pass back.

A tactic names the tiles of FlashInfer's kernels. None of them changes a bit here.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...tllm_enums import (
    DEFAULT_SWIGLU_ALPHA,
    DEFAULT_SWIGLU_BETA,
    DEFAULT_SWIGLU_LIMIT,
    ActivationType,
)
from ..utils import get_hybrid_num_tokens_buckets, map_to_hybrid_bucket_uncapped
from ._layer import cute_dsl_fused_moe

# A GEMM's tactic is its MMA tile, its cluster, and whether tiles are drawn along M.
GemmTactic = tuple[tuple[int, ...], tuple[int, int], bool]
BLOCK_ROWS = 128


def get_blackwell_gemm1_valid_tactics(tile_size: int) -> list[GemmTactic]:
    return [((tile_size, n), (tile_size // BLOCK_ROWS, 1), False) for n in (128, 256)]


def get_blackwell_gemm2_valid_tactics(tile_size: int) -> list[GemmTactic]:
    first = get_blackwell_gemm1_valid_tactics(tile_size)
    return [(tile, (blocks, n), False) for tile, (blocks, _), _ in first for n in (1, 2)]


ALL_BLACKWELL_MOE_TACTICS = [
    (tile_size, first, second)
    for tile_size in (128, 256)
    for first in get_blackwell_gemm1_valid_tactics(tile_size)
    for second in get_blackwell_gemm2_valid_tactics(tile_size)
]

# With BF16 tokens: the routed rows of a tile, and each GEMM's output rows and blocks in a cluster.
_ALONE, _NARROW, _WIDE = (128, 1), (128, 2), (256, 2)
_ANY = [(_ALONE, _ALONE), *itertools.product((_NARROW, _WIDE), repeat=2)]
_W4A16_TILES = {8: _ANY[:2], 16: _ANY, 32: _ANY, 64: _ANY, 128: _ANY, 192: _ANY[-1:]}
W4A16_MOE_TACTICS = tuple(
    tuple(((outputs, routed, 256), (blocks, 1), True) for outputs, blocks in gemms)
    for routed, choices in _W4A16_TILES.items()
    for gemms in choices
)


class _TokenAxis(NamedTuple):
    gen_tuning_buckets: Callable[[int], tuple[int, ...]] = get_hybrid_num_tokens_buckets
    map_to_tuning_buckets: Callable[[int], int] = map_to_hybrid_bucket_uncapped


class _TuningConfig(NamedTuple):
    dynamic_tensor_specs: tuple[_TokenAxis, ...] = (_TokenAxis(),)


@dataclass(frozen=True, kw_only=True)
class CuteDslFusedMoENvfp4Runner:
    forward_impl: Callable[..., Tensor] = cute_dsl_fused_moe
    num_experts: int
    top_k: int
    num_local_experts: int
    local_expert_offset: int = 0
    use_fused_finalize: bool = True
    output_dtype: torch.dtype = torch.bfloat16
    enable_pdl: bool = True
    activation_type: int = ActivationType.Swiglu
    swiglu_alpha: float = DEFAULT_SWIGLU_ALPHA
    swiglu_beta: float = DEFAULT_SWIGLU_BETA
    swiglu_limit: float = DEFAULT_SWIGLU_LIMIT
    situ_beta: float | None = None
    situ_linear_beta: float | None = None
    quant_mode: str = "w4a4"
    clamped_relu2_limit: Tensor | None = None
    swap_ab: bool = False
    routing_weights_before_fc2: bool = False

    tuning_config: ClassVar[_TuningConfig] = _TuningConfig()

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    def get_cache_key_extras(self, inputs: Sequence[object]) -> tuple[Any, ...]:
        return tuple(self._settings().values())

    def get_valid_tactics(self, inputs: object = None, profile: object = None) -> list[Any]:
        return list(W4A16_MOE_TACTICS if self.quant_mode == "w4a16" else ALL_BLACKWELL_MOE_TACTICS)

    def __call__(self, inputs: Sequence[Tensor | None], **options: Any) -> Tensor:
        """`inputs` are the layer's first eleven arguments."""
        return self.forward_impl(*inputs, **self._settings(), **options)


@dataclass(frozen=True, kw_only=True)
class CuteDslFusedMoEW4A16Runner(CuteDslFusedMoENvfp4Runner):
    quant_mode: str = "w4a16"
