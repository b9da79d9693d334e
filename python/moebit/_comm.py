"""Ranks, and what they exchange."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moebit._arrays import Array, DType, allocate, shape_of
from moebit._call import Call, output_type
from moebit._callback import Callback
from moebit._context import Context, call
from moebit._errors import Error, InvalidError
from moebit._fields import fill, integer, read, read_into
from moebit._finalize import Finalized, prepare_finalize
from moebit._formats import padded_scale_shape
from moebit._library import c, choice_value, encoded, headers
from moebit._rank import Rank, run_held

_MAX_RANKS = int(headers.constants["MOEBIT_MAX_COMM_RANKS"])


@dataclass(frozen=True)
class Traffic:
    exchanges: int
    bytes_sent: int
    bytes_received: int


class Dispatched(NamedTuple):
    payloads: list[Array]  # each [R, max_tokens, C]: a source's tokens in order, then zeros
    received_counts: Array  # [R]
    target_ranks: Array  # [T, K], or -1
    target_rows: Array  # [T, K]: the token's place among this rank's on the target


def _share(function: Any, count: int, ranks: int, rank: int) -> range:
    if integer("count", count, ctypes.c_int64) < 0 or not 0 <= rank < integer("ranks", ranks):
        raise InvalidError(f"there is no share of {count} for rank {rank} of {ranks}")
    share = function(count, ranks, rank)
    return range(share.first, share.first + share.count)


def linear_share(count: int, ranks: int, rank: int) -> range:
    """A rank's experts: the first ranks get one more."""
    return _share(c.linear_share, count, ranks, rank)


def sequence_share(count: int, ranks: int, rank: int) -> range:
    """A rank's tokens under sequence parallelism: the last chunks are short or empty."""
    return _share(c.sequence_share, count, ranks, rank)


class Comm:
    """One rank's end of a group, made by `from_torch`, `from_mpi` or `emulate`.

    Every rank makes the same calls in the same order. One that any rank refuses raises on all.
    """

    def __init__(self, rank: Rank) -> None:
        if not isinstance(rank, Rank):
            raise TypeError("a Comm is made by Comm.from_torch, Comm.from_mpi or Comm.emulate")
        self._rank, self.context = rank, rank.context
        settings = c.comm_settings(rank.handle).contents
        self.rank: int = settings.rank
        self.ranks: int = settings.ranks
        self.transport: str = read(settings, "transport")
        self._dispatched = 0

    @classmethod
    def _create(cls, context: Context, callback: Callback | None, **settings: Any) -> Comm:
        exchange = callback and headers.named("moebit_exchange_function")(callback)
        config, handle = fill("comm_config", exchange=exchange, **settings), ctypes.c_void_p()
        run_held(context, callback, c.comm_create, context._handle, config, handle)
        return cls(Rank(handle, context, callback, kept=exchange))

    @classmethod
    def from_torch(
        cls,
        group: Any = None,
        *,
        transport: str | None = None,
        context: Context | None = None,
        timeout_seconds: float | None = None,
    ) -> Comm:
        """Over a torch.distributed group, by default the world. It waits for the other ranks.

        An NCCL group gives the cuda backend and the transport "nccl". Any other gives the cpu
        backend and "callback", which sends everything through the group.
        """
        from moebit._torch_exchange import TorchExchange

        exchange = TorchExchange(group)
        if exchange.rank < 0:
            raise InvalidError("this process is not in the group")
        device = sys.modules["torch"].cuda.current_device() if exchange.only_cuda else None
        context = context or Context("cpu" if device is None else "cuda", device=device)
        native = exchange.only_cuda and context.backend == "cuda"
        return cls._create(
            context,
            Callback(exchange, failure=1),
            transport=transport or ("nccl" if native else "callback"),
            rank=exchange.rank,
            ranks=exchange.ranks,
            timeout_seconds=timeout_seconds,
        )

    @classmethod
    def from_mpi(
        cls,
        comm: Any = None,
        *,
        transport: str = "mpi",
        context: Context | None = None,
        timeout_seconds: float | None = None,
    ) -> Comm:
        """Over an mpi4py communicator. The default, the world, does not need mpi4py."""
        if comm is not None and not comm:
            raise InvalidError("the communicator is MPI.COMM_NULL")
        return cls._create(
            context or Context(),
            None,
            transport=transport,
            mpi_comm=None if comm is None else comm.py2f(),
            timeout_seconds=timeout_seconds,
        )

    @classmethod
    def emulate(cls, ranks: int, *, context: Context | None = None) -> list[Comm]:
        """All ranks, for one thread. A call's results are ready when the last rank has made it."""
        context, handles = context or Context(), (ctypes.c_void_p * _MAX_RANKS)()
        call(context, c.comm_emulate, integer("ranks", ranks), handles)
        group: list[Any] = []
        return [cls(Rank(handle, context, group=group)) for handle in handles[:ranks]]

    def __repr__(self) -> str:
        return f"<moebit.Comm {self.transport}: rank {self.rank} of {self.ranks}>"

    def __enter__(self) -> Comm:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and self._rank.close.alive:
            with contextlib.suppress(Error):  # the others may be gone, and `error` says more
                self.abort(f"{type(error).__name__}: {error}")
        self.close()

    def close(self) -> None:
        self._rank.close()

    def abort(self, reason: str) -> None:
        """Makes the other ranks' next call raise with `reason`, and ends the comm on all."""
        status, message = choice_value("status", "io_error"), encoded(reason.replace("\0", ""))
        self._rank.run(lambda handle: c.comm_abort(handle, status, message) or 0)

    @property
    def traffic(self) -> Traffic:
        """Totals since the comm was made."""
        totals = fill("traffic")
        self._rank.run(c.comm_traffic, totals)
        return read_into(Traffic, totals)

    def barrier(self) -> None:
        with self._rank.step("barrier") as step:
            step.start(Call("nothing", allocate(None, [0], "U8"), self.context), {})

    def all_gather(self, x: Array, rows: int | None = None, *, y: Array | None = None) -> Array:
        """The ranks' rows in rank order. `rows` is their sum, needed if their counts differ."""
        with self._rank.step("all_gather") as step:
            call, (*own, cols) = Call("x", x, self.context), shape_of("x", x, 2)
            total = self.ranks * math.prod(own) if rows is None else integer("rows", rows)
            output = call.output(y, (total, cols), x.dtype)
            step.start(call, {"all_gather_args": {"x": x, "y": output}})
        return output.array

    def dispatch(
        self,
        topk_ids: Array,
        payloads: Sequence[Array],
        num_experts: int,
        max_tokens: int,
        *,
        id_payload: int | None = None,
        invalid_id: int | None = None,
        scale_layouts: Sequence[str] | None = None,
        received: Sequence[Array | None] | None = None,
    ) -> Dispatched:
        """Sends each token's row of every payload once to each rank that owns one of its experts.

        `scale_layouts` and `received`, the arrays to write to, have an entry for each payload.
        """
        with self._rank.step("dispatch") as step:
            call, slots = Call("topk_ids", topk_ids, self.context), shape_of("topk_ids", topk_ids)
            layouts = scale_layouts or ["linear"] * len(payloads)
            described = []
            for sent, layout, given in zip(
                payloads, layouts, received or [None] * len(payloads), strict=True
            ):
                cols = shape_of("a payload", sent, 2)[-1]
                shape: Sequence[int] = (self.ranks, integer("max_tokens", max_tokens), cols)
                if choice_value("scale_layout", layout):
                    shape = padded_scale_shape(layout, self.ranks * max_tokens, cols)
                output = call.output(given, shape, sent.dtype)
                described.append({"sent": sent, "received": output, "scale_layout": layout})
            tables = {
                "received_counts": call.output(None, [self.ranks], "I32"),
                "target_ranks": call.output(None, slots, "I32"),
                "target_rows": call.output(None, slots, "I32"),
            }
            inputs = {
                "topk_ids": topk_ids,
                "payloads": described,
                "payload_count": len(described),
                "num_experts": num_experts,
                "max_tokens": max_tokens,
                "id_payload": id_payload,
                "invalid_id": invalid_id,
            }
            step.start(call, {"dispatch_args": inputs | tables})
        self._dispatched = math.prod(slots[:-1])
        arrays = [payload["received"].array for payload in described]
        return Dispatched(arrays, *(table.array for table in tables.values()))

    def combine_rows(
        self, payload: Array, *, fp8: bool = False, out_dtype: DType = None, y: Array | None = None
    ) -> Array:
        """Answers the last dispatch with `payload` [R, max_tokens, H]; returns each token's sum."""
        with self._rank.step("combine_rows") as step:
            call, cols = Call("payload", payload, self.context), shape_of("payload", payload)[-1]
            output = call.output(
                y, (self._dispatched, cols), output_type(y, out_dtype, payload.dtype)
            )
            step.start(call, {"combine_rows_args": {"fp8": fp8, "payload": payload, "y": output}})
        return output.array

    def finalize_all_reduce(
        self, rows: Array, row_map: Array, weights: Array | None = None, **options: Any
    ) -> Finalized:
        """`moebit.finalize` of all ranks' rows, given this rank's."""
        with self._rank.step("finalize_all_reduce") as step:
            call = Call("rows", rows, self.context)
            fields, results = prepare_finalize(call, rows, row_map, weights, **options)
            step.start(call, {"finalize_args": fields})
        return results

    def finalize_all_gather(
        self,
        rows: Array,
        row_map: Array,
        weights: Array | None = None,
        *,
        tokens: int,
        **options: Any,
    ) -> Finalized:
        """`moebit.finalize` of all `tokens`, given this rank's `sequence_share` of their routes."""
        with self._rank.step("finalize_all_gather") as step:
            call, tokens = Call("rows", rows, self.context), integer("tokens", tokens)
            fields, results = prepare_finalize(call, rows, row_map, weights, tokens, **options)
            step.start(call, {"finalize_args": fields})
        return results
