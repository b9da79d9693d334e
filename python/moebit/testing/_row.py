"""A line of the report of `python -m moebit.validate`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moebit._case import Case
from moebit._judgement import Judgement
from moebit._library import printable


@dataclass
class Row:
    case: str
    function: str
    verdict: str  # the judge's; or "error" if the function raised, or "skipped"
    detail: str
    judgement: Judgement | None = None
    saved: Path | None = None

    @classmethod
    def judged(
        cls, name: str, function: str, case: Case, exact: bool, folder: Path, keep: bool = False
    ) -> Row:
        """A case that does not pass is saved in `folder`; with `keep`, any is."""
        judged = case.judge(exact=exact)
        row = cls(
            name, function, judged.verdict, judged.detail or f"under {judged.numerics}", judged
        )
        if keep or judged.verdict in ("wrong", "undecided"):
            row.saved = folder / f"{name}.{function}.safetensors"
            case.save(row.saved)
        return row

    @classmethod
    def raised(cls, name: str, function: str, error: Exception, verdict: str = "error") -> Row:
        message = printable(" ".join(str(error).split()))[:300]
        kind = f"{type(error).__name__}: " if verdict == "error" else ""
        return cls(name, function, verdict, kind + message)

    def as_json(self) -> dict[str, Any]:
        judged = self.judgement
        return {
            "case": self.case,
            "function": self.function,
            "verdict": self.verdict,
            "detail": self.detail,
            "stage": None if judged is None else judged.stage,
            "numerics": None if judged is None else judged.numerics,
            "causes": [] if judged is None else [cause.id for cause in judged.causes],
            "file": self.saved and str(self.saved),
        }

    def __str__(self) -> str:
        lines = [f"{self.verdict:10} {self.case:30}  {self.function:20}  {self.detail}"]
        if self.judgement is not None and self.verdict in ("wrong", "undecided"):
            lines += str(self.judgement).splitlines()[1:]
        return "\n".join(lines)
