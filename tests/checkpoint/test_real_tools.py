"""Tiny models that the real tools have written, against those tools' own dequantization."""

import copy
import json

import numpy as np
import pytest
from files import BF16, distances, imported, moebit, refusal, save, weights_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

EXPERTS, HIDDEN, WIDTH = 4, 256, 128
TINY = {"vocab_size": 32, "hidden_size": HIDDEN, "num_hidden_layers": 1, "pad_token_id": 0}
TINY |= {"bos_token_id": 1, "eos_token_id": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
TINY |= {"num_experts_per_tok": 2, "intermediate_size": WIDTH, "initializer_range": 0.1}
LOCAL = {"num_local_experts": EXPERTS}
GROUPED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH, "n_group": 2}
GROUPED |= {"topk_group": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    "mixtral": LOCAL,
    "granitemoe": LOCAL,
    "gpt_oss": LOCAL,
    "llama4_text": LOCAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": WIDTH},
    "deepseek_v3": GROUPED
    | {"first_k_dense_replace": 0, "n_shared_experts": 2, "q_lora_rank": 128, "kv_lora_rank": 128},
    "nemotron_h": GROUPED
    | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 2 * WIDTH},
}


def new_model(family):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") or "router" in name or name.endswith(".gate.weight"):
            tensor.normal_(0, 0.1)
    return model


def moe_block(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def assert_weights(folder, w13, w2, bound=0.0):
    """`bound` is relative, for a tool that rounds more often than once."""
    kept, decoded = imported(folder), imported(folder, "--format", "bf16")
    for name, theirs in (("w13", w13.detach()), ("w2", w2.detach())):
        wide = theirs.double().numpy()
        assert wide.std() > 0
        ours = weights_of(kept, name)[:EXPERTS].astype(np.float32)
        ours = ours.astype(BF16) if theirs.dtype == torch.bfloat16 else ours
        np.testing.assert_allclose(ours.astype(np.float64), wide, rtol=bound, atol=0)
        np.testing.assert_allclose(
            weights_of(decoded, name)[:EXPERTS],
            theirs.bfloat16().double().numpy(),
            rtol=2**-7 if bound else 0,
            atol=0,
        )
    moebit("import", folder, "-o", folder / "case")
    moebit("check", folder / "case", "--checkpoint", folder)
    lint = moebit("lint", folder, "--json", status=None)
    found = {json.loads(line)["id"] for line in lint.stdout.splitlines()}
    assert lint.returncode == len(found)
    assert found <= ({"unequal_scales"} if kept[1]["format"] == "fp8_tensor" else set())
    return kept


def stacks(matrix):
    """w13 and w2 from a function of a module's path within the experts."""
    gate, up, down = (
        torch.stack([matrix(f"{e}.{part}_proj") for e in range(EXPERTS)])
        for part in ("gate", "up", "down")
    )
    return torch.cat([gate, up], 1), down


def gate_first(w13):
    return torch.cat([w13[:, 0::2], w13[:, 1::2]], 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_in_bf16_and_shards(tmp_path, family):
    model = new_model(family)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    x = torch.randn(1, 16, HIDDEN).bfloat16()
    save(tmp_path / "x", {"x": x.float().numpy().astype(BF16)})
    case, _ = imported(tmp_path, "--format", "bf16", "--activations", tmp_path / "x")
    with torch.no_grad():
        y = moe_block(model)(x)
    y = (y[0] if isinstance(y, tuple) else y).double().numpy()
    assert distances(case["out.y"], y).max() < 0.02  # transformers rounds each step to BF16


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reloaded_experts(folder, quantization):
    pytest.importorskip("accelerate")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.bfloat16
    )
    return moe_block(model).experts


@pytest.mark.parametrize("original", [True, False])
def test_block_fp8_by_the_quantizer_of_transformers(tmp_path, original):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer

    new_model("qwen3_moe").save_pretrained(tmp_path, save_original_format=original)
    config = transformers.FineGrainedFP8Config()
    quantizer = AutoHfQuantizer.from_config(config)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    decoded = {}
    for name in [name for name in tensors if ".experts." in name]:
        pair = Fp8Quantize(quantizer).convert({name: tensors[name]})
        tensors |= pair
        decoded[name.split("experts.")[1].removesuffix(".weight")] = Fp8Dequantize(
            quantizer
        )._dequantize_one(*pair.values(), output_dtype=torch.float32)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=config.to_dict())
    theirs = stacks(decoded.get) if original else (decoded["gate_up_proj"], decoded["down_proj"])
    _, keys = assert_weights(tmp_path, *theirs)
    assert (keys["format"], keys["act_format"]) == ("fp8_block", "fp8_block")


def test_gpt_oss_mxfp4_as_transformers_loads_it(tmp_path):
    """Its quantizer needs a GPU, so the codes are random."""
    new_model("gpt_oss").save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, cols, rows = tensors.pop(name).shape
        blocks = (experts, rows, cols // 32)
        tensors[name + "_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.randint(118, 124, blocks, dtype=torch.uint8)
    safetensors.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    experts = reloaded_experts(tmp_path, transformers.Mxfp4Config(dequantize=True))
    _, keys = assert_weights(tmp_path, gate_first(experts.gate_up_proj.mT), experts.down_proj.mT)
    assert (keys["format"], keys["act_format"]) == ("mxfp4", "mxfp8")


def observe(module):
    """What llm-compressor's min-max observer leaves in a module."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight
    rows, cols = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(rows, weight.shape[0] // rows, cols, -1)
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(torch.tensor([-0.6]), torch.tensor([0.6])))
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))
    for name, value in (("input_global_scale", 300.0), ("input_scale", 0.03125)):
        if hasattr(module, name):
            getattr(module, name).fill_(value)


def compress(folder, scheme):
    """Gives the experts, decompressed again."""
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor

    model = new_model("qwen3_moe")
    dense = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP
    experts = [dense(model.config, WIDTH).bfloat16() for _ in range(EXPERTS)]
    moe_block(model).experts = torch.nn.ModuleList(experts)
    config = tool.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    tool.apply_quantization_config(model, config)
    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False, max_shard_size="200KB")
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return moe_block(model).experts


@pytest.mark.parametrize(
    ("scheme", "form", "act_form"),
    [
        ("NVFP4", "nvfp4", "nvfp4"),
        ("NVFP4A16", "nvfp4", "bf16"),
        ("MXFP4", "mxfp4", "mxfp4"),
        ("MXFP4A16", "mxfp4", "bf16"),
        ("MXFP8", "mxfp8", "mxfp8"),
        ("FP8", "fp8_tensor", "fp8_tensor"),
        ("FP8_DYNAMIC", "fp8_token", "fp8_token"),
        ("FP8_BLOCK", "fp8_block", "fp8_block"),
        ("W4A16", "int4_g128", "bf16"),
    ],
)
def test_compressed_tensors(tmp_path, scheme, form, act_form):
    experts = compress(tmp_path, scheme)
    theirs = stacks(lambda path: experts.get_submodule(path).weight)
    # Its NVFP4 decoder divides the scales first.
    tensors, keys = assert_weights(tmp_path, *theirs, bound=2**-7 if form == "nvfp4" else 0)
    assert (keys["format"], keys["act_format"]) == (form, act_form)
    if act_form in ("nvfp4", "fp8_tensor"):
        assert (tensors["w2_input_scale"] == (300 if act_form == "nvfp4" else 0.03125)).all()


@pytest.mark.parametrize(
    ("scheme", "words"), [("W8A16", "8-bit int"), ("W4A16_ASYM", "asymmetric")]
)
def test_other_integers_of_compressed_tensors_are_refused_by_name(tmp_path, scheme, words):
    compress(tmp_path, scheme)
    assert words in refusal(tmp_path, status=3)


@pytest.fixture(scope="module")
def modelopt():
    if not hasattr(torch.jit, "script"):  # ModelOpt 0.49 decorates a function with it
        torch.jit.script = lambda function: function
    return pytest.importorskip("modelopt.torch")


def export(modelopt, folder, family, recipe):
    from modelopt.torch.export import export_hf_checkpoint

    model = new_model(family)
    config = copy.deepcopy(getattr(modelopt.quantization, recipe + "_CFG"))
    modelopt.quantization.quantize(model, config, lambda m: m(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return safetensors.load_file(folder / "model.safetensors")


def modelopt_decode(data, scale, global_scale):
    from modelopt.torch.quantization import qtensor

    if data.dtype == torch.uint8:
        shape = torch.Size([*data.shape[:-1], 2 * data.shape[-1]])
        kind = qtensor.MXFP4QTensor if global_scale is None else qtensor.NVFP4QTensor
        blocks = {-1: shape[-1] // scale.shape[-1]}
        return kind(shape, torch.float32, data).dequantize(
            scale=scale, double_scale=global_scale, block_sizes=blocks
        )
    kind = qtensor.MXFP8QTensor if scale.dtype == torch.uint8 else qtensor.FP8QTensor
    blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
    scale = scale[:, 0, :, 0] if blocks else scale[:, None] if scale.ndim == 1 else scale
    return kind(data.shape, torch.float32, data).dequantize(scale=scale, block_sizes=blocks)


MODELOPT_BOUND = 2**-22  # its NVFP4 decoder multiplies the scales first


@pytest.mark.parametrize(
    ("recipe", "form", "act_form"),
    [
        ("NVFP4_DEFAULT", "nvfp4", "nvfp4"),
        ("W4A16_NVFP4", "nvfp4", "bf16"),
        ("W4A8_NVFP4_FP8", "nvfp4", "fp8_tensor"),
        ("MXFP4_DEFAULT", "mxfp4", "mxfp4"),
        ("W4A8_MXFP4_FP8", "mxfp4", "fp8_tensor"),
        ("MXFP8_DEFAULT", "mxfp8", "mxfp8"),
        ("FP8_DEFAULT", "fp8_tensor", "fp8_tensor"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_token", "fp8_token"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8_block", "bf16"),
    ],
)
def test_modelopt(modelopt, tmp_path, recipe, form, act_form):
    saved = export(modelopt, tmp_path, "qwen3_moe", recipe)

    def tensor(path, name):
        return saved.get(f"model.layers.0.mlp.experts.{path}.{name}")

    theirs = stacks(
        lambda path: modelopt_decode(
            *(tensor(path, name) for name in ("weight", "weight_scale", "weight_scale_2"))
        )
    )
    tensors, keys = assert_weights(tmp_path, *theirs, MODELOPT_BOUND if form == "nvfp4" else 0)
    assert (keys["format"], keys["act_format"]) == (form, act_form)
    if act_form in ("nvfp4", "fp8_tensor"):
        scales = [tensor(f"{e}.down_proj", "input_scale").item() for e in range(EXPERTS)]
        assert tensors["w2_input_scale"].tolist() == scales


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT", "FP8_DEFAULT"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_modelopt_transposes_fused_experts_back(modelopt, tmp_path, family, recipe):
    before = moe_block(new_model(family)).experts.down_proj.mT.float()
    saved = export(modelopt, tmp_path, family, recipe)

    def stack(part):
        name = next(name for name in saved if name.endswith("experts." + part))
        scale = saved[name + "_weight_scale"]
        scale = scale.mT if scale.ndim else scale
        return modelopt_decode(saved[name].mT, scale, saved.get(name + "_weight_scale_2"))

    w13, w2 = stack("gate_up_proj"), stack("down_proj")
    assert (w2 - before).norm() < 0.12 * before.norm()
    w13 = gate_first(w13) if family == "gpt_oss" else w13
    assert_weights(tmp_path, w13, w2, MODELOPT_BOUND if "NVFP4" in recipe else 0)
