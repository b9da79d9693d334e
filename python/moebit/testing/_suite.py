"""The fixed inputs that between them trigger the known faults."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from moebit import _file
from moebit._case import Case
from moebit._fields import integer
from moebit._library import c, checked, text


class SuiteCase(NamedTuple):
    name: str
    purpose: str  # the faults that it is there for
    case: Case


def suite(
    op: str | None = None, *, seed: int = 0, one_scale: bool = False, **keys: Any
) -> Iterator[SuiteCase]:
    """The suite's cases of an operation, or of all, less those that set one of `keys` otherwise.

    Run them in order and on one workspace, since some expose what an earlier one left behind.
    With `one_scale`, an expert's gate and up share their global scale, as most kernels need.
    """
    if op is None and keys:
        raise TypeError("keys belong to an operation; give op")
    wanted = None if op is None else Case(op, **keys)
    make = c.suite_case_with_one_scale if one_scale else c.suite_case
    for index in range(c.suite_count()):
        handle = ctypes.c_void_p()
        checked(make, index, integer("seed", seed, ctypes.c_uint64), handle)
        case = Case._of(*_file.adopt(handle))
        if wanted is None or selects(wanted, case, plain=False):
            yield SuiteCase(text(c.suite_name(index)), text(c.suite_purpose(index)), case)


def selects(keys: Case, case: Case, plain: bool) -> bool:
    with _file.as_file(keys.metadata, {}) as wanted, _file.as_file(case.metadata, {}) as file:
        return bool(c.suite_selects(wanted, plain, file))
