"""One layer of a checkpoint, through vLLM's loader, weight preparation and choice of kernels."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.parallel_state import model_parallel_is_initialized
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

import moebit

Tensor = Any

_ACTIVATIONS = {
    "swiglu_oai": "swigluoai_uninterleave",
    "swiglu_step": "swiglustep",
    "relu2": "relu2_no_mul",
}
_CONSTANTS = {
    **{name: name for name in ("swiglu_limit", "swiglu_alpha", "swiglu_beta")},
    **{name: f"activation_{name}" for name in ("situ_beta", "situ_linear_beta")},
}
# vLLM's scoring function, and whether it renormalizes unless the case says otherwise.
_ROUTERS = {
    "default": ("softmax", False),
    "renormalize": ("softmax", True),
    "renormalize_naive": ("softmax", True),
    "grouped_topk": ("softmax", True),
    "deepseek_v3": ("sigmoid", True),
    "minimax2": ("sigmoid", True),
    "sigmoid_renorm": ("sigmoid", True),
    "sigmoid": ("sigmoid", False),
}
# vLLM leaves these to each model's own code, which is not run here.
_OF_MODELS = ("logit_scale", "logit_softcap", "per_expert_scale", "latent_w13", "finalize_variant")


class NotTakenError(Exception):
    """vLLM does not offer this layer on this backend, and says so before it loads a weight."""


def start() -> Any:
    """Sets up one rank, and gives its device."""
    device = torch.empty(0, device=current_platform.device_type).device  # a GPU's has its index
    if not model_parallel_is_initialized():
        with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
            init_distributed_environment(
                1, 0, f"file://{folder}/store", 0, current_platform.dist_backend
            )
            initialize_model_parallel(1, 1)
    if not is_workspace_manager_initialized():  # an engine that shuts down takes it away
        init_workspace_manager(device)
    return device


def _quantization(folder: Path) -> Any:
    """Chosen as vLLM's ModelConfig chooses it, which would also want the model's class."""
    config = json.loads((folder / "config.json").read_text("utf-8-sig"))
    settings = config.get("quantization_config") or config.get("text_config", {}).get(
        "quantization_config"
    )
    if not settings and (folder / "hf_quant_config.json").exists():
        settings = json.loads((folder / "hf_quant_config.json").read_text("utf-8-sig"))
        settings["quant_method"] = "modelopt"
    if not settings:
        return None
    model = SimpleNamespace(model_type=config.get("model_type"))
    overrides = (
        get_quantization_config(name).override_quantization_method(settings, None, model)
        for name in QUANTIZATION_METHODS
        if name.startswith(("modelopt", "gpt_oss"))
    )
    method = next(filter(None, overrides), settings["quant_method"])
    return get_quantization_config(method).from_config(settings)


def _routing(case: moebit.Case, device: Any) -> dict[str, Any]:
    keys = case.metadata
    if (method := keys["routing_method"]) not in _ROUTERS:
        raise NotTakenError(f"routing by {method} is done by the model's own code")
    scoring, renormalize = _ROUTERS[method]
    options = {
        "scoring_func": keys.get("scoring", scoring),
        "renormalize": keys.get("renormalize", str(int(renormalize))) in ("1", "true"),
        "routed_scaling_factor": float(keys.get("routed_scaling_factor", 1)),
        "apply_router_weight_on_input": keys.get("router_weight_on_input", "none") != "none",
    }
    if keys.get("apply_routed_scale_to_output") in ("1", "true"):
        options["routed_scale_mode"] = RoutedScaleMode.OUTPUT
    if method == "deepseek_v3" or int(keys.get("n_group", 1)) > 1:
        options["use_grouped_topk"] = True
        options["num_expert_group"] = int(keys.get("n_group", 1))
        options["topk_group"] = int(keys.get("topk_group", 1))
    for name, theirs in (
        ("routing_bias", "e_score_correction_bias"),
        ("hash_table", "hash_indices_table"),
    ):
        if name in case:
            options[theirs] = moebit.to_torch(case[name], device).clone()
    return options


def _expert_tensors(folder: Path, prefix: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    return tensors


def _load_gpt_oss(experts: Any, tensors: dict[str, Tensor]) -> list[str]:
    """Its class renames the stacked tensors, and has a loader of its own for each expert."""
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

    names = GptOssForCausalLM.hf_to_vllm_mapper.apply_list([f".{name}" for name in tensors])
    for name, stack in zip(names, tensors.values(), strict=True):
        parameter, shard = getattr(experts, name[1:]), "gpt_oss_" + name[1:].partition("_")[0]
        for expert, tensor in enumerate(stack):
            experts.weight_loader(parameter, tensor, name, shard, expert)
    return list(names)


class VllmLayer:
    """The routed experts of `case`, which `folder` holds. Call it as `check_layer` does."""

    def __init__(
        self, folder: Path, about: moebit.LayerDescription, case: moebit.Case, backend: str
    ) -> None:
        device, keys = start(), case.metadata
        for name in _OF_MODELS:
            if name in keys or name in case:
                raise NotTakenError(f"{name} is applied by the model's own code")
        prefix = f"{about.block.rstrip('.')}.experts"
        self._tensors = _expert_tensors(folder, prefix + ".")
        activation = keys.get("activation", "silu")
        options = _routing(case, device) | {"activation": _ACTIVATIONS.get(activation, activation)}
        options |= {theirs: float(keys[key]) for key, theirs in _CONSTANTS.items() if key in keys}
        self._gpt_oss = about.model_type == "gpt_oss" and "gate_up_proj_bias" in self._tensors
        if self._gpt_oss:
            from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

            # Its gate and up rows are interleaved, and its class passes no constants.
            options = _routing(case, device)
            options |= {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
        elif any(name.startswith("0.w1.") for name in self._tensors):
            options["ckpt_names"] = ("w1", "w2", "w3")
        elif case["w13"].shape[1] == about.intermediate_size:  # no gate
            options["ckpt_names"] = ("up_proj", "down_proj", None)
        sizes = (about.stored_hidden_size, about.stored_intermediate_size)
        options |= {"prefix": prefix, "has_bias": "w13_bias" in case}
        # A model's gate gives either type of logits, and some backends take only one.
        for self._logits_dtype in (torch.float32, torch.bfloat16):
            self._config = VllmConfig()
            self._config.compilation_config.max_cudagraph_capture_size = 0
            self._config.kernel_config.moe_backend = backend
            try:
                with self._loading(), device:
                    self.module = FusedMoEFactory(
                        about.num_experts,
                        about.top_k,
                        *sizes,
                        params_dtype=torch.bfloat16,
                        quant_config=_quantization(folder),
                        router_logits_dtype=self._logits_dtype,
                        **options,
                    )
                return
            except (ValueError, NotImplementedError) as error:
                if "logits dtype torch.float32" not in str(error):
                    raise NotTakenError(str(error)) from error

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """The defaults under which vLLM's loader builds a model and prepares its weights."""
        with set_current_vllm_config(self._config), set_default_torch_dtype(torch.bfloat16):
            yield

    def load(self) -> None:
        experts = self.module.routed_experts
        with self._loading():
            try:
                if self._gpt_oss:
                    loaded = _load_gpt_oss(experts, self._tensors)
                else:
                    loaded = list(experts.load_weights(self._tensors.items()))
            except AttributeError as error:
                if "has no parameter" not in str(error):
                    raise
                raise NotTakenError(f"the model's own code must map this: {error}") from error
            if not loaded:
                raise NotTakenError("these weights are loaded by the model's own code")
            try:
                experts.quant_method.process_weights_after_loading(experts)
            except NotImplementedError as error:  # as for sizes that a backend cannot pad
                raise NotTakenError(str(error)) from error

    @property
    def kernel_routes(self) -> bool:
        """Otherwise vLLM's own router hands the kernel its choice."""
        return bool(self.module.routed_experts.quant_method.is_monolithic)

    @property
    def act_format(self) -> str:
        """How the backend says that it quantizes tokens."""
        settings = self.module.routed_experts.quant_method.moe_quant_config
        if settings is None or settings.quant_dtype is None:
            return "bf16"
        if isinstance(settings.quant_dtype, str):
            return settings.quant_dtype
        if settings.block_shape:
            return "fp8_block" if settings.block_shape[-1] == 128 else "mxfp8"
        return "fp8_token" if settings.per_act_token_quant else "fp8_tensor"

    def __call__(self, x: Tensor, logits: Tensor, token_ids: Tensor = None) -> Tensor:
        logits = logits.to(self._logits_dtype)
        with (
            torch.inference_mode(),
            set_current_vllm_config(self._config),
            set_forward_context(None, self._config, num_tokens=len(x)),
        ):
            return self.module(hidden_states=x, router_logits=logits, input_ids=token_ids)
