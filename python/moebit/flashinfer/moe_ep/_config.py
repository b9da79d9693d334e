"""What describes the ranks, the weights, the tokens and the kernel of a MegaMoE layer."""

from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any

from torch import Tensor

from .._checks import require


@dataclass(frozen=True)
class BootstrapConfig:
    world_size: int
    rank: int
    stream: int = 0
    auto_bootstrap: bool = True
    _: KW_ONLY
    device: int | None = None
    process_group: Any = None

    def __post_init__(self) -> None:
        message = f"there is no rank {self.rank} among {self.world_size}"
        require(0 <= self.rank < self.world_size, message, ValueError)


@dataclass(frozen=True)
class FleetParams:
    num_experts: int
    max_tokens_per_rank: int
    token_hidden_size: int
    dtype_bytes: int = 2


@dataclass(frozen=True)
class MoEWeightPack:
    """A rank's experts, gate rows first, with linear scales. Without scales they are floats."""

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None

    def __post_init__(self) -> None:
        alike = (self.w13_scale is None) == (self.w2_scale is None)
        require(alike, "give both of w13_scale and w2_scale, or neither", ValueError)


@dataclass(frozen=True)
class PrequantizedMoEWeights(MoEWeightPack):
    w13_scale: Tensor = field()
    w2_scale: Tensor = field()


@dataclass
class MoEEpTensors:
    hidden_states: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    scales: Tensor | None = None
    fc1_alpha: Tensor | None = None
    fc2_alpha: Tensor | None = None
    fc1_norm_const: Tensor | None = None
    _: KW_ONLY
    output: Tensor | None = None
    runtime_max_tokens_per_rank: int | None = None


@dataclass
class MegaConfig:
    megakernel: Any
    quantize_input: bool = True
    preprocess_weights: bool = True
    transformed_weights: Any = None


@dataclass
class _Kernel:
    intermediate_size: int
    top_k: int
    _: KW_ONLY
    activation_clamp: float | None = None


@dataclass(kw_only=True)
class DeepGemmMegaMoeConfig(_Kernel):
    fast_math: bool = True


@dataclass(kw_only=True)
class _CutedslKernel(_Kernel):
    gate_up_clamp: float | None = None
    activation: str = "swiglu"
    swiglu_alpha: float | None = None
    swiglu_beta: float | None = None
    situ_beta: float | None = None
    situ_linear_beta: float | None = None
    apply_routing_weights_before_fc2: bool = True
    enable_in_kernel_fc2_reduce: bool = False
    knobs: object = None


@dataclass(kw_only=True)
class Mxfp8CutedslMegaMoeConfig(_CutedslKernel):
    kind: str = "mxfp8_e4m3"
    fast_math: bool = True
    combine_dtype: str = "bf16"


@dataclass(kw_only=True)
class _Nvfp4Weights(_CutedslKernel):
    fc1_alpha: Tensor | None = None
    fc2_alpha: Tensor | None = None
    fc1_norm_const: Tensor | None = None
    apply_topk_in_fc1: InitVar[bool | None] = None  # SGLang's spelling

    def __post_init__(self, apply_topk_in_fc1: bool | None) -> None:
        if apply_topk_in_fc1 is not None:
            self.apply_routing_weights_before_fc2 = apply_topk_in_fc1


@dataclass(kw_only=True)
class Nvfp4CutedslMegaMoeConfig(_Nvfp4Weights):
    fast_math: bool = True
    combine_dtype: str = "bf16"
    input_norm_const: float = 1.0


@dataclass(kw_only=True)
class Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig(_Nvfp4Weights):
    apply_routing_weights_before_fc2: bool = False


class _OtherGpu:
    """vLLM imports these with the rest. As on a B200, one can be made but no layer takes it."""

    def __init__(self, intermediate_size: int, top_k: int, **settings: Any) -> None:
        self.intermediate_size, self.top_k = intermediate_size, top_k
        vars(self).update(settings)


class Sm90PullFp8MegaMoeConfig(_OtherGpu): ...


class Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig(_OtherGpu): ...


class Sm107_Mxfp8_Mxfp4_Bf16_Cutedsl_MegaMoeConfig(_OtherGpu): ...


class Sm107_Nvfp4_Nvfp4_Bf16_Cutedsl_MegaMoeConfig(_OtherGpu): ...
