"""A whole model through vllm.LLM, whose engine and worker run in a process of their own."""

import os
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import save_file

import moebit
from moebit.vllm import _tiny

HIDDEN, WIDTH, LAYERS = 512, 256, 2
PROMPTS = [[1, 2, 3, 4, 5], [9, 8, 7], list(range(10, 50))]  # the last spans two blocks and chunks


def save_model(folder, form):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        moe_intermediate_size=WIDTH,
        num_experts=_tiny.EXPERTS,
        num_experts_per_tok=_tiny.TOP_K,
        norm_topk_prob=True,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=64,
        initializer_range=0.06,
    )
    model = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    tensors = {name: t for name, t in model.state_dict().items() if ".experts." not in name}
    for layer in range(LAYERS):
        experts = _tiny.expert_tensors(form, HIDDEN, WIDTH, torch.default_generator)
        tensors |= {f"model.layers.{layer}.mlp.experts.{k}": t for k, t in experts.items()}
    config.quantization_config = _tiny.FORMS[form]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model


class Recorder:
    """vLLM mixes this into its worker."""

    def record(self, folder):
        def hook(index, block):
            seen = {}

            def save(_module, _arguments, y):
                name = f"{len(list(Path(folder).iterdir())):03}-{index}.pt"
                torch.save(seen | {"y": y}, Path(folder, name))

            block.register_forward_pre_hook(lambda _, given: seen.update(x=given[0].clone()))
            block.gate.register_forward_hook(lambda _, __, out: seen.update(logits=out[0].clone()))
            block.register_forward_hook(save)
            return type(block.experts.routed_experts.quant_method.moe_kernel.fused_experts).__name__

        layers = self.get_model().model.layers
        return os.getpid(), [hook(index, layer.mlp) for index, layer in enumerate(layers)]


@pytest.mark.parametrize(
    ("form", "preset", "kernel"),
    [("modelopt-nvfp4", "trtllm", "TrtLlmNvFp4"), ("compressed-nvfp4", "cutedsl", "CuteDSL")],
)
def test_every_moe_call_has_the_bits_of_its_checkpoint(tmp_path, monkeypatch, form, preset, kernel):
    from vllm import LLM, SamplingParams

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn" if preset == "trtllm" else "fork")
    (calls := tmp_path / "calls").mkdir()
    save_model(tmp_path, form)
    backend = {} if preset == "trtllm" else {"moe_backend": f"flashinfer_{preset}"}
    llm = LLM(
        str(tmp_path),
        skip_tokenizer_init=True,
        max_num_batched_tokens=32,
        max_num_seqs=4,
        worker_extension_cls="test_generate.Recorder",
        **backend,
    )
    [(worker, kernels)] = llm.collective_rpc("record", args=(str(calls),))
    assert worker != os.getpid()
    assert all(kernel in name for name in kernels)

    def generate(prompts, **sampling):
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        sampling = SamplingParams(detokenize=False, ignore_eos=True, **sampling)
        return [
            list(out.outputs[0].token_ids) for out in llm.generate(given, sampling, use_tqdm=False)
        ]

    greedy = generate(PROMPTS, temperature=0, max_tokens=6)
    assert [len(tokens) for tokens in greedy] == [6] * len(PROMPTS)
    # Decoding from the cache must agree with reading the whole text afresh.
    llm.reset_prefix_cache()
    longer = [prompt + tokens[:-1] for prompt, tokens in zip(PROMPTS, greedy, strict=True)]
    assert generate(longer, temperature=0, max_tokens=1) == [tokens[-1:] for tokens in greedy]
    drawn = [generate(PROMPTS[:1], temperature=2, seed=seed, max_tokens=4) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    first = [tokens[:1] for tokens in greedy]
    for narrow in ({"top_k": 1}, {"top_p": 1e-3}):  # most checkpoints set these by default
        assert generate(PROMPTS, max_tokens=1, **narrow) == first
    assert generate(PROMPTS[:1], max_tokens=2, logit_bias={5: 100}) == [[5, 5]]
    stopping = {"logit_bias": {5: 100}, "stop_token_ids": [5], "allowed_token_ids": [5, 7]}
    assert generate(PROMPTS[:1], max_tokens=4, min_tokens=2, **stopping) == [[7, 7, 5]]
    scoring = SamplingParams(detokenize=False, max_tokens=1, prompt_logprobs=0)
    [scored] = llm.generate({"prompt_token_ids": longer[-1]}, scoring, use_tqdm=False)
    assert [list(chosen) for chosen in scored.prompt_logprobs[1:]] == [[t] for t in longer[-1][1:]]

    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        for socket in process.net_connections("inet"):
            assert {end.ip for end in (socket.laddr, socket.raddr) if end} <= {"127.0.0.1", "::1"}
    llm.collective_rpc("shutdown")  # raises what the engine's own shutdown would only print
    llm.llm_engine.engine_core.shutdown()

    layers = [moebit.Checkpoint(tmp_path).read(layer) for layer in range(LAYERS)]
    paths = sorted(calls.iterdir())
    assert len(paths) >= 12 * LAYERS
    for path in paths:
        call = torch.load(path)
        y = call.pop("y")
        case = layers[int(path.stem[-1])].replace(gate_weight=None, logits_dtype=None, **call)
        judgement = case.replace(numerics=preset).with_results({"y": y}).judge(exact=True)
        assert judgement.verdict == "identical", f"{path.name}: {judgement}"


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(64, 8), (6144, 128)])  # the second has a kernel of its own
def test_a_gate_needs_no_gpu_for_any_batch(shape, weights, out_dtype):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    from moebit.vllm._layer import start

    start()
    with set_current_vllm_config(VllmConfig()):
        gate = GateLinear(*shape, params_dtype=weights, out_dtype=out_dtype)
    gate.weight.data.copy_(torch.randint(-99, 99, gate.weight.shape))  # so that sums are exact
    for tokens in (1, 20, 40):
        x = torch.randint(-9, 9, (tokens, shape[0])).bfloat16()
        logits, _ = gate(x)
        assert logits.dtype == (out_dtype or weights)
        assert torch.equal(logits, (x.double() @ gate.weight.double().T).to(logits.dtype))
