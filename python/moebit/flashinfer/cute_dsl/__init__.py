from . import utils
from .add_rmsnorm_fp4quant import add_rmsnorm_fp4quant
from .rmsnorm_fp4quant import rmsnorm_fp4quant
from .utils import is_cute_dsl_available

__all__ = ["add_rmsnorm_fp4quant", "is_cute_dsl_available", "rmsnorm_fp4quant", "utils"]
