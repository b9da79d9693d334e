"""A vLLM platform that answers as CUDA's does on a B200, and keeps its tensors in host memory."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform

KV_CACHE_BYTES = 256 << 20
_GATE_KERNELS = ("ll_bf16", "ll_fp32w", "fp32_router", "bf16x3_router", "cublas_router")


def _answer(value: object) -> Any:
    return classmethod(lambda cls, *args, **kwargs: value)


def _with_plain_gemm(forward: Any) -> Any:
    """Each of a gate's GPU kernels, which its `allow_` flags choose, sums into fp32 logits."""

    def on_host(gate: Any, x: Any) -> Any:
        if any(getattr(gate, f"allow_{name}_gemm") for name in _GATE_KERNELS):
            return gate._return(torch.nn.functional.linear(x.float(), gate.weight.float()))
        return forward(gate, x)

    return on_host


@functools.cache
def _keep_tensors_on_the_host() -> None:
    """Places that as_b200() does not reach. Their modules need the platform to be chosen."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.v1.worker.workspace import WorkspaceManager

    GateLinear.forward = _with_plain_gemm(GateLinear.forward)
    # It allocates inside a custom operator, where PyTorch turns the mode of as_b200() off.
    WorkspaceManager._device = property(lambda _: torch.device("cpu"), lambda _, device: None)
    # This step is plain PyTorch, but asserts that the weights are on a GPU.
    name = "convert_packed_uint4b8_to_signed_int4_inplace"
    as_on_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)
    setattr(quant_utils, name, as_on_gpu(getattr(quant_utils, name)))


class HostB200(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    simple_compile_backend = "eager"

    device_count = _answer(1)
    is_pin_memory_available = _answer(False)
    is_confidential_compute = _answer(False)
    support_deep_gemm = _answer(False)
    support_static_graph_mode = _answer(False)
    use_custom_allreduce = _answer(False)
    use_custom_op_collectives = _answer(False)
    opaque_attention_op = _answer(False)
    uses_standalone_cpu_model_runner = _answer(True)
    get_current_memory_usage = _answer(0.0)
    get_attn_backend_cls = _answer("vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend")
    get_device_communicator_cls = _answer(
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        return 0

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """Compilation, graphs and the warm-up of kernels all need the GPU itself."""
        from vllm.config import CompilationMode, CUDAGraphMode

        _keep_tensors_on_the_host()
        compilation = vllm_config.compilation_config
        compilation.max_cudagraph_capture_size = 0
        if vllm_config.model_config is None:
            return
        vllm_config.model_config.enforce_eager = True
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops = compilation.custom_ops or ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "moebit.vllm._worker.HostWorker"
        cache = vllm_config.cache_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        if not cache.user_specified_block_size:
            cache.block_size = 32
