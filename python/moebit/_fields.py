"""Filling the library's structs from keyword arguments. Defaults are the library's own."""

from __future__ import annotations

import ctypes
import difflib
import functools
import numbers
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from moebit._errors import InvalidError
from moebit._headers import Declaration
from moebit._library import c, choice_value, choices, encoded, headers, struct, text

_Record = TypeVar("_Record")


@functools.cache
def fields_of(name: str) -> dict[str, Declaration]:
    return {f.name: f for f in headers.fields(f"moebit_{name}") if f.name != "size"}


@functools.cache
def _defaults(name: str) -> bytes:
    made = struct(name)()
    stem = re.sub("_(args|options|config)$", "", name)
    if f"moebit_{stem}_defaults" in headers.functions:
        getattr(c, f"{stem}_defaults")(made, ctypes.sizeof(made))
    elif hasattr(made, "size"):
        made.size = ctypes.sizeof(made)
    return bytes(made)


def unknown_argument(name: str, known: Collection[str]) -> TypeError:
    near = difflib.get_close_matches(name, known, n=1)
    return TypeError(f"there is no argument {name!r}" + (f"; try {near[0]!r}" if near else ""))


def integer(name: str, value: Any, ctype: Any = ctypes.c_int32) -> int:
    """ctypes would cut a value to fit."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if ctype(number).value != number:
        raise InvalidError(f"{name} ({number}) is out of range")
    return number


def _real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def _boolean(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


class Filler:
    """Converts plain values. A subclass says what becomes of arrays."""

    def fill(self, name: str, values: Mapping[str, Any]) -> Any:
        """The struct moebit_<name>, with each value that is not None in place of the default."""
        made, fields = struct(name).from_buffer_copy(_defaults(name)), fields_of(name)
        for key, value in values.items():
            if key not in fields:
                raise unknown_argument(key, fields)
            if value is not None:
                setattr(made, key, self.convert(fields[key], value))
        return made

    def convert(self, field: Declaration, value: Any) -> Any:
        name, kind = field.name, field.base.removeprefix("moebit_")
        if field.pointers:
            return self._pointer(name, kind, value)
        if field.length:
            array = headers.ctype(field)
            if len(value) > array._length_:
                raise InvalidError(f"there are {len(value)} {name}; the limit is {array._length_}")
            return array(*(self.fill(kind, item) for item in value))
        if kind == "parameter":
            return self.fill(
                kind, {"value" if isinstance(value, numbers.Real) else "per_expert": value}
            )
        if field.base in headers.enums:
            return choice_value(kind, value, name)
        if kind in ("float", "double"):
            return _real(name, value)
        if kind == "bool":
            return _boolean(name, value)
        if kind == "int" or kind.endswith("_t"):
            return integer(name, value, headers.named(kind))
        return value

    def _pointer(self, name: str, kind: str, value: Any) -> Any:
        if kind == "char":
            return encoded(value)
        if kind == "int32_t":
            return (ctypes.c_int32 * len(value))(*(integer(name, item) for item in value))
        if isinstance(value, Mapping):
            value = self.fill(kind, value)
        return ctypes.pointer(value) if isinstance(value, ctypes.Structure) else value


def fill(struct_name: str, /, **values: Any) -> Any:
    return Filler().fill(struct_name, values)


def read(made: Any, name: str) -> Any:
    """A field of a struct, with strings decoded and enumerations named."""
    value = getattr(made, name)
    base = fields_of(type(made).__name__.removeprefix("moebit_"))[name].base
    if base in headers.enums:
        return choices(base.removeprefix("moebit_"))[value]
    return text(value) if isinstance(value, bytes) else value


def read_into(record: type[_Record], made: Any) -> _Record:
    """A dataclass whose fields are named as those of the struct."""
    return record(**{name: read(made, name) for name in record.__annotations__})
