"""Matrix products. Weights keep the checkpoint's `[out, in]` order, which is also the faster one on CPU."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.matrix import Matrix, Storage, Stored, row_block
from jaxserve.layers.weight import Source, value, weight
from pallas_kernels.fp8_linear import fp8_linear


def project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """[T, in] by [out, in] gives [T, out], in float32. With more axes than two, XLA would transpose the weight."""
    precision = jax.lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None  # A GPU would round to TF32.
    return jnp.einsum(
        "ti,oi->to", x.astype(matrix.dtype), matrix, precision=precision, preferred_element_type=jnp.float32
    )


class Linear(Stored):
    """One product for one or several of the checkpoint's projections, which `parts` names with their widths.

    The names are those in the parent module, since a merged projection has none of its own. `axes` are the logical
    names of the output and the input.
    """

    matrices: nnx.List[Matrix]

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
        self.parts, self.inputs, self.axes, self.groups = tuple(parts.items()), inputs, axes, groups
        self.dtype = jnp.dtype(dtype)
        biases = [Source(f"../{name}.bias", (width,)) for name, width in parts.items()]
        self.bias = weight((sum(parts.values()),), dtype, axes[:1], *biases, groups=groups) if bias else None

    def adopt(self, storage: Storage) -> None:
        """The parts are one matrix, unless only some of them are FP8."""
        kinds = {storage.is_fp8(f"../{name}.weight") for name, _ in self.parts}
        merged = [self.parts] if len(kinds) == 1 else [(part,) for part in self.parts]
        self.matrices = nnx.List([self._matrix(parts, storage) for parts in merged])

    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        """[T, in] gives [T, out], in the model's type."""
        return self.unrounded(x, step).astype(self.dtype)

    def unrounded(self, x: jax.Array, step: StepContext) -> jax.Array:
        """The same in float32, for a router or a gate, where rounding would change a decision."""
        products = [self._product(x, matrix, step).reshape(len(x), self.groups, -1) for matrix in self.matrices]
        y = jnp.concatenate(products, axis=2).reshape(len(x), -1)
        return y if self.bias is None else y + value(self.bias)

    def _matrix(self, parts: tuple[tuple[str, int], ...], storage: Storage) -> Matrix:
        groups, blocks = self.groups if len(parts) > 1 else 1, None
        if storage.is_fp8(f"../{parts[0][0]}.weight"):
            blocks = storage.block, row_block(storage.block, [width // groups for _, width in parts])
        sources = [Source(f"../../../{name}.weight", (width, self.inputs)) for name, width in parts]
        shape = (sum(width for _, width in parts), self.inputs)
        return Matrix(shape, self.dtype, self.axes, sources, groups=groups, blocks=blocks)

    def _product(self, x: jax.Array, matrix: Matrix, step: StepContext) -> jax.Array:
        if matrix.scales is None or matrix.block is None:
            return project(x, value(matrix.weight))
        bits, scales = value(matrix.weight), value(matrix.scales)
        return fp8_linear(x.astype(self.dtype), bits, scales, block=matrix.block, backend=step.backend).astype(
            jnp.float32
        )


class Embedding(nnx.Module):
    """A `[V, D]` table: the model's input, its head, or both."""

    def __init__(self, vocab_size: int, width: int, dtype: DTypeLike) -> None:
        self.weight = weight((vocab_size, width), dtype, ("vocab", "embed"))

    def look_up(self, tokens: jax.Array) -> jax.Array:
        return value(self.weight)[tokens].astype(jnp.float32)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return project(hidden, value(self.weight))
