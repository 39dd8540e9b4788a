"""Matrix products. Weights keep the checkpoint's `[out, in]` order, which is also the faster one on CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.layers.cache import StepContext
from jaxserve.layers.lora import LowRank
from jaxserve.weights.matrix import Storage, StorageAware, StoredMatrix
from jaxserve.weights.split import Axis, Dim, Split
from jaxserve.weights.weight import Source, value, weight
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import ACTIVATIONS, Finish, Matrix, is_small, linear, matmul, wants_kernel
from pallas_kernels.matmul.reference import gated
from pallas_kernels.partial_sums import PartialSums


class Linear(StorageAware):
    """One product for one or several of the checkpoint's projections, which `parts` names with their outputs.

    The names are those in the parent module, since a merged projection has none of its own. The methods that give
    `PartialSums` save launches in a small or a decoding step on a GPU.
    """

    matrices: nnx.List[StoredMatrix]
    lora: LowRank | None = None

    def __init__(self, parts: dict[str, Dim], inputs: Dim, dtype: DTypeLike, *, bias: bool = False) -> None:
        self.parts, self.inputs, self.dtype = tuple(parts.items()), inputs, jnp.dtype(dtype)
        self.bias = weight(dtype, *(Source(f"../{name}.bias", (dim,)) for name, dim in self.parts)) if bias else None

    def adopt(self, storage: Storage) -> None:
        sources = [Source(f"../../../{name}.weight", (dim, self.inputs)) for name, dim in self.parts]
        packings = [storage.packing(f"../{name}.weight") for name, _ in self.parts]
        self.matrices = nnx.List(StoredMatrix.merging(self.dtype, sources, packings))

    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        """[T, in] gives [T, out], in the model's type. Where the inputs are cut, this is the devices' sum."""
        y = self._product(x, step, self.dtype)
        return step.split.sum(y) if step.split.cuts(self.inputs) else y

    def unrounded(self, x: jax.Array, step: StepContext) -> jax.Array:
        """This device's product in float32: for a router or a gate, where rounding would change a decision."""
        return self._product(x, step, jnp.float32)

    def partial(self, x: jax.Array, step: StepContext) -> PartialSums:
        """This device's product, perhaps not rounded."""
        return self.finished(x, "sums" if self.lora is None and self._is_small(x, step) else "rounded", step)[0]

    def sums(self, x: jax.Array, step: StepContext) -> PartialSums:
        """As calling the layer, but perhaps not rounded."""
        y = self.partial(x, step)
        return PartialSums.of(step.split.sum(y.total().astype(self.dtype))) if step.split.cuts(self.inputs) else y

    def finished(
        self,
        x: jax.Array,
        finish: Finish,
        step: StepContext,
        side: "Linear | None" = None,
        side_x: jax.Array | None = None,
    ) -> list[PartialSums]:
        """This device's product, unrounded, rounded or activated; then the unrounded one of a small `side` layer.

        That reads `x` too, unless it is given its own.
        """
        x, side_x = (each.astype(self.dtype) for each in (x, x if side_x is None else side_x))
        beside = side._whole(step) if side else None
        if matrix := self.for_kernel(x, step, saves_launch=finish in ACTIVATIONS or beside is not None):
            results = linear(x, matrix, beside, side_x, finish=finish, **_options(x, step))
        else:
            y = self._product(x, step, jnp.float32 if finish == "sums" else self.dtype)
            results = [PartialSums.of(gated(y.astype(jnp.float32), finish) if finish in ACTIVATIONS else y)]
        return [*results, PartialSums.of(side.unrounded(side_x, step))] if side and len(results) == 1 else results

    def for_kernel(self, x: jax.Array, step: StepContext, *, saves_launch: bool) -> Matrix | None:
        """Its matrix, if a kernel should multiply it. Beside a prefill, a launch is not worth saving."""
        matrix, saves_launch = self._whole(step), saves_launch and not step.batch.has_prefills(len(x))
        return matrix if matrix and wants_kernel(len(x), matrix, self.dtype, step.backend, saves_launch) else None

    def apart(self, y: PartialSums, step: StepContext) -> list[PartialSums]:
        """Each part's columns of a result."""
        return y.split([step.split.width(dim) for _, dim in self.parts])

    @property
    def _is_single(self) -> bool:
        return len(self.matrices) == 1 and not self.matrices[0].reorders and self.bias is None

    def _whole(self, step: StepContext) -> Matrix | None:
        """Its matrix, if the product with that is all that it does."""
        return self.matrices[0].part(step.split) if self._is_single and self.lora is None else None

    def _is_small(self, x: jax.Array, step: StepContext) -> bool:
        return self._is_single and is_small(len(x), self.dtype, step.backend)

    def _product(self, x: jax.Array, step: StepContext, dtype: DTypeLike) -> jax.Array:
        x, wide = x.astype(self.dtype), dtype if self.bias is None and self.lora is None else jnp.float32
        operands = [matrix.operands(x, step.split) for matrix in self.matrices]
        if self.lora is not None and self._is_small(x, step):
            y = linear(*operands[0], finish="sums", **_options(x, step))[0].total()
        else:
            y = jnp.concatenate([matmul(*each, wide, **_options(x, step)) for each in operands], 1)
        if self.lora is not None:
            y += self.lora(x, step)
        if self.bias is not None:
            y += jnp.where(step.split.first(self.inputs) == 0, value(self.bias), 0)  # A sum must hold it once.
        return y.astype(dtype)


def _options(x: jax.Array, step: StepContext) -> dict[str, Any]:
    """Of a product. Its rows may be fewer than the step's tokens, but those that are wanted always come first."""
    batch = step.batch
    return {"backend": step.backend, "may_unpack": batch.has_prefills(len(x)), "live": batch.query_starts[-1]}


class Embedding(nnx.Module):
    """A `[V, D]` table: the model's input, and perhaps its head too."""

    def __init__(self, vocab_size: int, width: int, dtype: DTypeLike) -> None:
        self.vocab = Axis("vocab", vocab_size)
        self.weight = weight(dtype, Source("weight", (self.vocab, width)))

    def look_up(self, tokens: jax.Array, split: Split) -> jax.Array:
        table = value(self.weight)
        if not split.cuts(self.vocab):
            return table[tokens].astype(jnp.float32)
        rows = table.at[tokens - split.first(self.vocab)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return split.sum(rows).astype(jnp.float32)

    def logits(self, hidden: jax.Array, split: Split, backend: Backend) -> jax.Array:
        return split.gather(matmul(hidden, Matrix(value(self.weight)), backend=backend), self.vocab)


class Head(StorageAware):
    """A `[V, D]` head of its own, which unlike a table may be quantised."""

    matrix: StoredMatrix

    def __init__(self, vocab_size: int, width: int, dtype: DTypeLike) -> None:
        self.vocab, self.width, self.dtype = Axis("vocab", vocab_size), width, jnp.dtype(dtype)

    def adopt(self, storage: Storage) -> None:
        self.matrix = StoredMatrix(
            self.dtype, [Source("../weight", (self.vocab, self.width))], storage.packing("weight")
        )

    def logits(self, hidden: jax.Array, split: Split, backend: Backend) -> jax.Array:
        return split.gather(matmul(*self.matrix.operands(hidden, split), backend=backend), self.vocab)
