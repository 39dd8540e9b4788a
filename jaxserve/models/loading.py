"""Fills a model's weights from a checkpoint, one weight at a time, and accounts for every tensor."""

import collections
import fnmatch
import logging
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxserve.checkpoints.tensors import FP8, TensorInfo, Tensors
from jaxserve.errors import StartupError
from jaxserve.layers.matrix import FP8_BITS
from jaxserve.layers.weight import Source, Weight
from jaxserve.models.base import CausalLM
from jaxserve.models.storage import weights_of

logger = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
_ALIGNMENT = 64  # JAX on CPU adopts a buffer that is aligned so, instead of copying it.


def weight_bytes(model: CausalLM) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def check_layout(model: CausalLM, layout: Mapping[str, TensorInfo], ignored: Sequence[str] = ()) -> dict[str, int]:
    """Raises unless each tensor is either placed or skipped by a rule. Returns how many were skipped, by reason."""
    wanted = {source.name: (source.shape, weight) for weight, sources in weights_of(model) for source in sources}
    if missing := [name for name in wanted if name not in layout]:
        raise StartupError(f"The checkpoint lacks {_some(missing)}, which this model needs.")
    for name, (shape, weight) in wanted.items():
        if layout[name].shape != shape:
            raise StartupError(f"{name} has the shape {layout[name].shape}, but config.json calls for {shape}.")
        types = (FP8,) if weight.get_value().dtype == FP8_BITS else ("BF16", "F16", "F32")
        if layout[name].dtype not in types:
            raise StartupError(f"{name} is stored as {layout[name].dtype}, where {' or '.join(types)} is needed.")
    rules = [*model.skipped, (_HEAD, "the head is tied"), *((glob, f"--ignore-weights {glob}") for glob in ignored)]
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


def load_weights(model: CausalLM, files: Tensors, ignored: Sequence[str] = ()) -> None:
    for reason, count in check_layout(model, files.layout, ignored).items():
        logger.info("Skipping %d of the checkpoint's tensors: %s.", count, reason)
    if model.lm_head is None and _HEAD in files.layout:
        _check_tied(files, f"{model.backbone_name}.embed_tokens.weight")
    # Largest first, so that the copy in flight is small by the time that memory is nearly full.
    by_size = sorted(weights_of(model), key=lambda pair: -pair[0].get_value().size)
    with tqdm(desc="Loading weights", total=weight_bytes(model), unit="B", unit_scale=True) as progress:
        for weight, sources in by_size:
            joined = _join(weight, sources, files)
            weight.set_value(jax.block_until_ready(jax.device_put(joined)))  # Waiting bounds the host's memory.
            progress.update(joined.nbytes)


def randomise_weights(model: CausalLM) -> None:
    """Random values of a size that keeps activations finite."""
    for number, (weight, _) in enumerate(weights_of(model)):
        weight.set_value(_random(number, weight.get_value().shape, weight.get_value().dtype))


@jax.jit(static_argnums=(1, 2))
def _random(seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    if dtype == FP8_BITS:
        return jax.random.bits(jax.random.key(seed), shape, dtype) & 0b1011_1111  # below 2, and so never NaN
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    return jax.random.uniform(jax.random.key(seed), shape, dtype, -1, 1) / math.sqrt(shape[-1])


def _check_tied(files: Tensors, embedding: str) -> None:
    if not np.array_equal(files.read(_HEAD), files.read(embedding), equal_nan=True):
        raise StartupError(
            f"config.json ties {_HEAD} to {embedding}, but the checkpoint stores different values for them. "
            """To use both, pass --hf-overrides '{"tie_word_embeddings": false}'."""
        )


def _join(weight: Weight, sources: list[Source], files: Tensors) -> np.ndarray:
    abstract = weight.get_value()
    size = abstract.size * abstract.dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    joined = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(abstract.dtype).reshape(weight.groups, -1)
    filled = 0
    for source in sources:
        tensor = files.read(source.name)
        # The kernels decode FP8 by shifting bits, which would turn its two NaN codes into numbers.
        if abstract.dtype == FP8_BITS and (tensor.max() == 0xFF or tensor.view(np.int8).max() == 0x7F):
            raise StartupError(f"{source.name} holds NaN, so the checkpoint is damaged.")
        if source.stretch:
            tensor = tensor.repeat(source.stretch[0], axis=-2)[..., : source.stretch[1], :]
        runs = tensor.reshape(weight.groups, -1)
        joined[:, filled : filled + runs.shape[1]] = runs
        filled += runs.shape[1]
    assert filled == joined.shape[1]
    return joined.reshape(abstract.shape)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
