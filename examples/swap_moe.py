"""Swaps every MoE block of a transformers model for moebit's, and compares it with BF16.

    pip install . transformers torch
    python examples/swap_moe.py --formats nvfp4 mxfp4 fp8_block

Each block, router included, is read from the model's checkpoint and quantized. The text's second
part calibrates the input scales, and its first measures perplexity and the logits' divergence.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from torch.nn import Module

import moebit
import moebit.nn


class Paired(Module):
    """Some families' blocks return the router's scores too, which their callers drop."""

    def __init__(self, block: Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.block(x), None


def observe_blocks(model: Module, tokens: Tensor) -> dict[str, tuple[Tensor, bool]]:
    """For each MoE block in order: its input on `tokens`, and whether it returns a pair."""
    names = {block: name for name, block in model.named_modules() if hasattr(block, "experts")}
    seen = {}

    def record(block: Module, inputs: tuple[Tensor, ...], output: object) -> None:
        seen[names[block]] = (inputs[0].flatten(0, -2), isinstance(output, tuple))

    hooks = [block.register_forward_hook(record) for block in names]
    model(tokens)
    for hook in hooks:
        hook.remove()
    return seen


def swap_blocks(
    model: Module, folder: Path, blocks: dict[str, tuple[Tensor, bool]], format: str, numerics: str
) -> None:
    checkpoint = moebit.Checkpoint(folder)
    for layer, (name, (x, paired)) in zip(checkpoint.layers(), blocks.items(), strict=True):
        case = checkpoint.read(layer, format=format, calibration=x)
        block = moebit.nn.MoE.from_case(case, numerics=numerics, device=x.device)
        model.set_submodule(name, Paired(block) if paired else block)


def predict(model: Module, tokens: Tensor) -> Tensor:
    """The log-probabilities of each token's successor."""
    return model(tokens).logits[0, :-1].float().log_softmax(-1)


def report(name: str, predicted: Tensor, baseline: Tensor, tokens: Tensor) -> None:
    perplexity = torch.nn.functional.nll_loss(predicted, tokens[0, 1:]).exp()
    divergence = (baseline.exp() * (baseline - predicted)).sum(-1).mean()
    agreement = (predicted.argmax(-1) == baseline.argmax(-1)).float().mean()
    print(f"{name:<14}{perplexity:>11.3f}{divergence:>15.5f}{agreement:>16.1%}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run a model with moebit's MoE layers.")
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="or a folder"
    )
    parser.add_argument("--formats", nargs="+", default=["nvfp4"])
    parser.add_argument("--numerics", default="native")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, help="default: from Python's language reference")
    parser.add_argument(
        "--tokens", type=int, default=512, help="to measure on; half as many calibrate"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    folder = Path(args.model)
    if not folder.is_dir():
        patterns = ["*.json", "*.safetensors", "*.txt"]
        folder = Path(snapshot_download(args.model, allow_patterns=patterns))
    text = args.text.read_text("utf-8") if args.text else topics["objects"] + topics["execmodel"]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    needed = args.tokens + args.tokens // 2
    if args.tokens < 2 or tokens.shape[1] < needed:
        raise SystemExit(f"--tokens must be from 2 to {2 * tokens.shape[1] // 3} for this text")
    measured, calibration = tokens[:, :needed].to(args.device).split(args.tokens, dim=1)

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    blocks = observe_blocks(model.to(args.device), calibration)
    if not blocks:
        raise SystemExit(f"{args.model} has no mixture of experts")
    baseline = predict(model, measured)
    print(f"{'MoE blocks':<14}{'perplexity':>11}{'KL from BF16':>15}{'same top token':>16}")
    report("transformers", baseline, baseline, measured)
    for format in args.formats:
        swap_blocks(model, folder, blocks, format, args.numerics)
        report(format, predict(model, measured), baseline, measured)


if __name__ == "__main__":
    main()
