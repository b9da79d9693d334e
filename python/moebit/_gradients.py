"""The layer's straight-through gradients.

They are those of the layer's formula in fp32, taken at the routes and the quantized values that the
library's forward pass has. Each quantizer and rounding counts as the identity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from moebit._arrays import Array, is_array, to_torch
from moebit._errors import UnsupportedError
from moebit._formats import describe_format
from moebit._layer import Layer
from moebit._library import c, choices, encoded
from moebit._numerics import numerics_struct
from moebit._quantize import dequantize

# The options that the formula below follows, or that do not touch the gradient.
_FOLLOWED = {
    *("w13", "w2", "format", "act_format", "activation", "per_token_scale", "scale_terms"),
    *(
        f"{w}_{part}"
        for w in ("w13", "w2")
        for part in ("scale", "global_scale", "input_scale", "bias")
    ),
    *("swiglu_alpha", "swiglu_beta", "swiglu_limit", "situ_beta", "situ_linear_beta"),
    *("top_k", "routing_method", "scoring", "renormalize", "routed_scaling_factor", "routing_bias"),
    *("n_group", "topk_group", "group_keys", "gate_weight", "gate_bias", "logits_dtype"),
    *("logit_scale", "logit_softcap", "per_expert_scale", "router_weight_on_input"),
    *("num_shared_experts", "num_experts", "routed_scale", "apply_routed_scale_to_output"),
    *("chunk_tokens", "shards"),
}
_SCORES: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    # The root's slope at 0 is infinite, and would make NaN of a masked expert's gradient of 0.
    "sqrtsoftplus": lambda logits: functional.softplus(logits).clamp(min=2**-126).sqrt(),
}
# Each method's score, and whether the chosen scores are divided by their sum.
_METHODS = {
    "default": ("softmax", False),
    "topk": ("none", False),
    **dict.fromkeys(("renormalize", "renormalize_naive", "grouped_topk"), ("softmax", True)),
    **dict.fromkeys(
        ("llama4", "sigmoid", "topk_sigmoid", "logit_bias_sigmoid"), ("sigmoid", False)
    ),
    **dict.fromkeys(
        ("deepseek_v3", "minimax2", "sigmoid_renorm", "logit_bias_sigmoid_renorm"),
        ("sigmoid", True),
    ),
}
_tanh_gelu = functools.partial(functional.gelu, approximate="tanh")
_UNGATED: dict[str, Callable[[Array], Array]] = {
    "relu2": lambda g: g.relu().square(),
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "gelu_tanh_no_mul": _tanh_gelu,
    "identity": lambda g: g,
}
_GATES = {"silu": functional.silu, "gelu": functional.gelu, "gelu_tanh": _tanh_gelu}


def _through(value: Array, formula: Array) -> Array:
    """Has that value, and the formula's gradient."""
    return formula + (value - formula).detach()


def _soft_cap(x: Array, cap: Any) -> Array:
    return cap * (x / cap).tanh() if cap else x


def _activate(kind: str, sums: Array, constant: Callable[[str, float], float]) -> Array:
    limit = constant("swiglu_limit", torch.inf)
    if kind == "clamped_relu2":
        return _soft_cap(sums.relu(), limit).square()
    if kind in _UNGATED:
        return _UNGATED[kind](sums)
    gate, up = sums.chunk(2, -1)
    up = up.clamp(-limit, limit)
    if kind == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if kind == "swiglu_oai":
        sigmoid = (constant("swiglu_alpha", 1) * gate).sigmoid()
        return gate * sigmoid * (up + constant("swiglu_beta", 0))
    if kind == "situ":
        capped = _soft_cap(gate, constant("situ_beta", 0))
        return capped * gate.sigmoid() * _soft_cap(up, constant("situ_linear_beta", 0))
    return _GATES[kind](gate) * up


@dataclass
class Differentiable:
    """A layer, and the arguments that it was made from."""

    layer: Layer
    arguments: Mapping[str, Any]

    def _get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    def _floats(self, name: str, like: Array, default: float | None = None) -> Array:
        value = self._get(name, default)
        return value if value is None else torch.as_tensor(value).to(like.device, torch.float32)

    def _scales(self, name: str, like: Array) -> Array:
        """A row of decode scales for each expert."""
        scales, experts = self._floats(name, like, 1), self.layer.weights.num_local_experts
        if self._get("scale_terms") == "compressed_tensors":
            scales = 1 / scales
        return scales.reshape(experts if scales.numel() >= experts else 1, -1).expand(experts, -1)

    def _constant(self, expert: int, name: str, default: float) -> float:
        value = self._get(name, default)
        return float(value.flatten()[expert % value.numel()] if is_array(value) else value)

    def _in_force(self, key: str) -> str:
        numerics = numerics_struct(self.layer.numerics, self.layer.weights.context.native_preset)
        return choices(key)[int(c.numerics_in_force(numerics, encoded(key)))]

    def _matrix(self, name: str, expert: int, like: Array) -> Array:
        format = self.layer.weights.format
        data, scale = self._get(name)[expert], self._get(f"{name}_scale")
        scale = (
            None
            if scale is None
            else scale[expert].reshape(-1, 1)
            if format == "fp8_token"
            else scale[expert]
        )
        rows = 128 if format == "fp8_block" else 1
        matrix = _decoded(data, scale, format, rows).to(like.device)
        outer = self._scales(f"{name}_global_scale", like)[expert]
        return matrix * outer.repeat_interleave(len(matrix) // len(outer))[:, None]

    def _quantized(self, made: dict[str, Array], data: str, stem: str, scale: Array) -> Array:
        format, per_token = self.layer.weights.act_format, made.get(f"{stem}_token_scale")
        blocks = made.get(f"{stem}_scale")
        values = _decoded(made[data], blocks, "e4m3" if format == "fp8_token" else format, 1)
        return values * (scale if per_token is None else per_token[:, None])

    def _router(self, logits: Array, ids: Array) -> Array:
        logits = _soft_cap(logits * self._get("logit_scale", 1), self._get("logit_softcap"))
        score, normalized = _METHODS[self._get("routing_method", "renormalize")]
        weights = _SCORES[self._get("scoring", score)](logits).gather(1, ids)
        if normalized and self._get("renormalize", True):
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if (scales := self._floats("per_expert_scale", logits)) is not None:
            weights = weights * scales[ids]
        late = self._get("apply_routed_scale_to_output")
        return weights * (1 if late else self._get("routed_scaling_factor", 1))

    def gradients(self, dy: Array, ids: Array, given: dict[str, Array]) -> dict[str, Array]:
        """Of those of x, logits, topk_weights, gate_weight, w13 and w2 that are given.

        `w13` and `w2` stand for the decoded weights, and their values are not read.
        """
        unknown = [k for k, v in self.arguments.items() if k not in _FOLLOWED and v is not None]
        if self._get("scale_terms", "checkpoint") not in ("checkpoint", "compressed_tensors"):
            unknown.append("folded scales")
        if (method := self._get("routing_method", "renormalize")) not in _METHODS:
            unknown.append(f"routing by {method}")
        if unknown:
            raise UnsupportedError(
                f"there is no backward pass for a layer with {', '.join(unknown)}"
            )
        rows = {name: t.reshape(-1, t.shape[-1]) for name, t in given.items() if name[0] != "w"}
        routing = {name: rows.get(name) for name in ("logits", "topk_weights")}
        ids = ids if ids is None else ids.reshape(len(rows["x"]), -1)
        made = self.layer.outputs(rows["x"], topk_ids=ids, **routing)
        used = made["topk_ids_out"].unique().tolist()
        matrices = {
            f"{name}.{expert}": self._matrix(name, expert, dy)
            for expert in used
            for name in ("w13", "w2")
            if expert >= 0
        }
        input_scale = self._scales("w13_input_scale", dy).max()
        h_scale = self._scales("w2_input_scale", dy).amax(1)
        if self._in_force("input_scales") == "per_expert":
            input_scale, h_scale = 1, h_scale[made["topk_ids_out"].flatten().long(), None]
        else:
            h_scale = h_scale.max()
        made["x"] = self._quantized(made, "x_data", "x", input_scale)
        made["h"] = self._quantized(made, "h", "h", h_scale)

        inputs = {name: tensor.float() for name, tensor in rows.items()}
        constants = {} if "w13" in given else matrices
        _, pull_back = torch.func.vjp(
            lambda varied: self._formula(varied | constants, made, ids is None),
            inputs if constants else inputs | matrices,
        )
        [found] = pull_back(dy.float().reshape(rows["x"].shape))
        for name in given.keys() & {"w13", "w2"}:
            none = torch.zeros(given[name].shape[1:], device=dy.device)
            found[name] = torch.stack(
                [found.get(f"{name}.{e}", none) for e in range(len(given[name]))]
            )
        return {name: found[name].reshape(t.shape).to(t.dtype) for name, t in given.items()}

    def _formula(self, given: dict[str, Array], made: dict[str, Array], routed: bool) -> Array:
        x, ids, weights = given["x"], made["topk_ids_out"].long(), made["topk_weights_out"]
        top_k = ids.shape[1] - self.layer.weights.num_shared_experts
        chosen = given.get("topk_weights", weights[:, :top_k])
        if routed:
            if (logits := given.get("logits")) is None:
                gate: Array = given.get("gate_weight", self._floats("gate_weight", x))
                logits = x @ gate.T + self._floats("gate_bias", x, 0)
            chosen = self._router(logits, ids[:, :top_k])
        weights = _through(weights, torch.cat([chosen, weights[:, top_k:]], 1)).reshape(-1, 1)
        late = self._get("apply_routed_scale_to_output") and self._get("routed_scaling_factor")
        factor = self._get("routed_scale", late or 1)
        site = self._get("router_weight_on_input", "none")
        site = self._in_force("router_weight_at") if site == "none" else site

        y = torch.zeros_like(x)
        for expert in (int(name[4:]) for name in given if name.startswith("w13.")):
            routes = (ids.flatten() == expert).nonzero()[:, 0]
            tokens, weight = routes // ids.shape[1], weights[routes]
            biases = [self._floats(f"{name}_bias", x) for name in ("w13", "w2")]
            bias1, bias2 = (0 if bias is None else bias[expert] for bias in biases)
            if site == "x":
                rows = _through(made["x"][routes], x[tokens] * weight)
            else:
                rows = _through(made["x"][tokens], x[tokens]) * (
                    weight if site == "accumulator" else 1
                )
            sums = rows @ given[f"w13.{expert}"].T + bias1
            kind = self._get("activation", "silu")
            h = _activate(kind, sums, functools.partial(self._constant, expert))
            h = _through(made["h"][routes], h * (weight if site == "activation" else 1))
            rows = h @ given[f"w2.{expert}"].T + bias2 * (weight if site == "activation" else 1)
            rows = rows if site in ("x", "accumulator", "activation") else rows * weight
            y = y.index_add(
                0, tokens, rows * torch.where(routes % ids.shape[1] < top_k, factor, 1.0)[:, None]
            )
        return y


def _decoded(data: Array, scale: Array, format: str, block_rows: int) -> Array:
    """Without any scale of the whole tensor."""
    if not describe_format(format).scale_dtype:
        return to_torch(data).float()
    if format == "fp8_tensor":
        return dequantize(data, None, "e4m3")
    return dequantize(data, scale, format, block_rows=block_rows)
