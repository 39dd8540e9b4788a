"""How sliding-window pages or recurrent states lie in the full-attention layers' arrays, in place of pages.

Each of those arrays is the base of a few views, one for each layer of the other kind in it. A block is a run of the
base's pages, or an entry for each view. A view is the whole array in its layer's shape and type, which costs nothing on
a GPU. On CPU it would be a copy, so there each kind has arrays of its own.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.layers.cache import Cache, PagedCache, StateCache, States
from jaxserve.models.base import CausalLM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheView:
    """Stands for a layer's cache. Block b has its entry at `b * stride + part`."""

    rest: States | None  # Only a recurrent layer's last array is a view. It keeps these by slot.
    base: int = dataclasses.field(metadata={"static": True})
    part: int = dataclasses.field(metadata={"static": True})
    entry: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # its shape on one device


class Sharing(NamedTuple):
    bases: list[int]  # indices into the model's caches, as are `views`
    views: list[int]
    entry: tuple[int, ...]  # as in `CacheView`
    pages_per_block: int
    stride: int  # entries in a block
    state_bytes: int  # of a recurrent state, that lie in its block

    @classmethod
    def of(cls, model: CausalLM, page_size: int) -> "Sharing | None":
        """None unless the model's layers are of two kinds, of which full attention is not the commoner."""
        caches, own = model.caches, set(model.cache_of_layer)
        full = [at for at, cache in enumerate(caches) if isinstance(cache, PagedCache) and not cache.window]
        bases, views = [at for at in full if at in own], [at for at in range(len(caches)) if at not in full]
        are_alike = all(len({caches[at] for at in kind}) == 1 for kind in (bases, views))
        if not (are_alike and own.issuperset(views) and len(views) >= len(bases)):
            return None
        (_, page), (entry, size) = (_entry(model, caches[kind[0]], page_size) for kind in (bases, views))
        both, needed = math.lcm(page, size), -(-len(views) // len(bases)) * size
        block, is_state = needed + -needed % both, isinstance(caches[views[0]], StateCache)
        return cls(bases, views, entry, block // page, block // size, len(views) * size * is_state)

    @property
    def parts(self) -> int:
        return -(-len(self.views) // len(self.bases))

    def view(self, at: int, rest: States | None) -> CacheView:
        base, part = divmod(self.views.index(at), self.parts)
        return CacheView(rest, self.bases[base], part, self.entry)


def _entry(model: CausalLM, cache: Cache, page_size: int) -> tuple[tuple[int, ...], int]:
    """The shape of a page or a state in one layer, and its bytes."""
    if isinstance(cache, StateCache):
        shape, itemsize = model.split.shape(cache.entries[-1]), 4
    else:
        shape, itemsize = model.split.shape(cache.dims(1, page_size))[1:], np.dtype(cache.dtype).itemsize
    return shape, math.prod(shape) * itemsize


def viewed(array: jax.Array, entry: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """The same bytes, as [any, *entry]."""
    if (joined := jnp.dtype(dtype).itemsize // array.dtype.itemsize) > 1:
        array = array.reshape(-1, *entry, joined)
    return jax.lax.bitcast_convert_type(array, dtype).reshape(-1, *entry)
