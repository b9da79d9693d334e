"""Device queries, which answer as a B200 would, and the row orders of shuffled weights."""

import torch
from torch import Tensor

import moebit

from ._checks import require

COMPUTE_CAPABILITY = (10, 0)


def get_compute_capability(device: object = None) -> tuple[int, int]:
    return COMPUTE_CAPABILITY


def device_support_pdl(device: object = None) -> bool:
    return True


def is_sm90a_supported(device: object = None) -> bool:
    return False


def is_sm100a_supported(device: object = None) -> bool:
    return True


def is_sm110a_supported(device: object = None) -> bool:
    return False


def is_sm12x_supported(device: object = None) -> bool:
    return False


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def next_positive_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def last_positive_power_of_2(x: int) -> int:
    return 1 << x.bit_length() >> 1


def row_order(matrix: Tensor, epilogue_tile_m: int | None, gated: bool = False) -> Tensor:
    """The int64 gather, on the CPU, that takes rows to TRT-LLM-gen's order.

    If `gated`, the rows are up and then gate, and are interleaved. A tile of None shuffles nothing.
    """
    require(matrix.ndim == 2, f"a matrix has 2 axes, not {matrix.ndim}", AssertionError)
    rows = len(matrix)
    tile = 0 if epilogue_tile_m is None else 128 if epilogue_tile_m % 128 == 0 else 64
    multiple = max(tile // 4, 1 + gated)
    require(rows % multiple == 0, f"{rows} rows are no multiple of {multiple}", AssertionError)
    # The library moves a bias as it moves rows, starting from gate and then up.
    numbers = torch.arange(rows, dtype=torch.float32, device="cpu").roll(rows // 2 if gated else 0)
    moved = moebit.arrange(
        bias=numbers[None], weight_layout="trtllm", format="bf16", gated=gated, epilogue_tile_m=tile
    )
    return torch.as_tensor(moved.bias, device="cpu")[0].long()


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    return row_order(input_tensor, epilogue_tile_m)


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    rows = len(input_tensor)
    require(rows % 128 == 0, f"{rows} rows of scales are no multiple of 128", AssertionError)
    return row_order(input_tensor, epilogue_tile_m)
