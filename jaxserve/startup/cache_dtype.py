"""Gives a model's KV caches the type that `--kv-cache-dtype` asks for, and an FP8 one the checkpoint's scales."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.cache import PagedCache
from jaxserve.models.base import CausalLM
from jaxserve.models.hf_config import HFConfig
from jaxserve.weights.naming import find, full_name
from jaxserve.weights.split import Axis, Dim
from jaxserve.weights.tensors import Tensors
from jaxserve.weights.walking import Path
from jaxserve.weights.weight import Source, Weight, shape_for, weight
from pallas_kernels.pool import FP8

# Within an attention module: as ModelOpt names them, as compressed-tensors does, and older checkpoints' one for both.
_SCALE_NAMES = "{0}_proj.{0}_scale", "k_proj.{0}_scale", "{0}_scale", "attn.{0}_scale", "kv_scale"


def set_cache_dtype(model: CausalLM, wanted: str, model_config: Mapping[str, Any], files: Tensors | None) -> None:
    """`auto` is the model's own type whatever the checkpoint declares, since FP8 changes answers."""
    dtype = model.dtype if wanted == "auto" else FP8 if wanted.startswith("fp8") else jnp.dtype(wanted)
    declared = _declares_fp8(HFConfig(model_config).optional("quantization_config", dict, {}))
    layers = list(find(model, Attention))
    # Scales for a cache of another kind would saturate this one, or waste its range.
    layout = files.layout if files and declared is not False else {}
    names = [[_stored_name(_writer(model, path), letter, layout) for letter in "kv"] for path, _ in layers]
    model.is_made_for_fp8_cache = bool(declared) or any(map(any, names))
    model.caches = tuple(dataclasses.replace(x, dtype=dtype) if isinstance(x, PagedCache) else x for x in model.caches)
    for (path, layer), pair in zip(layers, names, strict=True):
        layer.cache = dataclasses.replace(layer.cache, dtype=dtype)
        if files and dtype == FP8 and any(pair):
            layer.k_scale, layer.v_scale = _scales(model, path, layer.cache, pair, files)


def describe_cache_dtype(model: CausalLM) -> str | None:
    """For the log, unless there is nothing to say."""
    layers = [layer for _, layer in find(model, Attention)]
    if all(layer.cache.dtype == model.dtype for layer in layers):
        advice = f"The checkpoint is made for an FP8 KV cache, but the cache is in {model.dtype}, which is more exact."
        return f"{advice} To hold more tokens, pass --kv-cache-dtype fp8." if model.is_made_for_fp8_cache else None
    if layers[0].cache.dtype != FP8:
        return f"The KV cache is in {layers[0].cache.dtype}."
    if scaled := sum(layer.k_scale is not None for layer in layers):
        return f"The KV cache is in FP8, with the checkpoint's scales in {scaled} of {len(layers)} attention layers."
    return "The KV cache is in FP8, with no scales from the checkpoint: keys and values saturate at 448."


def _declares_fp8(quantization: Mapping[str, Any]) -> bool | None:
    """None if it says nothing of the cache."""
    quantization = {**quantization, **(quantization.get("quantization") or {})}  # as in hf_quant_config.json
    scheme = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).upper() == "FP8" if scheme else None


def _writer(model: CausalLM, path: Path) -> Path:
    """The attention that writes the cache which this one reads, and so has its scales."""
    *layers, number, name = path
    reader = model.draft_model if model.draft_model and layers[0] == model.draft_model.name else model
    if (cache := reader.cache_of_layer[int(number)]) not in model.cache_of_layer:  # a draft model's own
        return path
    return model.backbone_name, "layers", str(model.cache_of_layer.index(cache)), name


def _stored_name(path: Path, letter: str, layout: Mapping[str, Any]) -> str | None:
    names = (name.format(letter) for name in _SCALE_NAMES)
    return next((name for name in names if full_name(path, name) in layout), None)


def _scales(model: CausalLM, path: Path, cache: PagedCache, names: list[str | None], files: Tensors) -> list[Weight]:
    writer, scales = _writer(model, path), []
    found = full_name(writer, next(filter(None, names)))
    for name in names:
        if name is None:
            raise StartupError(f"The checkpoint has {found}, but an FP8 cache needs both a k_scale and a v_scale.")
        stored, shape = full_name(writer, name), files.layout[found].shape
        values = np.asarray(files.read(stored), np.float32)
        if values.shape != shape or (values.size > 1 and (shape[0], values.size) != (cache.kv_heads,) * 2):
            needed = f"one value, or one for each of {cache.kv_heads} KV heads, alike for keys and values"
            raise StartupError(f"{stored} has the shape {values.shape}, where an FP8 cache needs {needed}.")
        if not (np.isfinite(values) & (values >= np.finfo(np.float32).tiny)).all():
            raise StartupError(f"{stored} holds a scale that is not a positive number.")
        dims: tuple[Dim, ...] = (Axis("kv_heads", cache.kv_heads), *shape[1:]) if values.size > 1 else shape
        relative = name if writer == path else "../" * len(path) + stored
        scales.append(weight(jnp.float32, Source(relative, dims)))
        shape_for(scales[-1], model.split)
    return scales
