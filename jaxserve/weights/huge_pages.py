"""Moves a CPU's weights to huge pages. A decode step reads them all, and would miss the TLB every 4 KiB."""

import ctypes
import sys
from collections.abc import Iterable

import jax

_HUGE_PAGE, _LEAST_BYTES = 2 << 20, 256 << 10
_MADV_COLLAPSE = 25  # Linux 6.1 and later


def use_huge_pages(arrays: Iterable[jax.Array]) -> None:
    """Where the system has none to give, nothing changes. No address or value does in any case."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for shard in (shard for array in arrays for shard in array.addressable_shards if shard.device.platform == "cpu"):
        if (size := shard.data.nbytes) >= _LEAST_BYTES:
            address = shard.data.block_until_ready().unsafe_buffer_pointer()
            before = address % _HUGE_PAGE  # Rounded outwards, since a small model's weights share huge pages.
            madvise(address - before, before + size + -(before + size) % _HUGE_PAGE, _MADV_COLLAPSE)
