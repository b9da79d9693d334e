"""The layer as a torch.nn.Module."""

from __future__ import annotations

import itertools
import numbers
import warnings
import weakref
from collections.abc import Callable
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("moebit.nn needs PyTorch: pip install torch") from error

from moebit import _arrays
from moebit._arrays import HOST, Array
from moebit._case import Case
from moebit._context import chosen_context, context_for
from moebit._errors import InvalidError, UnsupportedError
from moebit._formats import GLOBAL_SCALE_RANGES, describe_format
from moebit._gradients import Differentiable
from moebit._graphs import Captures
from moebit._layer import Layer, layer_arguments, refuse_assignment, takes_real
from moebit._master_weights import quantize_experts
from moebit._numerics import Numerics, NumericsLike

__all__ = ["MoE", "TrainableMoE"]

# An operator takes only tensors and numbers, so a graph names its layer by a number. None is used
# twice, which makes a compiled graph notice that the module's layer was replaced.
_layers: weakref.WeakValueDictionary[int, Differentiable] = weakref.WeakValueDictionary()
_numbers = itertools.count()


# The operator's tensors. Only its gradient reads gate_weight, w13 and w2, the master weights.
_TENSORS = ("x", "logits", "topk_ids", "topk_weights", "gate_weight", "w13", "w2", "token_ids")
_SCHEMA = "Tensor x, " + "".join(f"Tensor? {name}, " for name in _TENSORS[1:]) + "SymInt layer"


def _run(*inputs: Any) -> Array:
    x, logits, topk_ids, topk_weights, *_, token_ids, layer, dtype = inputs
    routing = {"logits": logits, "topk_ids": topk_ids, "topk_weights": topk_weights}
    return _layers[layer].layer(x, out_dtype=dtype, token_ids=token_ids, **routing)


def _differentiated(inputs: Any) -> dict[str, Array]:
    named = zip(_TENSORS, inputs, strict=False)
    return {
        name: tensor for name, tensor in named if tensor is not None and not name.endswith("_ids")
    }


def _run_backward(dy: Array, *inputs: Any) -> list[Array]:
    if (layer := _layers.get(inputs[-1])) is None:
        raise RuntimeError(
            "the module's weights were replaced between its forward and backward pass"
        )
    with torch.autocast(dy.device.type, enabled=False):
        found = layer.gradients(dy, inputs[2], _differentiated(inputs))
    return [gradient.contiguous() for gradient in found.values()]


_operator = torch.library.custom_op(
    "moebit::moe", _run, mutates_args=(), schema=f"({_SCHEMA}, ScalarType dtype) -> Tensor"
)
_backward_operator = torch.library.custom_op(
    "moebit::moe_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dy, {_SCHEMA}) -> Tensor[]",
)
_operator.register_fake(lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]))
_backward_operator.register_fake(
    lambda dy, *inputs: [t.new_empty(t.shape) for t in _differentiated(inputs).values()]
)


def _keep(ctx: Any, inputs: Any, output: Array) -> None:
    ctx.save_for_backward(*inputs[: len(_TENSORS)])
    ctx.layer = inputs[len(_TENSORS)]
    if isinstance(ctx.layer, int):
        ctx.alive = _layers.get(ctx.layer)


def _backward(ctx: Any, dy: Array) -> tuple[Array, ...]:
    tensors = ctx.saved_tensors
    gradients = _backward_operator(dy, *tensors, ctx.layer)
    found = dict(zip(_differentiated(tensors), gradients, strict=True))
    return *map(found.get, _TENSORS), None, None


_operator.register_autograd(_backward, setup_context=_keep)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _own_copy(value: Array) -> Array:
    return _arrays.dense_copy(_arrays.to_torch(value, "cpu").detach())


def _is_constant(name: str, value: object) -> bool:
    """Whether an option is a scale or another real number, and not a count."""
    return isinstance(value, numbers.Real) and takes_real(name)


def _stored(constant: float, device: Any = "cpu") -> Array:
    """A number in a module's state. No array that a layer takes has this type."""
    return torch.tensor(float(constant), dtype=torch.float64, device=device)


class MoE(torch.nn.Module):
    """A mixture-of-experts layer with fixed weights. It takes the arguments of `moebit.Layer`.

    Tokens, logits and routing weights get straight-through gradients.

    It copies its tensors. They and its scales and constants are its state_dict, which stays in host
    memory and keeps its types whatever the model is cast to; `to` moves the prepared copy that the
    layer computes with. For a context of its own, make or move it inside
    `with moebit.use(context)`.
    """

    layer: Layer
    _captures: Captures
    _version = 2  # version 1 left the numbers out of its state

    def __init__(
        self,
        w13: Array,
        w2: Array,
        *,
        numerics: NumericsLike = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _arrays.device_of("w13", w13)
        if "context" in options:
            raise TypeError("a module can move, so give it a context with moebit.use")
        options |= {"w13": w13, "w2": w2}
        self._tensors = {k: _own_copy(v) for k, v in options.items() if _arrays.is_array(v)}
        self._options = {key: value for key, value in options.items() if key not in self._tensors}
        dtype = self._options.pop("out_dtype", None)
        self._out_dtype = dtype and getattr(torch, _arrays.type_name(dtype))
        self._numerics = Numerics(numerics or "exact")
        own = w13.device if _arrays.is_torch(w13) else "cpu"
        self._ended: list[object] = []  # what old graphs still read
        self._prepare(self._tensors, torch.empty(0, device=own if device is None else device))

    @classmethod
    def from_case(cls, case: Case, **changes: Any) -> MoE:
        """The layer of a moe case, such as `moebit.Checkpoint.read` gives."""
        return cls(**layer_arguments(case, changes))

    def _prepare(self, tensors: dict[str, Array], like: Array, **constants: float) -> None:
        device = _arrays.device_of("the module", like)
        context = chosen_context(None, device) if device == HOST else context_for(None, device)
        options = self._options | constants
        layer = Layer(**tensors, **options, numerics=self._numerics, context=context)
        if hasattr(self, "layer") and self._captures.any:
            self._captures.end()
            self._ended.append((self._captures, self.layer))
            warnings.warn(
                "graphs that captured this module cannot be replayed; capture them again",
                stacklevel=4,
            )
        self.__dict__.update(layer=layer, device=like.device)  # __setattr__ refuses these
        self._options, self._captures = options, Captures(like.device)
        self._tensors, self._number = tensors, next(_numbers)
        _layers[self._number] = self._differentiable = Differentiable(layer, options | tensors)

    def __setattr__(self, name: str, value: Any) -> None:
        """torch.func.functional_call comes here too."""
        other = ", or call to()" if name == "device" else ""
        if name in getattr(self, "_tensors", ()) or _is_constant(name, value):
            other = ", or use load_state_dict if the state has it"
        refuse_assignment(self, name, ("numerics", "context", "layer", "device"), other)
        super().__setattr__(name, value)

    def forward(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        *,
        logits: Array | None = None,
        token_ids: Array | None = None,
    ) -> Array:
        """Routes by the ids and weights, by the logits, or else by the layer's own gate.

        A router with a `hash_table` also needs the `token_ids`.
        """
        inputs = (
            x,
            logits,
            topk_ids,
            topk_weights,
            None,
            None,
            None,
            token_ids,
            self._number,
            self._out_dtype or x.dtype,
        )
        if torch.compiler.is_compiling():
            return _operator(*inputs)
        traced = torch.is_grad_enabled() and any(map(_needs_gradient, inputs))
        y = (_operator if traced else _run)(*inputs)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captures.add(self.layer, y)
        return y

    def extra_repr(self) -> str:
        return f"{repr(self.layer.weights)[1:-1].partition(' ')[2]}, numerics={self._numerics}"

    def _apply(self, fn: Callable[[Array], Array], recurse: bool = True) -> MoE:
        moved = fn(torch.empty(0, dtype=torch.uint8, device=self.device))
        if moved.device != self.device:
            self._prepare(self._tensors, moved)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        # Copies, since a write to the module's own would not reach the prepared weights.
        destination.update({prefix + k: _arrays.dense_copy(t) for k, t in self._tensors.items()})
        for name, value in self._constants().items():
            destination[prefix + name] = _stored(value)

    def _constants(self) -> dict[str, float]:
        return {k: float(v) for k, v in self._options.items() if _is_constant(k, v)}

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        missing += [prefix + name for name in self._tensors if name not in given]
        constants = self._constants()
        if metadata.get("version", 1) >= 2:
            missing += [prefix + name for name in constants if name not in given]
        unexpected += [prefix + name for name in given if name not in self._tensors | constants]
        for name in given.keys() & constants.keys():
            if given[name].numel() != 1:
                errors.append(f"{prefix}{name} is {list(given[name].shape)}, not one number")
                return
            constants[name] = float(given[name])
        tensors = dict(self._tensors)
        for name in given.keys() & tensors.keys():
            if (shape := given[name].shape) != tensors[name].shape:
                errors.append(f"{prefix}{name} is {list(shape)}, not {list(tensors[name].shape)}")
                return
            tensors[name] = _own_copy(given[name])
        try:
            self._prepare(tensors, torch.empty(0, device=self.device), **constants)
        except InvalidError as error:
            errors.append(f"{prefix}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        prepared = ("layer", "_differentiable", "_captures", "_ended")
        return {key: value for key, value in super().__getstate__().items() if key not in prepared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ended = []
        on_host = {name: tensor.cpu() for name, tensor in self._tensors.items()}
        self._prepare(on_host, torch.empty(0, device=self.device))


def _require_input_scales(arguments: dict[str, Any]) -> None:
    """A scale of 1 would flush small tokens to zero, and their gradients with them."""
    format = describe_format(arguments.get("act_format") or arguments["format"]).name
    missing = any(arguments.get(f"{name}_input_scale") is None for name in ("w13", "w2"))
    if missing and format in GLOBAL_SCALE_RANGES and not arguments.get("per_token_scale"):
        other = ", or per_token_scale=True" if format == "nvfp4" else ""
        raise InvalidError(
            f"{format} activations need the w13_input_scale and w2_input_scale that they will be "
            f"served with{other}. To calibrate them, take typical tokens x and this module with "
            "format='bf16', and divide the largest magnitudes of x and of "
            f"quantized().layer.outputs(x, ['activation']) by {GLOBAL_SCALE_RANGES[format]:g}"
        )


class TrainableMoE(torch.nn.Module):
    """A layer whose float master weights are parameters, and are quantized for each forward pass.

    That pass has the bits of `numerics`, and the gradients are straight-through. `w13`, `w2` and
    `gate_weight` are the first values. `weight_numerics` chooses the weights' recipe. The other
    options are those of `moebit.Layer`, less the weights' scales. NVFP4 and per-tensor FP8
    activations need their input scales.

    Its other tensors, scales and constants are buffers, which keep their types in a cast.
    """

    def __init__(
        self,
        w13: Array,
        w2: Array,
        *,
        format: str,
        gate_weight: Array | None = None,
        numerics: NumericsLike = None,
        weight_numerics: NumericsLike = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name, value in {"w13": w13, "w2": w2, "gate_weight": gate_weight}.items():
            copy = None if value is None else _arrays.to_torch(value).detach().clone()
            self.register_parameter(name, None if copy is None else torch.nn.Parameter(copy))
        options |= {k: _stored(v) for k, v in options.items() if _is_constant(k, v)}
        self._buffer_names = [name for name, value in options.items() if _arrays.is_array(value)]
        for name in self._buffer_names:
            self.register_buffer(name, _arrays.to_torch(options.pop(name), self.w13.device).clone())
        self._options = options | {"format": format}
        self._numerics, self._weight_numerics = numerics, weight_numerics
        self.quantized()  # so that bad arguments are refused here

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_buffer_names", ()):
            value = _stored(value, self.w13.device) if _is_constant(name, value) else value
        elif name not in ("w13", "w2", "gate_weight"):
            refuse_assignment(self, name, ("numerics", "weight_numerics", "context"))
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Array], Array], recurse: bool = True) -> TrainableMoE:
        before = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        super()._apply(fn, recurse)
        for name in before.keys() & self._buffer_names:
            if (after := self._buffers[name]).dtype != before[name].dtype:
                self._buffers[name] = before[name].to(after.device)
        return self

    def _arguments(self) -> dict[str, Any]:
        arguments = dict(self._options)
        for name in self._buffer_names:
            if _needs_gradient(value := getattr(self, name)):
                raise UnsupportedError(f"{name} requires a gradient, but is not trained; detach it")
            if value is not None:
                # A copy, since a trainer may update a routing bias before the backward pass.
                number = value.dtype == torch.float64 and value.numel() == 1
                arguments[name] = float(value) if number else value.clone()
        if arguments.get("scale_terms") not in (None, "checkpoint"):
            raise TypeError("scale_terms follows from the master weights; give decode multipliers")
        _require_input_scales(arguments)
        for name in ("w13", "w2"):
            made = quantize_experts(
                name, getattr(self, name), arguments["format"], self._weight_numerics
            )
            for key in made.keys() & arguments.keys():
                raise TypeError(f"{key} follows from the master weights, and cannot be given")
            arguments |= made
        if self.gate_weight is not None:
            arguments["gate_weight"] = self.gate_weight.detach()
        return arguments

    def quantized(self) -> MoE:
        """The layer as it is now, for serving. It has the bits of this module's forward pass."""
        return MoE(**self._arguments(), numerics=self._numerics)

    @torch.compiler.disable  # the weights are prepared anew, which no graph can hold
    def forward(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        *,
        logits: Array | None = None,
    ) -> Array:
        """As `MoE.forward`."""
        arguments, number = self._arguments(), next(_numbers)
        dtype = getattr(torch, _arrays.type_name(arguments.pop("out_dtype", None) or x.dtype))
        _layers[number] = layer = Differentiable(
            Layer(**arguments, numerics=self._numerics), arguments
        )
        gate = self.gate_weight if logits is None and topk_ids is None else None
        y = _operator(
            x, logits, topk_ids, topk_weights, gate, self.w13, self.w2, None, number, dtype
        )
        del layer  # from here on the graph keeps it, if there is one
        return y
