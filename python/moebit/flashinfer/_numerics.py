"""The numerics of a call: its kernel's preset, FlashInfer's variables, and the user's overrides."""

import functools

import moebit
from moebit._numerics import SharedNumerics

from ._switches import (
    NO_FAST_MATH,
    UNSET,
    NVFP44Over6Config,
    current_nvfp4_4over6_config,
    env_flag_enabled,
)

_overrides: dict[str, str | int] = {}


def set_numerics(**overrides: str | int) -> None:
    """Overrides fields of the numerics for all later calls, in place of any earlier overrides.

    `set_numerics(accumulate="sm90")` puts the FP4 layers on an H100's tensor cores.
    """
    global _overrides
    _overrides = moebit.Numerics("exact", **overrides).overrides


@functools.lru_cache(maxsize=256)
def _parse(preset: str, *fields: tuple[str, str | int]) -> moebit.Numerics:
    return SharedNumerics(preset, **dict(fields))


def numerics_of(preset: str, **fields: str) -> moebit.Numerics:
    return _parse(preset, *{**fields, **_overrides}.items())


def nvfp4_recipe(
    default: str | None = None, config: NVFP44Over6Config | None = UNSET
) -> dict[str, str]:
    """The fields that the environment selects, read at each call as FlashInfer does."""
    ieee = env_flag_enabled(NO_FAST_MATH) or env_flag_enabled("TRTLLM_DISABLE_FP4_QUANT_FAST_MATH")
    config = current_nvfp4_4over6_config() if config is UNSET else config
    if config is None:
        recipe = "flashinfer_ieee" if ieee else default
        return {"recipe": recipe} if recipe else {}
    return {
        "recipe": "flashinfer_ieee_4over6" if ieee else "flashinfer_4over6",
        "error_metric": config.err_mode_name.lower(),
        "error_domain": "scaled" if config.err_use_fast_math else "input",
        "scale_max": str(config.e4m3_max),
    }


def case_keys(numerics: moebit.Numerics) -> dict[str, str | int]:
    return {"numerics": numerics.preset, **numerics.overrides}
