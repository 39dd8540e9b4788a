"""Matrix products. Weights keep the checkpoint's `[out, in]` order, which is also the faster one on CPU."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.weight import Source, value, weight


def project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """[T, in] by [out, in] gives [T, out], in float32. With more axes than two, XLA would transpose the weight."""
    precision = jax.lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None  # A GPU would round to TF32.
    return jnp.einsum(
        "ti,oi->to", x.astype(matrix.dtype), matrix, precision=precision, preferred_element_type=jnp.float32
    )


class Linear(nnx.Module):
    """One product for one or several of the checkpoint's projections, which `parts` names with their widths.

    The names are those in the parent module, since a merged projection has none of its own. `axes` are the logical
    names of the output and the input.
    """

    def __init__(
        self,
        parts: dict[str, int],
        inputs: int,
        axes: tuple[str | None, str | None],
        dtype: DTypeLike,
        *,
        bias: bool = False,
        groups: int = 1,
    ) -> None:
        outputs = sum(parts.values())
        matrices = [Source(f"../{name}.weight", (width, inputs)) for name, width in parts.items()]
        biases = [Source(f"../{name}.bias", (width,)) for name, width in parts.items()]
        self.weight = weight((outputs, inputs), dtype, axes, *matrices, groups=groups)
        self.bias = weight((outputs,), dtype, axes[:1], *biases, groups=groups) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """[T, in] gives [T, out], in the weight's type."""
        matrix = value(self.weight)
        y = project(x, matrix)
        return (y if self.bias is None else y + value(self.bias)).astype(matrix.dtype)


class Embedding(nnx.Module):
    """A `[V, D]` table: the model's input, its head, or both."""

    def __init__(self, vocab_size: int, width: int, dtype: DTypeLike) -> None:
        self.weight = weight((vocab_size, width), dtype, ("vocab", "embed"))

    def look_up(self, tokens: jax.Array) -> jax.Array:
        return value(self.weight)[tokens].astype(jnp.float32)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return project(hidden, value(self.weight))
