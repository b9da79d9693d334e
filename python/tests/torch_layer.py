"""A layer in plain PyTorch that shares no arithmetic with moebit, in several correct styles and
with faults that the judge's catalogue does not have."""

from dataclasses import dataclass

import torch
from torch.nn import functional

F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Style:
    operands: torch.dtype = F32  # what both operands of a GEMM are decoded to, scales and all
    sums: torch.dtype = F32  # what a GEMM's result is rounded to
    activation: torch.dtype = F32  # of each step of the activation
    weights: torch.dtype = F32  # of the router's softmax
    total: torch.dtype = F32  # of the sum over the experts
    late_scales: bool = False  # global scales multiply the sums, not the operands
    narrow_scales: bool = False  # a scale is rounded to the operands' type before it is applied
    reciprocal: bool = False  # the quantizer multiplies, and does not divide
    tanh: bool = False  # the sigmoid is made from a tanh of 11 bits
    chunk: int = 0  # K is summed in pieces of this length
    pieces: torch.dtype = F64  # what each of those is rounded to
    early_weights: bool = False  # the router's weight multiplies the decoded h, not the row
    whole_softmax: bool = False  # over all experts, and the chosen ones are renormalized
    up_first: bool = False  # (gate * up) * sigmoid(gate), with exp and a division
    narrow_ratio: bool = False  # the quantizer of h divides in BF16

    @property
    def decoding(self):
        return str(self.operands), self.late_scales, self.narrow_scales


STYLES = {
    "float64": Style(F64, F64, F64, F64, F64),
    "float32": Style(),
    "bfloat16": Style(BF16, BF16, BF16),
    "bfloat16 throughout": Style(BF16, BF16, BF16, BF16, BF16),
    "bfloat16 scales": Style(BF16, BF16, BF16, narrow_scales=True),
    "bfloat16 operands": Style(BF16, reciprocal=True),
    "bfloat16 sums": Style(F32, BF16, BF16, total=BF16, late_scales=True),
    "float16": Style(F16, F16, F16),
    "tiled": Style(late_scales=True, reciprocal=True, chunk=64, weights=BF16),
    "fast sigmoid": Style(sums=BF16, tanh=True, late_scales=True, reciprocal=True),
    "weights before GEMM2": Style(BF16, BF16, BF16, total=BF16, early_weights=True),
    "softmax of all": Style(BF16, BF16, BF16, BF16, whole_softmax=True),
    "up first": Style(sums=BF16, activation=BF16, up_first=True, late_scales=True),
    "split K": Style(BF16, BF16, chunk=128, pieces=BF16, total=F16),
    "bfloat16 quantizer": Style(BF16, BF16, BF16, narrow_ratio=True),
}


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def scaled(tensor, index, factor):
    return changed(tensor, index, tensor[index] * factor)


def noisy(tensor, size):
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1))
    return tensor * (1 + size * noise).to(tensor.dtype)


def coarse(tensor, bits, rounding=torch.round):
    fraction, exponent = torch.frexp(tensor.float())
    return torch.ldexp(rounding(fraction * 2**bits) / 2**bits, exponent).to(tensor.dtype)


def neighbours_exchanged(tensor, first):
    return changed(tensor, (..., [first, first + 1]), tensor[..., [first + 1, first]])


ALL = slice(None)
LAST = (..., -1)

# Each fault is the place where it acts, and what it does to the tensor there. `gate`, `up`, `a`
# (the activation), `h` and `rows` are [tokens, slots, columns].
# The judge's limits were set on these,
TUNING_FAULTS = {
    "gate 3% too large": ("gate", lambda g: g * 1.03),
    "noise on up": ("up", lambda u: noisy(u, 0.025)),
    "first channel dropped": ("h", lambda h: changed(h, (..., 0), 0)),
    "first slot 6% too large": ("rows", lambda r: scaled(r, (ALL, 0), 1.06)),
    "noise on the rows": ("rows", lambda r: noisy(r, 0.022)),
    "noise on h": ("h", lambda h: noisy(h, 0.022)),
    "first input dropped": ("x", lambda x: changed(x, (..., 0), 0)),
    "logits 15% too small": ("logits", lambda z: z * 0.85),
}
# and it is measured on these.
FAULTS = {
    "logits 20% too large": ("logits", lambda z: z * 1.2),
    "logits with 4 bits": ("logits", lambda z: coarse(z, 4)),
    "last two weights exchanged": ("weights", lambda w: neighbours_exchanged(w, w.shape[1] - 2)),
    "weights in FP8": ("weights", lambda w: w.to(E4M3).to(w.dtype)),
    "epsilon in the weights' sum": ("weights", lambda w: w / 1.025),
    "weights smoothed": ("weights", lambda w: 0.9 * w + 0.1 / w.shape[1]),
    "last input dropped": ("x", lambda x: changed(x, LAST, 0)),
    "two inputs exchanged": ("x", lambda x: neighbours_exchanged(x, 6)),
    "a block of inputs halved": ("x", lambda x: scaled(x, (..., slice(16, 32)), 0.5)),
    "inputs 1.5% too large": ("x", lambda x: x * 1.015),
    "inputs clipped": ("x", lambda x: x.clamp(-0.8 * x.abs().max(), 0.8 * x.abs().max())),
    "gate with 4 bits": ("gate", lambda g: coarse(g, 4)),
    "gate 2.5% too small": ("gate", lambda g: g * 0.975),
    "offset on the gate": ("gate", lambda g: g + 0.03 * g.std()),
    "two gates exchanged": ("gate", lambda g: neighbours_exchanged(g, 10)),
    "a tile of gates 20% too large": ("gate", lambda g: scaled(g, (..., slice(32, 48)), 1.2)),
    "up in FP8": ("up", lambda u: coarse(u, 4)),
    "offset on up": ("up", lambda u: u + 0.03 * u.std()),
    "up clamped": ("up", lambda u: u.clamp(-2.5 * u.std(), 2.5 * u.std())),
    "one up negated": ("up", lambda u: scaled(u, (..., 5), -1)),
    "small activations flushed": ("a", lambda a: a * (a.abs() > 0.1 * a.std())),
    "negative activations 4% too large": ("a", lambda a: torch.where(a < 0, a * 1.04, a)),
    "activations in FP8": ("a", lambda a: coarse(a, 4)),
    "one slot's activations 8% too small": ("a", lambda a: scaled(a, (ALL, 1), 0.92)),
    "last channel dropped": ("h", lambda h: changed(h, LAST, 0)),
    "two channels exchanged": ("h", lambda h: neighbours_exchanged(h, 20)),
    "a block of h 12% too large": ("h", lambda h: scaled(h, (..., slice(64, 80)), 1.125)),
    "a channel of another slot": ("h", lambda h: changed(h, (..., 3), h[..., 3].roll(1, 1))),
    "one slot 5% too large": ("rows", lambda r: scaled(r, (ALL, 0), 1.05)),
    "rows in FP8": ("rows", lambda r: coarse(r, 4)),
    "a tile of one slot lost": ("rows", lambda r: changed(r, (ALL, -1, slice(0, 16)), 0)),
    "rows leak into the next slot": ("rows", lambda r: r + 0.03 * r.roll(1, 1)),
    "output 2.5% too large": ("y", lambda y: y * 1.025),
    "last column unwritten": ("y", lambda y: changed(y, LAST, 0)),
    "offset on the output": ("y", lambda y: y + 0.025 * y.std(-1, keepdim=True)),
    "columns blurred": ("y", lambda y: y + 0.025 * y.roll(1, -1)),
    "largest weight 6% too small": ("weights", lambda w: scaled(w, (ALL, 0), 0.94)),
    "last token's weights sharpened": (
        "weights",
        lambda w: changed(w, -1, (1.2 * w[-1].log()).softmax(-1)),
    ),
    "small inputs flushed": ("x", lambda x: x * (x.abs() > 0.08 * x.std(-1, keepdim=True))),
    "gate clamped below": ("gate", lambda g: g.clamp(min=-1.2 * g.std())),
    "up 2.5% too large": ("up", lambda u: u * 1.025),
    "odd ups 4% too large": ("up", lambda u: scaled(u, (..., slice(1, None, 2)), 1.04)),
    "activations cut to 5 bits": ("a", lambda a: coarse(a, 5, torch.trunc)),
    "largest activation 10% too small": (
        "a",
        lambda a: torch.where(a.abs() == a.abs().amax(-1, keepdim=True), 0.9 * a, a),
    ),
    "second half of the columns 3% too small": (
        "rows",
        lambda r: r * torch.tensor([1, 0.97]).repeat_interleave(r.shape[-1] // 2),
    ),
    "stale values in the output": (
        "y",
        lambda y: y + 0.025 * y.std(-1, keepdim=True) * noisy(torch.ones_like(y), 1).sub(1),
    ),
}


def round_e2m1(values):
    size = values.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return torch.copysign((size / step).round() * step, values)


def round_e4m3(values):
    return values.clamp(-448, 448).to(E4M3).float()


def quantize(values, form, outer, reciprocal, ratios=F32):
    """Codes and their scales, both of the shape of `values` and without the global scale."""
    values = values.float()
    block = {"nvfp4": 16, "mxfp8": 32, "fp8_block": 128}.get(form, values.shape[-1])
    blocks = values.unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    scale = {
        "nvfp4": lambda: round_e4m3(largest / 6 / outer),
        "mxfp8": lambda: torch.exp2(torch.log2(largest.double() / 448).ceil()).float(),
        "fp8_block": lambda: largest / 448,
        "fp8_token": lambda: largest / 448,
    }.get(form, lambda: torch.ones_like(largest))()
    whole = scale * outer
    ratio = (blocks * (1 / whole) if reciprocal else blocks / whole).nan_to_num(0, 0, 0)
    ratio = ratio.to(ratios).float()
    rounding = {"nvfp4": round_e2m1, "bf16": lambda v: v.bfloat16().float()}.get(form, round_e4m3)
    return rounding(ratio).flatten(-2), scale.expand_as(blocks).flatten(-2)


class Layer:
    """The layer of a case from `Case.generate` with SiLU, softmax routing and no biases, or the
    one expert behind a prefix."""

    result = "y"

    def __init__(self, case, prefix=""):
        tensors = case.to_torch().tensors.items()
        self.tensors = {n.removeprefix(prefix): t for n, t in tensors if n.startswith(prefix)}
        self.form = case.metadata[f"{prefix}format"]
        self.act_form = case.metadata[f"{prefix}act_format"]
        if prefix:
            ones = torch.ones(len(case["x"]), 1)
            self.tensors |= {"topk_ids": 0 * ones.long(), "topk_weights": ones}
        self.top_k = int(case.metadata.get("top_k", 0))
        self.decoding, self.matrices, self.right = None, {}, None

    def matrix(self, name, expert):
        """Codes, their scales, and a global scale for each row."""
        data = self.tensors[name][expert]
        if data.dtype == torch.uint8:
            data = torch.stack([data & 15, data >> 4], -1).flatten(-2).int()
            data = torch.cat([E2M1, -E2M1])[data]
        codes, scale = data.float(), torch.ones(1, 1)
        if f"{name}_scale" in self.tensors:
            scale = self.tensors[f"{name}_scale"][expert]
            if self.form.startswith("mx"):
                scale = torch.exp2(scale.view(torch.uint8).float() - 127)
            elif self.form == "nvfp4":
                scale = scale.view(E4M3).float()
            scale = scale.reshape(len(scale), -1)
        for axis in range(2):
            scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
        outer = self.tensors.get(f"{name}_global_scale", torch.ones(expert + 1))[expert].flatten()
        return codes, scale, outer.repeat_interleave(len(codes) // len(outer))[:, None]

    @staticmethod
    def decoded(codes, scale, outer, style):
        scale = scale if style.late_scales else scale * outer
        if style.narrow_scales:
            scale = scale.to(style.operands)
        return (codes * scale).to(style.operands)

    def gemm(self, operand, outer, name, expert, style):
        wide = F64 if style.operands == F64 else F32
        if self.decoding != style.decoding:
            self.decoding, self.matrices = style.decoding, {}
        if (name, expert) not in self.matrices:
            codes, scale, factor = self.matrix(name, expert)
            self.matrices[name, expert] = (
                self.decoded(codes, scale, factor, style).to(wide),
                factor.T,
            )
        matrix, factor = self.matrices[name, expert]
        pieces = (
            side.to(wide).split(style.chunk or side.shape[1], 1) for side in (operand, matrix)
        )
        sums = sum((a @ b.T).to(style.pieces).to(wide) for a, b in zip(*pieces, strict=True))
        return (sums * (factor * outer) if style.late_scales else sums).to(style.sums)

    def experts(self, operand, outer, name, ids, style):
        """`operand` has a row for each route."""
        out = torch.empty(*ids.shape, self.tensors[name].shape[1], dtype=style.sums)
        for expert in ids.unique().tolist():
            out[ids == expert] = self.gemm(operand[ids == expert], outer, name, expert, style)
        return out

    def operand(self, values, name, style, form):
        outer = self.tensors.get(f"{name}_input_scale", torch.ones(1)).max()
        if form is None:
            return (values / outer if style.late_scales else values).to(style.operands), outer
        ratios = BF16 if style.narrow_ratio and name == "w2" else F32
        codes, scales = quantize(values, form, outer, style.reciprocal, ratios)
        return self.decoded(codes, scales, outer, style), outer

    def __call__(self, style, fault=None, requantize=True, x=None):
        def at(place, tensor):
            return fault[1](tensor) if fault and fault[0] == place else tensor

        if "logits" in self.tensors:
            logits = at("logits", self.tensors["logits"])
            chosen, ids = logits.topk(self.top_k)
            weights = chosen.float().softmax(-1)
            if style.whole_softmax:
                weights = logits.float().softmax(-1).to(style.weights).gather(-1, ids)
                weights = weights / weights.sum(-1, keepdim=True)
        else:
            ids, weights = self.tensors["topk_ids"], self.tensors["topk_weights"]
        weights = at("weights", weights.to(style.weights))
        x, outer = self.operand(self.tensors["x"] if x is None else x, "w13", style, self.act_form)
        x = at("x", x)[:, None].expand(*ids.shape, -1)
        gate, up = self.experts(x, outer, "w13", ids, style).to(style.activation).chunk(2, -1)
        gate, up = at("gate", gate), at("up", up)
        if style.tanh:
            activation = gate * (0.5 * coarse(torch.tanh(0.5 * gate), 11) + 0.5) * up
        elif style.up_first:
            activation = gate * up / (1 + torch.exp(-gate))
        else:
            activation = functional.silu(gate) * up
        form = self.act_form if requantize else None
        h, outer = self.operand(at("a", activation), "w2", style, form)
        h = at("h", h)
        if style.early_weights:
            h, weights = (h * weights[..., None]).to(h.dtype), torch.ones_like(weights)
        rows = at("rows", self.experts(h, outer, "w2", ids, style))
        y = sum(
            (weights[:, k, None].float() * rows[:, k]).to(style.total) for k in range(ids.shape[1])
        )
        return at("y", y).bfloat16() if requantize else at("y", y)

    def size_of(self, fault):
        """How far the fault would move y if nothing were requantized."""
        if self.right is None:
            self.right = self(Style(), requantize=False)
        wrong = self(Style(), fault, requantize=False)
        return float((wrong - self.right).norm() / self.right.norm())
