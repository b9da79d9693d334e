"""CUDA graphs under as_b200, on a machine without a GPU."""

import pytest
from flashinfer_engine import checkpoint, fi, nvfp4_tokens, random, torch, trtllm_nvfp4_call
from support import assert_same_bits

import moebit

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has graphs of its own")


@pytest.mark.parametrize("inference", [False, True])
def test_a_replay_reads_its_inputs_and_weights_anew(inference):
    with fi.as_b200(), torch.inference_mode(inference):
        arguments, x = trtllm_nvfp4_call(checkpoint()), random(5, 512)

        def model():
            tokens = nvfp4_tokens(fi.silu_and_mul(x * 2), torch.ones(1))
            y = fi.trtllm_fp4_block_scale_moe(**arguments | tokens)[0]
            return y[:, :64].float().contiguous().add_(1).unsqueeze_(0)

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            assert torch.cuda.is_current_stream_capturing()
            captured = model()
        first = captured.clone()
        x.neg_()
        arguments["gemm2_weights"] ^= 0x88
        graph.replay()
        assert not torch.equal(captured, first)
        assert_same_bits(captured, model())


def test_a_call_that_a_replay_would_lose_raises():
    refused = pytest.raises(NotImplementedError, match="would leave it out")
    with fi.as_b200(), torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
        moebit.quantize(random(1, 32), "mxfp8")
