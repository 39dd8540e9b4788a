"""Fills a model's weights from a checkpoint, one weight at a time, and accounts for every tensor."""

import collections
import fnmatch
import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

from jaxserve.checkpoints.tensors import TensorFiles, TensorInfo
from jaxserve.errors import StartupError
from jaxserve.layers.weight import Source, Weight
from jaxserve.models.base import CausalLM

logger = logging.getLogger(__name__)


def weights_of(model: CausalLM) -> Iterator[tuple[Weight, list[Source]]]:
    """Each weight with its sources, under their full names in the checkpoint."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Weight):
            yield node, [Source(_full_name(path[:-1], name), shape) for name, shape in node.sources]


def weight_bytes(model: CausalLM) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def check_layout(model: CausalLM, layout: Mapping[str, TensorInfo], ignored: Sequence[str] = ()) -> dict[str, int]:
    """Raises unless each tensor is either placed or skipped by a rule. Returns how many were skipped, by reason."""
    wanted = dict(source for _, sources in weights_of(model) for source in sources)
    if missing := [name for name in wanted if name not in layout]:
        raise StartupError(f"The checkpoint lacks {_some(missing)}, which its config.json calls for.")
    for name, shape in wanted.items():
        if layout[name].shape != shape:
            raise StartupError(f"{name} has the shape {layout[name].shape}, but config.json calls for {shape}.")
        if layout[name].dtype not in ("BF16", "F16", "F32"):
            raise StartupError(f"{name} is stored as {layout[name].dtype}, which is not supported.")
    rules = [
        *model.skipped,
        *((copy, f"a copy of {original}") for copy, original in model.tied),
        *((glob, f"--ignore-weights {glob}") for glob in ignored),
    ]
    reasons = {
        name: next((reason for glob, reason in rules if fnmatch.fnmatchcase(name, glob)), "")
        for name in layout
        if name not in wanted
    }
    if unknown := [name for name, reason in reasons.items() if not reason]:
        raise StartupError(
            f"The checkpoint has {_some(unknown)}, for which this model has no place. "
            "If the model is right without them, skip them with --ignore-weights GLOB."
        )
    return collections.Counter(reasons.values())


def load_weights(model: CausalLM, files: TensorFiles, ignored: Sequence[str] = ()) -> None:
    for reason, count in check_layout(model, files.layout, ignored).items():
        logger.info("Skipping %d of the checkpoint's tensors: %s.", count, reason)
    for copy, original in model.tied:
        if copy in files.layout and not np.array_equal(files.read(copy), files.read(original), equal_nan=True):
            raise StartupError(
                f"config.json ties {copy} to {original}, but the checkpoint stores different values for them. "
                """To use both, pass --hf-overrides '{"tie_word_embeddings": false}'."""
            )
    with tqdm(desc="Loading weights", total=weight_bytes(model), unit="B", unit_scale=True) as progress:
        for weight, sources in weights_of(model):
            joined = _join(weight, sources, files)
            weight.set_value(jax.block_until_ready(jax.device_put(joined)))  # Waiting bounds the host's memory.
            progress.update(joined.nbytes)


def randomise_weights(model: CausalLM) -> None:
    """Random values of a size that keeps activations finite."""
    for number, (weight, _) in enumerate(weights_of(model)):
        shape, dtype = weight.get_value().shape, weight.get_value().dtype
        weight.set_value(_random(number, shape, dtype) if len(shape) > 1 else jnp.ones(shape, dtype))


@jax.jit(static_argnums=(1, 2))
def _random(seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    return jax.random.uniform(jax.random.key(seed), shape, dtype, -1, 1) / math.sqrt(shape[-1])


def _join(weight: Weight, sources: list[Source], files: TensorFiles) -> np.ndarray:
    abstract = weight.get_value()
    runs = [files.read(source.name).astype(abstract.dtype, copy=False).reshape(weight.groups, -1) for source in sources]
    return (runs[0] if len(runs) == 1 else np.concatenate(runs, axis=1)).reshape(abstract.shape)


def _full_name(module_path: Sequence[object], relative: str) -> str:
    *ups, name = relative.split("/")
    return ".".join([*map(str, module_path[: len(module_path) - len(ups)]), name])


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
