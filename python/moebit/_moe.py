"""The layer: route, quantize, GEMM1, activation, requantize, GEMM2, finalize."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moebit._arrays import Array, DType, is_array, shape_of
from moebit._call import Call, Output, output_type
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._fields import fields_of, fill, unknown_argument
from moebit._finalize import Finalized, FinalizeOptions, finalize_fields, finalize_results
from moebit._formats import data_shape, describe_format, scale_shape
from moebit._layout import permuted_rows
from moebit._library import c, choice_value, choices
from moebit._numerics import NumericsLike, numerics_struct
from moebit._parts import PARTS
from moebit._repeat import remember, signature
from moebit._route import RouteOptions, route_fields, slot_count
from moebit._weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LayerOptions(RouteOptions, FinalizeOptions, total=False):
    logits: Array | None
    top_k: int | None
    topk_ids: Array | None
    topk_weights: Array | None
    topk_packed: Array | None
    num_experts: int | None
    local_expert_offset: int | None
    expert_map: Array | None
    router_weight_on_input: str | None
    apply_routed_scale_to_output: bool | None
    finalize_variant: str | None
    chunk_tokens: int | None
    tile_tokens_dim: int | None
    shard_streams: Sequence[Any] | None  # a torch.cuda.Stream for each of the weights' shards
    # A shared expert of its own kind, and what weights the shared experts.
    shared: Weights | None
    shared_gate_weight: Array | None
    shared_weights: Array | None
    shared_input: Array | None
    # The projections to the experts' space and back.
    latent: Weights | None
    latent_in_norm_weight: Array | None
    latent_out_norm_weight: Array | None
    latent_norm_eps: float | None
    # With redundant experts.
    logical_to_physical: Array | None
    replica_count: Array | None
    real_tokens: int | None
    expert_load: Array | None
    # What a stage after the first reads in place of x.
    first_stage: str | None
    x_data: Array | None
    x_scale: Array | None
    x_scale_layout: str | None
    x_token_scale: Array | None
    gemm1: Array | None
    activation: Array | None
    h: Array | None
    h_scale: Array | None
    h_token_scale: Array | None
    gemm2: Array | None
    row_map: Array | None


ROUTE_KEYS = {"logits", "top_k", *RouteOptions.__annotations__}
_FINALIZE_KEYS = set(FinalizeOptions.__annotations__)
_REPLICA_KEYS = {"logical_to_physical", "replica_count", "real_tokens", "expert_load"}
_ROUTING_SOURCES = ("logits", "topk_ids", "topk_packed", "gate_input")
_STAGE_OF_OUTPUT = {
    **dict.fromkeys(("topk_ids_out", "topk_weights_out"), "quantize"),
    **dict.fromkeys(("x_data", "x_scale", "x_token_scale"), "quantize"),
    "gemm1": "gemm1",
    "activation": "activation",
    **dict.fromkeys(("h", "h_scale", "h_token_scale"), "requantize"),
    **dict.fromkeys(("gemm2", "row_map"), "gemm2"),
    **dict.fromkeys(("y", "residual_out", "norm_out"), "finalize"),
}


def _streams(streams: Sequence[Any], shards: int) -> Any:
    if len(streams) != shards:
        raise InvalidError(f"moe: there are {len(streams)} shard_streams for {shards} shards")
    return (ctypes.c_void_p * shards)(*(stream.cuda_stream for stream in streams))


class LayerCall:
    """A call of the layer, with its options sorted into the structs that take them."""

    def __init__(
        self,
        x: Array | None,
        weights: Weights,
        options: Mapping[str, Any],
        out_dtype: DType,
        context: Context | None,
    ) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        self._prepared = {"weights": weights} | {key: given[key] for key in PARTS if key in given}
        for name, value in self._prepared.items():
            if not isinstance(value, Weights):
                raise TypeError(f"{name} must be a moebit.Weights, not {type(value).__name__}")
        for key in options.keys() - LayerOptions.__annotations__.keys():
            raise unknown_argument(key, LayerOptions.__annotations__)
        self._weights = weights
        self._sort(x, given)

        # The leading axes of the tokens are those of the results.
        arrays = {"x": x} | {key: given.get(key) for key in _ROUTING_SOURCES}
        name = next((key for key, array in arrays.items() if array is not None), "x")
        self._tokens = shape_of(name, arrays[name])[:-1]
        self._asked_dtype, self._out_dtype = out_dtype, "BF16" if x is None else x.dtype
        self.call = Call(name, arrays[name], context or weights.context)

    def _sort(self, x: Array | None, given: Mapping[str, Any]) -> None:
        fields = {key: value for key, value in given.items() if key in fields_of("moe_args")}
        route = {key: value for key, value in given.items() if key in ROUTE_KEYS}
        finalize = {key: value for key, value in given.items() if key in _FINALIZE_KEYS}
        self._finalize = finalize_fields(given.get("finalize_variant"), finalize)
        if replicas := {key: value for key, value in given.items() if key in _REPLICA_KEYS}:
            written = (
                {"expert_load": Output(given["expert_load"])} if "expert_load" in given else {}
            )
            fields["replicas"] = replicas | written
        if "shard_streams" in given:
            fields["shard_streams"] = _streams(given["shard_streams"], self._weights.shards)
        if "x_data" in given:
            fields.setdefault("first_stage", "gemm1")
        if "logits" in route or "gate_weight" in route:
            fields["route"], self._top_k = route_fields(route), route.get("top_k", 0)
        else:
            ids = next((key for key in ("topk_ids", "topk_packed") if key in given), None)
            if ids is None:
                raise InvalidError("moe: give logits, gate_weight, topk_ids or topk_packed")
            self._top_k = shape_of(ids, given[ids])[-1]
            if route.pop("top_k", self._top_k) != self._top_k:
                raise InvalidError(f"moe: top_k is {given['top_k']}, but {ids} has {self._top_k}")
            if fields.pop("apply_routed_scale_to_output", False):
                # There is no router to hand its factor to the sum.
                if "routed_scale" in finalize and "routed_scaling_factor" in route:
                    raise InvalidError("moe: give routed_scale or routed_scaling_factor, not both")
                self._finalize.setdefault("routed_scale", route.pop("routed_scaling_factor", None))
            if route:
                raise InvalidError(f"moe: {', '.join(route)} cannot apply to routes that are given")
        handles = {name: weights._handle for name, weights in self._prepared.items()}
        self.fields: dict[str, Any] = fields | {"x": x} | handles

    def results(self) -> list[str]:
        return finalize_results(self._finalize)

    def _shapes(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        weights, format = self._weights, describe_format(self._weights.act_format)
        slots = (*self._tokens, slot_count(self._top_k, weights.num_shared_experts))
        routes = rows = math.prod(slots)
        on_input = self.fields.get("router_weight_on_input", "none")
        on_x = choices("router_weight_on_input")[choice_value("router_weight_on_input", on_input)]
        if tile := self.fields.get("tile_tokens_dim"):
            rows = permuted_rows(routes, weights.num_local_experts, tile)
        shapes: dict[str, tuple[tuple[int, ...], DType]] = {
            "topk_ids_out": (slots, "I32"),
            "topk_weights_out": (slots, "F32"),
            "row_map": (slots, "I32"),
            "gemm1": ((routes, weights.gemm1_size), "F32"),
            "activation": ((routes, weights.intermediate_size), "F32"),
            "gemm2": ((rows, weights.hidden_size), "BF16"),
        }
        x_rows = (routes,) if on_x == "x" else self._tokens
        for data, stem, shape in (
            ("x_data", "x", (*x_rows, weights.hidden_size)),
            ("h", "h", (routes, weights.intermediate_size)),
        ):
            shapes[data] = (data_shape(format, shape), format.dtype)
            if format.block:
                shapes[f"{stem}_scale"] = (scale_shape(format, shape), format.scale_dtype)
            if weights.per_token_scale or format.name == "fp8_token":
                shapes[f"{stem}_token_scale"] = (shape[:-1], "F32")
        return shapes

    def everything(self) -> list[str]:
        """The outputs of every stage that runs."""
        first = choice_value("stage", self.fields.get("first_stage", "quantize"))
        return [
            name
            for name in (*self._shapes(), *self.results())
            if name.startswith("topk_") or choice_value("stage", _STAGE_OF_OUTPUT[name]) >= first
        ]

    def add_output(self, name: str, given: Array | None) -> Array:
        if name not in _STAGE_OF_OUTPUT:
            raise InvalidError(f"moe: the outputs are {', '.join(_STAGE_OF_OUTPUT)}, not {name!r}")
        if _STAGE_OF_OUTPUT[name] == "finalize":
            shape = (*self._tokens, self._prepared.get("latent", self._weights).hidden_size)
            dtype = output_type(given, self._asked_dtype, self._out_dtype)
            output = self.call.output(given, shape, dtype)
        elif name not in self.everything():
            raise InvalidError(f"moe: {name} is not made by these stages with these weights")
        elif given is not None:
            output = Output(given)
        else:
            # The library leaves the padding of permuted rows unwritten.
            output = self.call.output(None, *self._shapes()[name], zeroed=name == "gemm2")
        (self._finalize if name in ("residual_out", "norm_out") else self.fields)[name] = output
        return output.array

    def add_y(self, given: Array | None) -> Array:
        if further := " and ".join(self.results()[1:]):
            raise InvalidError(f"moe returns only y; moe_outputs returns {further} too")
        return self.add_output("y", given)

    def add_outputs(self, outputs: Iterable[str] | Mapping[str, Array | None]) -> dict[str, Array]:
        if not isinstance(outputs, Mapping):
            outputs = dict.fromkeys([outputs] if isinstance(outputs, str) else outputs)
        sums: list[Array] = [outputs.get(name) for name in Finalized._fields]
        self._out_dtype = next((a.dtype for a in sums if is_array(a)), self._out_dtype)
        return {name: self.add_output(name, given) for name, given in outputs.items()}

    def arguments(self, numerics: NumericsLike) -> dict[str, Any]:
        plain = all(value is None for value in self._finalize.values())
        return self.fields | {"numerics": numerics, "finalize": None if plain else self._finalize}


def moe(
    x: Array | None,
    weights: Weights,
    *,
    out_dtype: DType = None,
    y: Array | None = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
    **options: Unpack[LayerOptions],
) -> Array:
    """The layer's output for tokens `x` [..., H], by default in their type.

    Routing comes from `logits` or `gate_weight` with `top_k`, from `topk_ids` with `topk_weights`,
    or from `topk_packed`. With quantized tokens in `x_data` and `x_scale`, `x` is None.
    """
    named = {"out_dtype": out_dtype, "y": y, "numerics": numerics, "context": context}
    return layer_output(x, weights, {**named, **options})


def layer_output(x: Array | None, weights: Weights, options: dict[str, Any]) -> Array:
    """`moe`, with all its keywords in a dictionary that it may empty."""
    key, addresses = signature(x, options) if isinstance(weights, Weights) else (None, [])
    repeated = key and weights._repeated.get(key)
    if repeated and repeated.lock.acquire(blocking=False):
        try:
            return repeated(options.get("context") or weights.context, x, options, addresses)
        finally:
            repeated.lock.release()
    out_dtype, given, numerics, context = (
        options.pop(name, None) for name in ("out_dtype", "y", "numerics", "context")
    )
    layer = LayerCall(x, weights, options, out_dtype, context)
    y = layer.add_y(given)
    layer.call.run("moe", layer.arguments(numerics))
    if key and x is not None and y.shape == x.shape:
        remember(weights, key, layer.call, addresses + [y.data_ptr()] * (given is None), y)
    return y


def moe_outputs(
    x: Array | None,
    weights: Weights,
    outputs: Iterable[str] | Mapping[str, Array | None] | None = None,
    *,
    out_dtype: DType = None,
    numerics: NumericsLike = None,
    context: Context | None = None,
    **options: Unpack[LayerOptions],
) -> dict[str, Array]:
    """As `moe`, but returns the named outputs and intermediates, by default all.

    A mapping also gives arrays to write to. The stages after the last that is asked for do not
    run, so ("gemm2", "row_map", "topk_weights_out") is the unfinalized triple.
    """
    layer = LayerCall(x, weights, options, out_dtype, context)
    made = layer.add_outputs(layer.everything() if outputs is None else outputs)
    stages = [layer.fields.get("first_stage", "quantize"), *map(_STAGE_OF_OUTPUT.get, made)]
    layer.fields["last_stage"] = max(stages, key=lambda stage: choice_value("stage", stage))
    layer.call.run("moe", layer.arguments(numerics))
    return made


def rows_are_weighted(
    weights: Weights,
    *,
    router_weight_on_input: str | None = None,
    finalize_variant: str | None = None,
    numerics: NumericsLike = None,
) -> bool:
    """Whether the layer's `gemm2` carries the router weights, so that `finalize` must get none."""
    arguments = fill(
        "moe_args",
        weights=weights._handle,
        router_weight_on_input=router_weight_on_input,
        finalize={"variant": finalize_variant},
        numerics=numerics_struct(numerics or "exact", weights.context.native_preset),
    )
    return bool(c.moe_rows_are_weighted(arguments))
