"""One rank of test_ranks.py. It holds real ranks to the bits of emulated ones, and prints "ok".

Usage: ranks_program.py mpi | ranks_program.py BACKEND STORE RANK RANKS [TRANSPORT]
"""

import atexit
import sys

import pytest
from support import assert_same_bits, run_ranks, shared_case, tokens_of

import moebit


def join(backend, store=None, rank=None, ranks=None, transport=None):
    if backend == "mpi":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        comm = moebit.Comm.from_mpi(world.Split(0, -world.rank), timeout_seconds=60)
        assert comm.rank == world.size - 1 - world.rank
        return comm
    import torch.distributed as dist

    dist.init_process_group(backend, f"file://{store}", world_size=int(ranks), rank=int(rank))
    # A gloo thread that frees a tensor while Python shuts down aborts the process.
    atexit.register(dist.destroy_process_group)
    context = transport and moebit.Context("cuda")
    return moebit.Comm.from_torch(transport=transport, context=context, timeout_seconds=60)


def main():
    comm, case = join(*sys.argv[1:]), shared_case()
    placed = case.to_torch("cuda") if comm.context.backend == "cuda" else case
    for scheme in moebit.choices("scheme"):
        layer = moebit.ParallelLayer.from_case(case, comm=comm, scheme=scheme)
        x, logits = tokens_of(placed, scheme, comm)
        with pytest.raises((TypeError, moebit.InvalidError)):
            layer(x, logits=logits if comm.rank else "no array")
        expected = run_ranks(case, scheme, moebit.Comm.emulate(comm.ranks))[comm.rank]
        assert_same_bits(layer(x, logits=logits), expected)

    with pytest.raises((KeyError, moebit.CommError), match="rank 0 stumbles"), comm:
        if comm.rank == 0:
            raise KeyError("rank 0 stumbles")
        comm.barrier()
    print("ok", flush=True)


main()
