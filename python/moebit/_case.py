"""Case files: an operation's inputs, its parameters and, optionally, its results."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from moebit import _file
from moebit._arrays import Array, c_type_of, is_array, numpy_type, scalar, to_torch
from moebit._context import Context, context_for, held
from moebit._errors import InvalidError
from moebit._fields import fields_of, fill
from moebit._judgement import Judgement
from moebit._library import c, checked, encoded, encoded_path, printable
from moebit._numerics import Numerics

RESULT = "out."


def key_text(key: str, value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if not key.endswith("_dtype") or (isinstance(value, str) and key == "combine_dtype"):
        return str(value)
    return c_type_of(value).lower()


def _is_tensor(name: str) -> bool:
    fields = (fields_of(struct).get(name) for struct in ("weights_args", "quantize_args"))
    return any(field and field.base == "moebit_tensor" for field in fields)


class Case:
    """A case in memory, as in `Case("quantize", x=x, format="mxfp4")`.

    Arrays become `tensors` and other values `metadata`; None leaves either out. The names are
    those of case files. Arrays are held as they are, on any device, and are not copied.
    """

    metadata: dict[str, str]
    tensors: dict[str, Array]

    def __init__(
        self, op: str, tensors: Mapping[str, Array] | None = None, /, **items: Any
    ) -> None:
        kind = items.pop("kind", None)
        with _file.new_file() as handle:
            checked(c.case_create, encoded(op), kind and encoded(kind), handle)
            self.metadata, self.tensors = _file.metadata_of(handle), {}
        self._update({**(tensors or {}), **items})

    @classmethod
    def _of(cls, metadata: dict[str, str], tensors: dict[str, Array]) -> Case:
        case = cls.__new__(cls)
        case.metadata, case.tensors = metadata, tensors
        return case

    def _update(self, items: dict[str, Any]) -> None:
        if items.get("numerics") is not None:
            numerics = Numerics(items["numerics"])
            if numerics.preset == "native":
                raise InvalidError("a case names its preset; use the context's native_preset")
            items = {**numerics.overrides, **items, "numerics": numerics.preset}
        with _file.as_file(self.metadata, {}) as handle:
            for name, value in items.items():
                if isinstance(value, numbers.Real) and _is_tensor(name):
                    self.tensors[name] = scalar(None, float(value))
                elif is_array(value):
                    self.tensors[name] = value
                elif value is not None:
                    checked(c.case_set, handle, encoded(name), encoded(key_text(name, value)))
                elif self.tensors.pop(name, None) is None:
                    checked(c.file_set, handle, encoded(name), None)
            self.metadata = _file.metadata_of(handle)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Case:
        """Reads the file. Its tensors are read-only NumPy arrays."""
        # Copies, since a mapping would change with a file that is overwritten in place.
        with _file.new_file() as handle:
            checked(c.file_open, encoded_path(path), handle, about=path)
            case = cls._of(_file.metadata_of(handle), _file.copy_tensors(handle))
        for array in case.tensors.values():
            array.flags.writeable = False
        if "op" not in case.metadata:
            raise InvalidError(f"{path}: this is not a case, since it lacks the key op")
        return case

    @classmethod
    def generate(
        cls,
        op: str,
        *,
        shape: str | None = None,
        tokens: int | None = None,
        seed: int = 0,
        data: str | None = None,
        poisoned: bool = False,
        one_scale: bool = False,
        **keys: Any,
    ) -> Case:
        """Inputs that suit the keys. Equal arguments give equal bytes on every machine."""
        options = fill(
            "generate_options",
            shape=shape,
            tokens=tokens,
            seed=seed,
            data=data,
            poisoned=poisoned,
            one_scale=one_scale,
        )
        model = cls(op, **keys)
        if model.tensors:
            raise TypeError(f"generate takes keys, and makes {', '.join(model.tensors)} itself")
        with _file.as_file(model.metadata, {}) as handle:
            checked(c.case_generate, handle, options)
            return cls._of(_file.metadata_of(handle), _file.copy_tensors(handle))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces `path` as a whole, or leaves it as it was."""
        with _file.as_file(self.metadata, self.tensors) as handle:
            checked(c.file_save, handle, encoded_path(path), about=path)

    @property
    def op(self) -> str:
        return self.metadata["op"]

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: array for name, array in self.tensors.items() if not name.startswith(RESULT)}

    @property
    def results(self) -> dict[str, Array]:
        """The tensors `out.<name>`, by name."""
        named = ((name.removeprefix(RESULT), name) for name in self.tensors)
        return {short: self.tensors[name] for short, name in named if short != name}

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __repr__(self) -> str:
        keys = [
            f"{printable(k)}={v!r}" for k, v in self.metadata.items() if k not in ("moebit", "op")
        ]
        shapes = [f"{name!r} {list(array.shape)}" for name, array in self.tensors.items()]
        return f"<moebit.Case {self.op!r}: {', '.join(keys + shapes)}>"

    def replace(self, **items: Any) -> Case:
        """A case with these tensors and keys changed, and the rest shared."""
        case = self._of(dict(self.metadata), dict(self.tensors))
        case._update(items)
        return case

    def with_results(self, results: Mapping[str, Array | None]) -> Case:
        """A case with these results in place of its own. Names may leave out "out."."""
        named = {RESULT + k.removeprefix(RESULT): v for k, v in results.items() if v is not None}
        return self._of(dict(self.metadata), self.inputs | named)

    def to_torch(self, device: Any = None) -> Case:
        tensors = {name: to_torch(array, device) for name, array in self.tensors.items()}
        return self._of(dict(self.metadata), tensors)

    def _check_inputs(self) -> None:
        """Raises for a key or tensor that has no effect. Only the tensors' types are needed."""
        types = {k: np.empty(0, numpy_type(t.dtype)) for k, t in self.inputs.items()}
        with _file.as_file(self.metadata, types) as handle:
            checked(c.case_check_inputs, handle)

    def upgrade(self) -> Case:
        """The case with "user." before each name that has no effect, as `moebit upgrade` does."""
        with _file.as_file(self.metadata, self.tensors) as handle:
            checked(c.case_upgrade, handle)
            names = {k: k if c.file_find(handle, encoded(k)) else f"user.{k}" for k in self.tensors}
            tensors = {names[name]: array for name, array in self.tensors.items()}
            for name in {"global_scale", "w2_input_scale"} - tensors.keys():
                if c.file_find(handle, encoded(name)):
                    tensors[name] = scalar(None, 1.0)
            return self._of(_file.metadata_of(handle), tensors)

    def run(self, *, stages: bool = False, context: Context | None = None) -> Case:
        """The case with its results made anew, as NumPy arrays; `stages` adds the intermediates."""
        options = fill("run_options", stages=stages, results_only=True)
        with _file.as_file(self.metadata, self.tensors) as handle, _file.new_file() as result:
            with held(context_for(context, None)) as owner:
                checked(c.case_run, owner, handle, options, result)
            return self._of(_file.metadata_of(result), self.inputs | _file.copy_tensors(result))

    def judge(
        self, *, exact: bool = False, causes: bool = True, context: Context | None = None
    ) -> Judgement:
        """Judges the results as `moebit check` does. `exact` demands the bits of the numerics."""
        options = fill("judge_options", exact=exact, no_causes=not causes)
        judgement = c.judgement_destroy.argtypes[0]()
        with (
            _file.as_file(self.metadata, self.tensors) as handle,
            held(context_for(context, None)) as owner,
        ):
            checked(c.judge, owner, handle, options, judgement)
        return Judgement(judgement)
