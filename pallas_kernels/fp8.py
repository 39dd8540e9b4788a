"""Block FP8 weights: e4m3fn codes held as uint8, and one float32 scale for each block of (rows, columns).

Not every GPU has an e4m3 type, so the codes are bytes on all of them. The two NaN codes must be refused when loading,
as some backends read them as 480.
"""

import numpy as np
from jax import Array

BLOCK_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
BLOCK_COLUMNS = (32, 64, 128)


def check_fp8(weight: Array, scales: Array, block: tuple[int, int]) -> None:
    """Raise ValueError unless `scales` has one value for each block of `weight` [..., O, I]."""
    if block[0] not in BLOCK_ROWS or block[1] not in BLOCK_COLUMNS:
        raise ValueError(f"an FP8 block has rows from {BLOCK_ROWS} and columns from {BLOCK_COLUMNS}, not {block}")
    if weight.dtype != np.uint8 or scales.dtype != np.float32:
        raise ValueError(f"FP8 needs uint8 codes and float32 scales, not {weight.dtype} and {scales.dtype}")
    *leading, outputs, inputs = weight.shape
    expected = (*leading, -(-outputs // block[0]), -(-inputs // block[1]))
    if scales.shape != expected:
        raise ValueError(f"a weight {weight.shape} in blocks of {block} needs scales {expected}, not {scales.shape}")
