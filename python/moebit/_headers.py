"""ctypes declarations, read from the public headers that the library was built from.

No layout or signature is written twice, so none can fall behind. This reads the plain style of
those headers and not C at large; the tests compare every offset with the compiler's.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SCALARS: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{
        f"{name}{bits}_t": getattr(ctypes, f"c_{name}{bits}")
        for name in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_FUNCTION_POINTER = re.compile(r"(.*?)\(\s*\*\s*(\w+)\s*\)\s*\((.*)\)", re.S)
_DECLARATOR = re.compile(r"([\s*]*)(\w*)\s*(?:\[(\w+)\])?\s*")


class Declaration(NamedTuple):
    """A field, a parameter or a result."""

    name: str
    base: str
    pointers: int = 0
    length: str | None = None
    signature: Signature | None = None  # of a pointer to a function


class Signature(NamedTuple):
    result: Declaration
    parameters: tuple[Declaration, ...]


def _declarations(text: str) -> Iterator[Declaration]:
    if function := _FUNCTION_POINTER.fullmatch(text.strip()):
        yield Declaration(function[2], "void", 1, None, _signature(function[1], function[3]))
        return
    base, rest = re.split(r"\b(?<=\w)", text.strip().removeprefix("struct "), maxsplit=1)
    for declarator in rest.split(","):
        parts = _DECLARATOR.fullmatch(declarator)
        if not parts:
            raise ImportError(f"moebit cannot read the declaration {text.strip()!r}")
        yield Declaration(parts[2], base, parts[1].count("*"), parts[3])


def _signature(result: str, parameters: str) -> Signature:
    texts = [] if parameters.strip() == "void" else parameters.split(",")
    declared = (next(_declarations(text)) for text in texts)
    # An array parameter is a pointer.
    decayed = (Declaration(d.name, d.base, d.pointers + 1) if d.length else d for d in declared)
    return Signature(next(_declarations(result)), tuple(decayed))


class Headers:
    """What a folder of headers declares. Each type is made when it is first asked for."""

    def __init__(self, folder: Path) -> None:
        text = "\n".join(path.read_text("utf-8") for path in sorted(folder.glob("*.h")))
        text = re.sub(r"/\*.*?\*/|\bconst\b", " ", text, flags=re.S)
        self.constants = dict(re.findall(r"^#define (\w+) +(\S.*?) *$", text, re.M))
        text = re.sub(r"^#.*", "", text, flags=re.M)
        self.enums = {
            name: re.findall(r"MOEBIT_\w+", body)
            for name, body in re.findall(r"typedef enum (\w+) \{(.*?)\}", text, re.S)
        }
        self.structs = dict(re.findall(r"struct (\w+) \{(.*?)\}", text, re.S))
        self.functions = {
            name: (result, parameters)
            for result, name, parameters in re.findall(r"MOEBIT_API([^(]*?)(\w+)\(([^;]*)\);", text)
        }
        self._callbacks = {
            name: (result, parameters)
            for result, name, parameters in re.findall(
                r"typedef([\w\s*]*)\(\*(\w+)\)\(([^;]*)\);", text
            )
        }
        self._types = dict(_SCALARS)

    def fields(self, struct: str) -> list[Declaration]:
        lines = self.structs[struct].split(";")[:-1]
        return [field for line in lines for field in _declarations(line)]

    def signature(self, function: str) -> Signature:
        return _signature(*self.functions[function])

    def named(self, name: str) -> Any:
        """The ctypes type of a C type's name; None for void and for opaque structs."""
        if name not in self._types:
            self._types.setdefault(name, self._make(name))
        return self._types[name]

    def ctype(self, declared: Declaration) -> Any:
        if declared.signature:
            return self._prototype(declared.signature)
        ctype = self.named(declared.base)
        for _ in range(declared.pointers):
            ctype = ctypes.POINTER(ctype) if ctype else ctypes.c_void_p
            ctype = ctypes.c_char_p if ctype is ctypes.POINTER(ctypes.c_char) else ctype
        if declared.length:
            return ctype * int(self.constants.get(declared.length, declared.length))
        return ctype

    def _prototype(self, signature: Signature) -> Any:
        return ctypes.CFUNCTYPE(*map(self.ctype, (signature.result, *signature.parameters)))

    def _make(self, name: str) -> Any:
        if name in self.enums:
            return ctypes.c_int
        if name in self._callbacks:
            return self._prototype(_signature(*self._callbacks[name]))
        if name in self.structs:
            fields = [(field.name, self.ctype(field)) for field in self.fields(name)]
            # Without slots, assigning to a misspelt field would pass in silence.
            return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        return None
