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
from moebit._errors import InvalidError
from moebit._layer import Layer, layer_arguments, takes_real
from moebit._numerics import Numerics, NumericsLike

__all__ = ["MoE"]

# An operator takes only tensors and numbers, so a graph names its layer by a number. None is used
# twice, which makes a compiled graph notice that the module's layer was replaced.
_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _run(
    x: Array, logits: Array, topk_ids: Array, topk_weights: Array, layer: int, dtype: Any
) -> Array:
    routing = {"logits": logits, "topk_ids": topk_ids, "topk_weights": topk_weights}
    return _layers[layer](x, out_dtype=dtype, **routing)


_operator = torch.library.custom_op(
    "moebit::moe",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor? logits, Tensor? topk_ids, Tensor? topk_weights, SymInt layer, "
    "ScalarType dtype) -> Tensor",
)


@_operator.register_fake
def _(x: Array, logits: Array, ids: Array, weights: Array, layer: int, dtype: Any) -> Array:
    return x.new_empty(x.shape, dtype=dtype)


# An operator, so that a compiled model fails when its backward pass runs and not when it is traced.
@torch.library.custom_op("moebit::no_gradient", mutates_args=(), schema="(Tensor g) -> Tensor")
def _no_gradient(g: Array) -> Array:
    raise RuntimeError("moebit.nn.MoE has no backward pass; detach its inputs to leave it out")


_no_gradient.register_fake(lambda g: g.new_empty(()))
_operator.register_autograd(
    lambda ctx, g: tuple(
        like and _no_gradient(g).to(like[1]).expand(like[0]) for like in ctx.likes
    ),
    setup_context=lambda ctx, inputs, output: setattr(
        ctx, "likes", [(t.shape, t.dtype) if _needs_gradient(t) else None for t in inputs]
    ),
)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _own_copy(value: Array) -> Array:
    return _arrays.dense_copy(_arrays.to_torch(value, "cpu").detach())


class MoE(torch.nn.Module):
    """A mixture-of-experts layer for inference. It takes the arguments of `moebit.Layer`.

    It copies its tensors. They and its scales and constants are its state_dict, which stays in host
    memory and keeps its types whatever the model is cast to; `to` moves the prepared copy that the
    layer computes with. For a context of its own, make or move it inside
    `with moebit.use(context)`.
    """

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
        self._flags: list[Array] = []  # one for each set of weights that a graph has captured
        self._captured: Layer | None = None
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
        if self._captured is not None and self._captured is self.layer:
            self._flags.append(self._stale.fill_(True))
            warnings.warn(
                "graphs that captured this module now give NaN; capture them again", stacklevel=4
            )
        self.layer, self._options = layer, options
        with torch.inference_mode(False):
            self._stale = torch.zeros((), dtype=torch.bool, device=like.device)
        self._tensors, self.device, self._number = tensors, like.device, next(_numbers)
        _layers[self._number] = self.layer

    def forward(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        *,
        logits: Array | None = None,
    ) -> Array:
        """Routes by the ids and weights, by the logits, or else by the layer's own gate."""
        inputs = (x, logits, topk_ids, topk_weights, self._number, self._out_dtype or x.dtype)
        if torch.compiler.is_compiling():
            return _operator(*inputs)
        traced = torch.is_grad_enabled() and any(map(_needs_gradient, inputs))
        y = (_operator if traced else _run)(*inputs)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # A replay cannot raise. So its weights are kept, with a flag that spoils its result.
            self._captured = self.layer
            y.masked_fill_(self._stale, torch.nan)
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
            destination[prefix + name] = torch.tensor(value, dtype=torch.float64)

    def _constants(self) -> dict[str, float]:
        """The options that are scales or other real numbers, and not counts."""
        real = {k: v for k, v in self._options.items() if isinstance(v, numbers.Real)}
        return {name: float(value) for name, value in real.items() if takes_real(name)}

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
        prepared = ("layer", "_captured", "_stale", "_flags")
        return {key: value for key, value in super().__getstate__().items() if key not in prepared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._flags, self._captured = [], None
        on_host = {name: tensor.cpu() for name, tensor in self._tensors.items()}
        self._prepare(on_host, torch.empty(0, device=self.device))
