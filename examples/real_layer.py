"""Runs one layer of a trained model through moebit, on the model's own activations.

    pip install torch transformers
    python examples/real_layer.py --out real-layer

It checks that the backends agree to the bit, and measures how far quantization moves the layer's
output from that of transformers.

A mixture-of-experts model is imported as it is. The default model is dense, because it is small:
the trained MLPs of eight of its layers become the experts, behind a random router.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Module

TEXT = (
    "The river had been rising for three days when the ferry stopped running. Farmers on the "
    "eastern bank moved their cattle to the old railway embankment, and the school became a "
    "kitchen for anyone whose house stood below the bridge. Engineers measured the water every "
    "hour: 4.2 metres at dawn, 4.6 by noon, and nearly 5 before the rain finally eased. Nobody "
    "was hurt, but the harvest was lost, and in the spring the council voted to rebuild the "
    "dyke half a mile further from the town."
)
STAND_IN_EXPERTS = 8
UNSUPPORTED = 3  # moebit's exit status for a backend that is not here


def feed_forward_of(model: Module, layer: int) -> Module:
    """The MLP or mixture of experts of a decoder layer."""
    decoder_layer = model.model.layers[layer]
    names = ("block_sparse_moe", "feed_forward", "mlp")
    return next(getattr(decoder_layer, name) for name in names if hasattr(decoder_layer, name))


def input_of(block: Module, model: Module, folder: Path) -> Tensor:
    """What `block` receives while the model reads the text, as [1, tokens, hidden]."""
    seen = []
    hook = block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(**transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    hook.remove()
    return seen[0]


def mixture_of_mlps(dense: Module, layer: int) -> Module:
    """A one-layer Mixtral whose experts are the MLPs around `layer` of a dense model."""
    first = min(max(layer - STAND_IN_EXPERTS // 2, 0), len(dense.model.layers) - STAND_IN_EXPERTS)
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        hidden_size=dense.config.hidden_size,
        intermediate_size=dense.config.intermediate_size,
        num_local_experts=STAND_IN_EXPERTS,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        vocab_size=8,
    )
    mixture = transformers.MixtralForCausalLM(config).to(torch.bfloat16).eval()
    experts = feed_forward_of(mixture, 0).experts
    for expert in range(STAND_IN_EXPERTS):
        mlp = feed_forward_of(dense, first + expert)
        experts.gate_up_proj[expert] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        experts.down_proj[expert] = mlp.down_proj.weight
    return mixture


def prepare(name: str, layer: int, out: Path) -> tuple[Path, int, Tensor]:
    """Saves the layer's input. Returns a checkpoint, the layer's index there, and its output."""
    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    block = feed_forward_of(model, layer)
    x = input_of(block, model, folder)
    save_file({"x": x[0].contiguous()}, out / "activations.safetensors")
    if hasattr(block, "gate_proj"):
        print(f"Layer {layer} is dense: {STAND_IN_EXPERTS} MLPs stand in, behind a random router.")
        mixture = mixture_of_mlps(model, layer)
        folder, layer, block = out / "checkpoint", 0, feed_forward_of(mixture, 0)
        mixture.save_pretrained(folder)
    y = block(x)
    return folder, layer, (y[0] if isinstance(y, tuple) else y).reshape(x[0].shape)


def run_backends(moebit: Path, case: Path, numerics: str) -> dict[str, Tensor]:
    """The layer's output on each backend that this machine has."""
    outputs = {}
    for backend in ("ref", "cpu", "cuda"):
        result = case.with_suffix(f".{numerics}.{backend}.safetensors")
        options = ["--results-only", "--backend", backend, "--numerics", numerics]
        finished = subprocess.run([moebit, "run", case, "-o", result, *options], check=False)
        if backend != "cuda" or finished.returncode != UNSUPPORTED:
            finished.check_returncode()
            outputs[backend] = load_file(result)["out.y"]
    return outputs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run a trained layer through moebit.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--layer", type=int, default=16)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--moebit", type=Path, default=Path(__file__).parents[1] / "build/moebit")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the case and results")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    checkpoint, layer, unquantized = prepare(args.model, args.layer, args.out)

    case = args.out / f"{args.format}.safetensors"
    options = ["--layer", str(layer), "--format", args.format]
    options += ["--activations", str(args.out / "activations.safetensors")]
    subprocess.run([args.moebit, "import", checkpoint, "-o", case, *options], check=True)

    all_agree = True
    for numerics in ("exact", "hopper"):
        outputs = run_backends(args.moebit, case, numerics)
        bits = [y.view(torch.int16) for y in outputs.values()]
        agree = all(torch.equal(bits[0], other) for other in bits)
        all_agree &= agree
        error = (
            outputs["ref"].double() - unquantized.double()
        ).norm() / unquantized.double().norm()
        verdict = "agree to the bit" if agree else "DIFFER"
        print(
            f"{numerics}: {', '.join(outputs)} {verdict}; {error:.4f} from transformers (rel. L2)"
        )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
