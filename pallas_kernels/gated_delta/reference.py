"""The gated delta rule, one token at a time: the truth for tests, too slow to serve with."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch
from pallas_kernels.norm.reference import rms
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.recurrence import token_by_token

NORM_EPSILON = 1e-6


@functools.partial(jax.tree_util.register_dataclass, data_fields=["gate", "weight"], meta_fields=["eps"])
@dataclasses.dataclass(frozen=True)
class GatedNorm:
    """Each head's output y becomes `rms(y) * weight * silu(gate)`."""

    gate: Array | PartialSums  # [T, Hv * V]
    weight: Array  # [V] float32
    eps: float

    def __call__(self, y: Array) -> Array:
        """[T, Hv, V], to float32."""
        gate = PartialSums.of(self.gate).total().astype(jnp.float32).reshape(y.shape)
        return rms(y, self.eps) * self.weight * jax.nn.silu(gate)

    def check(self, tokens: int, heads: int, size: int) -> None:
        if (self.gate.shape, self.weight.shape) != ((tokens, heads * size), (size,)):
            shapes = f"a gate {self.gate.shape} and a weight {self.weight.shape}"
            raise ValueError(f"{shapes} do not fit outputs of shape {tokens, heads, size}")


def gated_delta(
    qkv: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    batch: RaggedBatch,
    *,
    norm: GatedNorm | None = None,
    drafts: Drafts | None = None,
    homes: Array | None = None,
) -> tuple[Array, ...]:
    _, heads, key_dim, value_dim = state.shape
    qk, values = jnp.split(qkv.astype(jnp.float32), [qkv.shape[1] - heads * value_dim], axis=1)
    qk, values = qk.reshape(len(qkv), 2, -1, key_dim), values.reshape(-1, heads, value_dim)
    qk = qk / jnp.sqrt((qk * qk).sum(3, keepdims=True) + NORM_EPSILON)
    qk = qk.repeat(heads // qk.shape[2], axis=2)  # [T, 2, Hv, K]
    decay, beta = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias)), jax.nn.sigmoid(b)

    def step(memory: Array, token: Array) -> tuple[Array, Array, Array]:
        q, k = qk[token, :, :, :, None]  # [Hv, K, 1]
        memory *= decay[token, :, None, None]
        update = beta[token, :, None] * (values[token] - (k * memory).sum(1))
        memory += k * update[:, None, :]
        return (q * memory).sum(1) * key_dim**-0.5, memory, jnp.hstack([k[:, :, 0], update, decay[token, :, None]])

    def apply(memory: Array, held: Array) -> Array:
        return memory * held[:, -1:, None] + held[:, :key_dim, None] * held[:, None, key_dim:-1]

    by_slot = state if homes is None else state[homes]
    out, *pools = token_by_token(step, apply, jnp.zeros_like(values), by_slot, batch, drafts)
    if homes is not None:
        pools[0] = jnp.asarray(state).at[homes].set(pools[0])
    return (out if norm is None else norm(out)).astype(qkv.dtype), *pools
