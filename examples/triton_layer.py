"""An NVFP4 mixture-of-experts layer in Triton, as a kernel for `moebit check` to judge.

    moebit gen moe --strict -o case.safetensors
    python examples/triton_layer.py case.safetensors out.safetensors --bug gate-scale
    moebit check out.safetensors

It shares no code with moebit, and is written for clarity. It also serves as the --command of
`moebit shrink` and `moebit fuzz`. Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
import triton.language as tl
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

BUGS = {
    "gate-scale": "the gate's global scale is used for up too",
    "scale-cast": "block scales are truncated to E4M3",
    "row-mask": "the last row of a full tile is not stored",
}
TILE_M, TILE_N, TILE_K = 16, 64, 64
DECLINED = 3  # tells moebit that the kernel does not take such a case
# Each key that the kernel reads, and the values that it takes. None is the default.
SUPPORTED: dict[str, set[str | None]] = {
    "op": {"moe"},
    "format": {"nvfp4"},
    "act_format": {"nvfp4"},
    "activation": {"silu"},
    "routing_method": {None, "default", "renormalize"},
}
IGNORED = {"moebit", "inputs", "numerics", "num_experts", "top_k"}


@triton.jit
def e4m3_value(byte: tl.tensor) -> tl.tensor:
    # In FP16's fields, the exponent is biased by 8 more.
    return (byte.to(tl.int16) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def e4m3_byte(value: tl.tensor, truncate: tl.constexpr) -> tl.tensor:
    """Of a value that is not negative. Times 2^-120, E4M3's fields lie in those of fp32."""
    bits = (tl.minimum(value, 448.0) * 2.0**-60 * 2.0**-60).to(tl.int32, bitcast=True)
    if not truncate:
        bits += 0x7FFFF + ((bits >> 20) & 1)
    return (bits >> 20).to(tl.uint8)


@triton.jit
def e2m1_code(value: tl.tensor) -> tl.tensor:
    size = tl.abs(value)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return code + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(value < 0, 8, 0)


@triton.jit
def quantize_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, g: float, count: int, truncate: tl.constexpr
) -> None:
    """Each program takes 64 of the `count` blocks of 16 values. `g` is the encode scale."""
    block = tl.program_id(0) * 64 + tl.arange(0, 64)
    pair = block[:, None] * 8 + tl.arange(0, 8)[None, :]
    live = block[:, None] < count
    even = tl.load(x + 2 * pair, live, 0.0).to(tl.float32)
    odd = tl.load(x + 2 * pair + 1, live, 0.0).to(tl.float32)
    amax = tl.max(tl.maximum(tl.abs(even), tl.abs(odd)), axis=1)
    byte = e4m3_byte(amax * g / 6, truncate)
    factor = tl.where(byte == 0, 0.0, g / tl.maximum(e4m3_value(byte), 2.0**-9))[:, None]
    tl.store(codes + pair, e2m1_code(even * factor) | (e2m1_code(odd * factor) << 4), live)
    tl.store(scales + block, byte, block < count)


@triton.jit
def load_tile(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, cols: tl.tensor, k: int
) -> tl.tensor:
    """Elements times their block scales, which FP16 holds exactly. A row of -1 is zero."""
    at = rows[:, None].to(tl.int64) * k + cols[None, :]
    live = (rows[:, None] >= 0) & (cols[None, :] < k)
    code = (tl.load(codes + at // 2, live, 0).to(tl.int32) >> (cols[None, :] % 2 * 4)) & 15
    half = (((code & 7) << 9) | ((code & 8) << 12)).to(tl.int16).to(tl.float16, bitcast=True)
    scale = e4m3_value(tl.load(scales + at // 16, live, 0))
    return (half.to(tl.float32) * 16384 * scale).to(tl.float16)


@triton.jit
def gemm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    a_rows: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    alphas: tl.tensor,
    tile_experts: tl.tensor,
    out: tl.tensor,
    n: int,
    k: int,
    stored_rows: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    steps: tl.constexpr,
) -> None:
    """One tile of one expert. `alphas` has a factor for each half of an expert's columns."""
    expert = tl.load(tile_experts + tl.program_id(0))
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)
    cols = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    sources = tl.load(a_rows + rows)
    w_rows = tl.where(cols < n, expert * n + cols, -1)
    sums = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(steps):
        inner = step * tile_k + tl.arange(0, tile_k)
        weights = load_tile(w, w_scale, w_rows, inner, k)
        sums = tl.dot(load_tile(a, a_scale, sources, inner, k), tl.trans(weights), sums)
    alpha = tl.load(alphas + 2 * expert + (2 * cols >= n).to(tl.int32))
    live = (tl.arange(0, tile_m)[:, None] < stored_rows) & (cols[None, :] < n)
    tl.store(out + rows[:, None].to(tl.int64) * n + cols[None, :], sums * alpha[None, :], live)


@triton.jit
def swiglu_kernel(gemm1: tl.tensor, h: tl.tensor, width: int) -> None:
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * 256 + tl.arange(0, 256)
    gate = tl.load(gemm1 + 2 * row * width + cols, cols < width, 0.0)
    up = tl.load(gemm1 + (2 * row + 1) * width + cols, cols < width, 0.0)
    tl.store(h + row * width + cols, gate * tl.sigmoid(gate) * up, cols < width)


@dataclass
class Tiles:
    """The routes sorted by expert, with each expert's rows padded to whole tiles."""

    experts: Tensor  # of each tile
    tokens: Tensor  # of each row, or -1
    places: Tensor  # [T, K]: each route's row, or -1


def route(case: dict[str, Tensor], keys: dict[str, str]) -> tuple[Tensor, Tensor]:
    if "topk_ids" in case:
        return case["topk_ids"], case["topk_weights"].float()
    weights, ids = case["logits"].float().softmax(-1).topk(int(keys["top_k"]))
    if keys["routing_method"] == "renormalize":
        weights /= weights.sum(-1, keepdim=True)
    return ids, weights


def dispatch(ids: Tensor, expert_count: int) -> Tiles:
    places = torch.full_like(ids, -1, dtype=torch.int32)
    experts: list[int] = []
    tokens: list[int] = []
    for expert in range(expert_count):
        chosen = ids == expert
        mine = chosen.nonzero()[:, 0].tolist()
        places[chosen] = len(tokens) + torch.arange(len(mine)).to(places)
        experts += [expert] * triton.cdiv(len(mine), TILE_M)
        tokens += mine + [-1] * (-len(mine) % TILE_M)
    return Tiles(places.new_tensor(experts), places.new_tensor(tokens), places)


def quantize(x: Tensor, decode: float, bug: str | None) -> tuple[Tensor, Tensor]:
    codes = x.new_empty((x.shape[0], x.shape[1] // 2), dtype=torch.uint8)
    scales = x.new_empty((x.shape[0], x.shape[1] // 16), dtype=torch.uint8)
    grid = (triton.cdiv(scales.numel(), 64),)
    quantize_kernel[grid](x.float(), codes, scales, 1 / decode, scales.numel(), bug == "scale-cast")
    return codes, scales


def gemm(
    a: tuple[Tensor, Tensor],
    a_rows: Tensor,
    w: tuple[Tensor, Tensor],
    alphas: Tensor,
    tiles: Tiles,
    stored_rows: int = TILE_M,
) -> Tensor:
    n, k = w[0].shape[1], 2 * w[0].shape[2]
    out = alphas.new_zeros((len(a_rows), n))
    w_bytes = [tensor.view(torch.uint8) for tensor in w]
    alphas = alphas.reshape(len(w[0]), -1).expand(-1, 2).contiguous()
    sizes = (n, k, stored_rows, TILE_M, TILE_N, TILE_K, triton.cdiv(k, TILE_K))
    grid = (len(tiles.experts), triton.cdiv(n, TILE_N))
    gemm_kernel[grid](*a, a_rows, *w_bytes, alphas, tiles.experts, out, *sizes)
    return out


def layer(case: dict[str, Tensor], keys: dict[str, str], bug: str | None) -> dict[str, Tensor]:
    """The output and the intermediates, whose rows are in the order of the tiles."""
    ids, weights = route(case, keys)
    tiles = dispatch(ids, len(case["w2"]))
    x_decode, h_decode = (case[f"{w}_input_scale"].max().item() for w in ("w13", "w2"))

    x = quantize(case["x"], x_decode, bug)
    alphas = case["w13_global_scale"].reshape(len(case["w13"]), -1) * x_decode
    if bug == "gate-scale":
        alphas = alphas[:, 0]
    gemm1 = gemm(x, tiles.tokens, (case["w13"], case["w13_scale"]), alphas, tiles)

    rows, width = len(gemm1), gemm1.shape[1] // 2
    activation = gemm1.new_empty((rows, width))
    swiglu_kernel[rows, triton.cdiv(width, 256)](gemm1, activation, width)
    h = quantize(activation, h_decode, bug)

    own_rows = torch.arange(rows).to(tiles.tokens)
    alphas = case["w2_global_scale"] * h_decode
    stored_rows = TILE_M - 1 if bug == "row-mask" else TILE_M
    gemm2 = gemm(h, own_rows, (case["w2"], case["w2_scale"]), alphas, tiles, stored_rows).bfloat16()

    terms = torch.nn.functional.pad(gemm2, (0, 0, 0, 1))[tiles.places]  # -1 finds a row of zeros
    return {
        "out.topk_ids": ids.int().clone(),
        "out.topk_weights": weights.clone(),
        "out.expanded_idx_to_permuted_idx": tiles.places,
        "out.x": x[0],
        "out.x_scale": x[1],
        "out.gemm1": gemm1,
        "out.h": h[0],
        "out.h_scale": h[1],
        "out.gemm2": gemm2,
        "out.y": (terms.float() * weights[..., None]).sum(1).bfloat16(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Adds a Triton layer's result to a case.")
    parser.add_argument("case", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--bug", choices=BUGS, help="; ".join(map(": ".join, BUGS.items())))
    parser.add_argument("--stages", action="store_true", help="store the intermediates too")
    args = parser.parse_args()

    with safe_open(args.case, "pt") as file:
        keys = file.metadata()
    for key in sorted((keys.keys() | SUPPORTED.keys()) - IGNORED):
        if keys.get(key) not in SUPPORTED.get(key, ()):
            print(f"this kernel does not take {key}={keys.get(key)}", file=sys.stderr)
            sys.exit(DECLINED)
    case = load_file(args.case, device="cuda" if torch.cuda.is_available() else "cpu")
    case = {name: tensor for name, tensor in case.items() if not name.startswith("out.")}
    results = layer(case, keys, args.bug)
    save_file(case | (results if args.stages else {"out.y": results["out.y"]}), args.out, keys)


if __name__ == "__main__":
    main()
