"""The C library: its functions, its structs and the names of its enumerated values."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

from moebit._errors import InvalidError, error_for
from moebit._headers import Headers
from moebit._paths import locate

paths = locate()
headers = Headers(paths.include / "moebit")


def _load() -> ctypes.CDLL:
    # The tools link the core, so one handle finds the functions of both.
    path = paths.libraries / f"libmoebit_tools.so.{headers.constants['MOEBIT_VERSION_MAJOR']}"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        advice = "" if path.exists() else f"; build it with `make` or `cmake --build {path.parent}`"
        raise ImportError(f"moebit cannot load its C library: {error}{advice}") from None


class _Functions:
    """`c.route` is moebit_route, with its types. ctypes releases the GIL around each call."""

    def __init__(self) -> None:
        self._library = _load()

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"moebit_{name}")
        result, parameters = headers.signature(f"moebit_{name}")
        function.restype = headers.ctype(result)
        function.argtypes = [headers.ctype(parameter) for parameter in parameters]
        setattr(self, name, function)
        return function


c = _Functions()


def struct(name: str) -> Any:
    """The ctypes class of a struct, named without its prefix."""
    return headers.named(f"moebit_{name}")


def text(string: bytes) -> str:
    """A message may be cut in the middle of a character."""
    return string.decode("utf-8", "replace")


def encoded(string: str) -> bytes:
    if not isinstance(string, str):
        raise TypeError(f"expected a string, not {type(string).__name__}")
    if "\0" in string:
        raise InvalidError(f"{string!r} holds a NUL character")
    return string.encode()


def encoded_path(path: str | os.PathLike[str]) -> bytes:
    if b"\0" in (name := os.fsencode(path)):
        raise InvalidError(f"the path {path!r} holds a NUL character")
    return name


@functools.cache
def choices(key: str) -> tuple[str, ...]:
    """The names of an enumeration ("format", "routing_method") or of a field of the numerics."""
    if not (names := c.choices(encoded(key))):
        raise InvalidError(f"there is no enumeration {key!r}")
    return tuple(map(text, itertools.takewhile(bool, (names[i] for i in itertools.count()))))


@functools.lru_cache(maxsize=1024)
def _find_choice(key: str, name: str) -> int:
    value: int = c.choice_value(encoded(key), encoded(name))
    return value


def choice_value(key: str, name: object, argument: str | None = None) -> int:
    if (value := _find_choice(key, str(name))) < 0:
        raise InvalidError(
            f"{argument or key} is {name!r}; it must be one of {', '.join(choices(key))}"
        )
    return value


_INTERRUPT_SECONDS = 0.1
interrupts: list[BaseException] = []  # raised by a signal handler while the library was computing


def _interrupt_checks() -> Iterator[bool]:
    """Python runs signal handlers whenever this is resumed. A function would not do, since they
    would strike on its entry, ahead of any `try`."""
    while True:
        try:
            while True:
                yield bool(interrupts)
        except GeneratorExit:
            return
        except BaseException as raised:
            interrupts.append(raised)


@functools.cache
def _interrupt_check() -> Any:
    checks = _interrupt_checks()
    next(checks)
    # ctypes passes `user`, which `next` takes as a default that is never needed.
    return headers.named("moebit_interrupt_check")(functools.partial(next, checks))


def allow_interrupts() -> None:
    """Lets Ctrl-C end this thread's calls, if it is the one that handles signals."""
    if threading.current_thread() is threading.main_thread():
        c.set_interrupt_check(_interrupt_check(), None, _INTERRUPT_SECONDS)


allow_interrupts()


def printable(message: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)


def raise_for(status: int, message: str) -> None:
    if interrupts and threading.current_thread() is threading.main_thread():
        raised = interrupts[0]
        interrupts.clear()
        raise raised
    if status:
        raise error_for(choices("status")[status], printable(message))


def checked(function: Any, *arguments: Any, about: object = None) -> None:
    """Calls a function whose last parameter is a moebit_error, and raises that."""
    error = struct("error")()
    status = function(*arguments, error)
    raise_for(status, f"{about}: {text(error.message)}" if about else text(error.message))
