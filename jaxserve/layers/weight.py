"""A parameter that knows its logical axes and which checkpoint tensors it is made from."""

from typing import NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike


class Source(NamedTuple):
    name: str  # relative to the module that owns the weight, so that all layers of a kind are alike
    shape: tuple[int, ...]
    # For FP8 scales whose blocks are cut finer: each row is repeated this often, and this many rows are kept.
    stretch: tuple[int, int] | None = None


class Weight(nnx.Param):
    """Holds only a shape and a type until it is loaded, so a model of any size can be built for free."""

    axes: tuple[str | None, ...]  # for sharding: "embed", "mlp", "heads", "kv_heads", "experts", "vocab"
    sources: tuple[Source, ...]
    groups: int


def weight(
    shape: tuple[int, ...], dtype: DTypeLike, axes: tuple[str | None, ...], *sources: Source, groups: int = 1
) -> Weight:
    """Each source is cut into `groups` equal runs; the weight is every source's first run, then their second..."""
    assert len(axes) == len(shape)
    sources = sources or (Source("weight", shape),)
    return Weight(jax.ShapeDtypeStruct(shape, dtype), axes=axes, sources=sources, groups=groups)


def vector(name: str, size: int, dtype: DTypeLike, axis: str | None = None) -> Weight:
    return weight((size,), dtype, (axis,), Source(name, (size,)))


def value(parameter: Weight) -> jax.Array:
    return parameter.get_value()
