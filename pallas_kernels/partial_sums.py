"""A product's result as its kernel left it, so that no launch is spent on summing or slicing it."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["count", "start", "width"])
@dataclasses.dataclass(frozen=True)
class PartialSums:
    """A [T, width] matrix: the columns from `start` on, of the sum of `count` matrices that lie one after another."""

    array: Array  # [count * T, any]
    count: int
    start: int
    width: int

    @classmethod
    def of(cls, matrix: "Array | PartialSums", count: int = 1) -> "PartialSums":
        return matrix if isinstance(matrix, PartialSums) else cls(matrix, count, 0, matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.array) // self.count, self.width

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def split(self, widths: Sequence[int]) -> list["PartialSums"]:
        starts = itertools.accumulate(widths, initial=self.start)
        return [PartialSums(self.array, self.count, start, width) for start, width in zip(starts, widths, strict=False)]

    def total(self) -> Array:
        """The matrix itself, in float32 if it has several terms.

        XLA fuses additions with whatever reads them, which it may not do with a reduction.
        """
        tokens, columns = self.shape[0], slice(self.start, self.start + self.width)
        terms = (self.array[term * tokens : (term + 1) * tokens, columns] for term in range(self.count))
        return functools.reduce(operator.add, (term.astype(np.float32) for term in terms) if self.count > 1 else terms)

    def summed(self) -> "PartialSums":
        """The same matrix as a single term."""
        return self if self.count == 1 else PartialSums.of(self.total())
