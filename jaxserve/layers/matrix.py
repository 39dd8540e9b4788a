"""Weight matrices as a checkpoint stores them: in the model's type, or in FP8 with a scale for each block."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.weight import Source, weight

FP8_BITS = jnp.uint8  # An A100 has no FP8 type, so the kernels take the bits.
Block = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Storage:
    """How the tensors around one module are stored. Names are relative to that module."""

    has: Callable[[str], bool]
    is_fp8: Callable[[str], bool]
    block: Block


class Stored(nnx.Module):
    """A module whose weights depend on how the checkpoint stores them."""

    def adopt(self, storage: Storage) -> None:
        raise NotImplementedError


def row_block(block: Block, runs: list[int]) -> Block:
    """When runs of rows are joined, a block must not straddle two of them. Narrower blocks repeat the same scales."""
    return block if len(runs) == 1 else (math.gcd(block[0], *runs), block[1])


class Matrix(nnx.Module):
    """`[out, in]` or `[experts, out, in]`. With `blocks`, the checkpoint's and then its own, it is FP8."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        axes: tuple[str | None, ...],
        sources: list[Source],
        *,
        groups: int = 1,
        blocks: tuple[Block, Block] | None = None,
    ) -> None:
        self.weight = weight(shape, FP8_BITS if blocks else dtype, axes, *sources, groups=groups)
        self.block = blocks[1] if blocks else None
        if blocks is None:
            self.scales = None
            return
        stored, own = blocks
        scales = [
            Source(f"{name}_scale_inv", _in_blocks(whole, stored), (stored[0] // own[0], _in_blocks(whole, own)[-2]))
            for name, whole, _ in sources
        ]
        self.scales = weight(_in_blocks(shape, own), jnp.float32, axes, *scales, groups=groups)


def _in_blocks(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
