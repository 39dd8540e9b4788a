"""What a draw is given and what it gives. Axes: S rows, V tokens, G groups of neighbouring tokens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

FEW = 64  # The largest top_k that a draw applies itself.
GROUP = 128  # tokens


class Rules(NamedTuple):
    """Each field is [S], of a 32-bit type."""

    temperature: Array  # 0 takes the likeliest token, and the lowest among equals
    min_p: Array
    top_k: Array  # Unless it is from 1 to FEW, it is ignored, and so is top_p.
    top_p: Array
    seed_high: Array
    seed_low: Array
    position: Array

    def tempered(self, logits: Array, peak: Array) -> Array:
        """Applies temperature and min_p to [S, any]. The row's `peak` [S, 1] comes out at 0."""
        scaled = (logits - peak) / jnp.where(self.temperature > 0, self.temperature, 1)[:, None]
        return jnp.where(scaled >= jnp.minimum(jnp.log(self.min_p), 0)[:, None], scaled, -jnp.inf)


class Cut(NamedTuple):
    """What top_k and top_p left of each row: the logits above `floor` [S], and those at it up to the token `last`."""

    floor: Array
    last: Array

    def keeps(self, logits: Array, tokens: Array) -> Array:
        floor = self.floor[:, None]
        return (logits > floor) | ((logits == floor) & (tokens <= self.last[:, None]))


def has_few(top_k: Any) -> Any:
    """For the host's arrays and the device's."""
    return (top_k > 0) & (top_k <= FEW)


def grouped(values: Array, padding: float = -jnp.inf) -> Array:
    """[S, V] as [S, G, GROUP]."""
    padded = jnp.pad(values, [(0, 0), (0, -values.shape[1] % GROUP)], constant_values=padding)
    return padded.reshape(len(values), -1, GROUP)
