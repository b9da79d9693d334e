"""One rank's end of a group: starting its calls, ending them, and keeping the ranks in step."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from moebit._call import Call
from moebit._callback import Callback
from moebit._context import Context, held, release
from moebit._errors import CommError, Error, InvalidError, error_for
from moebit._library import c, choices, text


def run_held(context: Context, exchange: Callback | None, function: Any, *arguments: Any) -> None:
    """Calls a function that leaves its message in the context and may call `exchange`."""
    try:
        with held(context) as owner, exchange.raising() if exchange else contextlib.nullcontext():
            status = choices("status")[function(*arguments)]
            message = text(c.last_error(owner))
    except RuntimeError as error:  # as torch.distributed reports a rank that is late or gone
        raise CommError(f"comm: {error}") from error
    if status != "ok":
        raise CommError(message) if status == "io_error" else error_for(status, message)


def _destroy(handle: Any, _kept: object, _context: Any) -> None:
    c.comm_destroy(handle)


class Rank:
    """`group` lists the emulated ranks, whose call ends when the last of them has started it."""

    def __init__(
        self,
        handle: Any,
        context: Context,
        exchange: Callback | None = None,
        kept: object = None,
        group: list[weakref.ref[Rank]] | None = None,
    ) -> None:
        self.context, self._exchange, self._handle = context, exchange, handle
        self._group = [] if group is None else group
        self._group.append(weakref.ref(self))
        self._started = False
        self._pending: list[Call] = []  # the call, if it was not refused
        # The library may use `kept` and the pending arrays for as long as it has the comm.
        destroy = functools.partial(_destroy, handle, (kept, self._pending))
        self.close = weakref.finalize(self, release, context, destroy)
        self.close.atexit = False

    @property
    def handle(self) -> Any:
        if not self.close.alive:
            raise InvalidError("the comm is closed")
        return self._handle

    def run(self, function: Any, *arguments: Any) -> None:
        run_held(self.context, self._exchange, function, self.handle, *arguments)

    @contextlib.contextmanager
    def step(self, operation: str) -> Iterator[Step]:
        """The block prepares a call and starts it. If it fails first, the other ranks are told."""
        if self._started:
            self._end_round(quiet=any(r._started and not r._pending for r in self._ranks()))
        step = Step(self, operation)
        try:
            yield step
        except Exception:
            if not step.started:
                with contextlib.suppress(Error):
                    step.refuse()
            self._arrive(quiet=True)
            raise
        self._pending.append(step.call)
        self._arrive(quiet=False)

    def _ranks(self) -> list[Rank]:
        return [rank for ref in self._group if (rank := ref()) and rank.close.alive]

    def _arrive(self, quiet: bool) -> None:
        self._started = True
        if all(rank._started for rank in self._ranks()):
            self._end_round(quiet)

    def _end_round(self, quiet: bool) -> None:
        errors = []
        ranks = self._ranks()
        try:
            for rank in (rank for rank in ranks if rank._pending):
                try:
                    rank.run(c.comm_wait)
                    rank._pending[0].finish()
                except Error as error:
                    errors.append(error)
        finally:
            for rank in ranks:
                rank._started = False
                rank._pending.clear()
        if errors and not quiet:
            raise errors[0]


class Step:
    def __init__(self, rank: Rank, operation: str) -> None:
        self._rank, self._function = rank, getattr(c, operation)
        self.started = False

    def start(self, call: Call, structs: Mapping[str, Mapping[str, Any]]) -> None:
        # A refusal reaches every rank, so this one cannot try again with other layouts.
        call.dense = True
        arguments = [call.fill(name, values) for name, values in structs.items()]
        self.call, self.started = call, True
        call.keep(arguments)
        self._rank.run(self._function, *arguments)

    def refuse(self) -> None:
        """The library refuses NULL arguments on every rank."""
        self._rank.run(self._function, *[None] * (len(self._function.argtypes) - 1))
