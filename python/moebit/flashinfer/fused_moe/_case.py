"""A layer's call as a case."""

from collections.abc import Mapping
from typing import Any

import moebit

from .._experts import Experts
from .._numerics import case_keys


def layer_case(
    experts: Experts, options: Mapping[str, Any], numerics: moebit.Numerics
) -> dict[str, Any]:
    case = {**experts.arguments(), **options, **case_keys(numerics), "first_stage": "gemm1"}
    case["x"] = case.pop("x_data")
    return case
