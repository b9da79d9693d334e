"""A case of the suite as the FlashInfer calls that an engine would make of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moebit

from ._calls import present
from .cute_dsl.utils import convert_sf_to_mma_layout
from .fused_moe._request import ACTIVATIONS
from .fused_moe._routing import METHODS
from .tllm_enums import ActivationType, Fp8QuantizationType, RoutingMethodType
from .utils import round_up

# The kernels' tiles. Engines pad with zeros, which change no sum.
HIDDEN_TILE, INTERMEDIATE_TILE = 256, 128
ACTIVATION_TYPES = {
    name: kind for kind, name in ACTIVATIONS.items() if name not in ("swiglu_step", "identity")
} | {"swiglu_oai": ActivationType.Swiglu}
# Release 0.7.6 has no logit-bias methods yet.
ROUTING_METHODS = {name: kind for kind, name in METHODS.items() if "logit_bias" not in name}


class Invocation(NamedTuple):
    function: str
    arguments: dict[str, Any]


def _padded(tensor: Tensor, *extents: int) -> Tensor:
    """With zeros, to these last extents."""
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    padded = bits.new_zeros(*tensor.shape[: -len(extents)], *extents)
    padded[tuple(map(slice, tensor.shape))] = bits
    return padded.view(tensor.dtype)


class _Layer:
    """A moe case with padded weights in checkpoint order, quantized tokens and routes."""

    def __init__(self, case: moebit.Case) -> None:
        self.keys, self.given = case.metadata, case.to_torch().tensors
        self.stages = case.run(stages=True).to_torch().results
        self.format, self.act_format = self.keys["format"], self.keys["act_format"]
        self.traits = moebit.describe_format(self.format)
        self.activation = self.keys["activation"]
        self.halves = 1 if self.activation == "relu2" else 2
        self.experts, hidden, width = self.given["w2"].shape
        self.hidden = round_up(hidden, HIDDEN_TILE)
        self.inner = round_up(width * self.traits.packing, INTERMEDIATE_TILE)
        self.shared = int(self.keys.get("num_shared_experts", 0))
        self.offset = int(self.keys.get("local_expert_offset", 0))

        self.on_input = self.keys.get("router_weight_on_input", "none") != "none"
        self.ids, self.weights = self.stages["topk_ids"], self.stages["topk_weights"]
        if self.on_input:
            self.weights = torch.ones_like(self.weights)
        # Given routes reach shared experts as ordinary ones.
        self.total = round_up(
            max(int(self.keys["num_experts"]) + self.shared, self.ids.shape[1] + 1), 4
        )
        self.a1, self.a2 = (self._scale(f"{name}_input_scale").max() for name in ("w13", "w2"))
        pairs = self._scale("w13_global_scale").reshape(self.experts, -1)
        self.gate, self.up = self.a1 * pairs[:, 0], self.a1 * pairs[:, -1]
        if "swiglu_limit" in self.keys:  # the kernels have one limit for both, in units of the sums
            self.up = self.gate
        self.down = self.a2 * self._scale("w2_global_scale")

    def _scale(self, name: str) -> Tensor:
        """As a decode multiplier."""
        scale = self.given.get(name, torch.ones(self.experts, device="cpu")).float()
        return 1 / scale if self.keys.get("scale_terms") == "compressed_tensors" else scale

    def constant(self, key: str, unit: Tensor | float = 1.0) -> Tensor | None:
        if key not in self.keys:
            return None
        return torch.full_like(self.gate, float(self.keys[key])) / unit

    def tokens(self) -> tuple[Tensor, Tensor | None]:
        traits = moebit.describe_format(self.act_format)
        source = self.stages if "x" in self.stages else self.given
        data, scale = source["x"], source.get("x_scale") if traits.block else None
        if scale is not None:
            shape = (len(data), data.shape[1] * traits.packing // traits.block)
            layout = self.keys.get("x_scale_layout", "linear") if source is self.given else "linear"
            scale = _padded(moebit.unswizzle(scale, shape, layout), self.hidden // traits.block)
            scale = scale.view(torch.float8_e4m3fn) if scale.itemsize == 1 else scale
        return _padded(data, self.hidden // traits.packing), scale

    def projection(self, name: str, layout: str, **options: Any) -> moebit.Arranged:
        halves = self.halves if name == "w13" else 1
        rows, depth = (self.inner, self.hidden) if name == "w13" else (self.hidden, self.inner)
        data: Tensor = self.given[name]
        scale, bias = self.given.get(f"{name}_scale"), self.given.get(f"{name}_bias")
        block, packing = self.traits.block, self.traits.packing
        if self.keys.get("scale_layout", "linear") != "linear":
            shape = (*data.shape[:2], data.shape[2] * packing // block)
            scale = moebit.unswizzle(scale, shape, self.keys["scale_layout"])
        common: dict[str, Any] = {"format": self.format, "gated": halves == 2}
        stored = self.keys.get("w13_layout", self.keys.get("weight_layout", "gate_up"))
        data, scale, bias = moebit.restore(data, scale, bias, weight_layout=stored, **common)

        def padded(tensor: Tensor | None, *extents: int) -> Tensor | None:
            if tensor is None:
                return None
            return _padded(tensor.unflatten(1, (halves, -1)), *extents).flatten(1, 2)

        if bias is not None:  # in the units of the sums
            units = [self.gate, self.up][:halves] if name == "w13" else [self.down]
            bias = (bias.unflatten(1, (halves, -1)) / torch.stack(units, 1)[..., None]).flatten(1)
        scale_rows = rows // block if self.format == "fp8_block" else rows
        data, scale, bias = moebit.arrange(
            padded(data, rows, depth // packing),
            padded(scale, scale_rows, depth // max(block, 1)),
            padded(bias, rows),
            weight_layout=layout,
            **common,
            **options,
        )
        if scale is not None and scale.itemsize == 1:
            scale = scale.view(torch.float8_e4m3fn)
        return moebit.Arranged(data, scale, bias)


def _trtllm_routings(layer: _Layer) -> Iterator[tuple[str, dict[str, Any]]]:
    """The middle of the function's name, and its arguments."""
    keys = layer.keys
    yield (
        "routed_",
        {
            "topk_ids": moebit.pack_topk(layer.ids, layer.weights),
            "num_experts": layer.total,
            "top_k": layer.ids.shape[1],
            "local_num_experts": layer.experts,
            "routing_method_type": int(RoutingMethodType.Renormalize),
            **dict.fromkeys(("routing_bias", "n_group", "topk_group", "routed_scaling_factor")),
        },
    )
    methods = ("deepseek_v3",) if layer.shared else ROUTING_METHODS
    if "logits" in layer.given and not layer.on_input and keys["routing_method"] in methods:
        yield (
            "",
            {
                "routing_logits": layer.given["logits"],
                "routing_bias": layer.given.get("routing_bias"),
                "local_num_experts": layer.experts - layer.shared,
                "routing_method_type": int(ROUTING_METHODS[keys["routing_method"]]),
                "routed_scaling_factor": float(keys.get("routed_scaling_factor", 1)),
                **{key: int(keys[key]) for key in ("num_experts", "top_k")},
                **{key: int(keys.get(key, 0)) or None for key in ("n_group", "topk_group")},
                **present(num_fused_shared_experts=layer.shared or None),
            },
        )


def _trtllm(layer: _Layer) -> Iterator[Invocation]:
    tile = 0 if layer.format == "fp8_block" else 128
    w13, w2 = (layer.projection(name, "trtllm", epilogue_tile_m=tile) for name in ("w13", "w2"))
    x, x_scale = layer.tokens()
    situ, up_is_linear = layer.activation == "situ", layer.activation not in ("situ", "relu2")
    scalars = {
        "output1_scale_scalar": (layer.up if up_is_linear else torch.ones_like(layer.up))
        / layer.a2,
        "output1_scale_gate_scalar": layer.gate,
        "output2_scale_scalar": layer.down,
    }
    arguments: dict[str, Any] = {
        "hidden_states": x,
        "gemm1_weights": w13.data,
        "gemm2_weights": w2.data,
        "intermediate_size": layer.inner,
        "local_expert_offset": layer.offset,
        "activation_type": int(ACTIVATION_TYPES[layer.activation]),
    }
    scales = {"gemm1_weights_scale": w13.scale, "gemm2_weights_scale": w2.scale}
    if layer.format == "fp8_tensor":
        family = "fp8_per_tensor_scale"
        arguments |= {name.replace("_scale_", "_scales_"): s for name, s in scalars.items()}
        arguments["use_routing_scales_on_input"] = False
    elif layer.format == "fp8_block" and x_scale is not None:
        family = "fp8_block_scale"
        arguments |= scales | {"hidden_states_scale": x_scale.t().contiguous()}
        arguments["fp8_quantization_type"] = int(Fp8QuantizationType.DeepSeekFp8)
    else:
        family = "fp4_block_scale"
        arguments |= scales | (scalars if layer.format == "nvfp4" else dict.fromkeys(scalars))
        arguments |= {
            "hidden_states_scale": x_scale,
            "gemm1_bias": w13.bias,
            "gemm2_bias": w2.bias,
            "gemm1_alpha": layer.constant("situ_beta" if situ else "swiglu_alpha"),
            "gemm1_beta": (
                layer.constant("situ_linear_beta")
                if situ
                else layer.constant("swiglu_beta", layer.up)
            ),
            "gemm1_clamp_limit": layer.constant("swiglu_limit", layer.gate),
        }
    for middle, routing in _trtllm_routings(layer):
        yield Invocation(f"trtllm_{family}_{middle}moe", arguments | routing)


def _cutedsl(layer: _Layer) -> Invocation:
    x, x_scale = layer.tokens()
    constants = ("swiglu_alpha", "swiglu_beta", "swiglu_limit", "situ_beta", "situ_linear_beta")
    arguments: dict[str, Any] = {
        "x": x,
        "x_sf": None if x_scale is None else x_scale.view(torch.uint8).unsqueeze(-1),
        "token_selected_experts": layer.ids,
        "token_final_scales": layer.weights,
        "w1_alpha": layer.gate,
        "w2_alpha": layer.down,
        "fc2_input_scale": (1 / layer.a2).reshape(1),
        "num_experts": layer.total,
        "top_k": layer.ids.shape[1],
        "num_local_experts": layer.experts,
        "local_expert_offset": layer.offset,
        "activation_type": int(
            ActivationType.Swiglu if layer.halves == 2 else ActivationType.Relu2
        ),
        **{key: float(layer.keys[key]) for key in constants if key in layer.keys},
    }
    for name, argument in (("w13", "w1_weight"), ("w2", "w2_weight")):
        data, scale, _ = layer.projection(name, "cutedsl")
        experts, rows, cols = torch.as_tensor(data).shape
        scale = torch.as_tensor(scale).view(torch.uint8)
        arguments[argument] = data
        arguments[f"{argument}_sf"] = convert_sf_to_mma_layout(scale, rows, 2 * cols, experts)
    return Invocation("cute_dsl_fused_moe_nvfp4", arguments)


TRTLLM_ACT_FORMATS = {
    "nvfp4": ("nvfp4",),
    "mxfp4": ("mxfp8", "bf16"),
    "fp8_tensor": ("fp8_tensor",),
    "fp8_block": ("fp8_block",),
}


def _layers(case: moebit.Case) -> Iterator[Invocation]:
    layer = _Layer(case)
    other_scales = layer.keys.keys() & {"per_token_scale", "scale_type"}
    if layer.activation not in ACTIVATION_TYPES or other_scales:
        return
    if layer.act_format in TRTLLM_ACT_FORMATS.get(layer.format, ()):
        yield from _trtllm(layer)
    biased = "w13_bias" in case or "w2_bias" in case
    if layer.act_format == "nvfp4" and layer.activation != "gelu" and not biased:
        yield _cutedsl(layer)


def _quantizers(case: moebit.Case) -> Iterator[Invocation]:
    format, tensors = case.metadata["format"], case.to_torch().tensors
    if tensors["x"].dtype == torch.float32:  # the kernels take 16 bits
        return
    swizzled = case.metadata.get("scale_layout") == "128x4"
    for backend in ("cuda", "cute-dsl"):
        arguments = {"input": tensors["x"], "is_sf_swizzled_layout": swizzled, "backend": backend}
        if format == "nvfp4":
            yield Invocation("fp4_quantize", arguments | {"global_scale": tensors["global_scale"]})
        elif format == "mxfp4":
            yield Invocation("fp4_quantize", arguments | {"sf_vec_size": 32, "sf_use_ue8m0": True})
        elif format == "mxfp8":
            yield Invocation("mxfp8_quantize", arguments)


def _norms(case: moebit.Case) -> Iterator[Invocation]:
    tensors, center = case.to_torch().tensors, float(case.metadata.get("gain_center", 0))
    arguments = present(
        input=tensors["x"],
        residual=tensors.get("residual"),
        weight=tensors["weight"].to(tensors["x"].dtype),
        eps=float(case.metadata["eps"]),
    )
    added = "residual" in case
    if center in (0, 1):
        yield Invocation(f"{'gemma_' * int(center)}{'fused_add_' * added}rmsnorm", arguments)
    yield Invocation(f"{'add_' * added}rmsnorm_fp4quant", arguments)


def invocations(case: moebit.Case) -> list[Invocation]:
    """Their tensors lie on the CPU, and may be the case's own."""
    makers = {"moe": _layers, "quantize": _quantizers, "norm": _norms}
    return list(makers[case.op](case)) if case.op in makers else []
