"""Tile sizes of the attention kernels. They fit each GPU's resources; none has been timed on one."""

from typing import NamedTuple

from pallas_kernels.backend import Backend

MOST_SUMS = 128 * 256  # in a program: they fill half of a multiprocessor's registers


class LaunchConfig(NamedTuple):
    rows: int  # (token, query head) pairs; 64 or more use wgmma on sm_90
    keys: int  # per turn of the loop
    warps: int
    # Page numbers are loaded before the keys that they locate, and Triton shares the stages between the two loads:
    # 3 stages fetch one block ahead, 5 fetch two, and 2 fetch none.
    stages: int

    def columns(self, dim: int) -> int:
        """Of the result, that a program takes. Each band of columns computes the same scores again."""
        return min(dim, MOST_SUMS // self.rows)


class TileSizes(NamedTuple):
    decode: LaunchConfig
    prefill: LaunchConfig


def _row(decode: tuple[int, int, int, int], prefill: tuple[int, int, int, int]) -> TileSizes:
    return TileSizes(LaunchConfig(*decode), LaunchConfig(*prefill))


# By compute capability, then by the largest head size that a row serves.
# sm_86 and sm_89 take sm_120's. sm_103 takes sm_100's, with 32 rows or 16 warps: see `Backend.has_tensor_memory`.
# On sm_120, registers would spill for a vision tower's heads of 72 in the row for 128, and at 256 with 5 stages.
SIXTEEN_BIT = {
    80: {
        32: _row((16, 64, 4, 5), (128, 128, 8, 5)),
        64: _row((16, 64, 4, 5), (128, 64, 8, 5)),
        128: _row((16, 64, 4, 5), (128, 32, 8, 5)),
        256: _row((16, 32, 4, 5), (64, 32, 8, 5)),
        512: _row((16, 32, 8, 3), (64, 32, 8, 3)),
    },
    90: {
        32: _row((16, 64, 4, 5), (128, 128, 8, 5)),
        64: _row((16, 64, 4, 5), (128, 64, 8, 5)),
        128: _row((16, 64, 4, 5), (128, 64, 8, 5)),
        256: _row((16, 32, 4, 5), (128, 32, 8, 5)),
        512: _row((16, 32, 8, 5), (128, 32, 8, 3)),
    },
    100: {
        32: _row((16, 64, 4, 5), (32, 64, 2, 5)),
        64: _row((16, 64, 4, 5), (32, 32, 2, 5)),
        128: _row((16, 64, 4, 5), (32, 64, 4, 5)),
        256: _row((16, 32, 4, 5), (32, 32, 4, 5)),
        512: _row((16, 32, 8, 5), (64, 32, 16, 5)),
    },
    120: {
        32: _row((16, 64, 4, 5), (128, 128, 8, 5)),
        64: _row((16, 64, 4, 5), (128, 64, 8, 5)),
        72: _row((16, 64, 4, 5), (128, 32, 8, 3)),
        128: _row((16, 64, 4, 5), (128, 32, 8, 5)),
        256: _row((16, 32, 4, 3), (64, 32, 8, 3)),
        512: _row((16, 16, 8, 3), (64, 16, 8, 3)),
    },
}

# Exact float32 cannot use tensor cores, so one table of small tiles serves every GPU. Keep them under 64 rows: from
# there on, Triton 3.7 multiplies a widened cache in TF32 on sm_100, whatever precision is asked for.
FLOAT32 = {
    64: _row((16, 64, 4, 1), (32, 64, 8, 1)),
    128: _row((16, 32, 4, 1), (32, 32, 8, 1)),
    256: _row((16, 16, 4, 1), (32, 16, 8, 1)),
    512: _row((16, 16, 8, 1), (16, 16, 8, 1)),
}

# The Mosaic kernel's (keys in a stage, stages, warpgroups that attend) in a decode and in a prefill, by head size.
MOSAIC = {
    64: ((64, 4, 1), (128, 4, 2)),
    128: ((64, 2, 1), (128, 2, 2)),
    256: ((64, 3, 1), (64, 2, 2)),
}


def tile_sizes(backend: Backend, itemsize: int, dim: int, *, converts: bool = False) -> TileSizes:
    """`converts` is for a cache of another type than the queries'."""
    table = backend.row_of(SIXTEEN_BIT)
    # The interpreter keeps the 16-bit tiles in float32, so that exact tests cover the tiles that serve real traffic.
    if itemsize == 4 and not backend.interpreted:
        table = FLOAT32
    if dim > max(table):
        raise ValueError(f"the Triton attention kernel takes head sizes up to {max(table)}, not {dim}")
    decode, prefill = table[min(size for size in table if size >= dim)]
    if converts and dim > 256 and prefill.rows > 32:  # A taller tile leaves no registers for that.
        prefill = prefill._replace(rows=32, warps=8)
    return TileSizes(decode, prefill)
