"""The cache write in Triton."""

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.launch import launch, next_power_of_two

BLOCK_ELEMENTS = 4096  # of keys, and as many of values: four 16-byte accesses of each per thread in bfloat16
WARPS = 4


def write_kv(pool: Array, keys: Array, values: Array, slots: Array, *, backend: Backend) -> Array:
    _, _, kv_heads, page_size, dim = pool.shape
    rows, padded_dim = len(slots) * kv_heads, next_power_of_two(dim)
    block_rows = min(max(BLOCK_ELEMENTS // padded_dim, 1), next_power_of_two(rows))
    pool_ref = jax.new_ref(pool)
    launch(
        kv_write_kernel,
        keys,
        values,
        slots,
        pool_ref,
        grid=(-(-rows // block_rows),),
        warps=WARPS,
        backend=backend,
        TOKENS=len(slots),
        KV_HEADS=kv_heads,
        PAGE=page_size,
        DIM=dim,
        PADDED_DIM=padded_dim,
        ROWS=block_rows,
    )
    return jax.freeze(pool_ref)


@triton.jit
def kv_write_kernel(
    keys,
    values,
    slots,
    pool,
    TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program copies ROWS consecutive (token, KV head) pairs."""
    row, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    token, head = row // KV_HEADS, row % KV_HEADS
    slot = tl.load(slots + token, mask=token < TOKENS, other=-1)
    # The loads do not wait for the slots, so that all three are in flight at once.
    source, exists = row.to(tl.int64)[:, None] * DIM + d, (token < TOKENS)[:, None] & (d < DIM)
    key, value = tl.load(keys + source, mask=exists), tl.load(values + source, mask=exists)

    page = (slot // PAGE).to(tl.int64)  # Pools outgrow 2**31 elements.
    target = pool + (((page * 2 * KV_HEADS + head) * PAGE + slot % PAGE) * DIM)[:, None] + d
    stored = (slot >= 0)[:, None] & (d < DIM)
    tl.store(target, key, mask=stored)
    tl.store(target + KV_HEADS * PAGE * DIM, value, mask=stored)
