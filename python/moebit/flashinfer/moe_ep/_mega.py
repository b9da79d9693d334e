"""The layer that dispatches, multiplies and combines in one call on every rank."""

from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import present
from .._checks import expect, multiple, refuse, require
from .._experts import Experts
from .._numerics import numerics_of
from ..comm._ranks import Member
from ..fused_moe._steps import separate_halves
from ._config import BootstrapConfig, FleetParams, MegaConfig, MoEEpTensors, MoEWeightPack
from ._weights import KERNELS, Kernel, Transformed, check_kind, transform

SCALES = {"fc1_alpha": "w1_alpha", "fc2_alpha": "w2_alpha", "fc1_norm_const": "fc2_input_scale"}
CONSTANTS = ("swiglu_alpha", "swiglu_beta", "situ_beta", "situ_linear_beta")


def _activation(settings: dict[str, Any]) -> dict[str, Any]:
    clamps = {settings["activation_clamp"], settings.get("gate_up_clamp")} - {None}
    require(len(clamps) < 2, "gate_up_clamp and activation_clamp disagree", ValueError)
    kind = settings.get("activation", "swiglu")
    require(kind in ("swiglu", "situ"), f"there is no activation {kind!r}", ValueError)
    constants = present(**{name: settings.get(name) for name in CONSTANTS})
    for name in constants:
        require(name.startswith(kind), f"{name} does not go with activation={kind!r}", ValueError)
    if kind == "situ":
        valid = "situ_beta" in constants and not clamps
        require(valid, "activation='situ' needs situ_beta, and takes no clamp", ValueError)
    else:
        require(len(constants) != 1, "give swiglu_alpha and swiglu_beta together", ValueError)
    name = "situ" if kind == "situ" else "swiglu_oai" if constants else "silu"
    return present(activation=name, swiglu_limit=next(iter(clamps), None), **constants)


def _numerics(kernel: Kernel, settings: dict[str, Any]) -> moebit.Numerics:
    if not settings.get("fast_math", True):
        raise refuse("MegaMoE without fast_math")
    early = settings.get("apply_routing_weights_before_fc2", True)
    return numerics_of(
        kernel.preset,
        router_weight_at="activation" if early else "sum",
        combine="atomic" if settings.get("enable_in_kernel_fc2_reduce") else "ordered",
        combine_dtype=settings.get("combine_dtype", "bf16"),
    )


class MegaWorkspace:
    """Only its capacity matters here."""

    def __init__(self, max_tokens_per_rank: int) -> None:
        self.max_tokens_per_rank = max_tokens_per_rank

    def destroy(self) -> None:
        self.max_tokens_per_rank = -1


class MoEEpMegaLayer(torch.nn.Module):
    """Each route's row comes back to its token's rank, which gives the bits of a single rank."""

    supports_output_view = False

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        weights: MoEWeightPack | None,
        backend: MegaConfig,
    ) -> None:
        super().__init__()
        config, self._fleet = backend.megakernel, fleet_params
        require(type(config) in KERNELS, f"{type(config).__name__} does not run on a B200")
        self._kernel, self._settings = KERNELS[type(config)], vars(config)
        check_kind(self._settings.get("kind", "mxfp8_e4m3"))
        plain = _activation(self._settings)["activation"] == "silu"
        if self._kernel.format == "mxfp8":
            message = "MXFP8 takes no activation constants, and applies routing weights before fc2"
            require(plain and config.apply_routing_weights_before_fc2, message, ValueError)
        multiple("num_experts", fleet_params.num_experts, bootstrap.world_size, ValueError)
        self._transformed: Transformed = backend.transformed_weights
        if self._transformed is None:
            if weights is None or not backend.preprocess_weights:
                raise ValueError("give transformed_weights, or weights with preprocess_weights")
            sizes = (config.intermediate_size, fleet_params.token_hidden_size)
            self._transformed = transform(self._kernel, weights, *sizes)
        self._local = fleet_params.num_experts // bootstrap.world_size
        count = len(self._transformed[0][0])
        require(
            count == self._local, f"the rank has {count} experts, not {self._local}", ValueError
        )
        self._quantizes = backend.quantize_input
        self._workspace = MegaWorkspace(fleet_params.max_tokens_per_rank)
        place = (bootstrap.rank, bootstrap.world_size, bootstrap.process_group)
        self._member = Member(("mega", fleet_params), *place)

    def get_transformed_weights(self) -> Transformed:
        """Writes to them reach the next call."""
        return self._transformed

    def create_workspace(
        self, max_tokens_per_rank: int, *, live_tokens: int | None = None, knobs: object = None
    ) -> MegaWorkspace:
        return MegaWorkspace(max_tokens_per_rank)

    def warmup(
        self, t: MoEEpTensors | None = None, *, workspace: MegaWorkspace | None = None
    ) -> None:
        if t is not None:
            self.forward(t, workspace=workspace)

    def destroy(self) -> None:
        self._workspace.destroy()

    def _experts(self, t: MoEEpTensors) -> Experts:
        kernel, settings = self._kernel, self._settings
        given = _activation(settings) | present(format=kernel.format, act_format=kernel.act_format)
        for name, (data, scale) in zip(("w13", "w2"), self._transformed, strict=True):
            codes = data.view(torch.uint8) if kernel.format != "mxfp8" else data
            given |= {name: codes.mT, f"{name}_scale": scale.view(torch.uint8)}
        # FlashInfer's other kernels do not look at them.
        for theirs, name in SCALES.items() if kernel.format == "nvfp4" else ():
            scale = settings.get(theirs) if getattr(t, theirs) is None else getattr(t, theirs)
            expect(theirs, scale, torch.float32, [self._local], ValueError)
            given |= present(**{name: scale})
        if kernel.act_format == "bf16" and bool(
            given.pop("fc2_input_scale", torch.ones(1)).ne(1).any()
        ):
            raise refuse("fc1_norm_const with BF16 tokens")
        given["scale_terms"] = "cutedsl"
        return Experts(given, ((separate_halves, kernel.group, False),))

    def _tokens(self, t: MoEEpTensors, numerics: moebit.Numerics) -> dict[str, Tensor]:
        x, hidden = t.hidden_states, self._fleet.token_hidden_size
        traits = moebit.describe_format(self._kernel.act_format)
        if traits.block and not self._quantizes:
            if t.scales is None:
                raise ValueError("tokens that are quantized already need scales")
            scales = t.scales.view(torch.uint8)[:, : hidden // traits.block]
            return {"x_data": x.view(torch.uint8) if traits.packing == 2 else x, "x_scale": scales}
        expect("hidden_states", x, torch.bfloat16, [len(x), hidden], ValueError)
        if not traits.block:
            return {"x_data": x}
        encode = self._settings.get("input_norm_const")
        made = moebit.quantize(x, traits.name, global_scale=encode, numerics=numerics)
        return {"x_data": made.data, "x_scale": made.scale}

    def forward(
        self,
        t: MoEEpTensors,
        *,
        workspace: MegaWorkspace | None = None,
        return_workspace_view: bool = False,
    ) -> Tensor:
        require(self._workspace.max_tokens_per_rank >= 0, "the layer has been destroyed")
        tokens, most = len(t.hidden_states), (workspace or self._workspace).max_tokens_per_rank
        require(tokens <= most, f"{tokens} tokens exceed max_tokens_per_rank ({most})", ValueError)
        shape = [tokens, self._settings["top_k"]]
        expect("topk_ids", t.topk_ids, (torch.int32, torch.int64), shape, ValueError)
        expect("topk_weights", t.topk_weights, torch.float32, shape, ValueError)
        shape = [tokens, self._fleet.token_hidden_size]
        expect("output", t.output, torch.bfloat16, shape, ValueError)
        y = t.topk_weights.new_empty(shape, dtype=torch.bfloat16) if t.output is None else t.output
        numerics = _numerics(self._kernel, self._settings)
        sent = self._tokens(t, numerics) | {"topk_weights": t.topk_weights}
        sent["topk_ids"] = t.topk_ids.int().masked_fill(t.topk_ids >= self._fleet.num_experts, -1)
        place = {"num_experts": self._fleet.num_experts}
        place["local_expert_offset"] = self._member.rank * self._local
        if self._member.ranks == 1:
            weights = self._experts(t).prepared(sent)
            return moebit.moe(None, weights, y=y, numerics=numerics, **sent)
        exchange = _Exchange(self._experts(t), sent, place, numerics)
        self._member.run(y, exchange.count, exchange.dispatch, exchange.multiply)
        self._member.when_done(lambda: exchange.finalize(y))
        return y


class _Exchange:
    """The steps of one call. A step's results are there once every rank has taken it."""

    def __init__(
        self, experts: Experts, sent: dict[str, Tensor], place: dict[str, Any], numerics: Any
    ) -> None:
        self._experts, self._sent, self._place, self._numerics = experts, sent, place, numerics
        self._ids = sent["topk_ids"]

    def count(self, comm: moebit.Comm) -> None:
        self._counts = self._ids.new_empty(comm.ranks, 1)
        comm.all_gather(self._ids.new_full((1, 1), len(self._ids)), y=self._counts)

    def dispatch(self, comm: moebit.Comm) -> None:
        payloads = [tensor.contiguous() for tensor in self._sent.values()]
        self._received, *_ = comm.dispatch(
            self._ids,
            payloads,
            self._place["num_experts"],
            max(int(self._counts.max()), 1),
            id_payload=list(self._sent).index("topk_ids"),
            invalid_id=-1,
        )

    def multiply(self, comm: moebit.Comm) -> None:
        """A route's row is zero on all ranks but one, so the sum over ranks only moves it."""
        received = zip(self._sent, self._received, strict=True)
        options = {name: tensor.flatten(0, 1) for name, tensor in received} | self._place
        weights = self._experts.prepared(options)
        self._weighted = moebit.rows_are_weighted(weights, numerics=self._numerics)
        rows = moebit.moe_outputs(None, weights, ["gemm2"], numerics=self._numerics, **options)
        self._rows = comm.combine_rows(rows["gemm2"].view(*self._received[0].shape[:2], -1))

    def finalize(self, y: Tensor) -> None:
        routes = torch.arange(self._ids.numel(), dtype=torch.int32, device=y.device)
        moebit.finalize(
            self._rows.view(-1, y.shape[1]),
            routes.view(self._ids.shape).masked_fill(self._ids < 0, -1),
            None if self._weighted else self._sent["topk_weights"],
            y=y,
            numerics=self._numerics,
        )
