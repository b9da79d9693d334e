"""FlashInfer's LoRA kernels take tables of raw pointers. Their names exist so that imports work;
compute `gemm1_lora_delta` in PyTorch instead."""

from typing import NoReturn

from .._checks import refuse


def fill_w_ptr(*args: object, **kwargs: object) -> NoReturn:
    raise refuse("the LoRA kernels' tables of pointers")


def bgmv_moe_gemm1_lora_delta(*args: object, **kwargs: object) -> NoReturn:
    raise refuse("the LoRA kernel bgmv_moe_gemm1_lora_delta")
