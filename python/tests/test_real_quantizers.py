"""Other projects' quantizers under the fuzzer. Each gets its recipe's name, or a true finding."""

import re

import pytest

import moebit
from moebit.testing import Mismatch, check_kernel

torch = pytest.importorskip("torch")

ROUNDS = 40
MX = ("mxfp4", "mxfp8")


def as_results(codes, scales):
    codes = codes if codes.dtype == torch.float8_e4m3fn else codes.view(torch.uint8)
    return {"x": codes, "x_scale": scales.view(torch.uint8)}


def decline_fp16(case):
    if case["x"].dtype == torch.float16:
        raise NotImplementedError("torchao refuses FP16")


def torchao_mx(mode):
    def quantize(case):
        mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
        decline_fp16(case)
        fp4 = case.metadata["format"] == "mxfp4"
        element = torch.float4_e2m1fn_x2 if fp4 else torch.float8_e4m3fn
        scales, codes = mx.to_mx(case["x"], element, 32, mx.ScaleCalculationMode[mode])
        return as_results(codes, scales)

    return quantize


def torchao_nvfp4(case):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    decline_fp16(case)
    scales, codes = nvfp4.nvfp4_quantize(case["x"], 16, 1 / case["global_scale"][0])
    return as_results(codes, scales)


def torchao_fp8(case):
    tool = pytest.importorskip("torchao.quantization.quant_primitives")
    x, format = case["x"], case.metadata["format"]
    block = {"fp8_tensor": x.shape, "fp8_token": (1, x.shape[1]), "fp8_block": (1, 128)}[format]
    scales = tool._choose_scale_float8(x, list(block))
    codes = tool._quantize_affine_float8(x, scales)
    return {"x": codes, "x_scale": scales.flatten() if format == "fp8_tensor" else scales}


def modelopt(case):
    if not hasattr(torch.jit, "script"):  # ModelOpt 0.49 decorates a function with it
        torch.jit.script = lambda function: function
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")
    x, format = case["x"], case.metadata["format"]
    if format == "nvfp4":
        decode = 1 / case["global_scale"][0]
        made, scales, _ = tensors.NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=decode)
    elif format == "mxfp4":
        made, scales = tensors.MXFP4QTensor.quantize(x, 32)
    else:
        made, scales = tensors.MXFP8QTensor.quantize(x)
    return as_results(made._quantized_data, scales.reshape(len(x), -1))


def compressed_tensors(case):
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    x, format = case["x"], case.metadata["format"]
    scheme = tool.preset_name_to_scheme(format.upper(), ["Linear"])
    encode = case["global_scale"] if format == "nvfp4" else None
    blocks = x.unflatten(1, (-1, scheme.weights.group_size))
    scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, encode)
    state = {"weight": x, "weight_scale": scales}
    state |= {} if encode is None else {"weight_global_scale": encode}
    name = f"{format}-quantized" if format == "mxfp8" else f"{format}-pack-quantized"
    made = BaseCompressor.get_value_from_registry(name).compress(state, scheme)
    return as_results(made.get("weight_packed", made.get("weight")), made["weight_scale"])


def linear_only(quantize):
    def kernel(case):
        if case.metadata.get("scale_layout", "linear") != "linear":
            raise NotImplementedError("swizzled scales")
        return quantize(case)

    return kernel


def search(quantize, format):
    return check_kernel(
        linear_only(quantize), "quantize", device="cpu", rounds=ROUNDS, format=format
    )


def finding(quantize, format):
    with pytest.raises(Mismatch) as caught:
        search(quantize, format)
    return caught.value


def stored_values(case):
    return moebit.dequantize(case["out.x"], case["out.x_scale"], format=case.metadata["format"])


@pytest.mark.parametrize(
    ("quantize", "format", "recipe"),
    [
        (torchao_nvfp4, "nvfp4", "torchao"),
        (modelopt, "nvfp4", "modelopt"),
        (modelopt, "mxfp4", "modelopt"),
        (modelopt, "mxfp8", "rceil"),
        (compressed_tensors, "nvfp4", "compressed_tensors"),
    ],
)
def test_a_right_quantizer_gets_its_recipes_name(quantize, format, recipe):
    report = search(quantize, format)
    assert report.recipes == {format: [recipe]}
    assert report.passed and report.random_passed >= ROUNDS * (0.8 if report.declined else 1)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_token", "fp8_block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_torchao_fp8_is_right_but_for_zeros(format, dtype):
    def judged(x):
        case = moebit.Case("quantize", x=x, format=format)
        return case.with_results(torchao_fp8(case.to_torch())).judge()

    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    for size in (1, 2**-12):
        assert judged(x * size).verdict == "identical"
    assert judged(x * 0).verdict == "wrong"


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "EVEN", "RCEIL"])
def test_torchao_mx_is_wrong_only_under_the_least_scale(mode, format):
    """It stores 2^-127, but divides by 2^-126, or for RCEIL by 1."""
    found = finding(torchao_mx(mode), format)
    recipe = "ocp" if mode == "FLOOR" else mode.lower()
    assert (found.kind, found.others) == ("Q4" if mode == "RCEIL" else "Q9", [])
    assert re.match(rf"out.x: the scales follow the recipe {recipe}\b", found.judgement.detail)
    assert "scale byte 0 (5.877e-39), expected byte 0" in str(found)
    least = found.case["out.x_scale"].repeat(32, 1) == 0
    largest = abs(found.case["x"].astype("d"))[least].max()
    assert abs(stored_values(found.case).astype("d"))[least].max() < 0.7 * largest

    case = moebit.Case.generate("quantize", format=format, recipe=recipe, data="spread")
    assert case.with_results(torchao_mx(mode)(case.to_torch())).judge().verdict == "identical"


@pytest.mark.parametrize("format", MX)
def test_compressed_tensors_loses_the_largest_blocks(format):
    """Their maximum rounds up to infinity, and the scale is then stored as 1."""
    found = finding(compressed_tensors, format)
    assert found.kind == "B7"
    assert all(other.case["x"].dtype == "float16" for other in found.others)
    assert "the nearest is compressed_tensors" in str(found)
    assert abs(found.case["x"].astype("d")).max() > 1e38
    assert abs(stored_values(found.case)).max() == 0
