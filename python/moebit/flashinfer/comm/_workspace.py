"""What the all-reduce workspaces share: their rank, their capacity and their end."""

from typing import Any

from torch import Tensor

from .._checks import require
from ._ranks import Member


class AllReduceFusionWorkspace:
    def __init__(
        self, backend: str, ranks: int, rank: int, max_token_num: int, hidden_dim: int, group: Any
    ) -> None:
        sized = max_token_num > 0 and hidden_dim > 0
        require(sized, "max_token_num and hidden_dim must be positive", ValueError)
        self.backend, self.world_size, self.rank = backend, ranks, rank
        self.max_token_num, self.hidden_dim = max_token_num, hidden_dim
        self._member: Member | None = Member(
            (backend, max_token_num, hidden_dim), rank, ranks, group
        )

    @property
    def member(self) -> Member:
        if self._member is None:
            raise RuntimeError("the workspace has been destroyed")
        return self._member

    def destroy(self) -> None:
        self._member = None

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, *args: object, **kwargs: object
    ) -> bool:
        capacity = self.max_token_num * self.hidden_dim
        return tp_size == self.world_size and num_tokens * hidden_dim <= capacity

    def finalize(
        self, rows: Tensor, row_map: Tensor, weights: Tensor | None, **options: Any
    ) -> None:
        """Takes moebit.finalize's options, among them the outputs to write."""
        self.member.run(
            rows, lambda comm: comm.finalize_all_reduce(rows, row_map, weights, **options)
        )
