"""Runs a TRT-LLM-gen request, and returns what FlashInfer would."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import moebit

from .._arithmetic import add, divide, scale_rows
from .._calls import Call
from .._checks import dense, expect, refuse, require
from .._numerics import numerics_of, nvfp4_recipe
from ._case import layer_case
from ._formats import Operands
from ._request import Request

FC2_INPUT = ("h", "h_scale", "h_token_scale")


class Layer:
    def __init__(self, request: Request, operands: Operands) -> None:
        self.request, self.operands = request, operands
        self.delta = request.gemm1_lora_delta
        per_token = request.per_token_scale is not None
        self.numerics = numerics_of(
            "trtllm", **(nvfp4_recipe(None, request.nvfp4_4over6) if per_token else {})
        )
        self.routing = request.routing_options()
        for name in ("hidden_states", "routing_logits", "output"):
            if (tensor := getattr(request, name)) is not None:
                dense(name, tensor)
        require(per_token or request.fc2_input_out is None, "fc2_input_out needs per_token_scale")
        if self.delta is not None:
            shape = [request.tokens, request.top_k, request.gemm1_rows]
            expect("gemm1_lora_delta", self.delta, torch.bfloat16, shape)
            if per_token or request.valid_intermediate_size not in (
                None,
                request.intermediate_size,
            ):
                raise refuse("gemm1_lora_delta with per-token scales or a padded intermediate")
        if request.do_finalize and (output := request.output) is not None:
            expect("output", output, torch.bfloat16, error=AssertionError)
            widest = (
                request.hidden_states.shape[1] * moebit.describe_format(self.act_format).packing
            )
            require(
                output.ndim == 2 and len(output) == request.tokens and output.shape[1] <= widest,
                f"output must be [{request.tokens}, at most {widest}], not {list(output.shape)}",
                AssertionError,
            )

    @property
    def act_format(self) -> str:
        return str(self.operands.experts.given["act_format"])

    def tile(self) -> int:
        """The padding of permuted rows: the caller's, or that of the kernel without tuning."""
        request = self.request
        if request.tile_tokens_dim is not None:
            require(request.tile_tokens_dim > 0, "tile_tokens_dim must be positive", ValueError)
            return request.tile_tokens_dim
        slots = request.top_k + request.shared
        limit = self.operands.tile_limit
        return moebit.tile_tokens_dim(request.tokens, request.experts, slots, limit, "launcher")

    def _sums_with_delta(self, weights: moebit.Weights, delta: Tensor) -> Tensor:
        """GEMM1's sums plus the LoRA term, whose columns are up and then gate."""
        request, delta = self.request, delta.flatten(0, 1)
        options = self.routing | self.operands.tokens
        made = moebit.moe_outputs(
            None, weights, ("gemm1", "topk_ids_out"), numerics=self.numerics, **options
        )
        if self.act_format == "nvfp4":
            # FlashInfer brings the term to the units of the sums in this way.
            local = made["topk_ids_out"] - request.local_expert_offset
            scales = self.operands.experts.given["output1_scale_gate_scalar"]
            factors = divide(1, scales)[local.clamp(0, request.experts - 1)]
            delta = scale_rows(delta, factors, torch.bfloat16)
        return add(made["gemm1"], delta.roll(request.intermediate_size, 1))

    def _deliver(self, y: Tensor) -> Tensor:
        """Columns of padding are dropped, or zeroed where `output` has them."""
        output = self.request.output
        if output is None or output is y:
            return y
        common = min(y.shape[1], output.shape[1])
        output[:, :common] = y[:, :common]
        output[:, common:] = 0
        return output

    def run(self) -> list[Tensor]:
        request, weights = self.request, self.operands.experts.prepared(self.routing, self.numerics)
        options: dict[str, Any] = self.routing | self.operands.tokens
        wanted: dict[str, Tensor | None] = {}
        if request.do_finalize:
            output = request.output
            fits = output is not None and output.shape[1] == self.operands.hidden_size
            wanted["y"] = output if fits else None
        if not request.do_finalize or self.delta is not None:
            wanted |= dict.fromkeys(("gemm2", "row_map", "topk_weights_out"))
            options["tile_tokens_dim"] = self.tile()
        if request.routing_replay_out is not None:
            wanted["topk_ids_out"] = None
        if request.fc2_input_out is not None:
            wanted |= dict.fromkeys(FC2_INPUT)
        if self.delta is not None:
            wanted["h"] = None
            options |= {
                "gemm1": self._sums_with_delta(weights, self.delta),
                "first_stage": "activation",
            }
        made = moebit.moe_outputs(None, weights, wanted, numerics=self.numerics, **options)

        if request.routing_replay_out is not None:
            request.routing_replay_out[: request.tokens] = made["topk_ids_out"]
        for name, place in zip(FC2_INPUT, request.fc2_input_out or (), strict=False):
            rows = made[name].view(place.dtype).unflatten(0, (request.tokens, place.shape[1]))
            place[tuple(map(slice, rows.shape))] = rows
        if request.do_finalize:
            results = [self._deliver(made["y"])]
        elif (slot := request.routing_metadata) is not None:
            row_map, count = slot.expanded_idx_to_permuted_idx, len(slot.permuted_idx_to_token_idx)
            by_route = moebit.unpermute_rows(made["gemm2"], made["row_map"])
            rows = moebit.permute_rows(by_route, row_map.view_as(made["row_map"]), count - 1)
            return [rows, slot.expert_weights, row_map]
        elif isinstance(request.topk_ids, tuple):
            results = [made["gemm2"], request.topk_ids[1]]
        else:
            results = [made["gemm2"], made["topk_weights_out"].bfloat16()]
        if "row_map" in made:
            results.append(made["row_map"].view(-1))
        if self.delta is not None:
            results.append(moebit.permute_rows(made["h"], made["row_map"], len(made["gemm2"])))
        return results

    def inputs(self) -> dict[str, Any]:
        output, finalizes = self.request.output, self.request.do_finalize
        if self.delta is not None:
            raise NotImplementedError("a case has no place for gemm1_lora_delta")
        if finalizes and output is not None and output.shape[1] != self.operands.hidden_size:
            raise NotImplementedError("a case's output has as many columns as its layer")
        options = self.routing | self.operands.tokens
        case = layer_case(self.operands.experts, options, self.numerics)
        return case if finalizes else case | {"last_stage": "gemm2"}

    def results(self, returned: Tensor | list[Tensor]) -> Mapping[str, Tensor]:
        """Rows are put in the order of their routes, since any kernel's padding differs."""
        if self.request.do_finalize:
            return {"y": returned if isinstance(returned, Tensor) else returned[0]}
        rows, weights, row_map = returned
        shape = (self.request.tokens, -1)
        by_route = moebit.unpermute_rows(rows[:, : self.operands.hidden_size], row_map.view(shape))
        return {"gemm2": by_route, "topk_weights": weights.view(shape).float()}


def listed(request: Request, operands: Callable[[Request], Operands]) -> Call[list[Tensor]]:
    layer = Layer(request, operands(request))
    return Call("moe", layer.run, layer.inputs, layer.results)


def bare(request: Request, operands: Callable[[Request], Operands]) -> Call[Tensor | list[Tensor]]:
    """For the entry points that return a lone result without its list."""
    layer = Layer(request, operands(request))

    def run() -> Tensor | list[Tensor]:
        results = layer.run()
        return results[0] if len(results) == 1 else results

    return Call("moe", run, layer.inputs, layer.results)


def trtllm_fused_moe_workspace_size(max_num_tokens: int, *args: object, **kwargs: object) -> int:
    """The stand-in reads no workspace_buffer, so the least that can be aligned will do."""
    return 256
