"""Importing the quantized forms, in shapes that today's tools no longer or do not yet write."""

import json

import numpy as np
import pytest
from files import BF16, E4M3, E8M0, F4, imported, load, moebit, refusal, weights_of
from models import EXPERTS, HIDDEN, NVFP4_GROUP, WIDTH, Model, gpt_oss, random_module


def assert_values(case, w13, w2):
    """In float64 a product is exact; only the order of a division can differ."""
    np.testing.assert_allclose(weights_of(case, "w13"), w13, rtol=1e-15, atol=0)
    np.testing.assert_allclose(weights_of(case, "w2"), w2, rtol=1e-15, atol=0)


def assert_decodes(folder, w13, w2, *options):
    tensors, _ = imported(folder, "--format", "bf16", *options)
    for name, values in (("w13", w13), ("w2", w2)):
        assert tensors[name].tobytes() == values.astype(np.float32).astype(BF16).tobytes()


def formats(case):
    return case[1]["format"], case[1]["act_format"]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("modelopt", ("nvfp4", "nvfp4")),
        ("compressed", ("nvfp4", "nvfp4")),
        ("mxfp4", ("mxfp4", "mxfp8")),
        ("fp8_tensor", ("fp8_tensor", "fp8_tensor")),
        ("fp8_token", ("fp8_token", "fp8_token")),
        ("fp8_block", ("fp8_block", "fp8_block")),
    ],
)
@pytest.mark.parametrize("configured", [True, False])
def test_each_form_keeps_its_values_across_shards(tmp_path, form, expected, configured):
    model = Model(form, unequal=True)
    if not configured:
        del model.config["quantization_config"]
    case = imported(model.save(tmp_path, shards=5))
    assert formats(case) == expected
    assert_values(case, model.w13, model.w2)
    assert_decodes(tmp_path, model.w13, model.w2)
    assert "elsewhere.safetensors is missing" in refusal(tmp_path, "--layer", 2, status=2)


@pytest.mark.parametrize("original", [False, True])
def test_gpt_oss_in_both_releases(tmp_path, original):
    model = gpt_oss(original)
    if original:
        model.config = {"num_experts": EXPERTS, "experts_per_token": 3, "swiglu_limit": 7.0}
        model.tensors["norm.scale"] = np.ones(HIDDEN, BF16)
    case = imported(model.save(tmp_path, block="block.0.mlp." if original else "layers.0.mlp."))
    assert_values(case, model.w13, model.w2)
    assert (case[0]["w13_bias"] == model.biases[0]).all()
    assert (case[0]["w2_bias"] == model.biases[1]).all()
    assert (case[1]["activation"], case[1]["top_k"]) == ("swiglu_oai", "3" if original else "2")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["modelopt", "fp8_tensor", "fp8_token", "fp8_block"])
def test_stacks_with_scalars_for_gate_and_up(tmp_path, form, transposed):
    model = Model(form, unequal=True)
    stacks = {"gate.weight": model.tensors["gate.weight"]}
    for name in [name.split(".")[-1] for name in model.tensors if "experts.0.up" in name]:
        scalar = model.tensors["experts.0.up_proj." + name].ndim == 0
        suffix = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(name, "_" + name)
        both = model.fused(name, np.stack if scalar else np.concatenate)
        for part, tensor in zip(("gate_up", "down"), both, strict=True):
            turn = transposed and not scalar
            stacks[f"experts.{part}_proj{suffix}"] = tensor.swapaxes(1, 2) if turn else tensor
    separate = imported(model.save(tmp_path / "separate"))
    model.tensors = stacks
    fused = imported(model.save(tmp_path / "fused"))
    assert_values(fused, model.w13, model.w2)
    assert fused[0]["out.y"].tobytes() == separate[0]["out.y"].tobytes()


@pytest.mark.parametrize("form", ["modelopt", "mxfp4"])
def test_the_types_of_bytes_and_the_rank_of_scalars_do_not_matter(tmp_path, form):
    model = Model(form)
    moebit("import", model.save(tmp_path), "-o", tmp_path / "usual")
    for scale_type in (np.uint8, E4M3, E8M0):
        for name, tensor in model.tensors.items():
            if name.endswith("_proj.weight"):
                model.tensors[name] = tensor.view(F4)
            elif "experts" in name:
                model.tensors[name] = (
                    tensor.view(scale_type) if tensor.ndim == 2 else tensor.ravel()
                )
        moebit("import", model.save(tmp_path), "-o", tmp_path / "other")
        assert (tmp_path / "other").read_bytes() == (tmp_path / "usual").read_bytes()


@pytest.mark.parametrize("dtype", [BF16, np.float16, E8M0])
def test_block_scales_of_any_type(tmp_path, dtype):
    model = Model("fp8_block")
    for name in [name for name in model.tensors if name.endswith("_inv")]:
        model.tensors[name] = model.tensors[name].astype(dtype)
    tensors, _ = imported(model.save(tmp_path))
    assert (tensors["w13_scale"] == model.fused("weight_scale_inv")[0].astype(np.float32)).all()


def test_partial_blocks_are_padded_with_zeros(tmp_path):
    model = Model("fp8_block", hidden=160, width=200)
    case = imported(model.save(tmp_path))
    w13 = np.pad(model.w13.reshape(EXPERTS, 2, 200, 160), [(0, 0), (0, 0), (0, 56), (0, 96)])
    assert_values(
        case, w13.reshape(EXPERTS, 512, 256), np.pad(model.w2, [(0, 0), (0, 96), (0, 56)])
    )
    y = case[0]["out.y"].astype(float)
    unpadded = imported(tmp_path, "--format", "bf16")[0]["out.y"].astype(float)
    assert not y[:, 160:].any()
    assert np.linalg.norm(y[:, :160] - unpadded) < 0.1 * np.linalg.norm(unpadded)


@pytest.mark.parametrize("block", [(256, 128), (64, 64), (1, 128), (48, 80)])
def test_other_blocks_are_kept_if_they_can_be_and_decode_anyway(tmp_path, block):
    model = Model("fp8_block", block=block)
    model.config["quantization_config"]["weight_block_size"] = block
    assert_decodes(model.save(tmp_path), model.w13, model.w2)
    if block == (256, 128):
        assert_values(imported(tmp_path), model.w13, model.w2)
    else:
        assert "do not fall on the blocks of fp8_block" in refusal(tmp_path, status=3)


def test_a_ranks_experts_and_channels(tmp_path):
    model = gpt_oss()
    case = imported(model.save(tmp_path), "--experts", "3,4", "--channels", "32,64")
    rows = np.r_[32:96, WIDTH + 32 : WIDTH + 96]
    assert_values(case, model.w13[3:7, rows], model.w2[3:7, :, 32:96])
    assert (case[0]["w13_bias"] == model.biases[0][3:7, rows]).all()
    assert "w2_bias" not in case[0]
    assert (case[1]["local_expert_offset"], case[1]["num_experts"]) == ("3", str(EXPERTS))
    assert "not among" in refusal(tmp_path, "--experts", "10,3", status=2)
    assert "FIRST,COUNT" in refusal(tmp_path, "--experts", "10", status=2)
    assert "do not fall on" in refusal(tmp_path, "--channels", "16,32", status=3)


@pytest.mark.parametrize(
    ("form", "name", "widest"),
    [("modelopt", "input_scale", np.max), ("compressed", "input_global_scale", np.min)],
)
def test_input_scales_are_the_stored_numbers(tmp_path, form, name, widest):
    model = Model(form)
    stored = model.stack("down", name).ravel()
    del model.tensors[f"experts.2.down_proj.{name}"]
    model.tensors[f"experts.5.down_proj.{name}"] *= 0
    others = np.delete(stored, [2, 5])
    stored[[2, 5]] = widest(others)
    assert (imported(model.save(tmp_path))[0]["w2_input_scale"] == stored).all()
    part, _ = imported(tmp_path, "--experts", "3,2", "--widest-input-scales")
    assert part["w2_input_scale"].tolist() == [widest(others)]


def test_weight_only_checkpoints_are_calibrated_in_their_own_terms(tmp_path):
    model = Model("compressed")
    model.drop("input_global_scale")
    model.config["quantization_config"]["config_groups"]["a"]["input_activations"] = None
    assert formats(imported(model.save(tmp_path))) == ("nvfp4", "bf16")
    tensors, _ = imported(tmp_path, "--set", "act_format=nvfp4", "--tokens", 256)
    decode = np.abs(tensors["x"].astype(np.float32)).max() / np.float32(2688)
    assert tensors["w13_input_scale"].tolist() == [1 / decode]


def test_a_wide_shared_expert_is_split_with_its_scales(tmp_path):
    model = Model("modelopt", unequal=True)
    w13, w2 = model.add_shared_expert("modelopt", 2 * WIDTH)
    w13 = w13.reshape(2, 2, WIDTH, HIDDEN).swapaxes(0, 1).reshape(2, 2 * WIDTH, HIDDEN)
    case = imported(model.save(tmp_path))
    assert_values(case, np.r_[model.w13, w13], np.r_[model.w2, np.stack(np.split(w2, 2, 1))])


@pytest.mark.parametrize("width", [WIDTH, WIDTH // 2], ids=["joined", "apart"])
def test_the_ranks_experts_add_up_to_the_layer(tmp_path, width):
    model = Model("bf16")
    model.add_shared_expert("bf16", width)
    results = []
    for part in (f"0,{EXPERTS}", "0,3", f"3,{EXPERTS - 3}"):
        imported(model.save(tmp_path), "--experts", part, "--format", "bf16")
        moebit("run", tmp_path / "case", "-o", tmp_path / "out")
        results.append(load(tmp_path / "out")[0]["out.y"].astype(np.float32))
    whole, first, second = results
    assert np.linalg.norm(first + second - whole) < 2**-7 * np.linalg.norm(whole)


def test_the_widest_input_scale_may_be_that_of_another_ranks_shared_expert(tmp_path):
    model = Model("modelopt")
    model.add_shared_expert("modelopt", WIDTH)
    model.tensors["shared_expert.down_proj.input_scale"] = np.array(64, np.float32)
    tensors, keys = imported(model.save(tmp_path), "--experts", "3,2", "--widest-input-scales")
    assert (len(tensors["w2"]), keys.get("num_shared_experts")) == (2, None)
    assert tensors["w2_input_scale"].tolist() == [64]


def test_a_shared_expert_of_another_format(tmp_path):
    model = Model("compressed")
    w13, w2 = model.add_shared_expert("bf16", WIDTH)
    tensors, keys = case = imported(model.save(tmp_path))
    assert_values(case, model.w13, model.w2)
    assert keys["shared_format"] == "bf16"
    assert (tensors["shared_w13"] == w13).all()
    assert (tensors["shared_w2"] == w2).all()
    assert formats(imported(tmp_path, "--shared-only")) == ("bf16", "bf16")
    assert_values(imported(tmp_path, "--routed-only"), model.w13, model.w2)
    assert_decodes(tmp_path, w13[None], w2[None], "--shared-only")
    moebit("run", tmp_path / "case", "-o", tmp_path / "stages", "--stages")
    assert (load(tmp_path / "stages")[0]["out.topk_weights"] == 1).all()
    converted = weights_of(imported(tmp_path, "--format", "nvfp4"), "w2")
    np.testing.assert_allclose(converted[:EXPERTS], model.w2, rtol=1e-15)
    assert np.linalg.norm(converted[EXPERTS] - w2) < 0.12 * np.linalg.norm(w2)


def test_a_quantized_router_is_decoded(tmp_path):
    model = Model("compressed")
    tensors, values = random_module(model.rng, "compressed", EXPERTS, HIDDEN)
    model.drop("gate.weight")
    model.tensors |= {"gate." + name: tensor for name, tensor in tensors.items()}
    assert (imported(model.save(tmp_path))[0]["gate_weight"] == values.astype(np.float32)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_moe_next"},
        {"hidden_act": "mish"},
        {"model_type": "deepseek_v3", "scoring_func": "softmax"},
    ],
    ids=str,
)
def test_a_sound_model_that_moebit_cannot_compute_is_unsupported(tmp_path, settings):
    model = Model("bf16", 32, 32)
    model.config |= settings
    assert f'"{[*settings.values()][-1]}"' in refusal(model.save(tmp_path), status=3)


@pytest.mark.parametrize("pattern", ["model.layers.1*", "*.mlp"])
def test_a_layer_that_modelopt_left_in_fp8(tmp_path, pattern):
    model = Model("fp8_block", 128)
    model.config["quantization_config"] = {"quant_algo": "NVFP4", "ignore": ["lm_head", pattern]}
    assert formats(imported(model.save(tmp_path))) == ("fp8_block", "fp8_block")
    assert "no recipe applies" in refusal(tmp_path, "--recipe", "vllm", status=2)


def test_modelopts_own_file_comes_first_and_may_be_mixed(tmp_path):
    model = Model("modelopt")
    model.config["quantization_config"] = {"quant_method": "fp8"}
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    layers["model.layers.1.self_attn.q_proj"] = {"quant_algo": "W4A16_AWQ"}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (model.save(tmp_path) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert formats(imported(tmp_path)) == ("nvfp4", "bf16")


@pytest.mark.parametrize(
    ("target", "act_format"),
    [(r"re:.*experts\.\d+\..*proj$", "bf16"), ("re:.*self_attn.*", "nvfp4"), ("re:mlp", "nvfp4")],
)
def test_targets_decide_between_groups_of_one_format(tmp_path, target, act_format):
    model = Model("compressed")
    groups = model.config["quantization_config"]["config_groups"]
    groups["a"]["targets"] = ["Linear"]
    groups["b"] = {"targets": [target], "weights": NVFP4_GROUP}
    assert formats(imported(model.save(tmp_path))) == ("nvfp4", act_format)


ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
SIX_BITS = {"a": {"format": "mxfp6-pack-quantized", "weights": NVFP4_GROUP | {"num_bits": 6}}}


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"quant_method": "gptq"}, 3, "scheme gptq is not supported"),
        ({"quant_algo": "NVFP4_AWQ"}, 3, "NVFP4_AWQ"),
        ({"quant_method": "compressed-tensors", "config_groups": SIX_BITS}, 3, "mxfp6-pack"),
        ({"quant_method": "compressed-tensors", "transform_config": ROTATION}, 3, "rotates"),
        ({"quant_algo": "FP8"}, 2, "are nvfp4, but the configuration says FP8"),
        ({"quant_method": "mxfp4"}, 2, "are nvfp4, but the configuration says mxfp4"),
    ],
)
def test_schemes_are_refused_by_name(tmp_path, settings, status, words):
    model = Model("modelopt", 32, 32)
    model.config["quantization_config"] = settings
    assert words in refusal(model.save(tmp_path), status=status)
    assert words in moebit("lint", tmp_path, status=status).stderr


@pytest.mark.parametrize(
    ("name", "tensor", "status", "words"),
    [
        ("weight_scale", None, 2, "weight_scale is missing"),
        ("weight_scale_2", None, 2, "weight_scale_2 is missing"),
        ("weight_scale", np.ones((32, 3), E4M3), 2, "[32, 3], which does not fit"),
        ("weight_scale", np.ones((32, 2), BF16), 3, "has the type BF16"),
        ("weight_scale_2", np.ones(2, np.float32), 2, "does not fit"),
        ("weight_scale_2", np.array(np.nan, np.float32), 2, "weight_scale_2 is nan"),
        ("input_scale", np.array(-1, np.float32), 2, "input_scale is -1"),
        ("weight_global_scale", np.ones(1, np.float32), 2, "cannot both apply"),
        ("pre_quant_scale", np.ones(32, BF16), 3, "pre_quant_scale"),
        ("weight_zero_point", np.ones(32, BF16), 2, "does not know"),
        ("weight", np.ones((32, 4), np.int32), 3, "has the type I32"),
        ("weight", np.ones((32, 32), BF16), 3, "not compressed"),
    ],
)
def test_bad_tensors_are_refused_by_name(tmp_path, name, tensor, status, words):
    model = Model("modelopt", 32, 32)
    model.tensors["experts.10.up_proj." + name] = tensor
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if tensor is not None}
    message = refusal(model.save(tmp_path), status=status)
    assert words in message
    assert "experts.10.up_proj" in message


@pytest.mark.parametrize("name", ["part-1.safetensors", "model.safetensors.index.json"])
def test_a_pointer_of_git_lfs_is_named(tmp_path, name):
    folder = Model("modelopt", 32, 32).save(tmp_path, shards=3)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert f"{name}: this is a Git LFS pointer" in refusal(folder, status=2)


@pytest.mark.parametrize(
    ("group", "scale_type", "form"),
    [
        (32, BF16, "int4"),
        (64, BF16, "int4"),
        (128, BF16, "int4_g128"),
        (32, np.float16, "int4_fp16"),
        (128, np.float16, "int4_g128_fp16"),
    ],
)
def test_int4_keeps_its_codes_and_scales(tmp_path, group, scale_type, form):
    model = Model("int4", group=group, scale_type=scale_type)
    case = imported(model.save(tmp_path))
    assert formats(case) == (form, "bf16")
    assert_values(case, model.w13, model.w2)
    moebit("check", tmp_path / "case", "--checkpoint", tmp_path)
    assert_decodes(tmp_path, model.w13, model.w2)


def test_packed_integers_that_are_not_int4(tmp_path):
    model = Model("int4", 64, 64, group=16)
    assert "for each 16 weights" in refusal(model.save(tmp_path), status=3)
    model = Model("int4", 64, 64)
    model.tensors["experts.3.up_proj.weight_shape"][1] = 32
    assert "says 32 inputs" in refusal(model.save(tmp_path), status=3)
    del model.config["quantization_config"]
    assert "packed integers" in refusal(model.save(tmp_path), status=3)


MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
ROWS = FP8 | {"qscheme": "per_channel"}
BLOCKS = FP8 | {"qscheme": "per_block", "block_size": [128, 128]}
GROUPS = FP8 | {"qscheme": "per_group", "group_size": 128, "is_dynamic": True}


def quark(form, weight, tokens, **settings):
    model = Model(form, 128, 128)
    scheme = {"weight": weight, "input_tensors": tokens, "output_tensors": None}
    model.config["quantization_config"] = {"quant_method": "quark", "global_quant_config": scheme}
    model.config["quantization_config"] |= settings
    return model


@pytest.mark.parametrize(
    ("form", "weight", "tokens", "keys"),
    [
        ("mxfp4", MX, None, {"act_format": "bf16"}),
        ("mxfp4", MX, MX | {"scale_calculation_mode": "even"}, {"recipe": "compressed_tensors"}),
        ("mxfp4", MX, MX | {"scale_calculation_mode": "floor"}, {"recipe": "ocp"}),
        ("fp8_tensor", FP8, FP8, {"act_format": "fp8_tensor"}),
        ("fp8_token", ROWS, ROWS | {"is_dynamic": True}, {"act_format": "fp8_token"}),
        ("fp8_block", BLOCKS, GROUPS, {"act_format": "fp8_block"}),
    ],
)
def test_quark(tmp_path, form, weight, tokens, keys):
    model = quark(form, weight, tokens)
    case = imported(model.save(tmp_path))
    assert case[1].items() >= (keys | {"format": form}).items()
    assert_values(case, model.w13, model.w2)
    moebit("lint", tmp_path)


def test_quark_takes_the_scheme_of_a_pattern_first_and_refuses_others(tmp_path):
    named = {"*.mlp.experts.*": {"weight": MX, "input_tensors": None}}
    assert formats(imported(quark("mxfp4", FP8, FP8, layer_quant_config=named).save(tmp_path))) == (
        "mxfp4",
        "bf16",
    )
    assert "says fp8_tensor" in refusal(quark("mxfp4", FP8, FP8).save(tmp_path), status=2)
    for model, words in (
        (quark("mxfp4", MX, MX | {"dtype": "fp6_e2m3"}), "fp6_e2m3"),
        (quark("mxfp4", [MX, FP8], MX), "two stages"),
        (quark("mxfp4", MX, MX | {"scale_calculation_mode": "ceil"}), "ceil"),
        (quark("mxfp4", MX, MX, algo_config=[{"online_r1_rotation": True}]), "rotates"),
    ):
        assert words in refusal(model.save(tmp_path), status=3)


def test_the_names_and_formats_of_deepseek_v4(tmp_path):
    model = Model("mxfp4", 128, 128)
    shared = model.add_expert("shared_experts", "fp8_block", 128)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    model.config |= {"model_type": "deepseek_v4", "quantization_config": scheme}
    tensors, model.tensors = model.tensors, {"gate.bias": np.zeros(EXPERTS, np.float32)}
    for name, tensor in tensors.items():
        for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            name = name.replace(old, new)
        name = name.replace("weight_scale_inv", "scale").replace("weight_scale", "scale")
        packed = tensor.dtype == np.uint8
        model.tensors[name] = (
            tensor.view(E8M0 if "scale" in name else np.int8) if packed else tensor
        )
    tensors, keys = case = imported(model.save(tmp_path, block="layers.3.ffn."))
    assert_values(case, model.w13, model.w2)
    assert (weights_of((tensors, {"format": "fp8_block"}), "shared_w2") == shared[1]).all()
    assert formats(case) == ("mxfp4", "mxfp8")
    assert (keys["shared_format"], keys["scale_type"]) == ("fp8_block", "ue8m0")
    assert "in 39 quantized modules" in moebit("lint", tmp_path).stderr
    model.tensors["experts.1.w1.scale"].view(np.uint8)[5, 1] = 0xFF
    found = moebit("lint", model.save(tmp_path, block="layers.3.ffn."), status=1).stdout
    assert found.split()[:2] == ["nan_scale", "layers.3.ffn.experts.1.w1.scale"]
    model.config["expert_dtype"] = "fp8"
    assert "says fp8" in refusal(model.save(tmp_path, block="layers.3.ffn."), status=2)
