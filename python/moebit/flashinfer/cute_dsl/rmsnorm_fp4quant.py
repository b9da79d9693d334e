from torch import Tensor

from .._calls import Call, entry_point
from ._fp4_norm import Fp4Norm


@entry_point
def rmsnorm_fp4quant(
    input: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> Call[tuple[Tensor, ...]]:
    """The norm's codes and block scales: NVFP4, or MXFP4 with `block_size` 32."""
    return Fp4Norm(**locals()).call()
