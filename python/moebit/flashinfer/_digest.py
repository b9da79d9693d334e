"""A digest of tensors' contents. Version counters would miss writes through `.data`, through
NumPy, by kernels, and to inference tensors."""

import ctypes
import functools
import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

ROW_WORDS = 1 << 14
ROWS_AT_ONCE = 1 << 9  # bounds the products' memory at 64 MiB
BYTES_PER_THREAD = 1 << 22


def _hasher() -> Any:
    try:
        import xxhash
    except ImportError:
        return hashlib.sha256()
    return xxhash.xxh3_128()


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    stream = bytearray(hashlib.shake_128(b"moebit").digest(8 * ROW_WORDS))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)


def condense(data: Tensor) -> Tensor:
    """Replaces each 64 KiB of bytes by a sum of words times odd multipliers, modulo 2^64.

    A change to one word always changes it, and any other but with a chance of about 2^-32.
    """
    if data.storage_offset() % 4:
        data = data.clone()
    whole = data.numel() - data.numel() % (4 * ROW_WORDS)
    if whole == 0:
        return data
    rows = data[:whole].view(torch.int32).view(-1, ROW_WORDS)
    sums = [(part * _multipliers(data.device)).sum(1) for part in rows.split(ROWS_AT_ONCE)]
    return torch.cat([torch.cat(sums).view(torch.uint8), data[whole:]])


def digest(tensors: Iterable[Tensor]) -> bytes:
    """Reads every byte of dense tensors, and waits for the GPU if any lies there."""
    hasher, on_gpu = _hasher(), []
    for tensor in tensors:
        if tensor.is_cpu:
            hasher.update(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        else:
            on_gpu.append(condense(tensor.detach().view(-1).view(torch.uint8)))
    if on_gpu:
        hasher.update(torch.cat(on_gpu).cpu().numpy())
    return bytes(hasher.digest())


def digest_experts(stacks: Sequence[Tensor], experts: Sequence[int], threads: int) -> list[bytes]:
    """One digest for each of these indices along the first axis of host tensors."""
    arrays = [stack.detach().view(torch.uint8).numpy() for stack in stacks]

    def digest_one(expert: int) -> bytes:
        hasher = _hasher()
        for array in arrays:
            hasher.update(array[expert])
        return bytes(hasher.digest())

    size = len(experts) * sum(array[:1].nbytes for array in arrays)
    if (threads := min(threads, size // BYTES_PER_THREAD)) < 2:
        return list(map(digest_one, experts))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(digest_one, experts))
