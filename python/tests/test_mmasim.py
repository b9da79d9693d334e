"""The tensor-core models against MMA-Sim, which their authors fitted to hardware."""

import os
import sysconfig

import pytest

import moebit

torch = pytest.importorskip("torch")
ROWS, DEPTH = 4000, 128

# accumulate, formats, and MMA-Sim's class, architecture and instruction
INSTRUCTIONS = [
    ("sm80", "bf16 bf16", "MMA", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("sm89", "e4m3 e4m3", "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    ("sm90", "bf16 bf16", "WGMMA", "Hopper", "m64n8k16.f32.bf16.bf16"),
    ("sm90", "e4m3 e4m3", "WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("sm100", "bf16 bf16", "TCGen05MMA", "Blackwell", "m64n8k16.kind::f16.f32.bf16.bf16"),
    ("sm100", "e4m3 e4m3", "TCGen05MMA", "Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e4m3"),
    *(
        ("sm100", formats, "TCGen05MMABlockScale", "Blackwell", f"m128n8{instruction}")
        for formats, instruction in [
            ("mxfp8 mxfp8", "k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
            ("mxfp8 mxfp4", "k32.kind::mxf8f6f4.block32.f32.e4m3.e2m1.ue8m0"),
            ("mxfp4 mxfp4", "k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
            ("nvfp4 nvfp4", "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
        ]
    ),
    *(
        ("sm120", formats, "MMABlockScale", "RTX Blackwell", f"m16n8{instruction}")
        for formats, instruction in [
            ("mxfp8 mxfp4", "k32.kind::mxf8f6f4.block32.f32.e4m3.e2m1.f32.ue8m0"),
            ("nvfp4 nvfp4", "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3"),
        ]
    ),
]


@pytest.fixture(scope="module")
def nv_ptx():
    with pytest.MonkeyPatch.context() as patch:  # its import builds a module with ninja
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        return pytest.importorskip("mmasim.nv_ptx")


def operand(format, generator):
    """Finite elements and scales, spread so widely that the alignment cuts products."""

    def codes(low, high, cols):
        return torch.randint(low, high, (ROWS, cols), generator=generator, dtype=torch.uint8)

    if format == "bf16":
        sizes = torch.exp2(codes(0, 24, DEPTH) - 12.0)
        return (torch.randn(ROWS, DEPTH, generator=generator) * sizes).bfloat16(), None
    data = (codes(0, 127, DEPTH) | codes(0, 2, DEPTH) << 7).view(torch.float8_e4m3fn)
    if format.endswith("fp4"):
        data = codes(0, 256, DEPTH // 2)
    if format == "nvfp4":
        return data, codes(0, 127, DEPTH // 16)
    return data, codes(115, 140, DEPTH // 32) if format.startswith("mx") else None


def simulate(instruction, operands, c):
    for first in range(0, DEPTH, instruction.k):
        elements, scales = [], []
        for data, scale in operands:
            if instruction.k == 32 and data.dtype == torch.uint8:  # a byte each, in bits 5 to 2
                data = torch.stack([data & 15, data >> 4], -1).flatten(1) << 2
            elements.append(columns(data, first, instruction.k))
            if scale is not None:
                scales.append(columns(scale, first, instruction.k).view(instruction.s_type))
        c = instruction.dpa(*elements, c, *scales)
    return c


def columns(tensor, first, count):
    width = tensor.shape[1]
    return tensor[:, first * width // DEPTH : (first + count) * width // DEPTH].contiguous()


@pytest.mark.parametrize(("accumulate", "formats", "kind", "architecture", "name"), INSTRUCTIONS)
def test_sums_have_the_bits_of_mmasim(nv_ptx, accumulate, formats, kind, architecture, name):
    generator = torch.Generator().manual_seed(0)
    (a, a_scale), (b, b_scale) = operands = [operand(f, generator) for f in formats.split()]
    c = torch.randn(ROWS, generator=generator)
    expected = simulate(getattr(nv_ptx, kind)(architecture, name), operands, c)

    def dot(model):
        options = {"a_scale": a_scale, "b_scale": b_scale, "c": c, "pairing": "rows"}
        numerics = moebit.Numerics("exact", accumulate=model)
        return moebit.dot(a, b, *formats.split(), numerics=numerics, **options).view(torch.int32)

    assert torch.equal(dot(accumulate), expected.view(torch.int32))
    assert not torch.equal(dot("exact"), dot(accumulate))
