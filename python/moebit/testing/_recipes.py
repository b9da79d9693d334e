"""Naming the recipe of a quantizer that passed."""

from __future__ import annotations

from collections.abc import Sequence

from moebit._case import Case
from moebit._context import Context
from moebit._errors import InvalidError
from moebit._library import choices


def _identical_cases(cases: Sequence[Case], recipe: str, context: Context) -> int:
    """How many have the recipe's very bytes, or -1 if one does not follow it."""
    count = 0
    for case in cases:
        if case.metadata.get("recipe", recipe) != recipe:
            return -1
        try:
            verdict = case.replace(recipe=recipe).judge(causes=False, context=context).verdict
        except InvalidError:  # the format has no such recipe
            return -1
        if verdict not in ("identical", "consistent"):
            return -1
        count += verdict == "identical"
    return count


def fitting_recipes(cases: Sequence[Case], context: Context) -> dict[str, list[str]]:
    """By format, the recipes that all its cases follow, and most of them to the byte."""
    found = {}
    for format in dict.fromkeys(case.metadata["format"] for case in cases):
        own = [
            case for case in cases if case.metadata["format"] == format and "out.x_scale" in case
        ]
        counts = {name: _identical_cases(own, name, context) for name in choices("recipe")[1:]}
        best = max(0, *counts.values())
        found[format] = [name for name, count in counts.items() if own and count == best]
    return found
