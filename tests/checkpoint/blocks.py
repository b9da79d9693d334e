"""A tiny MoE block of any family in transformers, with settings other than the defaults."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

HIDDEN, WIDTH, EXPERTS, LAYERS, TOKENS, VOCABULARY = 64, 32, 24, 6, 24, 50
MOE_CLASS = re.compile(r"^class \w*(Experts|MoE|Moe|SparseMLP)\(", re.M)

# Patterns of a configuration's keys, and the values that they get.
SIZES = {
    r"hidden_size|d_model": HIDDEN,
    r"(moe_)?intermediate_size|(expert_)?ffn_hidden_size|d_ff|(en|de)coder_ffn_dim": WIDTH,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"(moe_)?shared(_experts?)?_intermediate_size|share_expert_dim": 3 * WIDTH // 2,
    r"num_hidden_layers|num_layers|n_layers": LAYERS,
}
TOP_K = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
FACTOR = r"(moe_)?route[dr]_scaling_factor|route_scale"
GROUPS = {r"n_group|num_expert_group": 3, r"topk_group": 2}
CHANGED = GROUPS | {
    TOP_K: 3,
    FACTOR: 1.7,
    r"(n|num|moe_num)_shared_experts": 3,
    r"hidden_act|hidden_activation|activation_function": "gelu",
    r"swiglu_alpha": 1.2,
    r"swiglu_limit": 0.8,
    r"swiglu_limits|expert_swiglu_limit_list": [0.5 + i / 8 for i in range(LAYERS)],
    r"swiglu_limits_shared|share_expert_swiglu_limit_list": [1 - i / 8 for i in range(LAYERS)],
    r"mlp_gate_softcap": 1.5,
    r"mlp_up_softcap": 2.5,
    r"output_multiplier": 0.6,
    r"rms_norm_eps": 0.3,
    r"post_norm_eps": 0.2,
    r"moe_hidden_size|moe_latent_size": HIDDEN // 2,
    r"topk_method": "group_limited_greedy",
    r"expert_selection_fn": "sigmoid",
    r"shared_expert_combination_strategy": "sum",
    r"mlp_bias|use_bias": True,
}
FLIPPED = r"norm_topk_prob|moe_renormalize|use_expert_bias"
# transformers has the key and does not read it, and engines do. moebit refuses the other value.
IGNORING_NORM_TOPK_PROB = "deepseek_v2", "deepseek_v4"
# Without these, a family's default model has no experts, or cannot be built.
NEEDED = {
    r"enable_moe_block|is_moe": True,
    r"moe_hidden_size": HIDDEN // 2,
    r"num_attention_heads|num_key_value_heads": 2,
    r"head_dim": lambda size: size or 32,
    r"vocab_size": VOCABULARY,
    r"pad_token_id": 0,
    r"n_shared_experts": lambda count: count or 1,
}
COMPLETIONS = {
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * LAYERS},
    "ernie4_5_vl_moe": {"hidden_size": 256},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "vitpose_backbone": {"part_features": 16},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
}


def families():
    folder = Path(transformers.__file__).parent / "models"
    sources = folder.glob("*/modeling_*.py")
    return sorted({s.parent.name for s in sources if MOE_CLASS.search(s.read_text())})


def nested(config):
    yield config
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from nested(inner)


def has_experts(config):
    return any(re.search("num_experts|_experts$", key) for key in vars(config))


def apply(config, settings):
    for key, old in list(vars(config).items()):
        for pattern, value in settings.items():
            if re.fullmatch(pattern, key):
                new = value(old) if callable(value) else value
                each = isinstance(old, list) and not isinstance(new, list)
                setattr(config, key, [new] * len(old) if each else new)


def model_class(family):
    """The one whose checkpoints are published: the outermost, with a head if it has one."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    endings = "ForConditionalGeneration", "ForBlockDiffusion", "ForCausalLM", "Classification"
    return next(
        kind
        for ending in (*endings, "Model", "Backbone")
        for name, kind in sorted(vars(module).items(), key=lambda item: len(item[0]))
        if name.endswith(ending) and "PreTrained" not in name and inspect.isclass(kind)
        if kind.__module__ == module.__name__
    )


def configuration(family, changed, settings):
    """The model's, and its part for the language model."""
    config = model_class(family).config_class()
    if getattr(config, "text_config", True) is None:
        config = type(config)(text_config={})
    text = next(c for c in nested(config) if has_experts(c) and "vision" not in c.model_type)
    apply(text, SIZES | NEEDED | {TOP_K: lambda k: k or 2})
    if changed:
        clamps = any("limit" in key for key in vars(text))  # moebit clamps SiLU alone
        apply(text, {k: v for k, v in CHANGED.items() if not (clamps and v == "gelu")})
        if family not in IGNORING_NORM_TOPK_PROB:
            apply(text, {FLIPPED: lambda flag: not flag})
    for key, value in (COMPLETIONS.get(family, {}) | settings).items():
        setattr(text, key, value)
    if family == "dbrx":
        config.d_model, config.attn_config.rope_theta = HIDDEN, 1e4
    if family == "qwen3_omni_moe":
        config.enable_audio_output = False
    return config, text


class Block:
    """An MoE block of a language model, whose other parts get no memory."""

    def __init__(self, family, changed=True, layer=-1, **settings):
        self.config, self.text = configuration(family, changed, settings)
        with torch.device("meta"):
            self.model = model_class(family)(copy.deepcopy(self.config)).eval()
        found = {
            name: module
            for name, module in self.model.named_modules()
            if hasattr(module, "experts") or MOE_CLASS.match(f"class {type(module).__name__}(")
            if not re.search(r"vis(ion|ual)|mtp|self_att|experts$|_linear$", name)
        }
        self.path, self.module = list(found.items())[layer]
        self.parts = {self.path: self.module}
        beside = self.path.rpartition(".")[0] + ".shared_mlp"  # in Granite
        self.parts |= {n: m for n, m in self.model.named_modules() if n == beside}
        torch.manual_seed(1)
        for part in self.parts.values():
            part.to_empty(device="cpu")
            for name, tensor in part.state_dict().items():
                tensor.copy_(drawn(name, tensor))
        self.x = torch.randn(1, TOKENS, HIDDEN).bfloat16().float()
        self.token_ids = torch.randint(VOCABULARY, (1, TOKENS))

    def save(self, folder, original):
        """As save_pretrained does. F32 keeps near ties of the router out of the comparison."""
        tensors = {
            f"{path}.{name}": tensor
            for path, part in self.parts.items()
            for name, tensor in part.state_dict().items()
        }
        if original:
            tensors = revert_weight_conversion(self.model, tensors)
        folder.mkdir(exist_ok=True)
        self.config.to_json_file(folder / "config.json")
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        inputs = {"x": self.x[0].bfloat16(), "token_ids": self.token_ids[0]}
        safetensors.torch.save_file(inputs, folder / "x")
        return folder

    @torch.no_grad()
    def y(self):
        module, x = self.module, self.x
        if hasattr(module, "self_attn"):  # Gemma's layer holds the router and the experts itself
            _, weights, ids = module.router(x[0])
            return module.experts(x[0], ids, weights).double().numpy()
        ids = {"input_ids": self.token_ids} if getattr(module, "is_hash", False) else {}
        outputs = [part(x, **ids) for part in self.parts.values()]
        y = sum((y[0] if isinstance(y, tuple) else y).reshape(TOKENS, HIDDEN) for y in outputs)
        return y.double().numpy()


def drawn(name, tensor):
    if name.endswith("tid2eid"):
        return torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]]
    gain = name.endswith(("norm.weight", "scale"))
    return (torch.randn(tensor.shape) * (0.3 if gain else 0.15) + gain).bfloat16()
