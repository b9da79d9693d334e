"""Python functions that the library calls."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from moebit._library import interrupts


class Callback:
    """Carries exceptions across C, where ctypes would print them and return an arbitrary status.

    Pass `self` to ctypes, and make the C call inside `with self.raising()`.
    """

    def __init__(self, function: Callable[..., int], failure: int) -> None:
        self._function, self._failure = function, failure
        self._raised: BaseException | None = None
        self._running = False

    def __call__(self, *arguments: Any) -> int:
        try:
            self._running = True
            status = self._failure if self._raised else self._function(*arguments)
            self._running = False
            return status
        except BaseException as raised:
            self._running, self._raised = False, raised
            return self._failure

    def _interrupt(self, *_: object) -> None:
        # Ctrl-C during the C code strikes on entry to __call__, ahead of its try.
        self._raised = KeyboardInterrupt()
        if self._running:
            raise self._raised
        interrupts.append(self._raised)  # ends the library's own computing

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        handles = on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if handles:
            signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield
        finally:
            if handles:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            raised, self._raised = self._raised, None
            if raised:
                if raised in interrupts:
                    interrupts.clear()
                raise raised
