"""Makes an installed vLLM take this machine for a B200, with moebit as its MoE kernels."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import types
from unittest import mock

from moebit._errors import UnsupportedError
from vllm_moebit import SWITCH

__all__ = ["LOCAL_ONLY", "SWITCH", "install"]

# These link the NVIDIA driver. _ops.py defines the operators that they would register.
_EXTENSIONS = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")
# A run on a laptop reports to nobody and listens only on loopback, unless the user says otherwise.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_until_exit = contextlib.ExitStack()


def _check_that_vllm_will_ask() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnsupportedError("vLLM is not installed; install moebit with its extra [vllm]")
    if not importlib.metadata.entry_points(group="vllm.platform_plugins", name="moebit"):
        raise UnsupportedError("vLLM finds its plugins through pip; install moebit with pip")
    if "moebit" not in os.environ.get("VLLM_PLUGINS", "moebit").split(","):
        raise UnsupportedError("VLLM_PLUGINS is set and lacks moebit; add it")
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        raise UnsupportedError("VLLM_TARGET_DEVICE=cpu turns vLLM's plugins off; unset it")
    if getattr(sys.modules.get("vllm.platforms"), "_current_platform", None) is not None:
        raise RuntimeError("vLLM has chosen its platform already; call install() before its import")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        raise RuntimeError("PyTorch uses a GPU already; call install() before that")


@functools.cache
def install() -> None:
    """For the rest of this process and in vLLM's workers. Call it before vLLM is imported."""
    _check_that_vllm_will_ask()
    os.environ.update(LOCAL_ONLY | os.environ)
    # With cubins "at hand", vLLM neither looks for nvcc nor asks NVIDIA's server for them.
    os.environ.update({SWITCH: "1", "VLLM_HAS_FLASHINFER_CUBIN": "1", "CUDA_VISIBLE_DEVICES": ""})

    from moebit import flashinfer

    flashinfer.install()
    _until_exit.enter_context(flashinfer.as_b200())
    # vLLM then takes gloo, also where it is asked for NCCL.
    _until_exit.enter_context(
        mock.patch("torch.distributed.is_backend_available", lambda name: name == "gloo")
    )
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(f"vllm.{name}")
    # This links the driver too. vLLM goes on if it is absent, but not if it fails to load.
    sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]
    # A part of the real FlashInfer under a name of its own, which vLLM would import on sight.
    sys.modules["b12x"] = None  # type: ignore[assignment]
    importlib.import_module("moebit.vllm._ops")


def pytest_load_initial_conftests() -> None:
    """`pytest -p moebit.vllm` comes here before any conftest.py imports vLLM."""
    install()
