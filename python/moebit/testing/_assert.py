"""An assertion whose message is the validator's diagnosis."""

from __future__ import annotations

import warnings
from typing import Any

from moebit import _file
from moebit._case import Case
from moebit._context import Context
from moebit._judgement import Judgement
from moebit._results import Results, named_results


class Mismatch(AssertionError):
    """Results that do not pass. `case` holds them with their inputs; a crash has no `judgement`.

    From `check_kernel`, `kind` names the failure, and `others` has one for each further kind.
    """

    def __init__(self, message: str, case: Case, judgement: Judgement | None = None) -> None:
        super().__init__(message)
        # The test may reuse its buffers before the case is saved.
        copies = {name: _file.host_array(name, t).copy() for name, t in case.tensors.items()}
        self.case = Case._of(dict(case.metadata), copies)
        self.judgement = judgement
        self.kind = ""
        self.others: list[Mismatch] = []

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.case)


class UndecidedWarning(UserWarning):
    """Results have more noise than a correct kernel's, but none is plainly wrong."""


def require_pass(title: str, case: Case, judgement: Judgement, allow_undecided: bool) -> None:
    __tracebackhide__ = True
    if judgement.verdict == "undecided" and allow_undecided:
        warnings.warn(f"{title} is {judgement}", UndecidedWarning, stacklevel=3)
    elif judgement.verdict not in ("identical", "consistent"):
        raise Mismatch(f"{title} is {judgement}", case, judgement)


def assert_matches(
    results: Results,
    case: Case | str,
    /,
    *,
    exact: bool = False,
    allow_undecided: bool = False,
    context: Context | None = None,
    **items: Any,
) -> Judgement:
    """Raises `Mismatch` unless some legitimate variant of the operation explains `results`.

    `case` is a Case or the name of an operation, and `items` are further tensors and keys. With
    `exact`, only the bits of the case's numerics pass. An undecided verdict fails too, or with
    `allow_undecided` is a warning.
    """
    __tracebackhide__ = True
    case = case.replace(**items) if isinstance(case, Case) else Case(case, **items)
    case = case.with_results(named_results(case.op, results))
    judgement = case.judge(exact=exact, context=context)
    require_pass(case.op, case, judgement, allow_undecided)
    return judgement
