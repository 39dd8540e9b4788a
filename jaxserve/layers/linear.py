"""Matrix products. Weights keep the checkpoint's `[out, in]` order, which is also the faster one on CPU."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.weight import Source, value, weight

Axis = tuple[str | None, int]  # a logical name and a size


def project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """[T, in] by [*out, in] gives [T, *out], in float32."""
    precision = jax.lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None  # A GPU would round to TF32.
    contraction = (((1,), (matrix.ndim - 1,)), ((), ()))
    return jax.lax.dot_general(x.astype(matrix.dtype), matrix, contraction, precision, jnp.float32)


class Linear(nnx.Module):
    """One product for one or several of the checkpoint's projections, which `parts` names with their widths.

    Names are those of the projections in the parent module: a merged one has no name of its own in a checkpoint.
    """

    def __init__(
        self,
        parts: dict[str, int],
        inputs: Axis,
        outputs: list[Axis],
        dtype: DTypeLike,
        *,
        bias: bool = False,
        groups: int = 1,
    ) -> None:
        axes, shape = zip(*outputs, strict=True)
        assert math.prod(shape) == sum(parts.values())
        matrices = [Source(f"../{name}.weight", (width, inputs[1])) for name, width in parts.items()]
        biases = [Source(f"../{name}.bias", (width,)) for name, width in parts.items()]
        self.weight = weight((*shape, inputs[1]), dtype, (*axes, inputs[0]), *matrices, groups=groups)
        self.bias = weight(shape, dtype, axes, *biases, groups=groups) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """[T, in] gives [T, *out], in the weight's type."""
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
