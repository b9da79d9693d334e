"""The stand-in's quantizers, layout functions and norms."""

from pathlib import Path

import pytest
from flashinfer_engine import E4M3, LINEAR, c_results, fi, random, shuffled, torch, up_first
from support import assert_same_bits

import moebit
from moebit.flashinfer import _arithmetic

VECTORS = Path(__file__).parents[3] / "tests" / "vectors"
RECORDED = sorted(VECTORS.glob("quantize/*[vx]fp[48]-flashinfer*"))


def vector(path):
    return moebit.Case.load(VECTORS / path).to_torch()


def assert_same_bytes(got, expected):
    assert_same_bits(got.view(torch.uint8).flatten(), expected.view(torch.uint8).flatten())


def test_the_recordings_are_there():
    assert len(RECORDED) > 25


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_quantizers_give_the_recorded_bytes(path, monkeypatch):
    case = vector(path)
    keys, x = case.metadata, case["x"]
    switches = {
        "DISABLE_FP4_QUANT_FAST_MATH": "ieee" in keys["recipe"],
        "NVFP4_4OVER6": "4over6" in keys["recipe"],
        "NVFP4_4OVER6_ERR_USE_FAST_MATH": keys.get("error_domain") == "scaled",
        "NVFP4_4OVER6_E4M3_USE_256": keys.get("scale_max") == "256",
    }
    for name, value in switches.items():
        monkeypatch.setenv(f"FLASHINFER_{name}", str(int(value)))
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6_ERR_MODE", keys.get("error_metric", "mae").upper())
    layout = fi.SfLayout[f"layout_{keys['scale_layout']}"]
    if keys["format"] == "mxfp8":
        got = fi.mxfp8_quantize(
            x, alignment=int(keys.get("alignment", 32)), sf_swizzle_layout=layout
        )
        assert got[0].dtype == E4M3 and got[1].ndim == 1
    elif keys["format"] == "mxfp4":
        got = fi.mxfp4_quantize(x, sfLayout=layout)
    elif "per_token_base" in keys:
        got = fi.nvfp4_quantize(x, float(keys["per_token_base"]), layout, per_token_activation=True)
    else:
        got = fi.nvfp4_quantize(x, case["global_scale"], layout)
        assert got[1].shape == case["out.x_scale"].shape
    assert len(got) == len(case.results)
    for tensor, name in zip(got, ("x", "x_scale", "token_scale"), strict=False):
        assert_same_bytes(tensor, case.results[name])


def test_the_backends_differ_where_a_scale_underflows():
    x, scale = torch.full((1, 16), 1e-6, dtype=torch.bfloat16), torch.ones(1)
    assert fi.fp4_quantize(x, scale)[0].unique().tolist() == [0x77]
    assert fi.fp4_quantize(x, scale, backend="cute-dsl")[0].unique().tolist() == [0]


def test_forms_of_the_input_and_of_the_global_scale():
    x, scale = random(6, 64), torch.tensor(300.0)
    data, linear = fi.fp4_quantize(x, scale, is_sf_swizzled_layout=False)
    batched = fi.fp4_quantize(x.view(2, 3, 64), scale, is_sf_swizzled_layout=False)
    assert_same_bits(batched[0], data.view(2, 3, 32))
    assert_same_bits(batched[1], linear)
    transposed = fi.fp4_quantize(x.t(), scale, is_sf_swizzled_layout=False)
    assert_same_bits(transposed[0].t(), data)
    assert_same_bits(transposed[1].t(), linear)
    inverse = fi.fp4_quantize(x, torch.tensor(1 / 256), is_global_scale_inversed=True)
    assert_same_bits(inverse[1], fi.fp4_quantize(x, torch.tensor(256.0))[1])
    by_row = fi.fp4_quantize(x, torch.tensor([300.0] * 5 + [7.0]))
    last = fi.fp4_quantize(x[5:], torch.tensor(7.0), is_sf_swizzled_layout=False)
    assert_same_bits(by_row[0], torch.cat([data[:5], last[0]]))
    assert_same_bytes(by_row[1], fi.block_scale_interleave(torch.cat([linear[:5], last[1]])))
    assert fi.fp4_quantize(x[:0], scale, is_sf_swizzled_layout=False)[1].shape == (0, 4)


def test_do_shuffle_moves_rows_and_all_their_scales():
    x = random(128, 64)
    data, scales, rows = fi.nvfp4_quantize(x, 1 / 2688, LINEAR, per_token_activation=True)
    moved = fi.nvfp4_quantize(x, 1 / 2688, do_shuffle=True, per_token_activation=True)
    assert_same_bits(moved[0], fi.shuffle_matrix_a(data, 128))
    assert_same_bits(moved[1], fi.shuffle_matrix_sf_a(scales, 128).view(128, 4))
    assert_same_bits(moved[2], fi.shuffle_matrix_a(rows[:, None], 128)[:, 0])


@pytest.mark.parametrize("layout", fi.SfLayout)
def test_dequantizers_invert_what_is_exact(layout):
    x = (
        torch.tensor([0, 0.5, -1, 1.5, 2, -3, 4, 6] * 12).repeat(9, 1)
        * 2 ** torch.arange(9)[:, None]
    )
    half = x.bfloat16()
    assert_same_bits(fi.mxfp4_dequantize(*fi.mxfp4_quantize(half, sfLayout=layout), layout), x)
    data, scales = fi.mxfp8_quantize(half, sf_swizzle_layout=layout)
    assert_same_bits(fi.mxfp8_dequantize_host(data, scales, sf_swizzle_layout=layout), x)
    data, scales = fi.nvfp4_quantize(half, torch.tensor(0.25), layout)
    flags = (layout != LINEAR, layout == fi.SfLayout.layout_8x4)
    values = fi.e2m1_and_ufp8sf_scale_to_float(data, scales, torch.tensor(4.0), 16, 1, *flags)
    assert_same_bits(values, x)


def test_grouped_quantizers_treat_each_matrix_alone():
    x, mask, scales = (
        random(2, 5, 64),
        torch.tensor([5, 2], dtype=torch.int32),
        torch.tensor([9.0, 300]),
    )
    data, views = fi.scaled_fp4_grouped_quantize(x, mask, scales)
    assert_same_bits(data[..., 1], fi.fp4_quantize(x[1], scales[1])[0])
    assert_same_bytes(views.permute(5, 2, 4, 0, 1, 3)[1], fi.fp4_quantize(x[1], scales[1])[1])
    assert_same_bytes(
        fi.nvfp4_batched_quantize(x, scales[0])[1][1], fi.fp4_quantize(x[1], scales[0])[1]
    )
    assert_same_bits(fi.mxfp8_grouped_quantize(x, mask)[0][:, :64, 1], fi.mxfp8_quantize(x[1])[0])
    gate, up = x.double().chunk(2, -1)
    # A model of approximate instructions is within one rounding to BF16 of the true value.
    torch.testing.assert_close(
        fi.silu_and_mul(x).double(), gate * gate.sigmoid() * up, rtol=2**-8, atol=0
    )


X, ONE = random(2, 64), torch.ones(1)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (NotImplementedError, "16 or 32", lambda: fi.fp4_quantize(X, ONE, 8)),
        (NotImplementedError, "E4M3 scales on blocks of 32", lambda: fi.fp4_quantize(X, ONE, 32)),
        (NotImplementedError, "float8", lambda: fi.fp4_quantize(X.to(E4M3), ONE)),
        (AssertionError, "24 columns", lambda: fi.fp4_quantize(X[:, :24], ONE)),
        (RuntimeError, "needs a global scale", lambda: fi.fp4_quantize(X)),
        (RuntimeError, "3 elements", lambda: fi.fp4_quantize(X, torch.ones(3))),
        (ValueError, "backend", lambda: fi.fp4_quantize(X, ONE, backend="triton")),
        (AssertionError, "backend", lambda: fi.mxfp8_quantize(X, backend="triton")),
        (AssertionError, "128x4", lambda: fi.nvfp4_quantize(X, ONE, LINEAR, True)),
        (ValueError, "=16", lambda: fi.nvfp4_quantize(X, 1, 0, False, 32, None, "cuda", True)),
        (ValueError, "per_token", lambda: fi.nvfp4_quantize(X, 1, expanded_idx_to_permuted_idx=X)),
        (NotImplementedError, "8x4", lambda: fi.mxfp8_quantize(X.float(), sf_swizzle_layout=1)),
        (
            RuntimeError,
            "must have 512",
            lambda: fi.mxfp4_dequantize(*fi.mxfp4_quantize(X, sfLayout=2)),
        ),
        (AssertionError, "multiple of 32", lambda: fi.shuffle_matrix_a(X, 128)),
        (ValueError, "have 512", lambda: fi.cute_dsl.utils.convert_sf_to_mma_layout(X, 2, 64)),
        (AssertionError, "at least 64", lambda: fi.rmsnorm_fp4quant(X[:, :32], X[0, :32])),
        (RuntimeError, "weight must have shape", lambda: fi.rmsnorm(X, X[0, :32])),
    ],
)
def test_bad_arguments_raise_what_flashinfer_raises(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_float32_is_the_host_quantizer():
    data, scales = fi.mxfp8_quantize(X.float())
    assert_same_bits(data, fi.mxfp8_quantize(X)[0].view(torch.uint8))
    assert_same_bits(scales, fi.mxfp8_quantize(X)[1])


def test_layout_functions_give_the_recorded_bytes():
    case = vector("layout/weights-trtllm-nvfp4-bias.safetensors")
    layer = moebit.Case("moe", case.inputs, activation="silu")
    for name in ("w13", "w2"):
        for tensor, part in zip(shuffled(layer, name), ("", "_scale", "_bias"), strict=True):
            assert_same_bytes(tensor, case.results[name + part])
    scales = fi.reorder_rows_for_gated_act_gemm(up_first(case["w13_scale"].view(torch.uint8))[1])
    assert_same_bytes(fi.shuffle_matrix_sf_a(scales, 128), case["out.w13_scale"][1])

    case = vector("layout/weights-trtllm-fp8_block-blocked.safetensors")
    rows = fi.shuffle_matrix_a(up_first(case["w13"].view(torch.uint8))[0].view(E4M3), 64)
    assert_same_bits(fi.fused_moe.convert_to_block_layout(rows, 128), case["out.w13"][0])

    case = vector("layout/swizzle-128x4-3x150x7.safetensors")
    flat = fi.nvfp4_block_scale_interleave(case["x_scale"])
    assert_same_bits(flat, case["out.x_scale"].flatten())
    view = fi.cute_dsl.utils.convert_sf_to_mma_layout(flat, 150, 7 * 16, 3)
    assert view[149 % 32, 149 % 128 // 32, 1, 6 % 4, 1, 2] == case["x_scale"][2, 149, 6]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("prefix", "center"), [("", 0), ("gemma_", 1)])
def test_norms(dtype, prefix, center):
    wide, residual, weight = (random(*shape, dtype=dtype) for shape in [(3, 222), (3, 111), (111,)])
    x = wide[:, 111:]
    case = moebit.Case(
        "norm", x=x, weight=weight, variant="single_rounding", eps=1e-5, gain_center=center
    ).replace(numerics="cutedsl")
    out = torch.empty_like(x)
    assert getattr(fi, f"{prefix}rmsnorm")(x, weight, 1e-5, out=out) is out
    assert_same_bits(out, c_results(case)["y"])
    assert_same_bits(getattr(fi, f"{prefix}rmsnorm")(x[None], weight, 1e-5), out[None])
    expected = c_results(case, residual=residual)
    assert getattr(fi, f"{prefix}fused_add_rmsnorm")(x, residual, weight, 1e-5) is None
    assert_same_bits(x, expected["y"])
    assert_same_bits(residual, expected["residual"])


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_fp8_norms_round_once_and_saturate(dtype):
    x, residual, weight = random(3, 64), random(3, 64, seed=1), random(64, seed=2)
    case = moebit.Case("norm", x=x.float(), residual=residual, weight=weight, eps=1e-6)
    expected = c_results(case, variant="single_rounding", numerics="cutedsl")
    scale = 2 ** (-8 if dtype == E4M3 else -15)
    out, largest = torch.empty(3, 64, dtype=dtype), torch.finfo(dtype).max
    fi.fused_add_rmsnorm_quant(out, x, residual, weight, torch.tensor(scale))
    assert out.float().max() == largest
    assert_same_bits(out, (expected["y"] / scale).clamp(-largest, largest).to(dtype))
    assert_same_bits(residual, expected["residual"].bfloat16())


@pytest.mark.parametrize(("block", "format"), [(16, "nvfp4"), (32, "mxfp4")])
def test_fp4_norms(block, format):
    x, residual, weight = random(2, 3, 128), random(2, 3, 128, seed=1), random(128, seed=2)
    scale = torch.tensor([40.0])
    plain = moebit.Case("norm", x=x, weight=weight, variant="weight_first", eps=1e-6)
    plain = plain.replace(numerics="cutedsl")
    case = plain.replace(format=format, global_scale=scale if block == 16 else None)
    y, scales = fi.rmsnorm_fp4quant(x, weight, global_scale=scale, block_size=block)
    assert (y.dtype, y.shape) == (torch.float4_e2m1fn_x2, (2, 3, 64))
    assert (scales.dtype, scales.shape) == (
        E4M3 if block == 16 else torch.uint8,
        (2, 3, 128 // block),
    )
    assert_same_bytes(y, c_results(case)["y"])
    assert_same_bytes(scales, c_results(case)["y_scale"])

    expected, norm = (c_results(c, residual=residual) for c in (case, plain))
    y_out = torch.empty_like(x)
    y, swizzled, linear = fi.add_rmsnorm_fp4quant(
        x,
        residual,
        weight,
        None,
        None,
        scale,
        block_size=block,
        output_both_sf_layouts=True,
        y_out=y_out,
    )
    assert_same_bytes(y, expected["y"])
    assert_same_bytes(linear, expected["y_scale"])
    assert_same_bytes(swizzled, fi.block_scale_interleave(linear.view(torch.uint8).view(6, -1)))
    assert_same_bytes(residual, expected["residual"])
    assert_same_bytes(y_out, norm["y"])


def test_the_4over6_argument_overrides_the_environment(monkeypatch):
    x, scale = random(8, 256), torch.tensor([100.0])
    plain = fi.fp4_quantize(x, scale)[1]
    chosen = fi.fp4_quantize(x, scale, nvfp4_4over6=fi.NVFP44Over6Config())[1]
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", "1")
    assert not torch.equal(chosen, plain)
    assert_same_bits(fi.fp4_quantize(x, scale)[1], chosen)
    assert_same_bits(fi.nvfp4_quantize(x, scale, nvfp4_4over6=None)[1], plain)


def test_out_scale_multiplies_only_the_tokens_scales():
    x, options = random(8, 256), {"per_token_activation": True, "backend": "cute-dsl"}
    plain = fi.nvfp4_quantize(x, 1 / 2688, **options)
    scaled = fi.nvfp4_quantize(x, 1 / 2688, out_scale=torch.tensor(4.0), **options)
    for made, expected in zip(scaled, (*plain[:2], 4 * plain[2]), strict=True):
        assert_same_bits(made, expected)


def test_the_librarys_single_operations_are_ieees():
    x = torch.tensor([[0.0, -0.0, 1e-40, -1.1, 3e38, 7.3]]).expand(3, 6)
    factors = torch.tensor([3.3, -0.7, 0.0])
    assert_same_bits(_arithmetic.scale_rows(x, factors), x * factors[:, None])
    assert_same_bits(_arithmetic.add(x, x.flip(1), -x), x + x.flip(1) - x)
    divisors = random(64, dtype=torch.float32)
    assert_same_bits(_arithmetic.divide(7, divisors), torch.full((64,), 7.0) / divisors)
