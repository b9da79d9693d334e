"""`python -m moebit.validate`: judges an installed FlashInfer's kernels, or vLLM's layers."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import moebit
from moebit.testing import suite
from moebit.testing._flashinfer import find_function
from moebit.testing._row import Row

__all__ = ["main"]

FINE, FAILED, BAD_USAGE, UNSUPPORTED, UNDECIDED = range(5)
# The major compute capabilities of FlashInfer's kernels, by a part of their names.
CAPABILITIES = {"trtllm": (10, 12), "cute_dsl": (10,), "quant": (10, 11, 12)}
NOT_THE_MODEL = (
    "The model's class was not run: moebit supplied the router's and the activation's arguments. "
    "To judge those of the class, give a loaded model's block to moebit.testing.check_layer."
)


def _moved(value: Any, device: str) -> Any:
    """A copy with the same strides, since the function may write to it."""
    return value.to(device, copy=True) if hasattr(value, "to") else value


def _obstacle(name: str, major: int) -> str | None:
    if find_function(name) is None:
        return "this release of FlashInfer lacks the function"
    majors = next((found for part, found in CAPABILITIES.items() if part in name), (major,))
    return None if major in majors else f"it needs compute capability {majors[0]}.x"


def _flashinfer_rows(device: str, options: argparse.Namespace) -> Iterator[Row]:
    from moebit.flashinfer._capture import Capture
    from moebit.flashinfer._engine import invocations

    torch = importlib.import_module("torch")
    utils = importlib.import_module("flashinfer.utils")
    major = utils.get_compute_capability(torch.device(device))[0]
    seen: set[str] = set()
    for case_name, _, case in suite(seed=options.seed):
        calls = invocations(case)
        if not calls:
            yield Row(case_name, "-", "skipped", "none of the functions takes this case")
        for name, arguments in calls:
            title = f"{name}.{arguments['backend']}" if "backend" in arguments else name
            function = find_function(name)
            if (obstacle := _obstacle(name, major)) or function is None:
                yield Row(case_name, title, "skipped", str(obstacle))
                continue
            try:
                arguments = {key: _moved(value, device) for key, value in arguments.items()}
                capture = Capture(name, (), arguments)
                made = capture.case(function(**arguments))
            except Exception as error:  # FlashInfer's compiler and kernels raise many kinds
                yield Row.raised(case_name, title, error)
                continue
            keep = options.keep and title not in seen
            seen.add(title)
            yield Row.judged(case_name, title, made, options.exact, options.output, keep)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m moebit.validate")
    libraries = parser.add_subparsers(dest="library", required=True)
    flashinfer, vllm = (
        libraries.add_parser(name, help=text, description=text)
        for name, text in (
            ("flashinfer", "Run moebit's suite through FlashInfer's kernels, and judge them."),
            ("vllm", "Run layers through vLLM's MoE backends, and hold them to their checkpoints."),
        )
    )
    for name, library in (("flashinfer", flashinfer), ("vllm", vllm)):
        add = library.add_argument
        add(
            "-o",
            "--output",
            type=Path,
            default=Path(f"{name}-report"),
            metavar="DIR",
            help="for report.html, report.json and the cases that fail (default %(default)s)",
        )
        add("--seed", type=int, default=0, metavar="N", help="of the inputs")
        add("--exact", action="store_true", help="demand the bits of moebit's models")
        add("--json", action="store_true", help="print an object on each line")
        add("--stand-in", action="store_true", help="use moebit.flashinfer, which needs no GPU")
    flashinfer.add_argument(
        "--keep", action="store_true", help="also save each function's first case"
    )
    source = vllm.add_mutually_exclusive_group()
    source.add_argument("checkpoint", nargs="?", type=Path, help="a folder; default: tiny ones")
    source.add_argument("--only", action="append", metavar="TEXT", help="the tiny ones so named")
    vllm.add_argument("--layer", type=int, metavar="N", help="default: the first with experts")
    vllm.add_argument("--backend", action="append", metavar="NAME", help="as vLLM's --moe-backend")
    return parser


def _import(name: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        message = f"cannot import {name} ({error}); its package is {package}"
        raise moebit.UnsupportedError(message) from None


def _subject(library: Any, gpu: bool) -> dict[str, str]:
    return {
        "library": library.__name__,
        "version": str(getattr(library, "__version__", "unknown")),
        "device": sys.modules["torch"].cuda.get_device_name() if gpu else "cpu",
        "moebit": moebit.__version__,
    }


def _flashinfer(options: argparse.Namespace) -> tuple[Iterator[Row], dict[str, str]]:
    gpu = _import("torch", "torch").cuda.is_available()
    if options.stand_in:
        importlib.import_module("moebit.flashinfer").install()
    library = _import("flashinfer", "flashinfer-python")
    if not gpu and not options.stand_in and library.__name__ == "flashinfer":
        raise moebit.UnsupportedError("FlashInfer needs a GPU, and PyTorch finds none")
    rows = _flashinfer_rows("cuda" if gpu else "cpu", options)
    return rows, _subject(library, gpu)


def _vllm(options: argparse.Namespace) -> tuple[Iterator[Row], dict[str, str]]:
    plugin = importlib.import_module("moebit.vllm")
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    every_backend = {"VLLM_USE_FLASHINFER_MOE_INT4": "1"}
    os.environ.update(plugin.LOCAL_ONLY | quiet | every_backend | os.environ)
    on_host = options.stand_in or os.environ.get(plugin.SWITCH) == "1"
    gpu = not on_host and _import("torch", "torch").cuda.device_count() > 0
    if not gpu:
        plugin.install()
    subject = _subject(_import("vllm", "vllm"), gpu)
    return importlib.import_module("moebit.vllm._sweep").rows(options, gpu), subject


def _status(counts: Counter[str], library: str) -> int:
    # vLLM has declared the layers that it goes on to raise on as supported.
    if counts["wrong"] or (counts["error"] and library == "vllm"):
        return FAILED
    if counts["error"] or counts.keys() <= {"skipped"}:
        return UNSUPPORTED
    return UNDECIDED if counts["undecided"] else FINE


def _validate(options: argparse.Namespace) -> int:
    made, subject = (_vllm if options.library == "vllm" else _flashinfer)(options)
    folder: Path = options.output
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    # vLLM declines nearly half of the whole sweep, which would bury the findings.
    brief = options.library == "vllm" and not (
        options.checkpoint or options.only or options.backend
    )
    for row in made:
        if options.json or not (brief and row.verdict == "skipped"):
            print(json.dumps(row.as_json()) if options.json else row, flush=True)
        rows.append(row)

    counts = Counter(row.verdict for row in rows)
    report = subject | {"seed": options.seed, "counts": counts}
    report["results"] = [row.as_json() for row in rows]
    (folder / "report.json").write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    judged = {
        f"{row.case}: {row.function}": row.detail if row.judgement is None else row.judgement
        for row in rows
    }
    moebit.save_html(judged, folder / "report.html")
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    name = "{library} {version} on {device}".format(**subject)
    print(f"{name}: {summary}; the report is {folder / 'report.html'}", file=sys.stderr)
    if options.library == "vllm":
        print(NOT_THE_MODEL, file=sys.stderr)
    return _status(counts, options.library)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _validate(options)
    except (moebit.Error, OSError) as error:
        print(f"moebit.validate: {error}", file=sys.stderr)
        return UNSUPPORTED if isinstance(error, moebit.UnsupportedError) else BAD_USAGE


if __name__ == "__main__":
    sys.exit(main())
