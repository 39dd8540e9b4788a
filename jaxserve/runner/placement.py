"""Arrays that have a shape and a place on the mesh, but no data yet. The mesh may be of GPUs that are not here."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.layers.split import Dim, Split
from jaxserve.layers.weight import Weight, dims_of, value


@dataclasses.dataclass(frozen=True)
class Placeholders:
    mesh: jax.sharding.Mesh
    split: Split

    def array(self, *dims: Dim, dtype: Any = jnp.int32) -> Any:
        return self._placed(self.split.joined_shape(self.split.shape(dims), dims), dtype, dims)

    def copied(self, tree: Any) -> Any:
        """Like `tree`, with all of each array on every device."""
        return jax.tree.map(lambda leaf: self.array(*leaf.shape, dtype=leaf.dtype), tree)

    def weights(self, module: Any) -> list[Any]:
        """Like the module's leaves."""
        weights = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Weight))
        return [self._placed(value(weight).shape, value(weight).dtype, dims_of(weight)) for weight in weights]

    def _placed(self, shape: tuple[int, ...], dtype: Any, dims: tuple[Dim, ...]) -> Any:
        spec = self.split.spec(dims)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(self.mesh, spec if any(spec) else jax.P()))


def zeros(placeholders: Any) -> Any:
    """Each device fills only its own part."""

    def fill(leaf: Any) -> jax.Array:
        return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=leaf.sharding)(leaf.shape, leaf.dtype)

    return jax.tree.map(fill, placeholders)
