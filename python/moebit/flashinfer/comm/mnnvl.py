"""How an engine hands FlashInfer its own group of ranks."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist


class CommBackend:
    """The base of an engine's adapter. The stand-in moves all data through `allgather`."""

    def Get_rank(self) -> int:
        raise NotImplementedError

    def Get_size(self) -> int:
        raise NotImplementedError

    def allgather(self, data: Any) -> list[Any]:
        raise NotImplementedError


class TorchDistBackend(CommBackend):
    def __init__(self, group: Any = None) -> None:
        self._group = group

    def Get_rank(self) -> int:
        return int(dist.get_rank(self._group))

    def Get_size(self) -> int:
        return int(dist.get_world_size(self._group))

    def allgather(self, data: Any) -> list[Any]:
        gathered: list[Any] = [None] * self.Get_size()
        dist.all_gather_object(gathered, data, self._group)
        return gathered


@dataclass
class MnnvlConfig:
    comm_backend: Any = None
    allocation_granularity: int = 0
    fabric_page_size: int = 1 << 29
