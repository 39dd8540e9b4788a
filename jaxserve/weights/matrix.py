"""A weight matrix, in whatever form the checkpoint stores it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.weights.packing import Packing
from jaxserve.weights.split import Split
from jaxserve.weights.weight import Source, Weight, dims_of, layout_of, value, weight
from pallas_kernels.matmul.matrix import Matrix


class Storage(NamedTuple):
    """How the tensors around one module are stored. Names are those of plain tensors, relative to that module."""

    has: Callable[[str], bool]  # that matrix, in any format
    packing: Callable[[str], Packing | None]


class StorageAware(nnx.Module):
    """A module whose weights depend on how the checkpoint stores them."""

    def adopt(self, storage: Storage) -> None:
        raise NotImplementedError


class StoredMatrix(nnx.Module):
    """`[out, in]` or `[experts, out, in]`. Its attributes are the arrays of a `Matrix`."""

    values: Weight

    def __init__(self, dtype: DTypeLike, sources: list[Source], packing: Packing | None) -> None:
        types = packing.layout.dtypes if packing else {"values": dtype}
        self.roles = tuple(types)
        for role in types:
            setattr(self, role, weight(types[role], *sources, packing=packing, role=role))

    @classmethod
    def merging(cls, dtype: DTypeLike, sources: list[Source], packings: list[Packing | None]) -> list[Self]:
        """One matrix for projections that are stored alike and have no activation order, or else one for each."""
        if len(set(packings)) == 1 and not (packings[0] and packings[0].ordered):
            return [cls(dtype, sources, packings[0])]
        return [cls(dtype, [source], packing) for source, packing in zip(sources, packings, strict=True)]

    @property
    def reorders(self) -> bool:
        """Whether its product needs `operands`, and so cannot share a launch with another."""
        return "order" in self.roles

    def part(self, split: Split) -> Matrix:
        """This device's, as the products take it."""
        assert not (self.reorders and split.cuts(dims_of(self.values)[-1])), "The order refers to all devices' inputs."
        return self._part(split)

    def operands(self, x: jax.Array, split: Split) -> tuple[jax.Array, Matrix]:
        """Of a dense product. A device holds a run of the sorted columns, whose inputs may be on any device."""
        return self._part(split).in_order(split.gather(x, dims_of(self.values)[-1]) if self.reorders else x)

    def _part(self, split: Split) -> Matrix:
        arrays = {role: value(getattr(self, role)) for role in self.roles}
        layout = layout_of(self.values, split)
        return Matrix(**arrays, layout=layout, inputs=split.width(dims_of(self.values)[-1]) if layout else None)
