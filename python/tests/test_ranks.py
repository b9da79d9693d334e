"""Emulated ranks, and real ones over torch.distributed and mpi4py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, normal, placed, run_ranks, shared_case, solved

import moebit
from moebit._paths import locate

PROGRAM = [sys.executable, Path(__file__).with_name("ranks_program.py")]


def emulate(ranks, place=None):
    return moebit.Comm.emulate(ranks, context=moebit.Context("cuda" if place == "cuda" else "cpu"))


@pytest.mark.parametrize("scheme", moebit.choices("scheme"))
def test_schemes_give_the_bits_of_the_command(tmp_path, place, scheme):
    case, path = shared_case(), tmp_path / "case"
    case.save(path)
    options = ["--parallel", scheme, "--ranks", "3"]
    subprocess.run([locate().command, "run", path, "-o", path, *options], check=True)
    case = moebit.Case.load(path)
    expected = case.results["y"]
    with pytest.raises(moebit.UnsupportedError, match="cannot follow the case's"):
        moebit.Layer.from_case(case)
    made = run_ranks(case.to_torch(place) if place else case, scheme, emulate(3, place))
    made = [moebit.to_numpy(y) for y in made]
    for y in [np.concatenate(made)] if scheme.startswith("ep") else made:
        assert_same_bits(y, expected)


@pytest.mark.parametrize(("threshold", "other"), [(0, 16), (16, 0)])
def test_the_hybrids_threshold_comes_from_the_case(threshold, other):
    case = shared_case().replace(parallel="hybrid", ranks=2, token_threshold=threshold)
    [y, _] = run_ranks(case, "hybrid", emulate(2))
    assert_same_bits(y, case.run().results["y"])
    assert y.tobytes() != case.replace(token_threshold=other).run().results["y"].tobytes()


def test_dispatch_and_combine(place):
    comms = emulate(2, place)
    ids = [np.array([[0, 3], [2, 3]], np.int32), np.array([[1, -1]], np.int32)]
    rows = [np.array([[1], [2]], np.float32), np.array([[4]], np.float32)]
    sent = [
        comm.dispatch(placed(i, place), [placed(r, place), placed(i, place)], 4, 2, id_payload=1)
        for comm, i, r in zip(comms, ids, rows, strict=True)
    ]
    assert sent[0].payloads[0].tolist() == [[[1], [0]], [[4], [0]]]
    assert sent[1].payloads[1].tolist() == [[[0, 3], [2, 3]], [[-1, -1], [-1, -1]]]
    assert [part.received_counts.tolist() for part in sent] == [[1, 1], [2, 0]]
    sums = [comm.combine_rows(part.payloads[0]) for comm, part in zip(comms, sent, strict=True)]
    assert [y.tolist() for y in sums] == [[[2], [2]], [[4]]]
    assert comms[0].traffic.bytes_sent == comms[1].traffic.bytes_received > 0


def test_all_gather_fills_an_output_of_any_layout():
    x, y = normal(5, 4), np.zeros((4, 5), normal(1).dtype).T
    first, second = emulate(2)
    gathered = [first.all_gather(x[:3], y=y), second.all_gather(x[3:], 5)]
    for array in gathered:
        assert_same_bits(array, x)


def test_finalize_across_ranks(place):
    case, expected = solved("finalize", place, variant="trtllm_allreduce")
    rows, row_map = case["gemm2_permuted"], case["expanded_idx_to_permuted_idx"]
    options = {name: case[name] for name in ("residual", "norm_weight")}
    made = [
        comm.finalize_all_reduce(
            rows[r], row_map[r], case["expert_weights"], variant="trtllm_allreduce", **options
        )
        for r, comm in enumerate(emulate(2, place))
    ]
    assert_same_bits(made[0].norm_out, expected["norm"])

    gathered = []
    for comm in emulate(2, place):
        own = row_map[0][moebit.sequence_share(5, 2, comm.rank).start :]
        gathered.append(comm.finalize_all_gather(rows[0], own, tokens=5, **options))
    assert_same_bits(gathered[0].norm_out, moebit.finalize(rows[0], row_map[0], **options).norm_out)


def test_ranks_stay_in_step_after_a_refusal():
    (first, second), x = emulate(2), normal(1, 4)
    with pytest.raises(TypeError):
        first.all_gather("no array")
    with pytest.raises(moebit.InvalidError, match="rank 0"):
        second.all_gather(x)
    first.barrier()
    with pytest.raises(moebit.CommError, match="rank 1 has not started"):
        first.barrier()
    gathered = [comm.all_gather(x) for comm in (first, second)]
    assert gathered[0].tolist() == 2 * x.tolist()
    first.close()
    with pytest.raises(moebit.InvalidError, match="closed"):
        first.barrier()


def run_processes(backend, ranks, store, *transport):
    commands = [[*PROGRAM, backend, store, str(r), str(ranks), *transport] for r in range(ranks)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        for process in processes:
            assert process.communicate(timeout=240)[0].endswith(b"ok\n")
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()


def test_torch_distributed(torch, tmp_path):
    run_processes("gloo", 2, tmp_path / "store")


@pytest.mark.parametrize(
    "arguments", [("gloo", 2, "peer"), ("gloo", 2, "callback"), ("nccl", 1)], ids=str
)
def test_torch_distributed_on_a_gpu(gpu, tmp_path, arguments):
    run_processes(*arguments[:2], tmp_path / "store", *arguments[2:])


def test_mpi4py():
    pytest.importorskip("mpi4py")
    mpirun = shutil.which("mpirun") or pytest.skip("there is no mpirun")
    allowed = dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    allowed |= {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
    allowed |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    command = [mpirun, "-n", "3", *PROGRAM, "mpi"]
    printed = subprocess.check_output(command, env=os.environ | allowed, timeout=240)
    assert printed.count(b"ok") == 3
