"""torch_layer's layer with what may surround it: a shared expert, latent projections and a norm."""

import torch
from torch_layer import BF16, Layer

import moebit

NORM = {"norm_variant": "single_rounding"}
BLOCKS = {
    "norm": NORM,
    "shared": {"shared_format": None},
    "latent": {"latent_format": "bf16"},
    "latent norms": {"latent_format": "bf16", "latent_norm_eps": 1e-5},
    "quantized latent": {"latent_format": None},
    "all": {"latent_format": "bf16", "shared_format": None, **NORM},
}


def rms_norm(values, weight, eps, style):
    if weight is None:
        return values
    values = values.float()
    unit = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    return (unit.to(style.activation) * weight.float()).to(style.sums)


class Block:
    """Has the interface of `Layer`. A fault acts in the part that `faulty` names."""

    def __init__(self, case, faulty="routed"):
        self.tensors, self.metadata, self.faulty = case.to_torch().tensors, case.metadata, faulty
        self.routed, self.right = Layer(case), None
        self.shared = Layer(case, "shared_") if "shared_w13" in self.tensors else None
        self.latent = Layer(case, "latent_") if "latent_w13" in self.tensors else None
        if self.latent and "w13_global_scale" in self.latent.tensors:  # it has no half for up
            scales = self.latent.tensors["w13_global_scale"]
            self.latent.tensors["w13_global_scale"] = scales.reshape(1, -1)[:, :1]
        self.result = "norm" if "norm_variant" in case.metadata else "y"

    @staticmethod
    def generate(kind, form, **options):
        """A case of that kind, in which a part without a format of its own has `form`."""
        keys = {key: value or form for key, value in BLOCKS[kind].items()}
        case = moebit.Case.generate("moe", format=form, activation="silu", **keys, **options)
        if kind == "latent norms":
            case = case.replace(latent_out_norm_weight=case["latent_in_norm_weight"])
        return case

    def project(self, values, name, style, requantize=True):
        form = self.latent.act_form if requantize else None
        return self.latent.gemm(*self.latent.operand(values, name, style, form), name, 0, style)

    def latent_norm(self, values, side, style):
        weight = self.tensors.get(f"latent_{side}_norm_weight")
        return rms_norm(values, weight, float(self.metadata.get("latent_norm_eps", 1e-6)), style)

    def __call__(self, style, fault=None, requantize=True):
        def part(name, x):
            own = fault if self.faulty == name else None
            return getattr(self, name)(style, own, requantize, x)

        x = self.tensors["x"]
        if self.latent:
            z = self.latent_norm(self.project(x, "w13", style), "in", style)
            s = self.latent_norm(part("routed", z), "out", style)
            y = self.project(s, "w2", style, requantize)
        else:
            y = part("routed", x)
        if self.shared:
            y = (y + part("shared", x)).to(y.dtype)
        if self.result == "norm":
            y = y + self.tensors.get("residual", 0)
            y = rms_norm(
                y, self.tensors["norm_weight"], float(self.metadata.get("eps", 1e-6)), style
            )
        if fault and self.faulty == "result":
            y = fault[1](y)
        return y.to(BF16) if requantize else y

    size_of = Layer.size_of
