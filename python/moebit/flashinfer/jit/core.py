from typing import NoReturn

from .._checks import refuse


def gen_jit_spec(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise refuse(f"compiling FlashInfer's CUDA sources, as for {name!r}")
