"""FlashInfer's autotuner, with nothing to tune: every tactic gives the same bits here."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

Runner = TypeVar("Runner")
DEFAULT_TACTIC = -1


class AutoTuner:
    def __init__(self) -> None:
        self.is_tuning_mode = False
        self.profiling_cache: dict[Any, Any] = {}

    @staticmethod
    def get() -> "AutoTuner":
        return _TUNER

    def clear_cache(self) -> None:
        self.profiling_cache.clear()

    def choose_one(
        self,
        custom_op: str,
        runners: Sequence[Runner],
        tuning_config: object,
        inputs: Sequence[object],
        **kwargs: object,
    ) -> tuple[Runner, int]:
        return runners[0], DEFAULT_TACTIC


_TUNER = AutoTuner()


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True,
    cache: object = None,
    tuning_buckets: object = None,
    round_up: object = None,
    skip_ops: object = None,
    cuda_graph_profile_replays: object = None,
    tie_tolerance: object = None,
) -> Iterator[None]:
    """Sets `is_tuning_mode`. Nothing is timed, and `cache` is neither read nor written."""
    outer, _TUNER.is_tuning_mode = _TUNER.is_tuning_mode, tune_mode
    try:
        yield
    finally:
        _TUNER.is_tuning_mode = outer
