"""Draw the layer's time over its floor, from the JSON lines of `moebit bench` and peers.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

LINES = {"us": "moebit", "humming": "Humming, NVFP4 weights", "pytorch_bf16": "PyTorch, BF16"}


def read_rows(paths: list[Path]) -> dict[str, dict[int, dict[str, Any]]]:
    """By shape and token count, with the files' fields merged."""
    shapes: dict[str, dict[int, dict[str, Any]]] = {}
    for path in paths:
        for row in map(json.loads, path.read_text().splitlines()):
            shapes.setdefault(row["shape"], {}).setdefault(row["tokens"], {}).update(row)
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True)
    args = parser.parse_args()
    shapes = read_rows(args.files)
    figure, panels = plt.subplots(
        1, len(shapes), figsize=(4.5 * len(shapes), 3.4), sharey=True, squeeze=False
    )
    for panel, (shape, rows) in zip(panels[0], shapes.items(), strict=True):
        tokens = sorted(rows)
        for key, label in LINES.items():
            ratios = [rows[count][key] / rows[count]["floor_us"] for count in tokens]
            panel.plot(tokens, ratios, marker="o", label=label)
        panel.axhline(1, color="black", linestyle=":", label="floor")
        panel.set(title=shape, xlabel="tokens", xscale="log")
        panel.set_xticks(tokens, map(str, tokens))
        panel.minorticks_off()
    panels[0][0].set(ylabel="time over the floor", ylim=(0, None))
    panels[0][-1].legend()
    figure.savefig(args.output, dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    main()
