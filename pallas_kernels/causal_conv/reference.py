"""The causal convolution, one token at a time: the truth for tests, too slow to serve with."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.recurrence import token_by_token


def causal_conv(
    x: Array, weight: Array, state: Array, batch: RaggedBatch, *, drafts: Drafts | None = None
) -> tuple[Array, ...]:
    def step(recent: Array, token: Array) -> tuple[Array, Array, Array]:
        window = jnp.vstack([recent, x[token].astype(jnp.float32)])  # [W, C]
        return jax.nn.silu((window * weight.T.astype(jnp.float32)).sum(0)).astype(x.dtype), window[1:], window[-1]

    def apply(recent: Array, held: Array) -> Array:
        return jnp.vstack([recent[1:], held])

    return token_by_token(step, apply, jnp.zeros_like(x), state, batch, drafts)
