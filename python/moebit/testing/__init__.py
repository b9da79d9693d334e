"""Testing a kernel against moebit, with pytest or without."""

from moebit.testing._assert import Mismatch, UndecidedWarning, assert_matches
from moebit.testing._flashinfer import SkippedCallWarning, WatchedCall, watch_flashinfer
from moebit.testing._kernel import KernelReport, check_kernel
from moebit.testing._layer import check_layer
from moebit.testing._suite import SuiteCase, suite

__all__ = [
    "KernelReport",
    "Mismatch",
    "SkippedCallWarning",
    "SuiteCase",
    "UndecidedWarning",
    "WatchedCall",
    "assert_matches",
    "check_kernel",
    "check_layer",
    "suite",
    "watch_flashinfer",
]
