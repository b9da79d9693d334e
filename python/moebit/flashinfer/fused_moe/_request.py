"""The arguments that the TRT-LLM-gen entry points share, and the checks on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._calls import present
from .._checks import FLOATS, expect, refuse, require
from .._switches import UNSET, NVFP44Over6Config
from ..tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    SfLayout,
    WeightLayout,
)
from ._metadata import TrtllmMoERoutingMetadataSlot, routes_in
from ._routing import check_limits, router_options

Routes: TypeAlias = Tensor | tuple[Tensor, Tensor]
Shards: TypeAlias = Sequence[Mapping[str, Tensor]]

ACTIVATIONS = {
    ActivationType.Swiglu: "silu",
    ActivationType.SwigluStep: "swiglu_step",
    ActivationType.Geglu: "gelu_tanh",
    ActivationType.Relu2: "relu2",
    ActivationType.Situ: "situ",
    ActivationType.Identity: "identity",
}
STEP_LIMIT = 7.0  # of SwigluStep, unless one is given
SCALARS = ("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar")
_SPELLINGS = {name.replace("scale", "scales"): name for name in SCALARS}  # of per-tensor FP8


@dataclass(kw_only=True)
class Request:
    routing_logits: Tensor | None = None
    routing_bias: Tensor | None = None
    topk_ids: Routes | None = None
    routing_method_type: int
    num_experts: int
    top_k: int
    n_group: int | None
    topk_group: int | None
    routed_scaling_factor: float | None
    norm_topk_prob: bool = True
    use_routing_scales_on_input: bool = False
    routing_replay_out: Tensor | None = None
    local_expert_offset: int
    local_num_experts: int
    num_fused_shared_experts: int | None = None

    hidden_states: Tensor
    hidden_states_scale: Tensor | None = None
    hidden_states_scale_layout: int | None = None
    per_token_scale: Tensor | None = None
    nvfp4_4over6: NVFP44Over6Config | None = UNSET

    intermediate_size: int
    valid_hidden_size: int | None = None
    valid_intermediate_size: int | None = None
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor | None = None
    gemm1_bias: Tensor | None = None
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor | None = None
    gemm2_bias: Tensor | None = None
    output1_scale_scalar: Tensor | None = None
    output1_scale_gate_scalar: Tensor | None = None
    output2_scale_scalar: Tensor | None = None
    use_shuffled_weight: bool = True
    weight_layout: int = WeightLayout.MajorK
    fp8_quantization_type: int = Fp8QuantizationType.NoneFp8
    localized_weights: Shards | None = None
    localized_streams: Sequence[object] | None = None

    activation_type: int = ActivationType.Swiglu
    gemm1_alpha: Tensor | None = None
    gemm1_beta: Tensor | None = None
    gemm1_clamp_limit: Tensor | None = None
    gemm1_lora_delta: Tensor | None = None

    do_finalize: bool
    output: Tensor | None
    fc2_input_out: Sequence[Tensor] | None = None
    routing_metadata: TrtllmMoERoutingMetadataSlot | None = None
    tile_tokens_dim: int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From an entry point's locals(). Those that are no field only steer the scheduling."""
        named = {_SPELLINGS.get(name, name): value for name, value in arguments.items()}
        request = cls(**{name: named[name] for name in named.keys() & cls.__dataclass_fields__})
        request.check()
        return request

    @property
    def shared(self) -> int:
        return self.num_fused_shared_experts or 0

    @property
    def experts(self) -> int:
        """Those in the weights."""
        return self.local_num_experts + self.shared

    @property
    def tokens(self) -> int:
        return int(self.hidden_states.shape[0])

    @property
    def activation(self) -> ActivationType:
        return ActivationType(self.activation_type)

    @property
    def gemm1_rows(self) -> int:
        return self.intermediate_size * (2 if self.activation.is_gated else 1)

    def check(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise refuse(f"TRT-LLM-gen with ActivationType.{self.activation.name}")
        if self.hidden_states_scale_layout not in (None, SfLayout.layout_linear):
            raise refuse("TRT-LLM-gen with swizzled hidden_states_scale")
        if self.routing_metadata is not None:
            others = (self.gemm1_lora_delta, self.fc2_input_out, self.localized_weights)
            require(
                not self.shared and all(other is None for other in others),
                "routing_metadata goes with none of gemm1_lora_delta, fused shared experts, "
                "fc2_input_out and localized_weights",
                ValueError,
            )
        self._check_replay()
        self._check_experts()
        require(self.hidden_states.ndim == 2, "hidden_states must be [tokens, hidden size]")

    def _check_replay(self) -> None:
        if (replay := self.routing_replay_out) is None:
            return
        require(
            not self.shared, "routing_replay_out is not supported with shared experts", ValueError
        )
        expect("routing_replay_out", replay, torch.int16, error=ValueError)
        require(
            replay.shape[1:] == (self.top_k,) and len(replay) >= self.tokens,
            f"routing_replay_out must be [at least {self.tokens}, {self.top_k}], "
            f"not {list(replay.shape)}",
            ValueError,
        )
        require(replay.is_contiguous(), "routing_replay_out must be contiguous", ValueError)

    def _check_experts(self) -> None:
        total, first, local = self.num_experts, self.local_expert_offset, self.local_num_experts
        require(self.shared >= 0, "num_fused_shared_experts is negative", ValueError)
        if self.shared:
            require(
                (first, local) == (0, total),
                "fused shared experts do not work with expert parallelism",
                ValueError,
            )
            require(
                self.routing_method_type == RoutingMethodType.DeepSeekV3,
                "fused shared experts are only supported by the routing method DeepSeekV3",
                ValueError,
            )
        require(1 <= self.top_k <= total, f"top_k ({self.top_k}) must be in [1, {total}]")
        require(
            first >= 0 and local >= 1 and first + local <= total,
            f"{local} local experts from offset {first} are not among num_experts ({total})",
        )

    def activation_options(
        self, takes_situ: bool = False, takes_step: bool = True
    ) -> dict[str, Any]:
        """The arguments of moebit.Weights for the activation, before `scale_default_limit`."""
        alpha, beta, limit = self.gemm1_alpha, self.gemm1_beta, self.gemm1_clamp_limit
        name = ACTIVATIONS[self.activation]
        given = present(gemm1_alpha=alpha, gemm1_beta=beta, gemm1_clamp_limit=limit)
        for key, tensor in given.items():
            expect(key, tensor, torch.float32, [self.experts])
        if name == "swiglu_step":
            require(takes_step, "there is no SwigluStep kernel for these formats", ValueError)
            only = "ActivationType.SwigluStep accepts gemm1_clamp_limit only"
            require(alpha is None and beta is None, only, ValueError)
            return {"activation": name, "swiglu_limit": STEP_LIMIT if limit is None else limit}
        require(
            not given or name == "silu" or (name == "situ" and takes_situ),
            f"{', '.join(given)}: only for ActivationType.Swiglu, not {self.activation.name}",
            ValueError,
        )
        if name == "situ":
            return present(
                activation=name,
                situ_beta=1.0 if alpha is None else alpha,
                situ_linear_beta=1.0 if beta is None else beta,
                swiglu_limit=limit,
            )
        name = name if alpha is None and beta is None else "swiglu_oai"
        return present(activation=name, swiglu_alpha=alpha, swiglu_beta=beta, swiglu_limit=limit)

    def routing_options(self) -> dict[str, Any]:
        """The arguments of moebit.moe that describe the routing."""
        shape = [self.tokens, self.top_k]
        options: dict[str, Any] = present(
            num_experts=self.num_experts,
            local_expert_offset=self.local_expert_offset,
            router_weight_on_input="accumulator" if self.use_routing_scales_on_input else None,
        )
        if (slot := self.routing_metadata) is not None:
            ids, weights = routes_in(slot, self.tokens, self.top_k, self.local_expert_offset)
            return options | {"topk_ids": ids, "topk_weights": weights}
        if isinstance(self.topk_ids, tuple):
            ids, weights = self.topk_ids
            expect("the ids of topk_ids", ids, torch.int32, error=AssertionError)
            expect("the weights of topk_ids", weights, FLOATS, error=AssertionError)
            expect("the ids of topk_ids", ids, torch.int32, shape)
            expect("the weights of topk_ids", weights, FLOATS, shape)
            # The kernels skip an id that no rank owns, which engines use as padding.
            ids = ids.masked_fill(ids >= self.num_experts, -1)
            return options | {"topk_ids": ids, "topk_weights": weights}
        if self.topk_ids is not None:
            expect("topk_ids, unless a tuple,", self.topk_ids, torch.int32, error=AssertionError)
            expect("topk_ids", self.topk_ids, torch.int32, shape)
            words, unowned = self.topk_ids, self.topk_ids >= self.num_experts << 16
            return options | {"topk_packed": torch.where(unowned, words | -(1 << 16), words)}

        require(self.routing_logits is not None, "the routing is missing", TypeError)
        expect("routing_logits", self.routing_logits, FLOATS, [self.tokens, self.num_experts])
        expect("routing_bias", self.routing_bias, FLOATS, [self.num_experts])
        method = RoutingMethodType(self.routing_method_type)
        require(method != RoutingMethodType.Unspecified, "Unspecified is not a routing method")
        check_limits(method, self.num_experts, self.top_k, self.n_group or 0, self.topk_group or 0)
        grouped = (self.n_group or 0) > 1
        router = router_options(
            method,
            routing_bias=self.routing_bias,
            n_group=self.n_group if grouped else None,
            topk_group=self.topk_group if grouped else None,
            routed_scaling_factor=self.routed_scaling_factor,
            renormalize=bool(self.norm_topk_prob),
        )
        return options | router | {"logits": self.routing_logits, "top_k": self.top_k}
