"""The MegaMoE kernels for a B200, and the form in which each holds its weights."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import moebit

from .._checks import expect, multiple, refuse
from .._numerics import numerics_of
from ..fused_moe._steps import interleave_halves
from ._config import (
    DeepGemmMegaMoeConfig,
    MoEWeightPack,
    Mxfp8CutedslMegaMoeConfig,
    Nvfp4CutedslMegaMoeConfig,
    Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig,
)

# For each GEMM, a view [experts, columns, rows] of its codes, and [experts, bytes] of 128x4 scales.
Transformed: TypeAlias = tuple[tuple[Tensor, Tensor], ...]


class Kernel(NamedTuple):
    format: str
    act_format: str
    preset: str
    group: int  # gate and up alternate in runs of this many rows
    tile: int  # both sizes are multiples of it


KERNELS: dict[type, Kernel] = {
    DeepGemmMegaMoeConfig: Kernel("mxfp4", "mxfp8", "deepgemm", 8, 128),
    Nvfp4CutedslMegaMoeConfig: Kernel("nvfp4", "nvfp4", "cutedsl_wire", 16, 64),
    Mxfp8CutedslMegaMoeConfig: Kernel("mxfp8", "mxfp8", "cutedsl_wire", 32, 64),
    Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig: Kernel("nvfp4", "bf16", "cutedsl", 16, 32),
}


def check_kind(kind: str) -> None:
    if kind != "mxfp8_e4m3":
        raise refuse(f"the MXFP8 MegaMoE of kind {kind!r}")


def transform(kernel: Kernel, pack: MoEWeightPack, inner: int, hidden: int) -> Transformed:
    multiple("the hidden size", hidden, kernel.tile, ValueError)
    multiple("intermediate_size", inner, kernel.tile, ValueError)
    traits, pairs = moebit.describe_format(kernel.format), []
    codes = torch.uint8 if traits.packing == 2 else torch.float8_e4m3fn
    for name, rows, depth in (("w13", 2 * inner, hidden), ("w2", hidden, inner)):
        data, scale = getattr(pack, name).detach(), getattr(pack, f"{name}_scale")
        if scale is None:
            unit = 1.0 if kernel.format == "nvfp4" else None
            numerics = numerics_of(kernel.preset)
            data, scale, *_ = moebit.quantize(
                data, kernel.format, global_scale=unit, numerics=numerics
            )
        elif scale.dtype == torch.float32 and kernel.format != "nvfp4":
            scale = scale.to(torch.float8_e8m0fnu)  # checkpoints widen these powers of two
        data, scale, experts = data.view(codes), scale.detach().view(torch.uint8), len(pack.w13)
        expect(name, data, codes, [experts, rows, depth // traits.packing], ValueError)
        expect(
            f"{name}_scale", scale, torch.uint8, [experts, rows, depth // traits.block], ValueError
        )
        if name == "w13":
            data, scale = (interleave_halves(part, kernel.group) for part in (data, scale))
        pairs.append((data.contiguous().mT, moebit.swizzle(scale).view(experts, -1)))
    return tuple(pairs)


def preprocess_mega_weights(
    weights: MoEWeightPack, *, intermediate_size: int, hidden_size: int
) -> Transformed:
    return transform(KERNELS[DeepGemmMegaMoeConfig], weights, intermediate_size, hidden_size)


def preprocess_nvfp4_cutedsl_mega_weights(
    weights: MoEWeightPack,
    *,
    intermediate_size: int,
    hidden_size: int,
    gate_up_clamp: float | None = None,
    activation_clamp: float | None = None,
) -> Transformed:
    return transform(KERNELS[Nvfp4CutedslMegaMoeConfig], weights, intermediate_size, hidden_size)


def preprocess_bf16_nvfp4_cutedsl_mega_weights(
    weights: MoEWeightPack, *, intermediate_size: int, hidden_size: int
) -> Transformed:
    kernel = KERNELS[Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig]
    return transform(kernel, weights, intermediate_size, hidden_size)


def preprocess_mxfp8_cutedsl_mega_weights(
    weights: MoEWeightPack,
    *,
    intermediate_size: int,
    hidden_size: int,
    kind: str = "mxfp8_e4m3",
    gate_up_clamp: float | None = None,
    activation_clamp: float | None = None,
    kernel_variant: str = "inference",
) -> Transformed:
    check_kind(kind)
    return transform(KERNELS[Mxfp8CutedslMegaMoeConfig], weights, intermediate_size, hidden_size)
