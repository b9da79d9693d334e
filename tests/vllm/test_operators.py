"""vLLM's operators as moebit computes them, against vLLM's own PyTorch forms of them."""

import os
import subprocess
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def config():
    from vllm.config import VllmConfig, set_current_vllm_config

    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SiluAndMul", ()),
        ("SiluAndMulWithClamp", (1.5,)),
        ("GeluAndMul", ("none",)),
        ("GeluAndMul", ("tanh",)),
        ("SwigluOAIAndMul", ()),
        ("ReLUSquaredActivation", ()),
    ],
)
def test_activations(name, arguments, dtype):
    from vllm.model_executor.layers import activation

    layer, x = getattr(activation, name)(*arguments), (3 * torch.randn(3, 5, 400)).to(dtype)
    # PyTorch's form has other roundings: this holds the formula, and the oracle holds the bits.
    limit = 2 * torch.finfo(dtype).eps + 1e-6
    exact = layer.forward_native(x.double())
    torch.testing.assert_close(layer.forward_cuda(x).double(), exact, rtol=limit, atol=1e-5)


@pytest.mark.parametrize("group", [(1, -1), (-1, -1), (1, 128), (1, 64)])
def test_fp8_quantizers(group):
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    layer, x = QuantFP8(False, GroupShape(*group), use_ue8m0=False), torch.randn(7, 256).bfloat16()
    (codes, scales), (their_codes, their_scales) = layer.forward_cuda(x), layer.forward_native(x)
    torch.testing.assert_close(scales.flatten(), their_scales.flatten(), rtol=2e-7, atol=0)
    # One divides where the other multiplies by a reciprocal, which flips a tie now and then.
    assert (codes.float() != their_codes.float()).float().mean() < 0.01


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_grouped_routing(scoring, monkeypatch):
    from vllm import envs
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router as router

    given = {"hidden_states": torch.zeros(9, 4), "gating_output": torch.randn(9, 32), "topk": 4}
    given |= {"renormalize": True, "num_expert_group": 4, "topk_group": 2, "scoring_func": scoring}
    given |= {"routed_scaling_factor": 2.5, "e_score_correction_bias": torch.randn(32) / 50}
    weights, ids = router.fused_grouped_topk(**given)
    monkeypatch.setattr(envs, "VLLM_USE_FUSED_MOE_GROUPED_TOPK", False, raising=False)
    their_weights, their_ids = router.grouped_topk(**given)
    dense = torch.zeros(9, 32)
    torch.testing.assert_close(
        dense.scatter(1, ids.long(), weights), dense.scatter(1, their_ids.long(), their_weights)
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_token_of_nans_gets_the_first_experts_and_no_weight(scoring):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    logits = torch.tensor([[0.0, 0, 5, 5], [torch.nan] * 4])
    weights, ids, _ = fused_topk(logits, logits, 2, True, scoring_func=scoring)
    assert (ids.tolist(), weights.tolist()) == ([[2, 3], [0, 1]], [[0.5, 0.5], [0, 0]])


def test_grouped_routing_passes_over_a_logit_that_is_not_finite():
    logits, bias = torch.tensor([[torch.inf, torch.nan, 1, 1]]), torch.tensor([9.0, 9, 0, 0])
    weights, ids = torch.ops._moe_C.grouped_topk(logits, 1, 1, 3, True, 2.0, bias, 1)
    assert (ids.tolist(), weights.tolist()) == ([[2, 3, 0]], [[1, 1, 0]])


def test_image_tokens_are_routed_by_their_own_bias():
    from vllm import _custom_ops

    weights, ids = torch.empty(3, 1), torch.empty(3, 1, dtype=torch.int32)
    given = (weights, ids, ids.clone(), torch.zeros(3, 4), True, 1.0, torch.eye(4)[1])
    tokens = torch.tensor([9, 14, 15], dtype=torch.int32)
    _custom_ops.topk_hash_softplus_sqrt(
        *given, tokens, bias_vl=torch.eye(4)[3], image_sentinel_lo=10
    )
    assert ids.flatten().tolist() == [1, 3, 1]


def test_muse_sparks_router():
    from vllm.model_executor.layers.fused_moe.router.muse_spark_routing import muse_spark_routing

    logits, bias = torch.randn(5, 256), torch.randn(256) / 9
    weights, ids = muse_spark_routing(logits, bias, torch.int64, 2.5)
    assert torch.equal(ids, (logits.sigmoid() + bias).topk(8).indices)
    scores = logits.sigmoid().gather(1, ids)
    torch.testing.assert_close(weights, 2.5 * scores / scores.sum(1, True))


def test_operators_and_the_stand_in_can_be_compiled():
    import flashinfer
    from vllm import _custom_ops

    def step(x, scale):
        h = x.new_empty(len(x), x.shape[1] // 2)
        torch.ops._C.silu_and_mul(h, x)
        return *_custom_ops.scaled_fp4_quant(h, scale), flashinfer.rmsnorm(h, h[0].clone())

    given = torch.randn(3, 128).bfloat16(), torch.ones(1)
    for got, eager in zip(
        torch.compile(step, backend="aot_eager")(*given), step(*given), strict=True
    ):
        assert torch.equal(got.view(torch.uint8), eager.view(torch.uint8))


def test_a_test_that_names_the_gpu_gets_the_host():
    from vllm.v1.worker.workspace import WorkspaceManager

    manager = WorkspaceManager(torch.device("cuda:0"))
    with torch._C.DisableTorchFunction():  # as inside a custom operator
        assert manager.get_simultaneous(((4,), torch.float32))[0].is_cpu
    assert not torch.distributed.is_backend_available("nccl")


def test_usage_reports_are_off():
    from vllm.usage.usage_lib import is_usage_stats_enabled

    assert not is_usage_stats_enabled()


def test_vllm_is_left_alone_unless_asked():
    program = (
        "import sys, vllm.platforms as p\n"
        "assert type(p.current_platform).__name__ != 'HostB200' and 'moebit' not in sys.modules\n"
        "import moebit.vllm\n"
        "try: moebit.vllm.install()\n"
        "except RuntimeError as error: print(error)"
    )
    environment = {key: value for key, value in os.environ.items() if key != "MOEBIT_VLLM"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"chosen its platform already" in done.stdout, done.stderr
