"""Whether, where and why results are wrong."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moebit._fields import read, read_into
from moebit._library import c, checked, encoded, encoded_path, struct

_SHOWN_CAUSES = 3


@dataclass(frozen=True)
class Finding:
    """One stored result, held against the nearest legitimate variant."""

    result: str
    source: str  # the stored result that it was computed from, or "inputs"
    verdict: str
    numerics: str
    detail: str
    rows: int
    wrong_rows: int
    median: float  # of the rows' distances
    worst: float
    slope: float


@dataclass(frozen=True)
class Cause:
    """A catalogued fault that brings the computed result nearer to the stored one."""

    id: str
    stage: str
    description: str
    distance: float
    reproduces: bool  # otherwise it explains only a part
    circumstantial: bool  # it tells which tokens are wrong, but not their values

    def __str__(self) -> str:
        share = "reproduces it" if self.reproduces else "explains a part"
        share = "a guess from which tokens are wrong" if self.circumstantial else share
        return f"{self.id} in {self.stage}: {self.description} ({share})"


class Judgement:
    """What `Case.judge` finds. Its text is the diagnosis."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        weakref.finalize(self, c.judgement_destroy, handle).atexit = False
        made = handle.contents
        self.verdict: str = read(made, "verdict")  # identical, consistent, undecided or wrong
        self.stage: str | None = read(made, "stage")  # the first wrong or undecided result
        self.numerics: str = read(made, "numerics")  # those that give the bits, or the nearest
        self.detail: str = read(made, "detail")
        self.findings = [
            read_into(Finding, f.contents) for f in made.findings[: made.finding_count]
        ]
        self.causes = [
            read_into(Cause, cause.contents) for cause in made.causes[: made.cause_count]
        ]

    def __bool__(self) -> bool:
        """Whether the results pass, so that `assert case.judge()` is a test."""
        return self.verdict in ("identical", "consistent")

    def __repr__(self) -> str:
        return f"<moebit.Judgement {self.verdict}>"

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.detail or f'under {self.numerics}'}"]
        if self:
            return lines[0]
        if len(self.findings) > 1:
            lines += [f"  stage {f.result}: {f.verdict}, from {f.source}" for f in self.findings]
        lines += [f"  cause {cause}" for cause in self.causes[:_SHOWN_CAUSES]]
        if self.verdict == "undecided":
            lines.append("  strict inputs, or intermediates, would decide")
        elif self.findings and not self.causes:
            lines.append("  no catalogued fault explains it")
        return "\n".join(lines)


def save_html(judgements: Mapping[str, Judgement | str], path: str | os.PathLike[str]) -> None:
    """Writes one self-contained page that draws each judgement under its title.

    A string in place of a judgement says why that case was not judged.
    """
    if not isinstance(judgements, Mapping):
        raise TypeError("save_html takes a dictionary of titles and judgements, and then the path")
    count, pointer = len(judgements), c.judgement_destroy.argtypes[0]
    made = [
        ctypes.pointer(struct("judgement")(detail=encoded(j))) if isinstance(j, str) else j._handle
        for j in judgements.values()
    ]
    handles = (pointer * count)(*made)
    titles = (ctypes.c_char_p * count)(*map(encoded, judgements))
    checked(c.judgement_save_html, handles, titles, count, encoded_path(path), about=path)
