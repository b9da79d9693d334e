"""Layouts, types, contexts and threads."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, normal, placed, solved

import moebit

LAYOUTS = {
    "gaps between rows": lambda a: a[..., :32],
    "every other row": lambda a: a[:, ::2],
    "gaps between matrices": lambda a: a[:, :3],
    "every other column": lambda a: a[..., ::2],
    "transposed": lambda a: a.swapaxes(1, 2),
    "one row": lambda a: a[1, 2:3],
    "one column": lambda a: a[..., 5:6],
    "a scalar": lambda a: a[0, 0, 0:1].reshape(()),
    "empty": lambda a: a[:, :0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written(place, layout):
    cut, x = LAYOUTS[layout], normal(2, 4, 64)
    expected = np.full((2, 4, 64), 7, np.float32)
    y = placed(expected.copy(), place)
    cut(expected)[...] = cut(x).astype(np.float32)
    moebit.evaluate(cut(placed(x, place)), "round_bf16", y=cut(y))
    assert_same_bits(y, expected)


def test_layouts_that_only_numpy_has():
    x = normal(4, 16, dtype=np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for array in (x[::-1], np.broadcast_to(x[:1], x.shape), unaligned):
        assert_same_bits(moebit.evaluate(array, "round_bf16"), array)
    with pytest.raises(moebit.InvalidError, match="y is read-only"):
        moebit.evaluate(x, "exp", y=unaligned)


def test_gaps_are_closed_where_the_library_takes_none():
    wide = np.arange(128 * 8, dtype=np.uint8).reshape(128, 8)
    expected = moebit.unswizzle(wide[:, :4].copy(), (128, 4))
    assert_same_bits(moebit.unswizzle(wide[:, :4], (128, 4)), expected)


def test_rows_with_gaps_are_not_copied():
    x, y = np.zeros((512, 1024), np.float32), np.zeros((512, 1024), np.float32)
    tracemalloc.start()
    moebit.evaluate(x[:, :512], "exp", y=y[:, 512:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8
    assert (y[:, 512:] == 1).all() and not y[:, :512].any()


@pytest.mark.parametrize("dtype", [np.float64, np.int8, ">f4", ml_dtypes.float4_e2m1fn])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match=r"x is .*; the types in use are float32"):
        moebit.evaluate(np.zeros(4, dtype), "exp")


def test_torch_s_narrow_types_and_versions(torch):
    made = moebit.quantize(moebit.to_torch(normal(4, 64)), "mxfp4")
    typed = made.data.view(torch.float4_e2m1fn_x2), made.scale.view(torch.float8_e8m0fnu)
    y = torch.zeros(4, 64)
    moebit.dequantize(*typed, "mxfp4", y=y)
    assert_same_bits(y, moebit.dequantize(made.data, made.scale, "mxfp4", out_dtype=torch.float32))
    assert y._version == 1
    with pytest.raises(moebit.InvalidError, match="x is on meta"):
        moebit.evaluate(y.to("meta"), "exp")
    with torch.device("meta"), torch.inference_mode():
        assert moebit.evaluate(torch.zeros(1, device="cpu"), "exp").item() == 1


def test_conversions_share_memory(torch):
    array = normal(3, 4)
    tensor = moebit.to_torch(array)
    tensor[1] = 2
    assert tensor.dtype == torch.bfloat16 and (array[1] == 2).all()
    assert np.shares_memory(moebit.to_numpy(tensor), array)


def test_numerics():
    numerics = moebit.Numerics("Hopper", promotion=128, intermediate="f32", split_k=2)
    assert str(numerics) == "hopper promotion=128 split_k=2 intermediate=fp32"
    assert moebit.Numerics(str(numerics)) == numerics
    assert moebit.Numerics(numerics, split_k=None).overrides.keys() == {"promotion", "intermediate"}
    x, context = normal(64, 256), moebit.Context()
    assert_same_bits(
        moebit.quantize(x, numerics="native").data,
        moebit.quantize(x, numerics=context.native_preset).data,
    )


def test_contexts():
    assert moebit.Context(threads=3).threads == 3
    with pytest.raises(moebit.InvalidError, match=r"threads \(-1\)"):
        moebit.Context(threads=-1)
    reference = moebit.Context("ref")
    with moebit.use(reference):
        assert (
            moebit.Weights(normal(1, 32, 16), normal(1, 16, 16), format="bf16").context is reference
        )
        moebit.quantize(normal(4, 128), "fp8_token")
    assert reference.workspace_bytes > 0
    weights = moebit.Weights(normal(1, 32, 16), normal(1, 16, 16), format="bf16")
    with moebit.use(moebit.Context(threads=2)) as context:
        assert weights.context is context
    assert weights.context is not context


def test_a_gpu_that_is_absent_is_an_error():
    with pytest.raises((moebit.UnsupportedError, moebit.InvalidError), match=r"(?i)cuda|device"):
        moebit.Context("cuda", device=999)


@pytest.mark.parametrize("context", [None, moebit.Context()])
def test_threads_share_weights(context):
    case, expected = solved("moe", tokens=64, routing_method="renormalize")
    layer = moebit.Layer.from_case(case, context=context)
    with ThreadPoolExecutor(4) as pool:
        run = pool.map(lambda n: layer(case["x"][n:], logits=case["logits"][n:]), range(60))
    for n, y in enumerate(run):
        assert_same_bits(y, expected["y"][n:])


def test_the_gil_is_released():
    """With switching off, this thread can see a half-written result only if the call lets go."""
    x, y = np.ones((4000, 256), np.float32), np.zeros((4000, 256), np.float32)
    options = {"y": y, "context": moebit.Context("ref")}
    worker = threading.Thread(target=moebit.evaluate, args=(x, "erf"), kwargs=options)
    interval, seen = sys.getswitchinterval(), False
    sys.setswitchinterval(1000)
    try:
        worker.start()
        while worker.is_alive() and not seen:
            worker.join(0.0005)
            seen = y[0, 0] != 0 and y[-1, -1] == 0
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert seen
