"""The layer as a torch.nn.Module."""

from __future__ import annotations

import itertools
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
from moebit._layer import Layer, layer_arguments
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


class MoE(torch.nn.Module):
    """A mixture-of-experts layer for inference. It takes the arguments of `moebit.Layer`.

    Its tensors are its state_dict. They stay in host memory and keep their types whatever the
    model is cast to; `to` moves the prepared copy that the layer computes with. For a context of
    its own, make or move it inside `with moebit.use(context)`.
    """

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
        self._tensors = {
            name: _arrays.to_torch(value, "cpu").detach()
            for name, value in options.items()
            if _arrays.is_array(value)
        }
        self._options = {key: value for key, value in options.items() if key not in self._tensors}
        dtype = self._options.pop("out_dtype", None)
        self._out_dtype = dtype and getattr(torch, _arrays.type_name(dtype))
        self._numerics = Numerics(numerics or "exact")
        own = w13.device if _arrays.is_torch(w13) else "cpu"
        self._prepare(self._tensors, torch.empty(0, device=own if device is None else device))

    @classmethod
    def from_case(cls, case: Case, **changes: Any) -> MoE:
        """The layer of a moe case, such as `moebit.Checkpoint.read` gives."""
        return cls(**(layer_arguments(case) | changes))

    def _prepare(self, tensors: dict[str, Array], like: Array) -> None:
        device = _arrays.device_of("the module", like)
        context = chosen_context(None, device) if device == HOST else context_for(None, device)
        self.layer = Layer(**tensors, **self._options, numerics=self._numerics, context=context)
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
        logits, topk_weights = (t if t is None else t.detach() for t in (logits, topk_weights))
        run = _operator if torch.compiler.is_compiling() else _run
        return run(
            x.detach(), logits, topk_ids, topk_weights, self._number, self._out_dtype or x.dtype
        )

    def extra_repr(self) -> str:
        return f"{repr(self.layer.weights)[1:-1].partition(' ')[2]}, numerics={self._numerics}"

    def _apply(self, fn: Callable[[Array], Array], recurse: bool = True) -> MoE:
        moved = fn(torch.empty(0, dtype=torch.uint8, device=self.device))
        if moved.device != self.device:
            self._prepare(self._tensors, moved)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._tensors.items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        _metadata: Any,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        missing += [prefix + name for name in self._tensors if name not in given]
        unexpected += [prefix + name for name in given if name not in self._tensors]
        tensors = dict(self._tensors)
        for name in given.keys() & tensors.keys():
            if (shape := given[name].shape) != tensors[name].shape:
                errors.append(f"{prefix}{name} is {list(shape)}, not {list(tensors[name].shape)}")
                return
            tensors[name] = _arrays.dense_copy(given[name].detach().cpu())
        try:
            self._prepare(tensors, torch.empty(0, device=self.device))
        except InvalidError as error:
            errors.append(f"{prefix}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "layer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        on_host = {name: tensor.cpu() for name, tensor in self._tensors.items()}
        self._prepare(on_host, torch.empty(0, device=self.device))
