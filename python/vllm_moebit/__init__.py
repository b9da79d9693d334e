"""moebit's entry point in vLLM. It stands outside the package, so that it loads nothing unasked."""

import importlib
import os

SWITCH = "MOEBIT_VLLM"


def platform() -> str | None:
    """vLLM calls this in each of its processes to choose a platform."""
    if os.environ.get(SWITCH) != "1":
        return None
    importlib.import_module("moebit.vllm").install()
    return "moebit.vllm._platform.HostB200"
