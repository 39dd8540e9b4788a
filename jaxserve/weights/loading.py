"""Fills a model's weights from a checkpoint, a few at a time, and accounts for every tensor."""

import collections
import concurrent.futures
import fnmatch
import logging
import math
import re
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxserve.errors import StartupError
from jaxserve.logs import progress
from jaxserve.weights.huge_pages import use_huge_pages
from jaxserve.weights.naming import Model, embedding_name, weights_of
from jaxserve.weights.packing import Expected, Unused
from jaxserve.weights.slicing import read_part
from jaxserve.weights.tensors import TensorInfo, Tensors
from jaxserve.weights.weight import Source, Weight, dims_of, part_bytes, stored_tensors, value

logger = logging.getLogger(__name__)

HEAD, _TIED = "lm_head.weight", "the head is tied"


def weight_bytes(model: Model) -> int:
    """On each device."""
    return part_bytes(model, model.split)


def check_tower(model: Model, layout: Mapping[str, TensorInfo]) -> None:
    """Raises unless the checkpoint holds just the tower that the model describes."""
    assert model.tower is not None
    is_its_own = re.compile("|".join(map(fnmatch.translate, model.tower.tensors))).match
    wanted = _wanted(model, tower_only=True)
    _check_wanted(wanted, layout)
    others = (name for name in layout if is_its_own(name) and name not in wanted)
    if unknown := [name for name in others if not any(rule.matches(name) for rule in model.unused)]:
        raise StartupError(f"The checkpoint has {some(unknown)}, for which this model has no place.")


def skip_rules(model: Model, ignored: Sequence[str], *others: Unused) -> list[Unused]:
    """For tensors that the model has no place for. The first that matches gives the reason."""
    asked_for = (Unused(glob, f"--ignore-weights {glob}") for glob in ignored)
    return [*(Unused(*rule) for rule in model.skipped), *model.unused, *others, *asked_for]


def check_layout(model: Model, layout: Mapping[str, TensorInfo], ignored: Sequence[str] = ()) -> dict[str, int]:
    """Raises unless each tensor is either placed or skipped by a rule. Returns how many were skipped, by reason."""
    wanted = _wanted(model)
    _check_wanted(wanted, layout)
    rules = skip_rules(model, ignored, Unused(HEAD, _TIED))
    others = (name for name in layout if name not in wanted)
    reasons = {name: next((rule.reason for rule in rules if rule.matches(name)), "") for name in others}
    if unknown := [name for name, reason in reasons.items() if not reason]:
        raise StartupError(
            f"The checkpoint has {some(unknown)}, for which this model has no place. "
            "If the model is right without them, skip them with --ignore-weights GLOB."
        )
    return collections.Counter(reasons.values())


def load_weights(
    model: Model, files: Tensors, mesh: jax.sharding.Mesh, ignored: Sequence[str] = (), *, with_tower: bool = True
) -> None:
    """Without the tower, its tensors are still checked, and `load_tower` reads them."""
    for reason, count in (skipped := check_layout(model, files.layout, ignored)).items():
        logger.info("Skipping %d of the checkpoint's tensors: %s.", count, reason)
    if _TIED in skipped:
        _check_tied(files, embedding_name(model))
    _check_unused(model, files, ignored)
    later = set() if with_tower else {id(weight) for weight, _ in weights_of(model, tower_only=True)}
    fill_weights([pair for pair in weights_of(model) if id(pair[0]) not in later], model, files, mesh)


def load_tower(model: Model, files: Tensors, mesh: jax.sharding.Mesh) -> None:
    fill_weights(list(weights_of(model, tower_only=True)), model, files, mesh, "Loading the vision tower")


def fill_weights(
    weights: list[tuple[Weight, list[Source]]],
    model: Model,
    files: Tensors | None,
    mesh: jax.sharding.Mesh,
    title: str = "Loading weights",
) -> None:
    """With no files, the values are random, and of a size that keeps activations finite."""
    if files is None:
        for weight, sources in weights:
            sharding = jax.NamedSharding(mesh, model.split.spec(dims_of(weight)))
            draw = jax.jit(_random, static_argnums=(1, 2, 3), out_shardings=sharding)
            seed = zlib.crc32(sources[0].name.encode()) >> 1
            weight.set_value(draw(seed, value(weight).shape, value(weight).dtype, weight.role))
    else:
        _read_weights(weights, model, files, mesh, title)
    use_huge_pages(value(weight) for weight, _ in weights)


def _read_weights(
    weights: list[tuple[Weight, list[Source]]], model: Model, files: Tensors, mesh: jax.sharding.Mesh, title: str
) -> None:
    devices = [(shard, device) for shard, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]

    def load(weight: Weight, sources: list[Source]) -> int:
        spec, parts, part = model.split.spec(dims_of(weight)), [], None
        for shard, device in devices:
            if part is None or any(spec):
                part = read_part(weight, sources, files, model.split, shard)
            parts.append(jax.block_until_ready(jax.device_put(part, device)))  # Waiting bounds the host's memory.
        weight.set_value(
            jax.make_array_from_single_device_arrays(value(weight).shape, jax.NamedSharding(mesh, spec), parts)
        )
        return sum(part.nbytes for part in parts)

    # Largest first, so that the copies in flight are small by the time that memory is nearly full.
    by_size = sorted(weights, key=lambda pair: -value(pair[0]).size)
    total = part_bytes([weight for weight, _ in weights], model.split) * len(devices)
    readers = concurrent.futures.ThreadPoolExecutor(min(psutil.cpu_count() or 1, 8))
    try:
        with progress(title, total, "B") as advance:
            for size in readers.map(lambda pair: load(*pair), by_size):
                advance(size)
    finally:
        readers.shutdown(cancel_futures=True)


def _wanted(model: Model, *, tower_only: bool = False) -> dict[str, Expected]:
    weights = weights_of(model, tower_only=tower_only)
    return {each.name: each for weight, sources in weights for one in sources for each in stored_tensors(weight, one)}


def _check_wanted(wanted: Mapping[str, Expected], layout: Mapping[str, TensorInfo]) -> None:
    if missing := [name for name in wanted if name not in layout]:
        raise StartupError(f"The checkpoint lacks {some(missing)}, which this model needs.")
    for name, each in wanted.items():
        shape, dtype = layout[name]
        if not each.fits(shape):
            raise StartupError(f"{name} has the shape {shape}, but config.json calls for {each.shape}.")
        if dtype not in each.dtypes:
            raise StartupError(f"{name} is stored as {dtype}, where {' or '.join(each.dtypes)} is needed.")


def _random(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, role: str) -> jax.Array:
    if role == "order":
        return jax.lax.broadcasted_iota(dtype, shape, len(shape) - 1)
    if dtype == jnp.uint8:
        return jax.random.bits(jax.random.key(seed), shape, dtype) & 0b1011_0111  # In FP8, below 1 and so never NaN.
    if role != "values":
        return jnp.full(shape, 2**-12, dtype)
    if len(shape) <= 1:
        return jnp.ones(shape, dtype)
    return jax.random.uniform(jax.random.key(seed), shape, dtype, -1, 1) / math.sqrt(shape[-1])


def _check_unused(model: Model, files: Tensors, ignored: Sequence[str]) -> None:
    """Some tensors may be left out of a module only if they hold what the config implies."""
    if not (rules := [(glob, reason, holds) for glob, reason, holds in model.unused if holds]):
        return
    wanted = _wanted(model)
    modules = {name.rpartition(".")[0] for name in wanted}
    others = [name for name in files.layout if name not in wanted and name.rpartition(".")[0] in modules]
    for glob, reason, holds in rules:
        for name in fnmatch.filter(others, glob):
            if not any(fnmatch.fnmatchcase(name, each) for each in ignored) and not holds(files.read(name)):
                raise StartupError(f"{name} disagrees with config.json, by which {reason}.")


def _check_tied(files: Tensors, embedding: str) -> None:
    if not np.array_equal(files.read(HEAD), files.read(embedding), equal_nan=True):
        raise StartupError(
            f"config.json ties {HEAD} to {embedding}, but the checkpoint stores different values for them. "
            """To use both, pass --hf-overrides '{"tie_word_embeddings": false}'."""
        )


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
