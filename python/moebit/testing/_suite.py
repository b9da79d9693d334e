"""The fixed inputs that between them trigger the known faults."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from moebit import _file
from moebit._case import Case
from moebit._errors import InvalidError, UnsupportedError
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

    Each gets those of the keys that it reads, and is left out if it cannot be made with them.
    Run them in order and on one workspace, since some expose what an earlier one left behind.
    With `one_scale`, an expert's gate and up share their global scale, as most kernels need.
    """
    if op is None and keys:
        raise TypeError("keys belong to an operation; give op")
    return cases_for(None if op is None else Case(op, **keys), seed, one_scale, [])


def cases_for(
    model: Case | None, seed: int, one_scale: bool, left_out: list[str], plain: bool = False
) -> Iterator[SuiteCase]:
    """Adds to `left_out` the names of those that agree with the model's keys and are not given."""
    if model is not None and model.tensors:
        raise TypeError(f"the suite takes keys, and makes {', '.join(model.tensors)} itself")
    wanted = {} if model is None else model.metadata
    seed, unread, given = integer("seed", seed, ctypes.c_uint64), set(wanted), False
    with _file.as_file(wanted, {}) as keys:
        for index in range(c.suite_count()):
            name, handle = text(c.suite_name(index)), ctypes.c_void_p()
            try:
                checked(c.suite_case_for, keys if wanted else None, index, seed, one_scale, handle)
            except UnsupportedError:
                left_out.append(name)
            if not handle:
                continue
            wide = plain and not c.suite_is_plain(keys, handle)
            case = Case._of(*_file.adopt(handle))
            if wide:
                left_out.append(name)
                continue
            unread, given = unread - case.metadata.keys(), True
            yield SuiteCase(name, text(c.suite_purpose(index)), case)
    if unread and given:
        raise InvalidError(f"{', '.join(sorted(unread))} has no effect on any case of the suite")
