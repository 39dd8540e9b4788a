"""A running model's weights: replaced by a trainer's, put away while it trains, and never used half replaced."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.errors import RequestError, did_you_mean
from jaxserve.weights.huge_pages import use_huge_pages
from jaxserve.weights.loading import HEAD, fill_weights, skip_rules, some
from jaxserve.weights.naming import Model, embedding_name, weights_of
from jaxserve.weights.tensors import Tensors, stamp
from jaxserve.weights.weight import Source, Weight, value, weights_in, zeros
from jaxserve.weights.writing import Target, is_writable, targets_of

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class LiveWeights:
    def __init__(self, model: Model, files: Tensors | None, mesh: jax.sharding.Mesh, ignored: Sequence[str]) -> None:
        self.model, self.files, self.mesh = model, files, mesh
        self._skipped = [rule for rule in skip_rules(model, ignored) if not rule.holds]  # No values are read here.
        self._stamp = files and stamp(files.paths)
        self._updated: set[str] = set()  # tensors that are no longer the checkpoint's
        self._missing: set[str] = set()  # of those: discarded, or from an update that failed
        self._discarded = False
        self._offloaded: list[tuple[Weight, list[np.ndarray]]] = []

    @property
    def are_the_checkpoints(self) -> bool:
        return not (self._updated or self._files_have_changed)

    @property
    def are_complete(self) -> bool:
        return not (self._missing or self._discarded)

    def update(self, tensors: NamedTensors) -> None:
        if isinstance(tensors, Mapping):  # All of it is checked before any of it is written.
            checked: Iterable[tuple[str, Any]] = [self._checked(pair) for pair in tensors.items()]
        else:
            checked = map(self._checked, tensors)
        self.restore()
        written: set[str] = set()
        for name, tensor in checked:
            for target in self._targets.get(name, ()):
                sent, held = target.send(tensor), value(target.weight)
                is_repeat = name == self._tied_embedding and name in written  # under its other name
                if is_repeat and not jnp.array_equal(held, sent.astype(held.dtype), equal_nan=True):
                    raise RequestError(f"This model ties {HEAD} to {name}, but they were given different values.", name)
                for names in (written, self._updated, self._missing):
                    names.update(target.covers)
                if not _is_on_device(target.weight):
                    self._allocate(target.weight)
                copy = target.write(sent)
                if not (isinstance(tensors, Mapping) and target.is_in_place(tensor)):
                    copy.block_until_ready()  # Passing copies must not pile up, and a generator may reuse its buffer.
        jax.block_until_ready([value(weight) for weight in self._all if _is_on_device(weight)])
        self._missing -= written

    def offload(self) -> None:
        """To the host's memory."""
        for weight in filter(_is_on_device, self._all):
            self._offloaded.append((weight, [np.array(shard.data) for shard in value(weight).addressable_shards]))
            _free(weight)

    def discard(self) -> None:
        """What no checkpoint holds, as an adapter, is only offloaded."""
        self._offloaded = [pair for pair in self._offloaded if id(pair[0]) not in self._stored]
        for weight in filter(_is_on_device, (weight for weight, _ in self._stored.values())):
            _free(weight)
        self._missing, self._discarded = set(self._updated), True
        self.offload()

    def restore(self) -> None:
        """Undoes `offload`."""
        restored = [weight for weight, _ in self._offloaded]
        while self._offloaded:
            weight, parts = self._offloaded[-1]
            shape, sharding = value(weight).shape, value(weight).sharding
            placed = list(map(jax.device_put, parts, self.mesh.local_devices))
            weight.set_value(jax.make_array_from_single_device_arrays(shape, sharding, placed).block_until_ready())
            self._offloaded.pop()
        use_huge_pages(map(value, restored))

    def complete(self) -> None:
        """Reads again what was discarded and is still the checkpoint's. Raises if that is not all that is missing."""
        if self._missing:
            raise RequestError(
                f"The model lacks {some(sorted(self._missing))}, lost to sleep(level=2) or to an update that failed. "
                "Give them to update_weights."
            )
        if absent := [pair for pair in self._stored.values() if not _is_on_device(pair[0])]:
            if self._files_have_changed:
                names = [source.name for _, sources in absent for source in sources]
                raise RequestError(
                    f"The model lacks {some(names)}, lost to sleep(level=2), and the checkpoint's files have changed "
                    "since it was loaded. Give them to update_weights, or start a new engine."
                )
            fill_weights(absent, self.model, self.files, self.mesh)
        self._discarded = False

    @property
    def _files_have_changed(self) -> bool:
        """A trainer may save over the folder that it started from."""
        return self.files is not None and stamp(self.files.paths) != self._stamp

    @functools.cached_property
    def _stored(self) -> dict[int, tuple[Weight, list[Source]]]:
        return {id(pair[0]): pair for pair in weights_of(self.model)}

    @functools.cached_property
    def _targets(self) -> dict[str, list[Target]]:
        """A tensor has several if it gives codes and their scales, or is the scale of a cache that layers share."""
        targets = collections.defaultdict(list)
        for weight, sources in self._stored.values():
            if is_writable(weight):
                for name, target in targets_of(weight, sources, self.model.split, self.mesh).items():
                    targets[name].append(target)
        return dict(targets)

    @functools.cached_property
    def _all(self) -> list[Weight]:
        return weights_in(self.model)

    @property
    def _tied_embedding(self) -> str | None:
        return embedding_name(self.model) if self.model.lm_head is None else None

    def _checked(self, pair: Any) -> tuple[str, Any]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise RequestError(f"weights must hold pairs of a tensor's name and an array, not {pair!r:.80}.", "weights")
        given, tensor = pair
        if given not in self._targets and any(rule.matches(given) for rule in self._skipped):
            return given, tensor
        name = (given == HEAD and self._tied_embedding) or given
        if name not in self._targets:
            packed = (pair for pair in self._stored.values() if not is_writable(pair[0]))
            modules = {_module(other) for pair in packed for other in targets_of(*pair, self.model.split, self.mesh)}
            if _module(name) in modules:
                raise RequestError(f"{name} is of a layer that is stored quantised, which cannot be updated.", name)
            raise RequestError(f"The model has no tensor {name}.{did_you_mean(name, self._targets)}", name)
        is_array = isinstance(tensor, jax.Array | np.ndarray | np.generic)
        if not (is_array and jnp.issubdtype(tensor.dtype, jnp.floating)):
            kind = tensor.dtype if is_array else type(tensor).__name__
            raise RequestError(f"{given} must be a JAX or NumPy array of floats, not {kind}.", given)
        if isinstance(tensor, jax.Array) and tensor.is_deleted():
            raise RequestError(f"{given} has been deleted or donated.", given)
        if tensor.shape != (shape := self._targets[name][0].shape):
            raise RequestError(f"{given} has the shape {tensor.shape}, but the model's is {shape}.", given)
        return name, tensor

    def _allocate(self, weight: Weight) -> None:
        """From the checkpoint, if some of what it holds can still be read there. The rest is the trainer's to give."""
        pair = self._stored[id(weight)]
        names = {name for target in targets_of(*pair, self.model.split, self.mesh).values() for name in target.covers}
        if self._files_have_changed:
            self._updated |= names
        self._missing |= names & self._updated
        if names <= self._updated:
            weight.set_value(zeros(value(weight)))
        else:
            fill_weights([pair], self.model, self.files, self.mesh)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _is_on_device(weight: Weight) -> bool:
    """A write that fails may have donated the array."""
    return isinstance(array := value(weight), jax.Array) and not array.is_deleted()


def _free(weight: Weight) -> None:
    array = value(weight)
    weight.set_value(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding))
    array.delete()
