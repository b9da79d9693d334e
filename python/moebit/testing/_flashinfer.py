"""Records or checks the calls that a running program makes to FlashInfer."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moebit._case import Case
from moebit._errors import InvalidError
from moebit._judgement import Judgement
from moebit.testing._assert import require_pass


@dataclass
class WatchedCall:
    function: str
    path: Path | None = None  # of its case, if that was recorded
    judgement: Judgement | None = None  # if it was checked
    skipped: str | None = None  # why it was neither


class SkippedCallWarning(UserWarning):
    """A call went through unseen, since no case can hold it."""


@dataclass
class _Watch:
    folder: Path | None
    check: bool
    exact: bool
    raises: bool
    allow_undecided: bool
    limit: int | None
    calls: list[WatchedCall] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    thread: threading.local = field(default_factory=threading.local)

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # FlashInfer's functions call one another.
            if getattr(self.thread, "inside", False) or self.counts[name] == self.limit:
                return function(*args, **kwargs)
            self.thread.inside = True
            try:
                return self._watch(name, function, args, kwargs)
            finally:
                self.thread.inside = False

        return watched

    def _watch(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        from moebit.flashinfer._capture import Capture

        __tracebackhide__ = True
        capture, call = None, WatchedCall(name)
        try:
            capture = Capture(name, args, kwargs)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            call.skipped = str(error)  # whether the arguments are bad is for FlashInfer to say
        returned = function(*args, **kwargs)
        self.calls.append(call)
        if capture is None:
            message = f"{name} was not watched: {call.skipped}"
            warnings.warn(message, SkippedCallWarning, stacklevel=3)
            return returned
        self.counts[name] += 1
        case = capture.case(returned)
        if self.folder is not None:
            call.path = _unused_path(self.folder, name)
            case.save(call.path)
        if self.check:
            self._judge(call, case)
        return returned

    def _judge(self, call: WatchedCall, case: Case) -> None:
        __tracebackhide__ = True
        call.judgement = judgement = case.judge(exact=self.exact)
        if self.raises:
            require_pass(call.function, case, judgement, self.allow_undecided)


def _unused_path(folder: Path, name: str) -> Path:
    """Several ranks, or runs, may record into one folder."""
    paths = (folder / f"{name}-{os.getpid()}-{n:04}.safetensors" for n in itertools.count())
    return next(path for path in paths if not path.exists())


def _rebind(replacements: dict[int, Any]) -> None:
    """In every module, since `from flashinfer import ...` may have run already."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def find_function(name: str) -> Callable[..., Any] | None:
    """In whichever package `import flashinfer` gives."""
    for module in ("flashinfer", "flashinfer.fused_moe"):
        function: Callable[..., Any] | None = getattr(importlib.import_module(module), name, None)
        if function is not None:
            return function
    return None


@contextlib.contextmanager
def watch_flashinfer(
    record: str | os.PathLike[str] | None = None,
    *,
    check: bool | None = None,
    exact: bool = False,
    raises: bool = True,
    allow_undecided: bool = False,
    functions: Iterable[str] | None = None,
    limit: int | None = None,
) -> Iterator[list[WatchedCall]]:
    """Watches FlashInfer's MoE, quantizer and norm functions for the length of the block.

    Each call is saved as a case in the folder `record`, or judged, which is the default without a
    folder; or both. Unless `raises` is false, a call that does not pass raises `Mismatch`, and a
    block in which no call was watched raises `AssertionError`. `limit` bounds the calls that are
    watched of each function. The list that it yields grows with the calls.
    """
    from moebit.flashinfer._calls import TRANSLATIONS

    names = list(TRANSLATIONS if functions is None else functions)
    if unknown := [name for name in names if name not in TRANSLATIONS]:
        raise InvalidError(f"cannot watch {unknown[0]!r}; there are {', '.join(TRANSLATIONS)}")
    if limit is not None and limit < 0:
        raise InvalidError(f"limit ({limit}) must not be negative")
    originals = {name: function for name in names if (function := find_function(name))}
    folder = None if record is None else Path(record)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    watch = _Watch(
        folder, folder is None if check is None else check, exact, raises, allow_undecided, limit
    )
    # Two names may be one function, which then goes by the first.
    wrappers = {id(f): watch.wrap(name, f) for name, f in reversed(originals.items())}
    _rebind(wrappers)
    try:
        yield watch.calls
    finally:
        _rebind({id(wrappers[id(function)]): function for function in originals.values()})
    if raises and limit != 0 and not watch.counts:
        reasons = dict.fromkeys(f"{call.function}: {call.skipped}" for call in watch.calls)
        why = "; ".join(reasons) or f"none of {', '.join(names)} was called"
        raise AssertionError(f"no call of FlashInfer was watched: {why}")
