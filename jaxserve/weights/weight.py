"""A parameter that knows its logical axes and which checkpoint tensors it is made from."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.weights.packing import FLOATS, INTEGERS, Expected, Packing
from jaxserve.weights.split import WHOLE, Dim, Split, runs
from pallas_kernels.matmul.matrix import Layout

EACH_EXPERT = "{}"  # In a source's name: each entry of the first axis is a tensor of its own.


class Source(NamedTuple):
    name: str  # relative to the module that owns the weight, so that all layers of a kind are alike
    dims: tuple[Dim, ...]


class Weight(nnx.Param):
    """Holds only a shape and a type until it is loaded, so a model of any size can be built for free."""

    sources: tuple[Source, ...]  # joined along their rows
    packing: Packing | None  # If set, the sources are those that a plain matrix would have,
    role: str  # and this says which of the quantised `Matrix`'s arrays it is.


def weight(dtype: DTypeLike, *sources: Source, packing: Packing | None = None, role: str = "values") -> Weight:
    made = Weight(jax.ShapeDtypeStruct((), dtype), sources=sources, packing=packing, role=role)
    shape_for(made, WHOLE)
    return made


def vector(name: str, dim: Dim, dtype: DTypeLike) -> Weight:
    return weight(dtype, Source(name, (dim,)))


def value(parameter: Weight) -> jax.Array:
    return parameter.get_value()


def weights_in(tree: Any) -> list[Weight]:
    """In the order of the tree's leaves."""
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Weight))


def zeros(placeholders: Any) -> Any:
    """Each device fills only its own part."""

    def fill(leaf: Any) -> jax.Array:
        return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=leaf.sharding)(leaf.shape, leaf.dtype)

    return jax.tree.map(fill, placeholders)


def row_axis(dims: tuple[Dim, ...]) -> int:
    return int(bool(dims) and runs(dims[0])[0].name == "experts")


def dims_of(parameter: Weight) -> tuple[Dim, ...]:
    if not (dims := parameter.sources[0].dims):
        return ()
    at = row_axis(dims)
    rows = tuple(itertools.chain.from_iterable(runs(source.dims[at]) for source in parameter.sources))
    return (*dims[:at], rows, *dims[at + 1 :])


def layout_of(parameter: Weight, split: Split) -> Layout | None:
    """On a device. A block must not straddle two runs or two devices, so narrower ones repeat the stored scales."""
    if (packing := parameter.packing) is None:
        return None
    rows, columns = (
        math.gcd(size, *map(len, split.spans(dim))) if size and (split.cuts(dim) or len(runs(dim)) > 1) else size
        for size, dim in zip(packing.layout.block, dims_of(parameter)[-2:], strict=True)
    )
    return dataclasses.replace(packing.layout, block=(rows, columns), orders=packing.ordered * len(parameter.sources))


def part_shape(parameter: Weight, split: Split) -> tuple[int, ...]:
    """The shape that each device holds."""
    shape, layout = split.shape(dims_of(parameter)), layout_of(parameter, split)
    return layout.arrays(shape)[parameter.role].shape if layout else shape


def part_bytes(tree: Any, split: Split) -> int:
    """What each device holds of the weights in a module."""
    weights = weights_in(tree)
    return sum(math.prod(part_shape(each, split)) * value(each).dtype.itemsize for each in weights)


def shape_for(parameter: Weight, split: Split) -> None:
    shape = split.joined_shape(part_shape(parameter, split), dims_of(parameter))
    parameter.set_value(jax.ShapeDtypeStruct(shape, value(parameter).dtype))


def plain_tensors(source: Source) -> list[tuple[str, tuple[int, ...]]]:
    """The name and shape of each tensor that it stands for."""
    shape = WHOLE.shape(source.dims)
    if EACH_EXPERT in source.name:
        return [(source.name.format(expert), shape[1:]) for expert in range(shape[0])]
    return [(source.name, shape)]


def stored_tensors(parameter: Weight, source: Source) -> Iterator[Expected]:
    """What the checkpoint must have for it. A matrix's values answer for all of its arrays."""
    types = INTEGERS if value(parameter).dtype == jnp.int32 else FLOATS
    for name, shape in plain_tensors(source) if parameter.role == "values" else ():
        yield from parameter.packing.tensors(name, shape) if parameter.packing else [Expected(name, shape, types)]
