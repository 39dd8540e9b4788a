"""What an architecture is given, and what it gives the runner."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.errors import StartupError
from jaxserve.layers.cache import PagedCache

T = TypeVar("T")
Default = TypeVar("Default")


class Settings:
    """Typed access to a `config.json`. A null counts as absent."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def optional(self, key: str, kind: type[T], default: Default) -> T | Default:
        found = self._config.get(key)
        if found is None:
            return default
        if kind is float and isinstance(found, int):
            found = float(found)
        if not isinstance(found, kind):
            raise StartupError(f"{key} in config.json must be of type {kind.__name__}, not {found!r}.")
        return found

    def size(self, key: str, default: int | None = None) -> int:
        found = self.optional(key, int, default)
        if found is None:
            raise KeyError(key)
        if found < 1:
            raise StartupError(f"{key} in config.json must be at least 1, not {found}.")
        return found

    def expect(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the model's mathematics in a way that is not built."""
        if self._config.get(key) not in (None, supported):
            raise StartupError(f"{key}={self._config[key]!r} in config.json is not supported; {supported!r} is.")

    def rope_parameters(self) -> dict[str, Any]:
        """transformers 5 writes `rope_parameters`; earlier versions write `rope_theta` and `rope_scaling`."""
        parameters = {"rope_theta": 10_000.0} | self.optional("rope_parameters", dict, {})
        if scaling := self.optional("rope_scaling", dict, None):
            parameters = {"rope_theta": parameters["rope_theta"]} | scaling
        outside = {key: self.optional(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
        inside = self.optional("rope_parameters", dict, {}) | (scaling or {})
        return parameters | {key: found for key, found in outside.items() if found is not None and key not in inside}


class CausalLM(nnx.Module):
    """A module's path, with a weight's `Source`, gives the tensor's name in the checkpoint."""

    dtype: jnp.dtype
    vocab_size: int
    hidden_size: int
    max_positions: int
    activation_width: int  # the values that one token holds at once in the widest layer, to size the workspace
    caches: tuple[PagedCache, ...]  # one for each layer
    skipped: tuple[tuple[str, str], ...]  # globs of checkpoint tensors that have no place here, each with its reason
    tied: tuple[tuple[str, str], ...]  # a tensor that the checkpoint may store again, and the one that it must equal

    @property
    def layers(self) -> Sequence[nnx.Module]:
        """Each is called as `x, pool = layer(x, pool, shared, step)`. Layers that are alike share a program."""
        raise NotImplementedError

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[Any, Any]:
        """[T] ids give the first layer's `x`, and what all layers share."""
        raise NotImplementedError

    def final_hidden(self, x: Any) -> jax.Array:
        """The last layer's `x` gives the [T, D] states that the head reads."""
        raise NotImplementedError

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[S, D] gives [S, V] in float32."""
        raise NotImplementedError
