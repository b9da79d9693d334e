"""A layer with its weights, its router and its options in one object."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from moebit._arrays import Array, is_array, to_torch
from moebit._case import Case
from moebit._context import Context
from moebit._errors import InvalidError, UnsupportedError
from moebit._fields import fields_of, unknown_argument
from moebit._library import choice_value
from moebit._moe import ROUTE_KEYS, LayerOptions, layer_output, moe_outputs
from moebit._numerics import Numerics, NumericsLike, shared
from moebit._parts import PART_KEYS, PARTS, part_arguments
from moebit._weights import Weights, WeightsOptions

WEIGHTS_KEYS = {"w13", "w2", "format", "act_format", "weight_layout", "keep"}
WEIGHTS_KEYS |= WeightsOptions.__annotations__.keys()
CALL_KEYS = {"out_dtype", *LayerOptions.__annotations__} - WEIGHTS_KEYS
LAYER_KEYS = WEIGHTS_KEYS | CALL_KEYS | PART_KEYS.keys()

# What a case holds for its own tokens, and so is no part of the layer.
_OF_BATCH = {"x", "logits", "gate_input", "residual", "shared_output", "arrival"}
_OF_BATCH |= {"topk_ids", "topk_weights", "topk_packed", "first_stage", "tile_tokens_dim"}
_OF_BATCH |= {"x_scale", "x_scale_layout", "x_token_scale"}
_OF_BATCH |= {"token_ids", "shared_input", "shared_weights"}
_OF_BATCH |= {"gemm1", "gemm2", "h", "h_scale", "h_token_scale"}
_OF_GATE = {"gate_weight", "gate_bias", "gate_norm_weight", "gate_norm_eps", "logits_dtype"}
_Layer = TypeVar("_Layer", bound="Layer")
_STRUCTS = ("weights_args", "route_args", "moe_args", "finalize_args", "replicas_args", "parallel")
# Keys that are read apart, or that say nothing of the layer.
_ELSEWHERE = {"moebit", "op", "numerics", "scale_layout", "source", "inputs"}
_ELSEWHERE |= {"compare", "compare_matched", "matched_intermediate", "partial", "declined"}


def _kind_of(key: str) -> str:
    key = PART_KEYS.get(key, key)
    return next((fields_of(s)[key].base for s in _STRUCTS if key in fields_of(s)), "")


def _parsed(key: str, value: str) -> Any:
    """The value of a case's key, by the type of the field that it fills."""
    kind = _kind_of(key)
    word = value.strip().lower()
    try:
        if kind == "bool":
            return {"0": False, "false": False, "1": True, "true": True}[word]
        if kind in ("int32_t", "float", "moebit_parameter"):
            return None if word == "none" else (int if kind == "int32_t" else float)(word)
    except (KeyError, ValueError):
        raise InvalidError(f"the key {key} cannot be {value!r}") from None
    return word


def takes_real(key: str) -> bool:
    """Whether a number given for this argument is a scale or another real number."""
    return _kind_of(key) in ("float", "moebit_parameter", "moebit_tensor")


def _is_key(key: str, value: str) -> bool:
    try:
        return key in Case("moe", **{key: value}).metadata
    except InvalidError:
        return False


def layer_arguments(
    case: Case, changes: Mapping[str, Any], further: Collection[str] = ()
) -> dict[str, Any]:
    """The arguments of `Layer` that a moe case holds, any of its `further` keys, and `changes`."""
    if case.op != "moe":
        raise InvalidError(f"the case's op is {case.op!r}, not moe")
    case._check_inputs()
    keys = {"weight_layout" if k == "w13_layout" else k: v for k, v in case.metadata.items()}
    known = (LAYER_KEYS | set(further)) - _OF_BATCH
    others = keys.keys() - known - _OF_BATCH - _ELSEWHERE - fields_of("numerics").keys()
    unread = [key for key in others if not key.startswith("user.") and _is_key(key, keys[key])]
    for name in (*unread, *{"physical_to_logical"} & case.tensors.keys()):
        raise UnsupportedError(f"a Layer cannot follow the case's {name}; Case.run does")
    arguments = {key: _parsed(key, value) for key, value in keys.items() if key in known}
    tensors = {name: array for name, array in case.inputs.items() if name != "activation"}
    arguments |= {name: array for name, array in tensors.items() if name in known}
    layout = choice_value("weight_layout", arguments.get("weight_layout", "gate_up"))
    swizzled = choice_value("scale_layout", keys.get("scale_layout", "linear").strip()) != 0
    if swizzled and layout < choice_value("weight_layout", "trtllm"):
        raise UnsupportedError("a Layer needs linear scales in this weight layout; unswizzle them")
    for name in ("w13", "w2") if arguments.get("block_bytes") else ():
        if name in arguments and arguments[name].ndim == 4:
            experts, _, rows, _ = arguments[name].shape
            arguments[name] = arguments[name].reshape(experts, rows, -1)
    overrides = [f"{key}={keys[key].strip()}" for key in fields_of("numerics") if key in keys]
    numerics = Numerics(" ".join([keys.get("numerics", "exact"), *overrides]))
    if changes.get("numerics") is not None:
        numerics = Numerics(changes["numerics"]).keeping_format(numerics)
    return {**arguments, **changes, "numerics": numerics}


def refuse_assignment(owner: object, name: str, further: Collection[str], other: str = "") -> None:
    """An attribute with an argument's name would be stored, and never read."""
    if name in LAYER_KEYS or name in further:
        kind = type(owner).__name__
        raise AttributeError(f"{name} cannot be set on this {kind}; make a new one with it{other}")


class Layer:
    """Takes the arguments of `Weights`, and those of `moe` that stay the same between calls.

    Those of `Weights` with the prefix `shared_` or `latent_` make that argument of `moe`.
    With a context on CUDA, arrays in host memory are moved there, which needs PyTorch.
    """

    def __init__(
        self,
        w13: Array,
        w2: Array,
        *,
        numerics: NumericsLike = None,
        context: Context | None = None,
        **options: Any,
    ) -> None:
        for key in options.keys() - LAYER_KEYS:
            raise unknown_argument(key, LAYER_KEYS)
        of_weights = {key: value for key, value in options.items() if key in WEIGHTS_KEYS}
        self.weights = self._prepare(w13, w2, context=context, **of_weights)
        self.numerics = Numerics(numerics or "exact")
        self.options = {key: value for key, value in options.items() if key in CALL_KEYS}
        for part in PARTS:
            if arguments := part_arguments(part, options):
                self.options[part] = Weights(**arguments, context=self.weights.context)
        if self.weights.device is not None:
            for key in [key for key, value in self.options.items() if is_array(value)]:
                self.options[key] = to_torch(self.options[key], f"cuda:{self.weights.device}")

    def __setattr__(self, name: str, value: Any) -> None:
        other = f", or set options[{name!r}]" if name in CALL_KEYS else ""
        refuse_assignment(self, name, {"context", *fields_of("parallel")}, other)
        super().__setattr__(name, Numerics(value or "exact") if name == "numerics" else value)

    def _prepare(self, w13: Array, w2: Array, **options: Any) -> Weights:
        return Weights(w13, w2, **options)

    @classmethod
    def from_case(cls: type[_Layer], case: Case, **changes: Any) -> _Layer:
        """The layer of a moe case, without what belongs to its batch, such as tokens and routes."""
        return cls(**layer_arguments(case, changes))

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        numerics = self.numerics
        if given.get("numerics") is not None:
            numerics = Numerics(given["numerics"]).keeping_format(numerics)
        options = options_for_routing(self.options, given)
        # The overrides of a router go with it where the call replaces it.
        if numerics is self.numerics and not self.options.keys() <= options.keys():
            numerics = shared(numerics)
        options["numerics"] = numerics
        return options

    def __call__(self, x: Array | None, **options: Any) -> Array:
        """As `moe`. Logits or routes that are given take the place of the layer's own gate."""
        return layer_output(x, self.weights, self._options(options))

    def outputs(self, x: Array | None, outputs: Any = None, **options: Any) -> dict[str, Array]:
        """As `moe_outputs`."""
        return moe_outputs(x, self.weights, outputs, **self._options(options))

    def __repr__(self) -> str:
        return f"<moebit.{type(self).__name__} of {self.weights!r} under {self.numerics}>"


def options_for_routing(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merges a call's options into a layer's, less those of a router that the call replaces."""
    if given.get("topk_ids") is not None or given.get("topk_packed") is not None:
        scaled = own.get("apply_routed_scale_to_output")
        replaced = ROUTE_KEYS - ({"routed_scaling_factor"} if scaled else set())
    else:
        replaced = _OF_GATE if given.get("logits") is not None else set()
    if not replaced.isdisjoint(own):
        own = {key: value for key, value in own.items() if key not in replaced}
    return own | given
