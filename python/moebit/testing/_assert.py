"""An assertion whose message is the validator's diagnosis."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from moebit import _file
from moebit._arrays import Array, is_array
from moebit._case import Case
from moebit._context import Context
from moebit._judgement import Judgement

Results: TypeAlias = Array | Sequence[Array | None] | Mapping[str, Array | None]

# What an array, or the members of a tuple, stand for. moebit's own results come in this order.
_POSITIONS = {
    "moe": ("y", "residual", "norm"),
    "finalize": ("y", "residual", "norm"),
    "norm": ("y", "y_scale", "residual"),
    "quantize": ("x", "x_scale", "token_scale", "global_scale", "global_decode_scale"),
    "route": ("topk_ids", "topk_weights"),
    "dot": ("d",),
    "dequantize": ("y",),
    "evaluate": ("y",),
}
# Those of moe_outputs that case files name otherwise.
_CASE_NAMES = {
    "x_data": "x",
    "row_map": "expanded_idx_to_permuted_idx",
    **{f"{name}_out": name for name in ("residual", "norm", "topk_ids", "topk_weights")},
}


class Mismatch(AssertionError):
    """Wrong results. `case` holds them with their inputs; a crash has no `judgement`."""

    def __init__(self, message: str, case: Case, judgement: Judgement | None = None) -> None:
        super().__init__(message)
        # The test may reuse its buffers before the case is saved.
        copies = {name: _file.host_array(name, t).copy() for name, t in case.tensors.items()}
        self.case = Case._of(dict(case.metadata), copies)
        self.judgement = judgement

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.case)


class UndecidedWarning(UserWarning):
    """Results have more noise than a correct kernel's, but none is plainly wrong."""


def named_results(op: str, results: Results) -> dict[str, Array]:
    if is_array(results):
        results = [results]
    if isinstance(results, tuple | list):
        names = _POSITIONS.get(op, ())
        if len(results) > len(names):
            raise TypeError(f"give these {len(results)} results of {op} by name, in a dictionary")
        results = dict(zip(names, results, strict=False))
    if not isinstance(results, Mapping):
        kind = type(results).__name__
        raise TypeError(f"results are an array, or a tuple or dictionary of arrays, not {kind}")
    return {_CASE_NAMES.get(k, k): array for k, array in results.items() if array is not None}


def assert_matches(
    results: Results,
    case: Case | str,
    /,
    *,
    exact: bool = False,
    context: Context | None = None,
    **items: Any,
) -> Judgement:
    """Raises `Mismatch` unless some legitimate variant of the operation explains `results`.

    `case` is a Case or the name of an operation, and `items` are further tensors and keys. With
    `exact`, only the bits of the case's numerics pass. An undecided verdict is a warning.
    """
    __tracebackhide__ = True
    case = case.replace(**items) if isinstance(case, Case) else Case(case, **items)
    case = case.with_results(named_results(case.op, results))
    judgement = case.judge(exact=exact, context=context)
    if judgement.verdict == "wrong":
        raise Mismatch(f"{case.op} is {judgement}", case, judgement)
    if judgement.verdict == "undecided":
        warnings.warn(f"{case.op} is {judgement}", UndecidedWarning, stacklevel=2)
    return judgement
