"""A layer's shared expert and latent projections, whose arguments have a prefix as in a case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from moebit._errors import InvalidError
from moebit._formats import describe_format
from moebit._library import choice_value

PARTS = ("shared", "latent")

_CONSTANTS = ("swiglu_alpha", "swiglu_beta", "swiglu_limit", "situ_beta", "situ_linear_beta")
_OF_BOTH = (
    *("format", "act_format", "scale_terms", "per_token_scale"),
    *(
        matrix + suffix
        for matrix in ("w13", "w2")
        for suffix in ("", "_scale", "_bias", "_global_scale", "_input_scale")
    ),
)
# Each prefixed name, and the argument of Weights that it stands for.
PART_KEYS = {f"{part}_{key}": key for part in PARTS for key in _OF_BOTH}
PART_KEYS |= {f"shared_{key}": key for key in ("activation", "expert_norm_weight", *_CONSTANTS)}


def _usual_act_format(format: str) -> str:
    return "bf16" if format.startswith("int4") else {"mxfp4": "mxfp8"}.get(format, format)


def part_arguments(part: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the part's Weights, or none. What is unsaid follows the routed experts."""
    given = {key: value for key, value in options.items() if value is not None}
    own = {PART_KEYS[k]: v for k, v in given.items() if k in PART_KEYS and k.startswith(part)}
    if not own:
        return own
    if not {"w13", "w2"} <= own.keys() or part in given:
        raise InvalidError(f"give {part}_w13 and {part}_w2 with their options, or {part} alone")
    routed = describe_format(given.get("format", "nvfp4")).name
    tokens = describe_format(given.get("act_format", routed)).name
    format = describe_format(own.setdefault("format", routed)).name
    alike = format == routed or tokens == "bf16"
    own.setdefault("act_format", tokens if alike else _usual_act_format(format))
    if describe_format(own["act_format"]).name == tokens:
        own.setdefault("per_token_scale", given.get("per_token_scale"))
    terms = choice_value("scale_terms", given.get("scale_terms", "checkpoint"))
    if terms == choice_value("scale_terms", "compressed_tensors"):
        own.setdefault("scale_terms", "compressed_tensors")
    activation = given.get("activation", "silu")
    own.setdefault("activation", "identity" if part == "latent" else activation)
    if choice_value("activation", own["activation"]) == choice_value("activation", activation):
        for key in _CONSTANTS:
            if isinstance(given.get(key), (int, float)):
                own.setdefault(key, given[key])
    return own
