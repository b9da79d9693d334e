"""A kernel's results, and how they get into a case."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from moebit import _file
from moebit._arrays import Array, is_array
from moebit._library import c, checked, encoded_path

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


def add_results(
    path: str | os.PathLike[str], results: Results, output: str | os.PathLike[str] | None = None
) -> None:
    """Puts a kernel's results into a case file, in place of any that it has, as `moebit add` does.

    They are an array, a tuple in the order of moebit's own results, or a dictionary. With `output`,
    that file is written and `path` stays as it is.
    """
    with _file.new_file() as case:
        checked(c.file_open, encoded_path(path), case, about=path)
        named = named_results(_file.metadata_of(case).get("op", "moe"), results)
        with _file.as_file({}, {k.removeprefix("out."): v for k, v in named.items()}) as given:
            checked(c.case_set_results, case, given, about=path)
            checked(c.file_save, case, encoded_path(output or path), about=output or path)
