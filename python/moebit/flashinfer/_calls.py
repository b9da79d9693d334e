"""A FlashInfer call in moebit's terms, which can be run or written down as a case."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from ._graph import replayable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _no_case(*_: object) -> Any:
    raise NotImplementedError("the call is made of several operations, which no one case holds")


@dataclass(frozen=True)
class Call(Generic[Result]):
    op: str
    run: Callable[[], Result]
    # The keys and tensors of the case. NotImplementedError if no case can hold the call.
    inputs: Callable[[], Mapping[str, Any]] = _no_case
    # The case's results, without "out.", from what the FlashInfer function returned.
    results: Callable[[Result], Mapping[str, Tensor]] = _no_case


# Each entry point's translation, by its name.
TRANSLATIONS: dict[str, Callable[..., Call[Any]]] = {}


def entry_point(translate: Callable[Arguments, Call[Result]]) -> Callable[Arguments, Result]:
    """Turns a function that translates FlashInfer's arguments into the one that computes."""

    @replayable
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return translate(*args, **kwargs).run()

    @functools.wraps(translate)
    def compute(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # torch.compile cannot trace ctypes. Disabling it up front would import it for everyone.
        function = torch.compiler.disable(run) if torch.compiler.is_compiling() else run
        result: Result = function(*args, **kwargs)
        return result

    TRANSLATIONS[translate.__name__] = translate
    return compute


def present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
