"""FlashInfer's enumerations, with its values."""

from enum import IntEnum

import torch

DEFAULT_SWIGLU_ALPHA = 1.0
DEFAULT_SWIGLU_BETA = 0.0
DEFAULT_SWIGLU_LIMIT: float = torch.finfo(torch.float32).max


class RoutingMethodType(IntEnum):
    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12


class ActivationType(IntEnum):
    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13

    @property
    def is_gated(self) -> bool:
        return self.name.startswith(("Swiglu", "Geglu", "Situ", "PowLU"))


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


class WeightLayout(IntEnum):
    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class Fp8QuantizationType(IntEnum):
    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
    PerTensorFp8 = 3
    PerChannelFp8 = 4


class RoutingInputMode(IntEnum):
    FromLogits = 0
    PackedPrecomputed = 1
    UnpackedPrecomputed = 2


def is_gated_activation(activation_type: int) -> bool:
    return ActivationType(activation_type).is_gated
