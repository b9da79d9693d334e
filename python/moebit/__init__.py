"""Low-precision mixture-of-experts layers, to the bit, on NumPy arrays and PyTorch tensors."""

from moebit._arrays import Array, to_numpy, to_torch
from moebit._balance import Placement, choose_replicas, rebalance
from moebit._case import Case
from moebit._checkpoint import Checkpoint, Defect, LayerDescription
from moebit._comm import Comm, Dispatched, Traffic, linear_share, sequence_share
from moebit._context import Context, use
from moebit._errors import (
    CommError,
    DeviceError,
    Error,
    FileError,
    InvalidError,
    OutOfMemoryError,
    UnsupportedError,
)
from moebit._finalize import Finalized, Normed, finalize, norm
from moebit._formats import Format, describe_format, padded_scale_shape
from moebit._judgement import Cause, Finding, Judgement, save_html
from moebit._layer import Layer
from moebit._layout import (
    Arranged,
    Permutation,
    arrange,
    pack_topk,
    permute,
    permute_rows,
    permuted_rows,
    restore,
    swizzle,
    tile_tokens_dim,
    unpack_topk,
    unpermute_rows,
    unswizzle,
)
from moebit._library import c as _c
from moebit._library import choices
from moebit._moe import moe, moe_outputs, rows_are_weighted
from moebit._numerics import Numerics, preset_title
from moebit._parallel import ParallelLayer
from moebit._quantize import Quantized, dequantize, dot, evaluate, quantize
from moebit._results import add_results
from moebit._route import Routes, route
from moebit._weights import Weights

__version__: str = _c.version().decode()

__all__ = [
    "Arranged",
    "Array",
    "Case",
    "Cause",
    "Checkpoint",
    "Comm",
    "CommError",
    "Context",
    "Defect",
    "DeviceError",
    "Dispatched",
    "Error",
    "FileError",
    "Finalized",
    "Finding",
    "Format",
    "InvalidError",
    "Judgement",
    "Layer",
    "LayerDescription",
    "Normed",
    "Numerics",
    "OutOfMemoryError",
    "ParallelLayer",
    "Permutation",
    "Placement",
    "Quantized",
    "Routes",
    "Traffic",
    "UnsupportedError",
    "Weights",
    "add_results",
    "arrange",
    "choices",
    "choose_replicas",
    "dequantize",
    "describe_format",
    "dot",
    "evaluate",
    "finalize",
    "linear_share",
    "moe",
    "moe_outputs",
    "norm",
    "pack_topk",
    "padded_scale_shape",
    "permute",
    "permute_rows",
    "permuted_rows",
    "preset_title",
    "quantize",
    "rebalance",
    "restore",
    "route",
    "rows_are_weighted",
    "save_html",
    "sequence_share",
    "swizzle",
    "tile_tokens_dim",
    "to_numpy",
    "to_torch",
    "unpack_topk",
    "unpermute_rows",
    "unswizzle",
    "use",
]
