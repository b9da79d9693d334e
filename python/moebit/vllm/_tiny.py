"""Tiny checkpoints with random weights, as each quantization tool would write them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import moebit
from moebit._formats import GLOBAL_SCALE_RANGES

Tensor = Any
EXPERTS, TOP_K = 8, 2
_FP8 = torch.float8_e4m3fn
_NVFP4_RANGE, _FP8_RANGE = GLOBAL_SCALE_RANGES["nvfp4"], GLOBAL_SCALE_RANGES["fp8_tensor"]


def _modelopt(algorithm: str, **more: int) -> dict[str, Any]:
    unquantized = ["lm_head", "*self_attn*", "*mlp.gate"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": unquantized, **more}


def _compressed(format: str, inputs: bool, **weights: Any) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False, **weights}
    group: dict[str, Any] = {"targets": ["Linear"], "format": format, "weights": weights}
    group["input_activations"] = weights | {"dynamic": "local"} if inputs else None
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*gate$"],
        "config_groups": {"group_0": group},
    }


FORMS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "modelopt-nvfp4": _modelopt("NVFP4", group_size=16),
    "modelopt-fp8": _modelopt("FP8"),
    "modelopt-mxfp8": _modelopt("MXFP8", group_size=32),
    "compressed-nvfp4": _compressed(
        "nvfp4-pack-quantized", True, strategy="tensor_group", group_size=16
    ),
    "compressed-mxfp4": _compressed(
        "mxfp4-pack-quantized", False, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
    "compressed-int4": _compressed(
        "pack-quantized", False, type="int", strategy="group", group_size=32
    ),
    "block-fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


def _stored(form: str, weight: Tensor, largest: Tensor, largest_input: Tensor) -> dict[str, Tensor]:
    """The tensors of one matrix. Its global scale is for the magnitude `largest`."""
    if form == "bf16":
        return {"weight": weight.bfloat16()}
    if form == "block-fp8":
        made: Any = moebit.quantize(weight, "fp8_block", block_rows=128)
        return {"weight": made.data, "weight_scale_inv": made.scale}
    if form == "modelopt-fp8":
        scale = largest / _FP8_RANGE
        codes = moebit.quantize(weight, "fp8_tensor", global_decode_scale=float(scale)).data
        return {"weight": codes, "weight_scale": scale, "input_scale": largest_input / _FP8_RANGE}
    if form == "compressed-int4":
        made = moebit.quantize(weight.bfloat16(), "int4")
        words, shape = made.data.view(torch.int32), torch.tensor(weight.shape)
        return {"weight_packed": words, "weight_scale": made.scale, "weight_shape": shape}
    name = "weight_packed" if form.startswith("compressed") else "weight"
    if not form.endswith("nvfp4"):
        made = moebit.quantize(weight, form.rpartition("-")[2])
        return {name: made.data, "weight_scale": made.scale}
    made = moebit.quantize(weight, "nvfp4", global_scale=float(_NVFP4_RANGE / largest))
    scales = {"weight_scale_2": largest / _NVFP4_RANGE, "input_scale": largest_input / _NVFP4_RANGE}
    if form.startswith("compressed"):
        names = ("weight_global_scale", "input_global_scale")
        scales = {key: 1 / scale[None] for key, scale in zip(names, scales.values(), strict=True)}
    return {name: made.data, "weight_scale": made.scale.view(_FP8), **scales}


def expert_tensors(form: str, hidden: int, width: int, random: Any) -> dict[str, Tensor]:
    """Scales differ from expert to expert. Gate and up share theirs, as vLLM asks."""
    tensors: dict[str, Tensor] = {}
    for expert in range(EXPERTS):
        size = 0.6 + 0.1 * expert
        gate, up = torch.randn(2, width, hidden, generator=random) * size / hidden**0.5
        down = torch.randn(hidden, width, generator=random) * size / width**0.5
        shared, inputs = torch.stack([gate, up]).abs().max(), torch.tensor(1 + expert / EXPERTS)
        for name, *matrix in (
            ("gate_proj", gate, shared, 5 * inputs),
            ("up_proj", up, shared, 5 * inputs),
            ("down_proj", down, down.abs().max(), 60 * inputs),
        ):
            stored = _stored(form, *matrix)
            tensors |= {f"{expert}.{name}.{key}": value.clone() for key, value in stored.items()}
    return tensors


ROUTERS: dict[str, dict[str, Any]] = {
    "softmax": {"model_type": "qwen3_moe", "num_experts": EXPERTS, "norm_topk_prob": True},
    "unnormalized": {"model_type": "qwen3_moe", "num_experts": EXPERTS, "norm_topk_prob": False},
    "grouped": {
        "model_type": "deepseek_v3",
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 0,
        "first_k_dense_replace": 0,
        "norm_topk_prob": True,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
}


@dataclass(frozen=True)
class Tiny:
    """A checkpoint of one layer. `keys` change the case, as another family's code would."""

    form: str
    variant: str = "plain"
    router: str = "softmax"
    hidden: int = 512
    width: int = 256
    keys: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.form}-{self.variant}"

    def save(self, folder: Path, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        experts = expert_tensors(self.form, self.hidden, self.width, random)
        tensors = {f"experts.{name}": tensor for name, tensor in experts.items()}
        gate = torch.randn(EXPERTS, self.hidden, generator=random) / self.hidden**0.5
        tensors["gate.weight"] = gate.bfloat16()
        if self.router == "grouped":
            tensors["gate.e_score_correction_bias"] = (
                (torch.randn(EXPERTS, generator=random) / 10).bfloat16().float()
            )
        config = ROUTERS[self.router] | {
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.width,
            "num_experts_per_tok": TOP_K,
            "num_hidden_layers": 1,
            "hidden_act": "silu",
        }
        if quantization := FORMS[self.form]:
            config["quantization_config"] = quantization
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config), "utf-8")
        named = {f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, folder / "model.safetensors")


def sweep() -> list[Tiny]:
    """Each form with each router, a clamp and padded sizes, and NVFP4 with each activation.

    The routed scaling factor goes to the kernel in "grouped", and on the output in "rescaled".
    """
    layers = []
    for form in FORMS:
        hidden, width = {"block-fp8": (384, 128), "modelopt-nvfp4": (320, 176)}.get(
            form, (384, 160)
        )
        layers += [
            Tiny(form),
            Tiny(form, "unnormalized", "unnormalized"),
            Tiny(form, "grouped", "grouped", keys={"apply_routed_scale_to_output": None}),
            Tiny(form, "rescaled", "grouped"),
            Tiny(form, "clamped", keys={"swiglu_limit": 1.0}),
            Tiny(form, "padded", hidden=hidden, width=width),
        ]
    layers.append(Tiny("block-fp8", "ue8m0", keys={"scale_type": "ue8m0"}))
    activations: dict[str, dict[str, float]] = {
        "swiglu_oai": {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 2.0},
        "swiglu_step": {"swiglu_limit": 7.0},
        "gelu_tanh": {},
        "situ": {"situ_beta": 4.0, "situ_linear_beta": 25.0},
    }
    for name, constants in activations.items():
        layers.append(Tiny("modelopt-nvfp4", name, keys={"activation": name, **constants}))
    return layers
