"""The layer across ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from moebit._arrays import Array
from moebit._call import Call
from moebit._case import Case
from moebit._comm import Comm
from moebit._errors import InvalidError
from moebit._fields import fields_of
from moebit._layer import Layer, layer_arguments
from moebit._library import c
from moebit._moe import LayerCall
from moebit._weights import Weights


class ParallelLayer(Layer):
    """A rank's part of a layer. Every rank gives the whole layer's weights and keeps its own part.

    Further arguments are those of `Layer`. Under "ep" and "ep_per_route" each rank calls it with
    tokens of its own, and under the other schemes with all of them.
    """

    def __init__(
        self,
        w13: Array,
        w2: Array,
        *,
        comm: Comm,
        scheme: str = "ep",
        tp_size: int | None = None,
        fp8_combine: bool | None = None,
        rank_input_scales: bool | None = None,
        token_threshold: int | None = None,
        **options: Any,
    ) -> None:
        self.comm = comm
        self._parallel = {
            "scheme": scheme,
            "tp_size": tp_size,
            "fp8_combine": fp8_combine,
            "rank_input_scales": rank_input_scales,
            "token_threshold": token_threshold,
        }
        super().__init__(w13, w2, context=comm.context, **options)

    @classmethod
    def from_case(cls, case: Case, **changes: Any) -> ParallelLayer:
        """Takes the scheme from the case's key `parallel` unless it is among the changes."""
        arguments = layer_arguments(case, changes, {"parallel", "ranks", *fields_of("parallel")})
        if (ranks := arguments.pop("ranks", None)) and int(ranks) != changes["comm"].ranks:
            raise InvalidError(f"the case is for {ranks} ranks, not {changes['comm'].ranks}")
        return cls(**{"scheme": arguments.pop("parallel", "ep"), **arguments})

    def _prepare(self, w13: Array, w2: Array, **options: Any) -> Weights:
        return _Part(self, w13, w2, **options)

    def _run(
        self, x: Array | None, options: dict[str, Any], ask: Callable[[LayerCall], Any]
    ) -> Any:
        with self.comm._rank.step("parallel_moe") as step:
            options = self._options(options)
            numerics, out_dtype = options.pop("numerics"), options.pop("out_dtype", None)
            if options.get("expert_map") is None and options.get("num_experts") is None:
                whole = self.weights
                options["num_experts"] = whole.num_local_experts - whole.num_shared_experts
            layer = LayerCall(x, self.weights, options, out_dtype, self.comm.context)
            made = ask(layer)
            structs = {"parallel": self._parallel, "moe_args": layer.arguments(numerics)}
            step.start(layer.call, structs)
        return made

    def __call__(self, x: Array | None, *, y: Array | None = None, **options: Any) -> Array:
        return self._run(x, options, lambda layer: layer.add_y(y))

    def outputs(self, x: Array | None, outputs: Any = None, **options: Any) -> dict[str, Array]:
        """Of the outputs, only y, residual_out and norm_out exist across ranks."""
        made: dict[str, Array] = self._run(
            x, options, lambda layer: layer.add_outputs(outputs or layer.results())
        )
        return made


class _Part(Weights):
    def __init__(self, layer: ParallelLayer, w13: Array, w2: Array, **options: Any) -> None:
        self._rank, self._parallel = layer.comm._rank, layer._parallel
        super().__init__(w13, w2, **options)

    def _create(self, call: Call, fields: Mapping[str, Any]) -> None:
        def create(parallel: Any, whole: Any) -> None:
            self._rank.run(c.parallel_weights_create, parallel, whole, self._handle)

        call.invoke(create, {"parallel": self._parallel, "weights_args": fields})
