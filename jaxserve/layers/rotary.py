"""Rotary position embedding, with channel `i` paired to channel `i + K/2`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.errors import StartupError


class Rotation(NamedTuple):
    cos: jax.Array  # [T, 1, K/2]
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """[T, heads, K] gives the same shape, in float32."""
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)


@dataclasses.dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # [K/2]

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_dim: int) -> "Rotary":
        """`parameters` is in the form of transformers' `rope_parameters`, and like it this works in float32."""
        if parameters.get("partial_rotary_factor", 1) != 1:
            raise StartupError("A partial_rotary_factor is not supported for this architecture.")
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequencies = 1 / (float(parameters["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind == "linear":
            frequencies /= parameters["factor"]
        elif kind == "llama3":
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            turns = parameters["original_max_position_embeddings"] / (2 * math.pi / frequencies)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = (1 - kept) * frequencies / parameters["factor"] + kept * frequencies
        elif kind != "default":
            raise StartupError(f"The rope_type {kind!r} is not supported. default, linear and llama3 are.")
        return cls(tuple(frequencies.tolist()))

    def at(self, positions: jax.Array) -> Rotation:
        angles = positions.astype(jnp.float32)[:, None, None] * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))
