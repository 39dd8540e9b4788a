"""The residual sum and its norm in plain XLA: the truth for tests, and the `xla` path."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.partial_sums import PartialSums


class Branch(NamedTuple):
    """One of the results that a block sums, such as its dense MLP's and its experts'."""

    terms: PartialSums  # [T, D]
    weight: Array | None = None  # [D] float32: of a norm that it goes through
    gate: PartialSums | None = None  # [T, 1]: a logit, whose sigmoid then multiplies it

    @property
    def steps(self) -> tuple[str, ...]:
        return ("norm",) * (self.weight is not None) + ("gate",) * (self.gate is not None)


Update = Array | PartialSums | tuple[Branch, ...]


def branches_of(update: Update | None) -> tuple[Branch, ...]:
    if update is None:
        return ()
    return update if isinstance(update, tuple) else (Branch(PartialSums.of(update)),)


def rms(x: Array, eps: float) -> Array:
    """Normalises the last axis. The result is float32; whoever multiplies with it rounds it."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def joined(update: Update, eps: float = 0.0, offset: float = 0.0) -> Array:
    """The sum of its branches, in float32."""

    def result(branch: Branch) -> Array:
        y = branch.terms.total().astype(jnp.float32)
        y = y if branch.weight is None else rms(y, eps) * (branch.weight + offset)
        return y if branch.gate is None else y * jax.nn.sigmoid(branch.gate.total().astype(jnp.float32))

    first, *rest = map(result, branches_of(update))
    return sum(rest, first)


def add_norm(
    x: Array,
    update: Update | None,
    weight: Array,
    update_weight: Array | None = None,
    scalar: Array | None = None,
    others: Sequence[Array] = (),
    *,
    eps: float,
    offset: float = 0.0,
    dtype: DTypeLike,
) -> tuple[Array, ...]:
    if update is not None:
        change = joined(update, eps, offset)
        x = x + (change if update_weight is None else rms(change, eps) * (update_weight + offset))
    x = x if scalar is None else x * scalar
    return x, *((rms(x, eps) * (each + offset)).astype(dtype) for each in (weight, *others))
