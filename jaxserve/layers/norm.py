import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.weights.weight import value, vector
from pallas_kernels.norm import Update, add_norm
from pallas_kernels.norm.reference import rms


@dataclasses.dataclass(frozen=True)
class NormStyle:
    eps: float
    offset: float = 0.0  # added to the stored weight: Qwen3.5 stores it less one


class RMSNorm(nnx.Module):
    def __init__(self, width: int, style: NormStyle) -> None:
        self.weight = vector("weight", width, jnp.float32)  # Some are stored so, and all are small.
        self.style = style

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms(x, self.style.eps) * (value(self.weight) + self.style.offset)


class Residual(NamedTuple):
    """What passes from block to block, with the same shapes throughout."""

    x: jax.Array  # [T, D] float32: the residual stream
    normed: jax.Array  # [T, D] in the model's type: what the next block reads


class ResidualNorm(RMSNorm):
    """The norm by which a block reads the residual stream. It adds the previous block's result in the same launch."""

    def __init__(self, width: int, style: NormStyle, dtype: DTypeLike) -> None:
        super().__init__(width, style)
        self.dtype = jnp.dtype(dtype)

    def read(
        self,
        x: jax.Array,
        step: StepContext,
        update: Update | None = None,
        update_norm: RMSNorm | None = None,
        scalar: jax.Array | None = None,
    ) -> Residual:
        """Of `(x + update_norm(update)) * scalar`."""
        return Residual(*self.read_with((), x, step, update, update_norm, scalar))

    def read_with(
        self,
        others: Sequence[jax.Array],
        x: jax.Array,
        step: StepContext,
        update: Update | None = None,
        update_norm: RMSNorm | None = None,
        scalar: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """The same, and then the stream's norm with each of some other weights."""
        assert update_norm is None or update_norm.style == self.style
        weights = value(self.weight), None if update_norm is None else value(update_norm.weight), scalar, others
        eps, offset = self.style.eps, self.style.offset
        return add_norm(x, update, *weights, eps=eps, offset=offset, dtype=self.dtype, backend=step.backend)
