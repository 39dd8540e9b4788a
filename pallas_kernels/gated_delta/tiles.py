"""Tile sizes of the Triton gated delta kernels. They fit each GPU's resources; none has been timed on one."""

from typing import NamedTuple

from pallas_kernels.backend import Backend

MAX_KEY_DIM = 128  # A program holds whole keys.


class TileSizes(NamedTuple):
    chunk: int  # tokens; 64 use wgmma on sm_90, and spill registers without it
    solve_warps: int
    scan_columns: int  # of one head's state, per program
    scan_warps: int
    scan_stages: int
    decode_warps: int  # A program holds a whole head, for the norm. With 4, two fit in a multiprocessor's registers.


# By compute capability. On sm_100 and sm_103 the solve keeps to 32 rows, and the scan, whose state has 128, to 2 warps:
# see `Backend.has_tensor_memory`.
SIXTEEN_BIT = {
    80: TileSizes(32, 4, 32, 4, 3, 4),
    86: TileSizes(32, 4, 32, 4, 3, 4),
    89: TileSizes(32, 4, 32, 4, 3, 4),
    90: TileSizes(64, 4, 32, 4, 3, 4),
    100: TileSizes(32, 4, 16, 2, 2, 4),
    120: TileSizes(32, 4, 32, 8, 3, 4),
}

# Exact float32 cannot use tensor cores, so small chunks, which need less arithmetic, serve every GPU.
FLOAT32 = TileSizes(16, 4, 32, 8, 1, 8)


def tile_sizes(backend: Backend, itemsize: int) -> TileSizes:
    # The interpreter keeps the 16-bit tiles in float32, so that exact tests cover the tiles that serve real traffic.
    if itemsize == 4 and not backend.interpreted:
        return FLOAT32
    return backend.row_of(SIXTEEN_BIT)
