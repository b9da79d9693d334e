"""What the tests of the binding share. Expected bits come from cases, which C runs on its own."""

import ml_dtypes
import numpy as np

import moebit

SMALL = "128,128,4,2"


def placed(array, place):
    return array if place is None else moebit.to_torch(array, place)


def normal(*shape, seed=0, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def solved(op, place=None, *, stages=False, shape=SMALL, tokens=5, **keys):
    """A generated case, its tensors in `place`, and the reference backend's results."""
    case = moebit.Case.generate(op, shape=shape, tokens=tokens, **keys)
    results = case.run(stages=stages, context=moebit.Context("ref")).results
    return (case if place is None else case.to_torch(place)), results


def assert_same_bits(got, expected):
    got, expected = moebit.to_numpy(got), moebit.to_numpy(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def batch_of(case):
    """The tensors of a moe case that a Layer leaves to the call, but for x."""
    names = ("logits", "topk_ids", "topk_weights", "topk_packed", "residual", "shared_output")
    return {name: case[name] for name in (*names, "gate_input", "arrival") if name in case}


def shared_case():
    keys = {"routing_method": "renormalize", "num_shared_experts": 1}
    return moebit.Case.generate("moe", shape="128,128,5,3", tokens=7, **keys)


def tokens_of(case, scheme, comm):
    """The tokens and logits that a rank passes under a scheme."""
    share = moebit.linear_share(len(case["x"]), comm.ranks, comm.rank)
    own = slice(share.start, share.stop) if scheme.startswith("ep") else slice(None)
    return case["x"][own], case["logits"][own]


def run_ranks(case, scheme, comms):
    layers = [moebit.ParallelLayer.from_case(case, comm=comm, scheme=scheme) for comm in comms]
    batches = [tokens_of(case, scheme, comm) for comm in comms]
    return [layer(x, logits=logits) for layer, (x, logits) in zip(layers, batches, strict=True)]
