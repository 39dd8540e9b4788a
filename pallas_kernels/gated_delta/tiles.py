"""Tile sizes of the Triton gated delta kernels. They fit each GPU's resources; none has been timed on one."""

from typing import NamedTuple

from pallas_kernels.backend import Backend

MAX_KEY_DIM = 128  # A program holds whole keys.


class TileSizes(NamedTuple):
    chunk: int  # tokens; 64 use wgmma on sm_90 and tcgen05 on sm_100, and spill registers elsewhere
    columns: int  # of one head's state, per program
    solve_warps: int
    scan_warps: int
    scan_stages: int
    decode_warps: int


# By compute capability.
SIXTEEN_BIT = {
    80: TileSizes(32, 32, 4, 4, 3, 4),
    90: TileSizes(64, 32, 4, 4, 3, 4),
    100: TileSizes(64, 32, 4, 4, 3, 4),
    120: TileSizes(32, 32, 4, 8, 3, 8),
}

# Exact float32 cannot use tensor cores, so small chunks, which need less arithmetic, serve every GPU.
FLOAT32 = TileSizes(16, 32, 4, 8, 1, 4)


def tile_sizes(backend: Backend, itemsize: int) -> TileSizes:
    """A GPU with no row of its own takes sm_120's, which needs the least shared memory."""
    # The interpreter keeps the 16-bit tiles in float32, so that exact tests cover the tiles that serve real traffic.
    if itemsize == 4 and not backend.interpreted:
        return FLOAT32
    return SIXTEEN_BIT.get(backend.capability, SIXTEEN_BIT[120])
