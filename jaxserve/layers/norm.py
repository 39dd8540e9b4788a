import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.weight import value, weight


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.weight = weight((width,), dtype, (None,))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises the last axis. The result is float32; whoever multiplies with it rounds it."""
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * value(self.weight)
