"""Counts the judge's verdicts on correct and on faulty PyTorch layers, from y alone.

docs/explanation/status.md has the figures. The judge's limits were set with --tuning, which takes
other seeds and other faults.
"""

import argparse
import collections
import itertools
import re

from torch_block import BLOCKS, Block
from torch_layer import FAULTS, STYLES, TUNING_FAULTS, Layer

import moebit

SHAPES = ("tiny", "2048,768,12,8")
FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_token", "fp8_tensor", "bf16")
LEAST_FAULT = 0.02
FIRST_SEED, FIRST_TUNING_SEED = 1000, 0


def fits_one_expert(name, fault):
    return fault[0] not in ("logits", "weights") and "slot" not in name


def runs(shape, tokens, form, seed, faults, every=1, least=LEAST_FAULT, block=None, **options):
    """Yields each correct style, then each fault that is large enough in a style that changes with
    the seed: its name, its size and the judgement. `every` thins out both lists."""
    inputs = {"shape": shape, "tokens": tokens, "seed": seed, "data": "realistic"}
    if block:
        case = Block.generate(block, form, **inputs)
        layer = Block(case, "shared" if "shared_w13" in case.tensors and seed % 2 else "routed")
        if layer.faulty == "shared":
            faults = {name: fault for name, fault in faults.items() if fits_one_expert(name, fault)}
    else:
        case = moebit.Case.generate("moe", format=form, activation="silu", **inputs)
        layer = Layer(case)
    styles = list(STYLES)
    plan = [(style, None) for style in styles]
    plan += [(styles[(seed + i) % len(styles)], fault) for i, fault in enumerate(faults)]
    plan = plan[seed % every :: every]
    sizes = {fault: layer.size_of(faults[fault]) for _, fault in plan if fault}
    # Decoding the weights takes longer than a run, so styles that decode alike follow each other.
    for style, fault in sorted(plan, key=lambda run: STYLES[run[0]].decoding):
        size = sizes.get(fault, 0)
        if not fault or size >= least:
            y = layer(STYLES[style], faults.get(fault))
            name = f"{fault} in {style}" if fault else style
            yield name, size, case.with_results({layer.result: y}).judge(**options)


def hidden_size(judgement):
    found = re.search(r"a fault of up to ([\d.e+-]+)% could hide", str(judgement))
    return float(found[1]) / 100 if found else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 16))
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--seeds", type=int, default=2, help="for each shape, size and format")
    parser.add_argument("--every", type=int, default=1, help="take one run in so many")
    parser.add_argument("--block", choices=BLOCKS, help="what surrounds the layer")
    parser.add_argument("--first-seed", type=int)
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    seeds = itertools.count(args.first_seed or (FIRST_TUNING_SEED if args.tuning else FIRST_SEED))
    faults = TUNING_FAULTS if args.tuning else FAULTS
    for shape, tokens in itertools.product(args.shapes, args.tokens):
        counts = {False: collections.Counter(), True: collections.Counter()}
        for form, _ in itertools.product(args.formats, range(args.seeds)):
            seed = next(seeds)
            for name, size, judgement in runs(
                shape, tokens, form, seed, faults, args.every, block=args.block, causes=False
            ):
                counts[size > 0][judgement.verdict] += 1
                passes = judgement.verdict in ("identical", "consistent")
                if judgement.verdict != "wrong" if size else not passes:
                    line = str(judgement).splitlines()[0]
                    print(f"  {form}, seed {seed}, {name} ({size:.1%}): {line}", flush=True)
        for faulty, count in counts.items():
            kind = "faulty" if faulty else "correct"
            print(f"{shape}, {tokens} tokens, {count.total()} {kind}: {dict(count)}", flush=True)


if __name__ == "__main__":
    main()
