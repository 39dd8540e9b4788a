import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.split import Axis
from pallas_kernels.moe.experts import Activation
from pallas_kernels.moe.reference import ACTIVATIONS


class GatedMLP(nnx.Module):
    def __init__(
        self, width: int, hidden: int, dtype: DTypeLike, *, bias: bool = False, activation: Activation = "silu"
    ) -> None:
        inner = Axis("mlp", hidden)
        self.gate_up = Linear({"gate_proj": inner, "up_proj": inner}, width, dtype, bias=bias)
        self.down = Linear({"down_proj": width}, inner, dtype, bias=bias)
        self.activation = activation

    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        """[T, D] gives [T, D]."""
        return step.split.sum(self.partial(x, step))

    @jax.named_scope("mlp")
    def partial(self, x: jax.Array, step: StepContext) -> jax.Array:
        """This device's term of the result."""
        gate, up = jnp.split(self.gate_up(x, step).astype(jnp.float32), 2, axis=1)  # [T, F] each
        return self.down.unrounded(ACTIVATIONS[self.activation](gate) * up, step).astype(self.down.dtype)
