"""Qwen3.5's recurrent layer: a short causal convolution, then the gated delta rule."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.errors import StartupError
from jaxserve.layers.cache import StateCache, States, StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import NormStyle, RMSNorm
from jaxserve.weights.split import WHOLE, Axis
from jaxserve.weights.weight import Source, value, vector, weight
from pallas_kernels.batch import Drafts
from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.gated_delta import GatedNorm, gated_delta
from pallas_kernels.partial_sums import PartialSums


@dataclasses.dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def heads(self) -> Axis:
        return Axis("heads", self.value_heads)

    @property
    def channels(self) -> tuple[Axis, Axis, Axis]:
        """All queries, all keys and all values."""
        keys = Axis("kv_heads", self.key_heads, self.key_dim)
        return keys, keys, Axis("heads", self.value_heads, self.value_dim)

    @property
    def cache(self) -> StateCache:
        """The convolution's last inputs, and the rule's memory."""
        entries = (self.taps - 1, self.channels), (self.heads, self.key_dim, self.value_dim)
        return StateCache(entries, held=((self.channels,), (self.heads, self.key_dim + self.value_dim + 1)))


class GatedDelta(nnx.Module):
    def __init__(self, width: int, sizes: DeltaSizes, eps: float, dtype: DTypeLike) -> None:
        heads, channels, values = sizes.heads, sizes.channels, sizes.channels[-1]
        if heads.count % sizes.key_heads:
            raise StartupError(
                f"config.json has {heads.count} value heads, which {sizes.key_heads} key heads do not divide."
            )
        self.cache, self.projected_width = sizes.cache, WHOLE.width((*channels, values))
        self.qkv_z = Linear({"in_proj_qkv": channels, "in_proj_z": values}, width, dtype)
        self.gates = Linear({"in_proj_a": heads, "in_proj_b": heads}, width, dtype)
        self.taps = weight(dtype, Source("conv1d.weight", (channels, 1, sizes.taps)))
        self.a_log = vector("A_log", heads, jnp.float32)
        self.dt_bias = vector("dt_bias", heads, jnp.float32)
        self.norm = RMSNorm(sizes.value_dim, NormStyle(eps))
        self.out = Linear({"out_proj": width}, values, dtype)

    @jax.named_scope("gated_delta")
    def __call__(self, x: jax.Array, states: States, step: StepContext) -> tuple[PartialSums, States]:
        """[T, D] gives [T, D], and the states after this step's tokens."""
        projected, gates = self.qkv_z.finished(x, "rounded", step, side=self.gates)
        qkv, z = self.qkv_z.apart(projected, step)
        a, b = self.gates.apart(gates, step)
        (recent, memory), batch, backend = states.arrays, step.batch, step.backend
        first, second = [Drafts(*step.drafts, held) for held in states.held] if step.drafts else (None, None)
        mixed, recent, *inputs = causal_conv(qkv, value(self.taps)[:, 0], recent, batch, backend=backend, drafts=first)
        norm = GatedNorm(z, value(self.norm.weight), self.norm.style.eps)
        y, memory, *updates = gated_delta(
            mixed,
            a,
            b,
            value(self.a_log),
            value(self.dt_bias),
            memory,
            batch,
            backend=backend,
            norm=norm,
            drafts=second,
            homes=states.homes,
        )
        return self.out.sums(y.reshape(len(x), -1), step), States((recent, memory), (*inputs, *updates))
