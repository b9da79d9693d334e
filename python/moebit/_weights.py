"""One rank's experts, prepared once and usable with any numerics."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from moebit._arrays import Array, device_of, is_array, shape_of
from moebit._call import Call
from moebit._context import Context, chosen_context, context_for, memory_of, release
from moebit._errors import InvalidError
from moebit._formats import describe_format
from moebit._library import c, choice_value, choices

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WeightsOptions(TypedDict, total=False):
    activation: str | None
    epilogue_tile_m: int | None
    block_bytes: int | None
    num_shared_experts: int | None
    shards: int | None
    per_token_scale: bool | None
    w13_scale: Array | None
    w13_bias: Array | None
    w2_scale: Array | None
    w2_bias: Array | None
    scale_terms: str | None
    input_scales_of_all: bool | None
    w13_global_scale: Array | float | None
    w2_global_scale: Array | float | None
    w13_input_scale: Array | float | None
    w2_input_scale: Array | float | None
    output1_scale_gate_scalar: Array | float | None
    output1_scale_scalar: Array | float | None
    output2_scale_scalar: Array | float | None
    w1_alpha: Array | float | None
    w2_alpha: Array | float | None
    fc1_input_scale: Array | float | None
    fc2_input_scale: Array | float | None
    swiglu_alpha: Array | float | None
    swiglu_beta: Array | float | None
    swiglu_limit: Array | float | None
    situ_beta: Array | float | None
    situ_linear_beta: Array | float | None
    expert_norm_weight: Array | None


# A decode multiplier above this stands for weights in the millions.
_LARGEST_DECODE_SCALE = 400


def _refuse_encode_scales(options: Mapping[str, Any]) -> None:
    """`quantize` returns a global_scale, which is the inverse of those that weights take."""
    for name in ("w13_global_scale", "w2_global_scale"):
        if (scale := options.get(name)) is None:
            continue
        if (largest := float(scale.max() if is_array(scale) else scale)) > _LARGEST_DECODE_SCALE:
            raise InvalidError(
                f"weights: {name} holds {largest:g}, which is an encode multiplier; give the "
                "global_decode_scale of quantize, or scale_terms='compressed_tensors'"
            )


class Weights:
    """A copy of `w13` [L, N, H] and `w2` [L, H, I], with their scales, in a backend's layout.

    Later changes to the arrays do not reach it. The weights lie where `w13` does, or with the
    `context`; one on CUDA also takes host arrays. `act_format` is by default `format`, or
    `bf16` for INT4.
    """

    def __init__(
        self,
        w13: Array,
        w2: Array,
        *,
        format: str = "nvfp4",
        act_format: str | None = None,
        weight_layout: str = "gate_up",
        keep: Sequence[int] | Array | None = None,
        context: Context | None = None,
        **options: Unpack[WeightsOptions],
    ) -> None:
        self._chosen = chosen_context(context, device_of("w13", w13))
        call = Call("w13", w13, self._chosen, takes_host=True)
        self.format = describe_format(format).name
        act_format = act_format or ("bf16" if self.format.startswith("int4") else format)
        fields = {"format": format, "act_format": act_format, "layout": weight_layout}
        kept = {} if keep is None else {"keep": keep, "keep_count": len(keep)}
        self._handle = handle = ctypes.c_void_p()
        self._create(call, {**options, **fields, **kept, "w13": w13, "w2": w2})
        weakref.finalize(
            self, release, call.context, lambda owner: c.weights_destroy(owner, handle)
        ).atexit = False
        terms = choice_value("scale_terms", options.get("scale_terms") or "checkpoint")
        if self.format == "nvfp4" and choices("scale_terms")[terms] == "checkpoint":
            _refuse_encode_scales(options)

        self.device = call.context.device
        self._memory = memory_of(call.context)
        self.act_format = describe_format(act_format).name
        self.num_local_experts = shape_of("w13", w13)[0] if keep is None else len(keep)
        self.num_shared_experts = options.get("num_shared_experts") or 0
        self.hidden_size: int = w2.shape[1]
        self.intermediate_size: int = w2.shape[2] * describe_format(format).packing
        self.gemm1_size: int = w13.shape[1]
        self.per_token_scale = bool(options.get("per_token_scale"))
        self.shards = options.get("shards") or 1
        self.nbytes: int = c.weights_bytes(handle)
        self._repeated: dict[Any, Any] = {}  # see _repeat.py

    def _create(self, call: Call, fields: Mapping[str, Any]) -> None:
        call.run("weights_create", fields, self._handle)

    @property
    def context(self) -> Context:
        """The context that the layer runs on unless a call names another."""
        return context_for(self._chosen, self._memory)

    def __repr__(self) -> str:
        return (
            f"<moebit.Weights {self.format} x {self.act_format}: {self.num_local_experts} experts "
            f"of {self.hidden_size} x {self.intermediate_size} on {self.context.backend}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("moebit.Weights cannot be copied or pickled; keep the arrays instead")
