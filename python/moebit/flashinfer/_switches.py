"""The environment variables that choose FlashInfer's NVFP4 recipe."""

import os
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ._checks import require

FLOAT4_E2M1_MAX = 6.0
FLOAT8_E4M3_MAX = 448.0

NO_FAST_MATH = "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH"
FOUR_OVER_SIX = "FLASHINFER_NVFP4_4OVER6"
ERROR_MODE = f"{FOUR_OVER_SIX}_ERR_MODE"
FAST_ERROR = f"{FOUR_OVER_SIX}_ERR_USE_FAST_MATH"
SCALE_MAX_256 = f"{FOUR_OVER_SIX}_E4M3_USE_256"
NVFP4_QUANT_ENV_VARS = (NO_FAST_MATH, FOUR_OVER_SIX, ERROR_MODE, FAST_ERROR, SCALE_MAX_256)
# The default of nvfp4_4over6, which leaves the choice to the variables. None turns it off.
UNSET: Any = object()


class NVFP44Over6ErrMode(IntEnum):
    MAE = 0
    MSE = 1


@dataclass(frozen=True)
class NVFP44Over6Config:
    e4m3_max: int = 448
    err_mode: NVFP44Over6ErrMode | str = NVFP44Over6ErrMode.MAE
    err_use_fast_math: bool = False

    def __post_init__(self) -> None:
        modes = {key: mode for mode in NVFP44Over6ErrMode for key in (mode.name, mode.value)}
        given = self.err_mode.upper() if isinstance(self.err_mode, str) else self.err_mode
        require(given in modes, f"the 4-over-6 error mode is MAE or MSE, not {given!r}", ValueError)
        require(
            self.e4m3_max in (256, 448), f"e4m3_max is 256 or 448, not {self.e4m3_max}", ValueError
        )
        object.__setattr__(self, "err_mode", modes[given])

    @property
    def err_mode_name(self) -> str:
        return str(getattr(self.err_mode, "name", self.err_mode))


def env_flag_enabled(name: str) -> bool:
    return os.environ.get(name) == "1"


def current_nvfp4_4over6_config() -> NVFP44Over6Config | None:
    if not env_flag_enabled(FOUR_OVER_SIX):
        return None
    scale_max = 256 if env_flag_enabled(SCALE_MAX_256) else 448
    return NVFP44Over6Config(
        scale_max, os.environ.get(ERROR_MODE, "MAE"), env_flag_enabled(FAST_ERROR)
    )


def nvfp4_e4m3_max(nvfp4_4over6_config: NVFP44Over6Config | None) -> float:
    return float(nvfp4_4over6_config.e4m3_max) if nvfp4_4over6_config else FLOAT8_E4M3_MAX


def nvfp4_per_token_scale_inv(nvfp4_4over6_config: NVFP44Over6Config | None) -> float:
    return 1 / (nvfp4_e4m3_max(nvfp4_4over6_config) * FLOAT4_E2M1_MAX)


def make_nvfp4_global_scale(
    input_tensor: Tensor,
    per_token_activation: bool,
    global_scale: float | None = None,
    nvfp4_4over6_config: NVFP44Over6Config | None = None,
) -> Tensor:
    """The second argument of nvfp4_quantize: the per-token base, or an encode multiplier."""
    span = nvfp4_e4m3_max(nvfp4_4over6_config) * FLOAT4_E2M1_MAX
    given = 1 / span if per_token_activation else global_scale
    if given is not None:
        return input_tensor.new_full((1,), given, dtype=torch.float32)
    amax = input_tensor.abs().amax().float().reshape(1)
    return torch.where(amax == 0, torch.finfo(torch.float32).max, span / amax)
