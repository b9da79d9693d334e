from torch import Tensor

from .._calls import Call, entry_point
from ._fp4_norm import Fp4Norm


@entry_point
def add_rmsnorm_fp4quant(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: Tensor | None = None,
) -> Call[tuple[Tensor, ...]]:
    """As rmsnorm_fp4quant of input + residual, which `residual` becomes.

    With both layouts the swizzled scales come first. `y_out` gets the norm unquantized.
    """
    return Fp4Norm(**locals()).call()
