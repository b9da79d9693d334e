"""Time other MoE kernels on this GPU, the way `moebit bench` times the layer.

Needs PyTorch and `humming-kernels`. Both peers get their routing ready made, which moebit does
not, and neither quantizes activations. Prints one JSON object per row.
"""

import argparse
import json
import statistics
from collections.abc import Callable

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
FLUSH_BYTES = 256 << 20
REPLAYS = 21

Step = Callable[..., torch.Tensor]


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


class Peers:
    def __init__(self, shape: str) -> None:
        self.hidden, intermediate, self.experts, self.top_k = SHAPES[shape]
        self.w13, self.w2 = (
            torch.randn(self.experts, rows, cols, device="cuda", dtype=torch.bfloat16) / cols**0.5
            for rows, cols in ((2 * intermediate, self.hidden), (self.hidden, intermediate))
        )
        self.packed = humming_weights(self.w13), humming_weights(self.w2)
        self.swiglu: Step = torch.compile(swiglu, dynamic=False)
        self.weighted_sum: Step = torch.compile(weighted_sum, dynamic=False)

    def time(self, tokens: int) -> dict[str, float]:
        x = torch.randn(tokens, self.hidden, device="cuda", dtype=torch.bfloat16)
        logits, ids = torch.randn(tokens, self.experts, device="cuda").topk(self.top_k)
        weights = logits.softmax(-1)
        order = ids.flatten().argsort(stable=True)
        sources, places = order // self.top_k, order.argsort().view_as(ids)
        ends = ids.flatten().bincount(minlength=self.experts).cumsum(0).int()
        in_place = torch.arange(ids.numel(), device="cuda").view_as(ids)
        gemm1 = humming_gemm(self.packed[0], ids, self.top_k)
        gemm2 = humming_gemm(self.packed[1], ids, 1)

        def pytorch() -> torch.Tensor:
            h = self.swiglu(torch._grouped_mm(x[sources], self.w13.mT, ends))
            return self.weighted_sum(torch._grouped_mm(h, self.w2.mT, ends), places, weights)

        def humming() -> torch.Tensor:
            return self.weighted_sum(gemm2(self.swiglu(gemm1(x))), in_place, weights)

        h, expected = self.swiglu(gemm1(x)), pytorch().float()
        return {
            "pytorch_bf16": median_us(pytorch),
            "humming": median_us(humming),
            "humming_gemms": median_us(lambda: (gemm1(x), gemm2(h))),
            # Below 0.2, the cost of 4-bit weights; more would mean that Humming is misused.
            "humming_rel_l2": float((humming() - expected).norm() / expected.norm()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", default="1,16,128,1024,8192")
    args = parser.parse_args()
    torch.manual_seed(0)
    peers = Peers(args.shape)
    for tokens in map(int, args.tokens.split(",")):
        print(json.dumps({"shape": args.shape, "tokens": tokens, **peers.time(tokens)}), flush=True)


if __name__ == "__main__":
    main()
