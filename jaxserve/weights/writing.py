"""Copies one whole tensor, wherever it lies, into its place in a weight that is on the devices."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.weights.packing import Packing
from jaxserve.weights.split import MESH_AXIS, WHOLE, Dim, Split, runs
from jaxserve.weights.weight import Source, Weight, dims_of, row_axis, value


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a checkpoint's tensor belongs."""

    split: Split
    mesh: jax.sharding.Mesh
    weight: Weight
    dims: tuple[Dim, ...]  # the tensor's
    corner: tuple[int, ...]  # where it begins in a device's part of the weight
    covers: tuple[str, ...]  # its own name, or those of the experts that it stacks
    expert: int | None = None  # if the tensor is one expert's

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return WHOLE.shape(self.dims)

    def send(self, tensor: Any) -> jax.Array:
        """Each device gets only its own part of an axis that is cut evenly, and all of any other."""
        if isinstance(tensor, jax.Array) and tensor.dtype == np.float64:
            with jax.enable_x64(True):
                tensor = tensor.astype(np.float32)
        return jax.device_put(tensor, self._sharding)

    def is_in_place(self, tensor: Any) -> bool:
        """Whether `send` would copy nothing."""
        return isinstance(tensor, jax.Array) and tensor.sharding.is_equivalent_to(self._sharding, tensor.ndim)

    def write(self, sent: jax.Array) -> jax.Array:
        """Queues the copy, into the weight's own buffer."""
        expert = None if self.expert is None else np.int32(self.expert)
        self.weight.set_value(written := self._program(value(self.weight), sent, expert))
        return written

    @functools.cached_property
    def _sharding(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, _spec(self.dims, self.split))

    @functools.cached_property
    def _program(self) -> Any:
        weight = self.weight
        return _writer(self.mesh, self.split, dims_of(weight), self.dims, self.corner, weight.packing, weight.role)


def is_writable(weight: Weight) -> bool:
    """It is plain, or its format makes it of plain tensors."""
    return weight.packing is None or weight.packing.quantise is not None


def targets_of(weight: Weight, sources: list[Source], split: Split, mesh: jax.sharding.Mesh) -> dict[str, Target]:
    """Experts are taken both stacked and one by one, since trainers hold them in one way and save them in the other."""
    target = functools.partial(Target, split, mesh, weight)
    if not row_axis(dims := dims_of(weight)):
        rows = itertools.accumulate((split.width(each.dims[0]) for each in sources[:-1]), initial=0)
        return {
            name: target(own, (row, *[0] * len(own))[: len(own)], (name,))
            for (name, own), row in zip(sources, rows, strict=True)
        }
    (stack, halves, columns), module = dims, sources[0].name.rpartition(".experts.")[0] + ".experts"
    parts = ("gate", "up") if len(runs(halves)) == 2 else ("down",)
    each = {
        name: target((rows, columns), (at * split.width(rows), 0), (name,), expert)
        for at, (part, rows) in enumerate(zip(parts, runs(halves), strict=True))
        for expert in range(WHOLE.width(stack))
        for name in [f"{module}.{expert}.{part}_proj.weight"]
    }
    return each | {f"{module}.{'_'.join(parts)}_proj": target(dims, (0, 0, 0), tuple(each))}


def _spec(dims: tuple[Dim, ...], split: Split) -> jax.P:
    def is_even(dim: Dim) -> bool:
        return split.cuts(dim) and len(runs(dim)) == 1 and runs(dim)[0].count % split.devices == 0

    return jax.P(*(MESH_AXIS if is_even(dim) else None for dim in dims))


@functools.cache
def _writer(
    mesh: jax.sharding.Mesh,
    split: Split,
    weight_dims: tuple[Dim, ...],
    dims: tuple[Dim, ...],
    corner: tuple[int, ...],
    packing: Packing | None,
    role: str,
) -> Any:
    def own_runs(tensor: jax.Array, axis: int) -> Iterator[jax.Array]:
        for spans in zip(*(split.spans(dims[axis], shard) for shard in range(split.devices)), strict=True):
            start = jnp.array([span.start for span in spans])[jax.lax.axis_index(MESH_AXIS)]
            yield jax.lax.dynamic_slice_in_dim(tensor, start, len(spans[0]), axis)

    def write_weight(part: jax.Array, tensor: jax.Array, expert: jax.Array) -> jax.Array:
        for axis, dim in enumerate(dims):
            if tensor.shape[axis] != split.width(dim):
                tensor = jnp.concatenate(list(own_runs(tensor, axis)), axis)
        if packing and packing.quantise:
            tensor = packing.quantise(tensor, split.cuts(dims[-1]))[role]
        tensor = tensor.astype(part.dtype)
        if part.ndim == tensor.ndim:
            return jax.lax.dynamic_update_slice(part, tensor, corner)
        own = expert - split.first(weight_dims[0])  # out of range where another device holds that expert
        start: Any = (own, *map(np.int32, corner))
        kept = jax.lax.dynamic_slice(part, start, (1, *tensor.shape))
        return jax.lax.dynamic_update_slice(part, jnp.where((own >= 0) & (own < len(part)), tensor, kept), start)

    spec = split.spec(weight_dims)
    specs = spec, _spec(dims, split), jax.P()
    mapped = jax.shard_map(write_weight, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    return jax.jit(mapped, donate_argnums=0, keep_unused=True, out_shardings=jax.NamedSharding(mesh, spec))
