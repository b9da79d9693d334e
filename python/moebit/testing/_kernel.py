"""Running the suite and the random search through a user's function."""

from __future__ import annotations

import ctypes
import dis
import sysconfig
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from moebit import _file
from moebit._callback import Callback
from moebit._case import RESULT, Case
from moebit._context import Context, held
from moebit._errors import InvalidError, UnsupportedError
from moebit._fields import fill, read
from moebit._judgement import Judgement
from moebit._library import c, checked, choice_value, headers, struct
from moebit._numerics import NumericsLike
from moebit._results import Results, named_results
from moebit.testing._assert import Mismatch, UndecidedWarning
from moebit.testing._recipes import fitting_recipes
from moebit.testing._suite import cases_for


@dataclass
class KernelReport:
    passed: list[str] = field(default_factory=list)  # the names of the suite's cases
    declined: dict[str, str] = field(default_factory=dict)  # and why the kernel took none of these
    random_passed: int = 0
    undecided: list[str] = field(default_factory=list)  # with allow_undecided
    recipes: dict[str, list[str]] = field(default_factory=dict)  # of a quantizer, by format
    left_out: list[str] = field(default_factory=list)  # not plain, or not possible with the keys


class _Subject:
    """The user's function as a moebit_kernel_function."""

    def __init__(
        self, kernel: Callable[[Case], Results], device: Any, quantized: list[Case]
    ) -> None:
        self._kernel, self._device, self._quantized = kernel, device, quantized
        self.crashes: dict[str, Exception] = {}  # by the message that the library knows them by
        self.declined: str | None = None
        self.first_results: dict[str, Any] | None = None

    def __call__(self, _: Any, inputs: Any, results: Any, error: Any) -> int:
        case = Case._of(_file.metadata_of(inputs), _file.copy_tensors(inputs))
        case = case if self._device is None else case.to_torch(self._device)
        try:
            returned = self._kernel(case)
        except Exception as crash:
            if _is_decline(crash, self._kernel):
                self.declined = str(crash)
                return _fail(error, "unsupported", f"the kernel declines: {crash}")
            # A message may hold sizes, which change as the case shrinks; its place does not.
            message = f"{type(crash).__name__} at {_place_of(crash)}"
            self.crashes[message] = crash
            return _fail(error, "device_error", message)
        with _file.new_file() as handle:
            checked(c.file_create, handle)
            for name, array in named_results(case.op, returned).items():
                _file.add_copy(handle, RESULT + name.removeprefix(RESULT), array)
            if self.first_results is None:
                self.first_results = _file.copy_tensors(handle)
            if case.op == "quantize":
                given = Case._of(_file.metadata_of(inputs), _file.copy_tensors(inputs))
                self._quantized.append(given.with_results(_file.copy_tensors(handle)))
            results[0], handle.value = handle.value, None
        return 0


def _origin_of(crash: Exception) -> TracebackType | None:
    frame = crash.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    return frame


def _is_decline(crash: Exception, kernel: object) -> bool:
    """PyTorch raises NotImplementedError too, so it takes a `raise` in the kernel's own code."""
    if isinstance(crash, UnsupportedError):
        return True
    if not isinstance(crash, NotImplementedError) or not (origin := _origin_of(crash)):
        return False
    code = origin.tb_frame.f_code
    package = origin.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    own = str(getattr(getattr(kernel, "func", kernel), "__module__", "")).partition(".")[0]
    installed = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    foreign = package == "torch" or code.co_filename.startswith(installed)
    stated = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return stated and (package == own or not foreign)


def _place_of(crash: Exception) -> str:
    frame = _origin_of(crash)
    return f"{frame.tb_frame.f_code.co_name}, line {frame.tb_lineno}" if frame else "?"


def _fail(error: Any, status: str, message: str) -> int:
    error.contents.status = choice_value("status", status)
    error.contents.message = message.encode()[: struct("error").message.size - 1]
    return int(error.contents.status)


def _search(function: Any, case: Case, subject: _Subject, context: Context, **options: Any) -> Any:
    callback = Callback(subject, failure=choice_value("status", "io_error"))
    wanted = fill(
        "fuzz_options", kernel=headers.named("moebit_kernel_function")(callback), **options
    )
    found = fill("fuzz_result")
    with _file.as_file(case.metadata, case.tensors) as file, held(context) as owner:  # noqa: SIM117
        with callback.raising():
            checked(function, owner, file, wanted, found)
    return found


def _diagnosis(case: Case, exact: bool, context: Context) -> Judgement | None:
    judgement = case.judge(exact=exact, context=context)
    return judgement if judgement.verdict == "wrong" else None


def _failure(
    title: str, found: Any, subject: _Subject, whole: Case | None, exact: bool, context: Context
) -> Mismatch:
    small, detail = Case._of(*_file.adopt(ctypes.c_void_p(found.failing))), read(found, "detail")
    shapes = ", ".join(
        f"{name} {list(array.shape)}"
        for name, array in small.inputs.items()
        if array.ndim > 1 and "scale" not in name
    )
    # The usual first failure is an option that the kernel neither follows nor declines.
    keys = [f"{k}={v}" for k, v in small.metadata.items() if k not in ("moebit", "op", "inputs")]
    shrunk = f"shrunk in {found.trials} runs to {shapes}\n  with the keys {' '.join(keys)}"
    if found.crashed:
        crash = subject.crashes.get(detail)
        what = f"raised {detail}: {crash}" if crash else f"gave results that do not fit: {detail}"
        failure = Mismatch(f"{title}: the kernel {what}\n{shrunk}", small)
        failure.__cause__ = crash
        return failure
    judgement = _diagnosis(small, exact, context)
    lines = [title, shrunk, f"wrong: {detail}" if judgement is None else str(judgement)]
    # Many faults fit a tiny case, so the whole one names the cause better.
    if whole is not None and subject.first_results:
        before = _diagnosis(whole.with_results(subject.first_results), exact, context)
        if before is not None:
            lines.insert(1, str(before))
            judgement = before
    return Mismatch("\n".join(lines), small, judgement)


class _Failures:
    """One failure of each kind."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._found: list[Mismatch] = []

    def add(self, failure: Mismatch, found: Any) -> None:
        failure.kind = read(found, "kind")
        self._found.append(failure)

    @property
    def known(self) -> str | None:
        return "".join(f"{failure.kind}\n" for failure in self._found) or None

    @property
    def full(self) -> bool:
        return len(self._found) >= self._most

    def raise_all(self) -> None:
        __tracebackhide__ = True
        if not self._found:
            return
        first, *first.others = self._found
        if first.others:
            kinds = ", ".join(failure.kind for failure in self._found)
            title = f"{len(self._found)} kinds of failure: {kinds}"
            first.args = ("\n\n".join([title, *map(str, self._found)]),)
        raise first


def check_kernel(
    kernel: Callable[[Case], Results],
    op: str = "moe",
    *,
    device: Any = None,
    exact: bool = False,
    allow_undecided: bool = False,
    numerics: NumericsLike = None,
    seed: int = 0,
    rounds: int = 0,
    one_scale: bool = False,
    plain: bool = True,
    max_trials: int | None = None,
    max_kinds: int = 8,
    backend: str = "cpu",
    **keys: Any,
) -> KernelReport:
    """Runs `suite(op, **keys)` through `kernel`, then `rounds` random cases with those keys.

    The kernel gets a Case, of NumPy arrays or of PyTorch tensors on `device`, and returns its
    results as `assert_matches` takes them. It raises NotImplementedError for a case that it does
    not take. A wrong result or other exception is shrunk, in up to `max_trials` runs, and the
    search goes on until it has `max_kinds` kinds of failure. One `Mismatch` lists each of them.
    A `format` stands for the plain layer in all that the keys leave out: the format's usual
    activations, SiLU, linear scales, one rank and no shared expert. With `plain=False` the kernel
    gets the other layers of that format too. Cases across ranks are run only if `parallel` is
    among the keys.
    If nothing is wrong but a case is undecided, that fails too, or with `allow_undecided` warns.
    """
    __tracebackhide__ = True
    # A context of its own, since the kernel may use the usual one while the search holds this.
    context, report = Context(backend), KernelReport()
    options = {"exact": exact, "max_trials": max_trials, "one_scale": one_scale}
    if max_kinds < 1:
        raise InvalidError(f"max_kinds ({max_kinds}) must be positive")
    first_undecided: Case | None = None
    failures = _Failures(max_kinds)
    quantized: list[Case] = []
    model = Case(op, numerics=numerics, **keys)
    for name, purpose, case in cases_for(model, seed, one_scale, report.left_out, plain):
        if "parallel" in case.metadata and "parallel" not in keys:
            continue
        while not failures.full:  # a quantizer may have several faults in one case
            subject = _Subject(kernel, device, quantized)
            try:
                found = _search(c.shrink, case, subject, context, known=failures.known, **options)
            except UnsupportedError:
                if subject.declined is None:
                    raise
                report.declined[name] = subject.declined
                break
            if found.failing:
                title = f"case {name}, made for {purpose}"
                failures.add(_failure(title, found, subject, case, exact, context), found)
            elif found.undecided:
                first_undecided = first_undecided or case.with_results(subject.first_results or {})
                report.undecided.append(name)
            elif found.passed:
                report.passed.append(name)
            if not found.failing or case.op != "quantize":
                break
    first_round = 0
    while first_round != rounds and not failures.full:
        subject = _Subject(kernel, device, quantized)
        left = {"seed": seed, "first_round": first_round, "rounds": rounds - first_round}
        try:
            found = _search(
                c.fuzz, model, subject, context, known=failures.known, **left, **options
            )
        except (InvalidError, UnsupportedError):
            failures.raise_all()  # the rounds that were left were all passed over
            raise
        report.random_passed = found.passed
        report.undecided += [f"{found.undecided} random cases"] if found.undecided else []
        if not found.failing:
            break
        title = f"random case {found.round} of seed {seed}"
        failures.add(_failure(title, found, subject, None, exact, context), found)
        first_round = found.round + 1
    failures.raise_all()
    report.recipes = fitting_recipes(quantized, context)
    if not rounds and not report.passed and not report.undecided:
        reasons = "; ".join(dict.fromkeys(report.declined.values()))
        why = f"the kernel declined them all: {reasons}" if report.declined else "give rounds"
        raise AssertionError(f"no case of the suite was tried for {op} with {keys}; {why}")
    if report.undecided:
        message = f"nothing is plainly wrong, but {', '.join(report.undecided)} stayed undecided"
        if not allow_undecided and first_undecided is not None:
            judgement = first_undecided.judge(exact=exact, context=context)
            raise Mismatch(f"{message}\n{judgement}", first_undecided, judgement)
        if not allow_undecided:
            raise AssertionError(message)
        warnings.warn(message, UndecidedWarning, stacklevel=2)
    return report
