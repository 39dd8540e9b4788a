from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear

Activation = Literal["silu", "gelu_tanh"]


class GatedMLP(nnx.Module):
    def __init__(
        self, width: int, hidden: int, dtype: DTypeLike, *, bias: bool = False, activation: Activation = "silu"
    ) -> None:
        self.gate_up = Linear({"gate_proj": hidden, "up_proj": hidden}, width, ("mlp", "embed"), dtype, bias=bias)
        self.down = Linear({"down_proj": width}, hidden, ("embed", "mlp"), dtype, bias=bias)
        self.activation = activation

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        """[T, D] gives [T, D]."""
        gate, up = jnp.split(self.gate_up(x, step).astype(jnp.float32), 2, axis=1)  # [T, F] each
        return self.down((jax.nn.silu(gate) if self.activation == "silu" else jax.nn.gelu(gate)) * up, step)
