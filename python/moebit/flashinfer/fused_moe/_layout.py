"""The steps that prepare weights for TRT-LLM-gen or CuteDSL."""

from typing import Any

from torch import Tensor

from .._checks import multiple, require
from ..quantization._scales import gather_rows
from ..utils import row_order
from ._steps import interleave_halves


def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    return row_order(x, None, gated=True)


def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """Takes rows from the two halves in turn."""
    return gather_rows(x, get_reorder_rows_for_gated_act_gemm_row_indices(x))


def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:
    """[M, N] to [N / blockK, M, blockK]."""
    cols = input_tensor.shape[1]
    require(cols % blockK == 0, f"{cols} columns are no multiple of {blockK}", AssertionError)
    return input_tensor.unflatten(1, (-1, blockK)).transpose(0, 1).contiguous()


def _cached_order(cache: dict[Any, Tensor], matrix: Tensor, tile: int, gated: bool) -> Tensor:
    key = (matrix.shape, matrix.device, tile, gated)
    if key not in cache:
        cache[key] = row_order(matrix, tile, gated).to(matrix.device)
    return cache[key]


def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w3_w1_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> Tensor:
    """The gather that interleaves up and gate rows and shuffles them, for data and scales alike."""
    return _cached_order(
        _cache_permute_indices, dst_w3_w1_weight, epilogue_tile_m, bool(is_gated_act_gemm)
    )


def get_w2_permute_indices_with_cache(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w2_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool | None = None,
) -> Tensor:
    return _cached_order(_cache_permute_indices, dst_w2_weight, epilogue_tile_m, gated=False)


def interleave_cute_dsl_moe_weights(
    weight: Tensor, block_scales: Tensor, swap_ab: bool = False
) -> tuple[Tensor, Tensor]:
    """From up rows and then gate rows. The scales stay linear."""
    group = 16 if swap_ab else 64
    multiple("the number of rows", weight.shape[1], 2 * group, ValueError)
    return interleave_halves(weight, group), interleave_halves(block_scales, group)
