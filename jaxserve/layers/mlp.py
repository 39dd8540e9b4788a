import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.weights.split import Axis
from pallas_kernels.matmul import Activation
from pallas_kernels.partial_sums import PartialSums


class GatedMLP(nnx.Module):
    def __init__(
        self, width: int, hidden: int, dtype: DTypeLike, *, bias: bool = False, activation: Activation = "silu"
    ) -> None:
        inner = Axis("mlp", hidden)
        self.gate_up = Linear({"gate_proj": inner, "up_proj": inner}, width, dtype, bias=bias)
        self.down = Linear({"down_proj": width}, inner, dtype, bias=bias)
        self.activation = activation

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array, step: StepContext) -> PartialSums:
        """[T, D] gives [T, D]."""
        return self.down.sums(self.gate_up.finished(x, self.activation, step)[0].total(), step)
