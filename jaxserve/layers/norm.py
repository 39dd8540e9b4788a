import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.weight import value, vector


def rms(x: jax.Array, eps: float) -> jax.Array:
    """Normalises the last axis. The result is float32; whoever multiplies with it rounds it."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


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
