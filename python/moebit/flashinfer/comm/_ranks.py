"""Finds the other ranks of a workspace: in this process, through torch.distributed, or by MPI."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

import moebit
from moebit._callback import Callback

from .._checks import refuse, require
from .._experts import capturing

# What a rank does in one exchange, or after the last.
Step = Callable[[moebit.Comm], object]
MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")


class _Team:
    """The ranks of one workspace that were made in this process."""

    def __init__(self) -> None:
        self.joined: set[int] = set()
        self.comms: list[moebit.Comm] = []
        self.thread: int | None = None
        self.waiting: dict[int, list[Step]] = {}
        self.afterwards: list[Callable[[], object]] = []

    def play(self) -> None:
        """Every rank takes each step, also after a failure, which keeps them in step."""
        waiting, self.waiting = self.waiting, {}
        afterwards, self.afterwards = self.afterwards, []
        alike = len({len(steps) for steps in waiting.values()}) == 1
        require(alike, "the ranks have not made the same call")
        for steps in zip(*(waiting[rank] for rank in sorted(waiting)), strict=True):
            errors = []
            for step, comm in zip(steps, self.comms, strict=True):
                try:
                    step(comm)
                except moebit.Error as error:
                    errors.append(error)
            if errors:
                raise errors[0]
        for action in afterwards:
            action()


_forming: weakref.WeakValueDictionary[Hashable, _Team] = weakref.WeakValueDictionary()


def _exchange_through(backend: Any) -> Callback:
    """One of FlashInfer's CommBackends, of which only `allgather` can move data."""

    def exchange(_: object, messages: Any, timeout_seconds: float) -> int:
        messages = messages[: backend.Get_size()]
        sent = [ctypes.string_at(message.send, message.send_bytes) for message in messages]
        for message, theirs in zip(messages, backend.allgather(sent), strict=True):
            data = theirs[backend.Get_rank()]
            if len(data) != message.receive_bytes:
                return 1
            ctypes.memmove(message.receive, data, len(data))
        return 0

    return Callback(exchange, failure=1)


def _context_for(like: Tensor) -> moebit.Context:
    return moebit.Context("cuda", device=like.get_device()) if like.is_cuda else moebit.Context()


class Member:
    """One rank of a workspace. `group` is a process group, an MPI communicator or a CommBackend.

    If every rank's workspace of a `kind` is made in this process, one thread plays them all. A
    call then returns at once, and its results are there when the last rank has made it.
    """

    def __init__(self, kind: Hashable, rank: int, ranks: int, group: Any = None) -> None:
        require(0 <= rank < ranks, f"there is no rank {rank} among {ranks}", ValueError)
        self.rank, self.ranks, self._group = rank, ranks, group
        self._comm: moebit.Comm | None = None
        team = _forming.get((kind, ranks))
        if team is None or rank in team.joined:
            team = _forming[kind, ranks] = _Team()
        team.joined.add(rank)
        self._team = team

    @property
    def emulated(self) -> bool:
        return self._comm is None and len(self._team.joined) == self.ranks

    def _connect(self, context: moebit.Context) -> moebit.Comm:
        group = self._group
        if hasattr(group, "py2f"):
            return moebit.Comm.from_mpi(group, context=context)
        if hasattr(group, "Get_rank"):
            place = {"rank": group.Get_rank(), "ranks": group.Get_size()}
            exchange = _exchange_through(group)
            return moebit.Comm._create(context, exchange, transport="callback", **place)
        if group is not None or (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        ):
            return moebit.Comm.from_torch(group, context=context)
        if any(name in os.environ for name in MPI_VARIABLES):
            return moebit.Comm.from_mpi(context=context)
        raise RuntimeError(
            f"rank {self.rank} cannot reach the other {self.ranks - 1}: initialise "
            "torch.distributed, start the program with mpirun, or make every rank's workspace in "
            "this process"
        )

    def run(self, like: Tensor, *steps: Step) -> None:
        """Takes the steps together with the other ranks, on the device of `like`."""
        if capturing(like):
            raise refuse("an exchange between ranks inside a CUDA graph")
        if self.emulated:
            self._take_turn(like, list(steps))
            return
        comm = self._comm = self._comm or self._connect(_context_for(like))
        require(
            (comm.rank, comm.ranks) == (self.rank, self.ranks),
            f"the workspace is for rank {self.rank} of {self.ranks}, but in its group this "
            f"process is rank {comm.rank} of {comm.ranks}",
        )
        for step in steps:
            step(comm)

    def _take_turn(self, like: Tensor, steps: list[Step]) -> None:
        team = self._team
        team.thread = team.thread or threading.get_ident()
        require(team.thread == threading.get_ident(), "ranks in one process must share a thread")
        require(
            self.rank not in team.waiting,
            f"ranks in one process take turns, but rank {self.rank} calls again before all "
            f"{self.ranks} have made its last call",
        )
        team.comms = team.comms or moebit.Comm.emulate(self.ranks, context=_context_for(like))
        team.waiting[self.rank] = steps
        if len(team.waiting) == self.ranks:
            team.play()

    def when_done(self, action: Callable[[], object]) -> None:
        """Local work on the results of this rank's last call."""
        if self.rank in self._team.waiting:
            self._team.afterwards.append(action)
        else:
            action()
