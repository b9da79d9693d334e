"""`python -m moebit.validate flashinfer`: the suite, run through the installed FlashInfer."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import moebit
from moebit.testing import suite
from moebit.testing._flashinfer import find_function

__all__ = ["main"]

FINE, FAILED, BAD_USAGE, UNSUPPORTED, UNDECIDED = range(5)
# The major compute capabilities of FlashInfer's kernels, by a part of their names.
CAPABILITIES = {"trtllm": (10, 12), "cute_dsl": (10,), "quant": (10, 11, 12)}


@dataclass
class Row:
    case: str
    function: str
    verdict: str  # the judge's; or "error" if the function raised, or "skipped"
    detail: str
    judgement: moebit.Judgement | None = None
    saved: Path | None = None

    def as_json(self) -> dict[str, Any]:
        judged = self.judgement
        return {
            "case": self.case,
            "function": self.function,
            "verdict": self.verdict,
            "detail": self.detail,
            "stage": judged and judged.stage,
            "numerics": judged and judged.numerics,
            "causes": [cause.id for cause in judged.causes] if judged else [],
            "file": self.saved and str(self.saved),
        }

    def __str__(self) -> str:
        lines = [f"{self.verdict:10} {self.case}  {self.function}  {self.detail}"]
        if self.judgement and self.saved:
            lines += str(self.judgement).splitlines()[1:]
        return "\n".join(lines)


def _moved(value: Any, device: str) -> Any:
    """A copy with the same strides, since the function may write to it."""
    return value.to(device, copy=True) if hasattr(value, "to") else value


def _obstacle(name: str, major: int) -> str | None:
    if find_function(name) is None:
        return "this release of FlashInfer lacks the function"
    majors = next((found for part, found in CAPABILITIES.items() if part in name), (major,))
    return None if major in majors else f"it needs compute capability {majors[0]}.x"


def _rows(device: str, seed: int, exact: bool, folder: Path) -> Iterator[Row]:
    from moebit.flashinfer._capture import Capture
    from moebit.flashinfer._engine import invocations

    torch = importlib.import_module("torch")
    utils = importlib.import_module("flashinfer.utils")
    major = utils.get_compute_capability(torch.device(device))[0]
    for case_name, _, case in suite(seed=seed):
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
                message = " ".join(str(error).split())[:300]
                yield Row(case_name, title, "error", f"{type(error).__name__}: {message}")
                continue
            judged = made.judge(exact=exact)
            detail = judged.detail or f"under {judged.numerics}"
            row = Row(case_name, title, judged.verdict, detail, judged)
            if judged.verdict in ("wrong", "undecided"):
                row.saved = folder / f"{case_name}.{title}.safetensors"
                made.save(row.saved)
            yield row


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m moebit.validate",
        description="Run moebit's suite through another library's kernels, and judge the results.",
    )
    parser.add_argument("library", choices=["flashinfer"])
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("flashinfer-report"),
        metavar="DIR",
        help="for report.html, report.json and the cases that do not pass (default %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the suite's inputs")
    parser.add_argument("--exact", action="store_true", help="demand the bits of moebit's models")
    parser.add_argument("--json", action="store_true", help="print an object on each line")
    parser.add_argument(
        "--stand-in", action="store_true", help="validate moebit.flashinfer, which needs no GPU"
    )
    return parser


def _load(stand_in: bool) -> tuple[str, dict[str, str]]:
    """The device, and what the report says of the subject."""
    if importlib.util.find_spec("torch") is None:
        raise moebit.UnsupportedError("PyTorch is not installed")
    torch = importlib.import_module("torch")
    if stand_in:
        importlib.import_module("moebit.flashinfer").install()
    try:
        library = importlib.import_module("flashinfer")
    except ImportError as error:
        message = f"cannot import flashinfer ({error}); its package is flashinfer-python"
        raise moebit.UnsupportedError(message) from None
    gpu = torch.cuda.is_available()
    if not gpu and library.__name__ == "flashinfer":
        raise moebit.UnsupportedError("FlashInfer needs a GPU, and PyTorch finds none")
    subject = {
        "library": library.__name__,
        "version": str(getattr(library, "__version__", "unknown")),
        "device": torch.cuda.get_device_name() if gpu else "cpu",
        "moebit": moebit.__version__,
    }
    return "cuda" if gpu else "cpu", subject


def _status(counts: Counter[str]) -> int:
    if counts["wrong"]:
        return FAILED
    if counts["error"] or counts.keys() <= {"skipped"}:
        return UNSUPPORTED
    return UNDECIDED if counts["undecided"] else FINE


def _validate(options: argparse.Namespace) -> int:
    device, subject = _load(options.stand_in)
    folder: Path = options.output
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for row in _rows(device, options.seed, options.exact, folder):
        print(json.dumps(row.as_json()) if options.json else row, flush=True)
        rows.append(row)

    counts = Counter(row.verdict for row in rows)
    report = subject | {"seed": options.seed, "counts": counts}
    report["results"] = [row.as_json() for row in rows]
    (folder / "report.json").write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    judged = {f"{row.case}: {row.function}": row.judgement or row.detail for row in rows}
    moebit.save_html(judged, folder / "report.html")
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    name = "{library} {version} on {device}".format(**subject)
    print(f"{name}: {summary}; the report is {folder / 'report.html'}", file=sys.stderr)
    return _status(counts)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _validate(options)
    except (moebit.Error, OSError) as error:
        print(f"moebit.validate: {error}", file=sys.stderr)
        return UNSUPPORTED if isinstance(error, moebit.UnsupportedError) else BAD_USAGE


if __name__ == "__main__":
    sys.exit(main())
