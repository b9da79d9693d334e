"""Quantized checkpoints of random codes, with the values that their tensors stand for."""

import json

import numpy as np
from files import BF16, E4M3, E8M0, INT4, save, spread, unpacked

EXPERTS, HIDDEN, WIDTH = 12, 256, 128
BLOCK = "model.layers.1.mlp."
NVFP4_GROUP = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
INT4_GROUP = {"num_bits": 4, "type": "int", "group_size": 32, "strategy": "group"}
CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed": {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": {"weights": NVFP4_GROUP, "input_activations": NVFP4_GROUP}},
    },
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8_token": {"quant_method": "modelopt", "quant_algo": "fp8_per_channel_per_token"},
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": INT4_GROUP}}},
    "bf16": None,
}


def random_module(rng, form, rows, cols, block=(128, 128), group=32, scale_type=BF16):
    """A module's tensors by their last names, and its values."""
    if form == "bf16":
        weight = rng.normal(0, 0.1, (rows, cols)).astype(BF16)
        return {"weight": weight}, weight.astype(np.float64)
    scalar, input_scale = rng.uniform(0.001, 0.004, 2).astype(np.float32)
    if form.startswith("fp8"):
        weight = rng.normal(0, 40, (rows, cols)).astype(E4M3)
        if form == "fp8_tensor":
            tensors = {"weight": weight, "weight_scale": scalar, "input_scale": input_scale * 8}
            return tensors, weight.astype(np.float64) * scalar
        block = block if form == "fp8_block" else (1, cols)
        shape = (-(-rows // block[0]), -(-cols // block[1]))
        scale = rng.uniform(0.001, 0.004, shape).astype(np.float32)
        name = "weight_scale_inv" if form == "fp8_block" else "weight_scale"
        values = weight.astype(np.float64) * spread(scale, *block)[:rows, :cols]
        return {"weight": weight, name: scale}, values
    data = rng.integers(0, 256, (rows, cols // 2), np.uint8)
    if form == "int4":
        scale = rng.uniform(0.01, 0.04, (rows, cols // group)).astype(scale_type)
        tensors = {"weight_packed": data.view(np.int32), "weight_scale": scale}
        values = unpacked(data, INT4) * spread(scale, 1, group)
        return tensors | {"weight_shape": np.array([rows, cols], np.int32)}, values
    if form == "mxfp4":
        scale = rng.integers(118, 124, (rows, cols // 32), np.uint8)
        values = unpacked(data) * spread(scale.view(E8M0), 1, 32)
        return {"weight": data, "weight_scale": scale}, values
    scale = rng.uniform(4, 32, (rows, cols // 16)).astype(E4M3)
    values = unpacked(data) * spread(scale, 1, 16)
    if form == "modelopt":
        scalars = {"weight_scale_2": scalar, "input_scale": input_scale}
        return {"weight": data, "weight_scale": scale} | scalars, values * scalar
    scalars = {"weight_global_scale": 1 / scalar[None], "input_global_scale": 1 / input_scale[None]}
    values = values / scalars["weight_global_scale"]
    return {"weight_packed": data, "weight_scale": scale} | scalars, values


class Model:
    """A layer of Qwen3's names. Gate and up have the same scalars unless `unequal` is set."""

    def __init__(self, form, hidden=HIDDEN, width=WIDTH, unequal=False, **options):
        self.rng = np.random.default_rng(7)
        self.hidden, self.unequal, self.options = hidden, unequal, options
        self.config = {"model_type": "qwen3_moe", "num_experts_per_tok": 2}
        self.config["quantization_config"] = json.loads(json.dumps(CONFIGS[form]))
        self.tensors = {"gate.weight": self.rng.normal(0, 0.1, (EXPERTS, hidden)).astype(BF16)}
        experts = [self.add_expert(f"experts.{e}", form, width) for e in range(EXPERTS)]
        self.w13, self.w2 = map(np.stack, zip(*experts, strict=True))

    def add_expert(self, owner, form, width):
        gate, up, down = (
            random_module(self.rng, form, *shape, **self.options)
            for shape in [(width, self.hidden)] * 2 + [(self.hidden, width)]
        )
        for name in [name for name, tensor in gate[0].items() if tensor.size == 1]:
            if "weight" in name and not self.unequal:
                old, new = np.float64(up[0][name]), np.float64(gate[0][name])
                up = up[0], up[1] * old / new if "global" in name else up[1] / old * new
            if "input" in name or not self.unequal:
                up[0][name] = gate[0][name]
        for part, (tensors, _) in (("gate", gate), ("up", up), ("down", down)):
            self.tensors |= {f"{owner}.{part}_proj.{k}": np.array(v) for k, v in tensors.items()}
        return np.concatenate([gate[1], up[1]]), down[1]

    def add_shared_expert(self, form, width):
        """The model becomes one of a family that routes as Qwen3 does and has one."""
        self.config |= {"model_type": "lara_mini", "norm_topk_prob": False}
        return self.add_expert("shared_expert", form, width)

    def stack(self, part, name):
        return np.stack([self.tensors[f"experts.{e}.{part}_proj.{name}"] for e in range(EXPERTS)])

    def fused(self, name, join=np.concatenate):
        """Gate and up together, and down."""
        return join([self.stack("gate", name), self.stack("up", name)], 1), self.stack("down", name)

    def drop(self, text):
        self.tensors = {name: t for name, t in self.tensors.items() if text not in name}

    def save(self, folder, shards=0, block=BLOCK):
        """With shards, a weight and its scales lie in different files."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {block + name: tensor for name, tensor in self.tensors.items()}
        if not shards:
            save(folder / "model.safetensors", tensors)
            return folder
        places = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(tensors)}
        for shard in set(places.values()):
            save(folder / shard, {n: t for n, t in tensors.items() if places[n] == shard})
        places["model.layers.2.mlp.gate.weight"] = "elsewhere.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return folder


def interleaved(halves, axis=1):
    """Joins gate and up as gpt-oss does."""
    joined = np.stack(halves, axis + 1)
    return joined.reshape(len(joined), -1, *joined.shape[3:])


def gpt_oss(original=False):
    model = Model("mxfp4")
    model.config["model_type"] = "gpt_oss"
    data, scales = model.fused("weight", interleaved), model.fused("weight_scale", interleaved)
    model.biases = [model.rng.normal(0, 1, (EXPERTS, n)).astype(BF16) for n in (2 * WIDTH, HIDDEN)]
    router = "gate" if original else "router"
    model.tensors = {
        f"{router}.weight": model.tensors["gate.weight"],
        f"{router}.bias": model.rng.normal(0, 1, EXPERTS).astype(BF16),
    }
    biases = interleaved(np.split(model.biases[0], 2, 1)), model.biases[1]
    for i, name in enumerate(["mlp1", "mlp2"] if original else ["gate_up_proj", "down_proj"]):
        name, start = (name, name + "_weight.") if original else (f"experts.{name}",) * 2
        start += "" if original else "_"
        model.tensors[start + "blocks"] = data[i].reshape(*scales[i].shape, 16)
        model.tensors[start + "scales"] = scales[i]
        model.tensors[name + "_bias"] = biases[i]
    return model
