"""One file for each architecture, and the registry that finds it from a config."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxserve.errors import StartupError
from jaxserve.models import llama, qwen3
from jaxserve.models.base import CausalLM, Settings

ARCHITECTURES: dict[str, Callable[[Settings, jnp.dtype], CausalLM]] = {
    "LlamaForCausalLM": llama.build,
    "Qwen3ForCausalLM": qwen3.build,
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def build_model(config: Mapping[str, Any], dtype: str = "auto") -> CausalLM:
    """The model that a `config.json` describes, with shapes in place of its weights."""
    settings = Settings(config)
    names = settings.optional("architectures", list, [])
    build = next((ARCHITECTURES[name] for name in names if name in ARCHITECTURES), None)
    if build is None:
        found = f"The architecture {', '.join(names)} is not supported" if names else "config.json has no architectures"
        raise StartupError(f"{found}. jaxserve runs {', '.join(ARCHITECTURES)}.")
    if quantization := settings.optional("quantization_config", dict, None):
        method = quantization.get("quant_method", "an unnamed method")
        raise StartupError(f"This checkpoint is quantised with {method}, which is not supported.")
    if dtype == "auto":
        dtype = settings.optional("dtype", str, None) or settings.optional("torch_dtype", str, "float32")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in ("bfloat16", "float16", "float32"):
        raise StartupError(f"The checkpoint's type {dtype} is not supported. Choose one with --dtype.")
    try:
        return build(settings, jnp.dtype(dtype))
    except KeyError as error:
        raise StartupError(f"config.json lacks the key {error}.") from None
