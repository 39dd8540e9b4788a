"""Tile sizes of the Triton matrix products, the experts' too. They fit each GPU's resources; none has been timed."""

import math
from typing import NamedTuple

from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.matrix import Layout
from pallas_kernels.runtime.launch import next_power_of_two

# Of a small step. Beyond this, arithmetic begins to count, and the tuned products of XLA are the safer choice.
MAX_TOKENS = 64


class Tile(NamedTuple):
    tokens: int
    outputs: int  # rows of the weight; 64 or more use wgmma on sm_90 and tcgen05 on sm_100
    depth: int  # inputs per turn of the loop; of a chosen tile, elements of the stored row
    warps: int
    stages: int


def _tiles(*rows: tuple[int, int, int, int, int]) -> tuple[Tile, ...]:
    return tuple(Tile(*row) for row in rows)


# By compute capability (see `Backend.row_of` for the others), then from the fewest tokens to the most.
# FP8 needs a second accumulator, for the scales.
FP8 = {
    80: _tiles((16, 64, 128, 4, 4), (32, 64, 128, 4, 4), (64, 128, 128, 8, 3), (128, 64, 64, 8, 4)),
    90: _tiles((16, 64, 128, 4, 5), (32, 64, 128, 4, 4), (64, 128, 128, 8, 4), (128, 128, 128, 8, 4)),
    100: _tiles((16, 64, 128, 4, 5), (32, 64, 128, 4, 4), (64, 128, 128, 8, 4), (128, 128, 128, 8, 3)),
    120: _tiles((16, 64, 128, 4, 4), (32, 64, 128, 4, 3), (64, 128, 128, 8, 3), (128, 64, 64, 8, 4)),
}
SIXTEEN_BIT = {
    80: _tiles((16, 64, 128, 4, 4), (32, 64, 128, 4, 3), (64, 128, 64, 4, 4), (128, 128, 64, 8, 3)),
    90: _tiles((16, 64, 128, 4, 4), (32, 64, 128, 4, 4), (64, 128, 64, 4, 4), (128, 256, 64, 8, 4)),
    100: _tiles((16, 64, 128, 4, 4), (32, 64, 128, 4, 4), (64, 128, 64, 4, 4), (128, 256, 64, 8, 4)),
    120: _tiles((16, 64, 128, 4, 3), (32, 64, 128, 4, 3), (64, 128, 64, 4, 3), (128, 128, 64, 8, 3)),
}
# Exact float32 cannot use tensor cores, so small tiles serve every GPU. Keep them under 64 outputs: from there on,
# Triton 3.7 multiplies decoded FP8 in TF32 on sm_100, whatever precision is asked for.
FLOAT32 = _tiles((16, 32, 32, 4, 2), (64, 32, 32, 8, 2))


def choose_tile(backend: Backend, x: Array, tokens: int, layout: Layout | None) -> Tile:
    """The tile for about `tokens` rows of `x` to each weight."""
    tiles = backend.row_of(FP8 if layout else SIXTEEN_BIT)
    # The interpreter keeps the 16-bit tiles in float32, so that exact tests cover the tiles that serve real traffic.
    if x.dtype.itemsize == 4 and not backend.interpreted:
        tiles = FLOAT32
    tile = next((tile for tile in tiles if tile.tokens >= tokens), tiles[-1])
    if layout is None:
        return tile._replace(depth=min(tile.depth, max(next_power_of_two(x.shape[1]), 16)))
    halves, width = 8 // layout.bits, layout.row_bytes(x.shape[1])
    depth = max(min(tile.depth // halves, next_power_of_two(width)), 16)
    if layout.code != "e2m1" and 0 < layout.block[1] < x.shape[1]:  # A product has one scale for each row.
        depth = math.gcd(depth, layout.block[1], width * (halves - 1))
    # Shallow turns need more of them in flight to keep memory busy.
    stages = min(tile.stages * tile.depth // (2 * max(depth, 16)), 8) if halves == 2 else tile.stages
    return tile._replace(depth=depth, stages=stages)


def enough_programs(backend: Backend) -> int:
    """With fewer programs than this, work is cut finer. The interpreter runs them in turn, so it wants few."""
    return 4 if backend.interpreted else backend.multiprocessors
