"""Draws a token from each row of logits, reading only the groups of tokens that can hold it."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.draw import reference
from pallas_kernels.draw.check import DrawCall
from pallas_kernels.draw.reference import top_k
from pallas_kernels.draw.rules import FEW, GROUP, Cut, Rules, grouped, has_few

__all__ = ["FEW", "Cut", "Rules", "draw", "grouped", "has_few", "top_k"]


def draw(
    logits: Array,  # [S, V] float32
    peaks: Array,  # [S, G]: `grouped(logits).max(2)`
    rules: Rules,
    *,
    backend: Backend,
) -> tuple[Array, Cut]:  # the tokens [S] int32
    """The argmax of the tempered logits plus Gumbel noise, among the tokens that min_p, top_k and top_p keep.

    top_k keeps ties with the k-th. top_p keeps the fewest of those whose mass reaches p, and among equals the lowest
    tokens. A token's noise is its entry in `jax.random.gumbel(fold_in(key(seed), position), [V])`.

    A row with a temperature and no top_k of its own may have lost any but its best logit since `peaks` was taken.
    A row with no finite maximum gets some token.
    """
    rows, vocab = logits.shape
    if (logits.dtype, peaks.dtype, peaks.shape) != (jnp.float32, jnp.float32, (rows, -(-vocab // GROUP))):
        raise ValueError(f"logits {logits.dtype} {logits.shape} and peaks {peaks.dtype} {peaks.shape} do not fit")
    if DrawCall(logits.dtype, vocab).record(backend) == "xla":
        return reference.draw(logits, peaks, rules)
    from pallas_kernels.draw import triton  # Triton is optional, so it is imported on first use.

    return triton.draw(logits, peaks, rules, backend=backend)
