"""Model folders as transformers and the quantization tools save them."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from moebit import _file
from moebit._arrays import HOST, Array, view
from moebit._case import Case
from moebit._context import context_for, held
from moebit._errors import FileError, InvalidError
from moebit._fields import fill, read_into
from moebit._hub import Repository, is_repository_id
from moebit._library import c, checked, encoded, encoded_path

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SliceOptions(TypedDict, total=False):
    prefix: str | None
    first_channel: int | None
    channel_count: int | None


class CheckpointOptions(SliceOptions, total=False):
    first_expert: int | None
    expert_count: int | None
    routed_only: bool | None
    shared_only: bool | None
    format: str | None
    act_format: str | None
    recipe: str | None
    per_token_scale: bool | None
    widest_input_scales: bool | None
    calibration: Array | None


@dataclass(frozen=True)
class LayerDescription:
    layer: int
    model_type: str
    block: str  # what its tensors' names start with
    hidden_size: int
    intermediate_size: int
    stored_hidden_size: int  # less than `hidden_size` if partial fp8_block blocks are padded
    stored_intermediate_size: int
    num_experts: int
    num_local_experts: int
    num_shared_experts: int
    top_k: int
    stored_format: str
    format: str
    act_format: str
    needs_calibration: bool
    latent_size: int  # the routed experts' hidden size if the tokens are projected, or 0
    shared_intermediate_size: int  # of a shared expert that is kept apart, or 0
    shared_format: str
    hash_table_rows: int  # if not 0, the layer needs `token_ids`


@dataclass(frozen=True)
class Defect:
    id: str
    tensor: str
    expert: int  # or -1
    detail: str


def _options(layer: int | None, options: Mapping[str, Any]) -> Any:
    if (tokens := options.get("calibration")) is None:
        return fill("checkpoint_options", layer=layer, **options)
    tokens = _file.host_array("calibration", tokens)
    tensor = view("calibration", tokens)
    made = fill("checkpoint_options", layer=layer, **{**options, "calibration": tensor})
    return _Holding(ctypes.pointer(made), tokens)


@dataclass
class _Holding:
    """An argument of a C function, and the memory that it points into."""

    _as_parameter_: Any
    memory: object


class Checkpoint:
    """A folder with config.json and safetensors files, or a model's id on the Hugging Face Hub.

    Only what is asked for is read or fetched. A `layer` of None is the first with experts.
    `family` is a JSON file that describes a family, and `revision` one of the Hub's.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        family: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self._name, self._repository = directory, None
        if is_repository_id(directory):
            self._repository = Repository(os.fspath(directory), revision)
        elif revision is not None:
            raise InvalidError(f"{directory} is no id on the Hugging Face Hub, so has no revision")
        self.directory = self._repository.folder if self._repository else directory
        self._handle, self._lock = ctypes.c_void_p(), threading.Lock()
        checked(c.checkpoint_open, encoded_path(self.directory), self._handle, about=directory)
        weakref.finalize(self, c.checkpoint_close, self._handle).atexit = False
        if family is not None:
            checked(c.checkpoint_add_families, self._handle, encoded_path(family), about=family)

    def _call(self, function: Any, *arguments: Any) -> None:
        """The library stops at a shard that it needs and lacks, so only those are fetched."""
        with self._lock:
            while True:
                try:
                    return checked(function, *arguments, about=self._name)
                except FileError:
                    shard = c.checkpoint_missing_shard(self._handle)
                    if not (self._repository and shard):
                        raise
                self._repository.fetch(os.fsdecode(shard))

    def _defects(self, function: Any, *arguments: Any) -> list[Defect]:
        found = c.defects_destroy.argtypes[0]()
        self._call(function, *arguments, found)
        try:
            items = found.contents.items[: found.contents.count]
            return [read_into(Defect, item.contents) for item in items]
        finally:
            c.defects_destroy(found)

    def __repr__(self) -> str:
        return f"moebit.Checkpoint({os.fspath(self._name)!r})"

    def layers(self, prefix: str | None = None) -> list[int]:
        """The indices of the layers that have experts."""
        found, layer, name = [], -1, None if prefix is None else encoded(prefix)
        with self._lock:
            while (layer := c.checkpoint_next_layer(self._handle, name, layer)) >= 0:
                found.append(layer)
        return found

    def describe(
        self, layer: int | None = None, **options: Unpack[CheckpointOptions]
    ) -> LayerDescription:
        """What `read` would give, from the headers alone."""
        described = fill("checkpoint_layer")
        self._call(c.checkpoint_describe, self._handle, _options(layer, options), described)
        return read_into(LayerDescription, described)

    def read(self, layer: int | None = None, **options: Unpack[CheckpointOptions]) -> Case:
        """A moe case that lacks only `x`; `Layer.from_case` and `nn.MoE.from_case` take it."""
        handle, wanted = ctypes.c_void_p(), _options(layer, options)
        with held(context_for(None, HOST)) as context:
            self._call(c.checkpoint_import, context, self._handle, wanted, handle)
        return Case._of(*_file.adopt(handle))

    def lint(self, layer: int | None = None, *, prefix: str | None = None) -> list[Defect]:
        """NaN, zero, missing and unequal scales, by default in every layer."""
        if self._repository and layer is None and prefix is None:
            self._repository.fetch_all()
        return self._defects(c.checkpoint_lint, self._handle, _options(layer, {"prefix": prefix}))

    def compare(
        self, prepared: Case, layer: int | None = None, **options: Unpack[SliceOptions]
    ) -> list[Defect]:
        """How a kernel's prepared weights and scales differ from the layer that they came from."""
        wanted = _options(layer, options)
        with (
            _file.as_file(prepared.metadata, prepared.tensors) as file,
            held(context_for(None, HOST)) as context,
        ):
            return self._defects(c.checkpoint_compare, context, self._handle, file, wanted)
