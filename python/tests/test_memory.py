"""Running out of GPU memory while PyTorch's cache holds free blocks."""

import pytest

import moebit
from moebit import _context

OUT_OF_MEMORY = moebit.choices("status").index("out_of_memory")


@pytest.mark.parametrize("failures", [1, 2])
def test_the_cache_is_emptied_and_the_call_made_once_more(monkeypatch, failures):
    events = []

    def allocate(handle):
        events.append("call")
        return OUT_OF_MEMORY if events.count("call") <= failures else 0

    monkeypatch.setattr(_context, "_empty_torch_cache", lambda _: events.append("empty") or True)
    context = moebit.Context()
    if failures == 1:
        _context.call(context, allocate)
    else:
        with pytest.raises(moebit.OutOfMemoryError):
            _context.call(context, allocate)
    assert events == ["call", "empty", "call"]


def test_weights_are_prepared_when_pytorch_caches_all_free_memory(torch, gpu):
    context = moebit.Context("cuda")
    w13 = torch.randn(8, 4096, 2048, device="cuda").bfloat16()
    w2 = torch.randn(8, 2048, 2048, device="cuda").bfloat16()
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] < w13.nbytes
    moebit.Weights(w13, w2, format="bf16", context=context)
    assert torch.cuda.mem_get_info()[0] > w13.nbytes
