import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.linear import Linear


class GatedMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, dtype: DTypeLike, *, bias: bool = False) -> None:
        embed, mlp = ("embed", width), ("mlp", hidden)
        self.gate_up = Linear({"gate_proj": hidden, "up_proj": hidden}, embed, [(None, 2), mlp], dtype, bias=bias)
        self.down = Linear({"down_proj": width}, mlp, [embed], dtype, bias=bias)

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array) -> jax.Array:
        """[T, D] gives [T, D]."""
        gate_up = self.gate_up(x).astype(jnp.float32)  # [T, 2, F]
        return self.down(jax.nn.silu(gate_up[:, 0]) * gate_up[:, 1])
