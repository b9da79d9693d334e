"""Time other MoE kernels on this GPU, the way `moebit bench` times the layer.

Needs PyTorch, `humming-kernels` and `sgl-deep-gemm`. The peers get their routing ready made, which
moebit does not, and only DeepGEMM quantizes activations. Prints one JSON object per row.
"""

import argparse
import json
import statistics
from collections.abc import Callable

import deep_gemm
import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

# hidden, intermediate, experts, top-k
SHAPES = {"qwen3-30b": (2048, 768, 128, 8), "deepseek-ep8": (7168, 2048, 32, 8)}
NVFP4 = {
    "dtype": "float4e2m1",
    "group_size": 16,
    "scale_dtype": "float8e4m3",
    "scale_2_type": "tensor",
}
FP8_BLOCK = 128
FLUSH_BYTES = 256 << 20
REPLAYS = 21

Step = Callable[..., torch.Tensor]
Quantized = tuple[torch.Tensor, torch.Tensor]


def median_us(run: Callable[[], object]) -> float:
    """Graph replays, each after a read that clears L2."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for start, end in spans:
        flush.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(1e3 * statistics.median(start.elapsed_time(end) for start, end in spans))


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).bfloat16()


def weighted_sum(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows[places].float() * weights[..., None]).sum(1).bfloat16()


def humming_weights(weights: torch.Tensor) -> HummingLayer:
    experts, rows, cols = weights.shape
    layer = HummingLayer(rows, cols, dict(NVFP4), num_experts=experts).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    return layer


def humming_gemm(layer: HummingLayer, ids: torch.Tensor, routes_per_row: int) -> Step:
    """With the tiles that Humming's own heuristics choose."""
    tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type="indexed")
    _, _, order, experts, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return lambda rows: layer(
        rows,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=routes_per_row,
        compute_config={"gemm_type": "indexed"},
        tuning_config=tuning,
    )


def fp8_rows(x: torch.Tensor) -> Quantized:
    blocks = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def fp8_weights(weights: torch.Tensor) -> Quantized:
    tiles = weights.unflatten(2, (-1, FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = tiles.abs().amax((2, 4), keepdim=True).float() / 448
    return (tiles / scales).to(torch.float8_e4m3fn).view(weights.shape), scales.squeeze((2, 4))


def deepgemm(rows: Quantized, weights: Quantized, experts: torch.Tensor) -> torch.Tensor:
    out = rows[0].new_empty(len(experts), weights[0].shape[1], dtype=torch.bfloat16)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, weights, out, experts)
    return out


def distance(y: torch.Tensor, expected: torch.Tensor) -> float:
    """Below 0.2, the cost of narrow formats; more would mean that a peer is misused."""
    return float((y.float() - expected.float()).norm() / expected.float().norm())


class Batch:
    """Random tokens, and their routes sorted by expert."""

    def __init__(self, tokens: int, hidden: int, experts: int, top_k: int) -> None:
        self.x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
        logits, self.ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
        self.weights = logits.softmax(-1)
        order = self.ids.flatten().argsort(stable=True)
        self.sources, self.places = order // top_k, order.argsort().view_as(self.ids)
        self.counts = self.ids.flatten().bincount(minlength=experts)
        self.ends = self.counts.cumsum(0).int()


class Peers:
    def __init__(self, shape: str) -> None:
        self.hidden, intermediate, self.experts, self.top_k = SHAPES[shape]
        self.w13, self.w2 = (
            torch.randn(self.experts, rows, cols, device="cuda", dtype=torch.bfloat16) / cols**0.5
            for rows, cols in ((2 * intermediate, self.hidden), (self.hidden, intermediate))
        )
        self.packed = humming_weights(self.w13), humming_weights(self.w2)
        self.fp8 = fp8_weights(self.w13), fp8_weights(self.w2)
        self.swiglu: Step = torch.compile(swiglu, dynamic=False)
        self.weighted_sum: Step = torch.compile(weighted_sum, dynamic=False)
        self.fp8_rows = torch.compile(fp8_rows, dynamic=False)
        self.fp8_swiglu = torch.compile(lambda sums: fp8_rows(swiglu(sums)), dynamic=False)

    def pytorch(self, batch: Batch) -> torch.Tensor:
        h = self.swiglu(torch._grouped_mm(batch.x[batch.sources], self.w13.mT, batch.ends))
        rows = torch._grouped_mm(h, self.w2.mT, batch.ends)
        return self.weighted_sum(rows, batch.places, batch.weights)

    def time_humming(self, batch: Batch) -> dict[str, float]:
        in_place = torch.arange(batch.ids.numel(), device="cuda").view_as(batch.ids)
        gemm1 = humming_gemm(self.packed[0], batch.ids, self.top_k)
        gemm2 = humming_gemm(self.packed[1], batch.ids, 1)

        def layer() -> torch.Tensor:
            return self.weighted_sum(gemm2(self.swiglu(gemm1(batch.x))), in_place, batch.weights)

        h = self.swiglu(gemm1(batch.x))
        return {
            "humming": median_us(layer),
            "humming_gemms": median_us(lambda: (gemm1(batch.x), gemm2(h))),
            "humming_rel_l2": distance(layer(), self.pytorch(batch)),
        }

    def time_deepgemm(self, batch: Batch) -> dict[str, float]:
        """Each expert's rows are padded to whole tiles, with copies of the first token."""
        tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
        padding = -batch.counts % tile
        places = batch.places + (padding.cumsum(0) - padding)[batch.ids]
        experts = torch.repeat_interleave(batch.counts + padding).int()
        sources = torch.zeros_like(experts)
        sources[places] = torch.arange(len(places), device="cuda", dtype=torch.int32)[:, None]

        def gather() -> Quantized:
            codes, scales = self.fp8_rows(batch.x)
            return codes.view(torch.int64)[sources].view(codes.dtype), scales[sources]

        def layer() -> torch.Tensor:
            h = self.fp8_swiglu(deepgemm(gather(), self.fp8[0], experts))
            return self.weighted_sum(deepgemm(h, self.fp8[1], experts), places, batch.weights)

        x = gather()
        h = self.fp8_swiglu(deepgemm(x, self.fp8[0], experts))
        return {
            "deepgemm": median_us(layer),
            "deepgemm_gemms": median_us(
                lambda: (deepgemm(x, self.fp8[0], experts), deepgemm(h, self.fp8[1], experts))
            ),
            "deepgemm_rel_l2": distance(layer(), self.pytorch(batch)),
        }

    def time(self, tokens: int) -> dict[str, float]:
        batch = Batch(tokens, self.hidden, self.experts, self.top_k)
        return {
            "pytorch_bf16": median_us(lambda: self.pytorch(batch)),
            **self.time_humming(batch),
            **self.time_deepgemm(batch),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", default="1,16,128,1024,8192")
    args = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64
    peers = Peers(args.shape)
    for tokens in map(int, args.tokens.split(",")):
        torch.manual_seed(tokens)
        print(json.dumps({"shape": args.shape, "tokens": tokens, **peers.time(tokens)}), flush=True)


if __name__ == "__main__":
    main()
