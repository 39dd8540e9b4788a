"""What the vision towers share. Shapes: N an image's tokens, padded; P their patches; W the tower's width."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import PageTable, StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import rms
from jaxserve.weights.split import Axis, AxisName, Split
from jaxserve.weights.weight import value, vector
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch, paged_attention

PAGE = 16  # patches


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.bias, self.eps = vector("weight", width, jnp.float32), vector("bias", width, jnp.float32), eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms(x - x.mean(-1, keepdims=True), self.eps) * value(self.weight) + value(self.bias)


@dataclasses.dataclass(frozen=True)
class PatchAttention:
    """Every patch sees all of its image. The paged kernel does it, so no P x P matrix is ever in memory."""

    heads: Axis
    scale: float
    dtype: DTypeLike

    @jax.named_scope("attention")
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, step: StepContext) -> jax.Array:
        """[P, H, K] each give [P, H * K]."""
        pool = jnp.stack([k, v]).astype(self.dtype).reshape(2, -1, PAGE, *k.shape[1:]).transpose(1, 0, 3, 2, 4)
        table, q = step.paging[None].table, q.astype(self.dtype)
        attended = paged_attention(q, pool, table, step.batch, scale=self.scale, window=None, backend=step.backend)
        return attended.reshape(len(q), -1)


def image_context(live: jax.Array, patches: int, most: int, backend: Backend, split: Split) -> StepContext:
    """One sequence of `live` patches, padded to `patches`. The table has one width, as that is part of a kernel."""
    zero, index = jnp.zeros(1, jnp.int32), jnp.arange(patches)
    batch = RaggedBatch(jnp.append(zero, live), live[None], zero, jnp.maximum(live - 1 - index, 0))
    table = jnp.minimum(jnp.arange(most // PAGE), patches // PAGE - 1)[None]
    return StepContext(batch, {None: PageTable(table, index)}, backend, split)


def tower_axis(name: AxisName, count: int, devices: int, unit: int = 1) -> Axis:
    """Cut between `devices` if it divides. A tower is small, so otherwise each device has all of it."""
    return Axis(name if devices > 1 and count % devices == 0 else "", count, unit)


def product(linear: Linear, x: jax.Array, step: StepContext) -> jax.Array:
    """The whole product in float32, which a tower's large values cannot overflow."""
    y = linear.unrounded(x, step)
    return step.split.sum(y) if step.split.cuts(linear.inputs) else y
