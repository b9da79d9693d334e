"""The choices on which correct kernels differ."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

from moebit._errors import InvalidError
from moebit._fields import fields_of, fill
from moebit._library import c, choice_value, choices, encoded, text


def preset_title(preset: str) -> str:
    """What a preset models, for people: "DeepGEMM on Hopper"."""
    return text(c.preset_title(choice_value("preset", preset)))


class Numerics:
    """A preset and its overrides, as in `Numerics("hopper", gemm1_out="bf16")`.

    The preset "native" stands for the one that the context of a call runs fastest. The text form,
    "hopper gemm1_out=bf16", is accepted wherever numerics are.
    """

    __slots__ = ("_overrides", "_preset", "_text")

    def __init__(self, preset: str | Numerics = "exact", **overrides: str | int | None) -> None:
        name, *settings = str(preset).replace(",", " ").split() or [""]
        if "=" in name:
            name, settings = "exact", [name, *settings]
        if any("=" not in setting for setting in settings):
            raise InvalidError(f"numerics {preset!r} must be a preset, then any key=value")
        merged: dict[str, Any] = dict(setting.split("=", 1) for setting in settings)
        merged = {k: int(v) if v.isdecimal() else v for k, v in merged.items()} | overrides
        given = fill("numerics", **merged)
        self._preset = name if name == "native" else choices("preset")[choice_value("preset", name)]
        self._overrides = {
            key: value if field.base == "int32_t" else choices(key)[value]
            for key, field in fields_of("numerics").items()
            if key != "preset" and (value := getattr(given, key))
        }
        self._text = " ".join([self._preset, *(f"{k}={v}" for k, v in self._overrides.items())])

    @property
    def preset(self) -> str:
        return self._preset

    @property
    def overrides(self) -> dict[str, str | int]:
        return dict(self._overrides)

    def keeping_format(self, former: Numerics) -> Numerics:
        """These numerics, with the overrides of `former` that say what is computed and not how it
        is rounded, such as scale_type."""
        kept = {
            key: value
            for key, value in former._overrides.items()
            if c.defines_format(encoded(key), encoded(str(value)))
        }
        return Numerics(self._preset, **(kept | self._overrides)) if kept else self

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Numerics({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Numerics) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self._text)


class SharedNumerics(Numerics):
    """Numerics for several calls, each of which may read only some of the overrides."""

    __slots__ = ()


shared = functools.lru_cache(maxsize=256)(SharedNumerics)

NumericsLike: TypeAlias = Numerics | str | None


@functools.lru_cache(maxsize=256, typed=True)
def numerics_struct(numerics: Numerics | str, native_preset: str) -> Any:
    parsed = Numerics(numerics)
    preset = native_preset if parsed.preset == "native" else parsed.preset
    made = fill("numerics", preset=preset, **parsed.overrides)
    if isinstance(numerics, SharedNumerics) and parsed.overrides:
        # The library takes numerics that make every choice as a preset.
        for key in fields_of("numerics").keys() - {"size", "preset"}:
            setattr(made, key, c.numerics_in_force(made, encoded(key)))
    return made
