"""The view of 128x4 scales that the CuteDSL kernels take."""

from torch import Tensor

from .._checks import require
from ..utils import ceil_div

# The view's axes, among [groups, row tiles, column tiles, 32, 4, 4]; and the way back.
MMA_AXES = (3, 4, 1, 5, 2, 0)
MEMORY_AXES = (5, 2, 4, 0, 1, 3)


def is_cute_dsl_available() -> bool:
    return True


def is_cute_dsl_arch_supported(major: int, minor: int, native_only: bool = False) -> bool:
    return True


def convert_sf_to_mma_layout(
    sf: Tensor, m: int, k: int, num_groups: int = 1, sf_vec_size: int = 16
) -> Tensor:
    """Moves no bytes. Making the result contiguous destroys the layout."""
    tiles = (num_groups, ceil_div(m, 128), ceil_div(ceil_div(k, sf_vec_size), 4))
    count = tiles[0] * tiles[1] * tiles[2] * 512
    require(
        sf.numel() == count,
        f"sf has {sf.numel()} elements, but {num_groups} matrices of {m} x {k} have {count}",
        ValueError,
    )
    return sf.reshape(*tiles, 32, 4, 4).permute(MMA_AXES)
