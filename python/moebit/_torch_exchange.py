"""The callback transport over a torch.distributed group."""

from __future__ import annotations

import ctypes
import datetime
from typing import Any

import torch
import torch.distributed as dist

_LONGEST_WAIT = 10**9  # seconds; timedelta has no infinity


class TorchExchange:
    """A moebit_exchange_function. PyTorch sees only copies, which it may keep after a timeout."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.only_cuda = "cpu:" not in dist.get_backend_config(group)

    def __call__(self, _: Any, messages: Any, timeout_seconds: float) -> int:
        messages = messages[: self.ranks]
        sent_sizes = [message.send_bytes for message in messages]
        sizes = [message.receive_bytes for message in messages]
        sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device="cpu")
        for message, part in zip(messages, sent.split(sent_sizes), strict=True):
            ctypes.memmove(part.data_ptr(), message.send, message.send_bytes)

        device = "cuda" if self.only_cuda else "cpu"
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        work = dist.all_to_all_single(
            received, sent.to(device), sizes, sent_sizes, self._group, async_op=True
        )
        if not work.wait(datetime.timedelta(seconds=min(timeout_seconds, _LONGEST_WAIT))):
            return 1
        for message, part in zip(messages, received.cpu().split(sizes), strict=True):
            ctypes.memmove(message.receive, part.data_ptr(), message.receive_bytes)
        return 0
