"""A 4-bit copy of a plain matrix, made on the device."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.weights.split import Axis, Split
from jaxserve.weights.weight import Source, Weight, shape_for, value, weight
from pallas_kernels.matmul.matrix import Layout, Matrix

Rows = Callable[[jax.Array, jax.Array], jax.Array]  # a device's part [V, D] and a run's number give that run [R, D]


class RoundedCopy(nnx.Module):
    """Its weights are in no checkpoint: `fill` makes them."""

    def __init__(self, rows: Axis | int, width: int, split: Split) -> None:
        self.layout = Layout("int4", (1, math.gcd(width // 2, 128)), "bfloat16")
        self.codes = weight(jnp.uint8, Source("", (rows, width // 2)))
        self.scales = weight(jnp.bfloat16, Source("", (rows, width // self.layout.block[1])))
        for each in (self.codes, self.scales):
            shape_for(each, split)

    @staticmethod
    def suits(original: Weight) -> bool:
        """A quantised matrix is small already."""
        return not original.packing and value(original).shape[1] % 32 == 0

    def fill(self, original: jax.Array, rows: Rows, runs: int) -> None:
        """Each device rounds one run of rows at a time, so that no float32 copy of the whole is made."""
        codes, scales = jax.block_until_ready(_rounding(original.sharding, self.layout, rows, runs)(original))
        self.codes.set_value(codes)
        self.scales.set_value(scales)

    def part(self) -> Matrix:
        """This device's, as the products take it."""
        codes = value(self.codes)
        return Matrix(codes, value(self.scales), layout=self.layout, inputs=2 * codes.shape[1])


def _round(rows: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    blocks = rows.reshape(len(rows), -1, layout.block[1])
    low, high = blocks.min(axis=2), blocks.max(axis=2)
    scales = (jnp.where(-low > high, low, high) / -layout.middle).astype(layout.scale_dtype)
    steps = jnp.round(blocks / jnp.where(scales == 0, 1, scales)[:, :, None])
    first, second = jnp.split((steps + layout.middle).clip(0, 15).astype(jnp.uint8).reshape(rows.shape), 2, 1)
    return first | second << 4, scales


@functools.cache
def _rounding(sharding: jax.NamedSharding, layout: Layout, rows: Rows, runs: int) -> jax.stages.Wrapped:
    def round_part(part: jax.Array) -> tuple[jax.Array, ...]:
        rounded = jax.lax.map(lambda run: _round(rows(part, run), layout), jnp.arange(runs))
        return tuple(each.reshape(-1, each.shape[2]) for each in rounded)

    spec = sharding.spec
    mapped = jax.shard_map(round_part, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, out_shardings=sharding)
