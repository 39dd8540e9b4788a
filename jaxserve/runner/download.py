"""What a step sends back to the host."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.plan import Result, Scores


class Sampled(NamedTuple):
    """Of the device's arrays, or of the host's copies."""

    chosen: Any  # [S, 2 * W + 1] tokens, faults and the count of accepted drafts
    scores: tuple[Any, ...] | None  # the fields of `Scores`, for [S * W] tokens
    drafts: Any | None = None  # [S, W - 1]

    def fetch(self) -> "Sampled":
        return jax.tree.map(np.asarray, self)

    def result(self, prompt_scores: Scores | None = None) -> Result:
        chosen, width = self.chosen, self.chosen.shape[1] // 2
        scores = Scores(*self.scores) if self.scores else None
        return Result(chosen[:, :width], chosen[:, width:-1], chosen[:, -1], self.drafts, scores, prompt_scores)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Download:
    """`Sampled` in one array, so that it takes one copy."""

    packed: jax.Array  # [S, any] int32
    structure: Any = dataclasses.field(metadata={"static": True})
    # Of each array: the shape of one row's entries, and its type.
    parts: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sampled: Sampled) -> "Download":
        (arrays, structure), rows = jax.tree.flatten(sampled), len(sampled.chosen)
        parts = tuple(((len(array) // rows, *array.shape[1:]), array.dtype) for array in arrays)
        columns = [array.reshape(rows, array.size // rows).view(jnp.int32) for array in arrays]
        return cls(jnp.concatenate(columns, axis=1), structure, parts)

    def fetch(self) -> Sampled:
        packed, arrays, start = np.asarray(self.packed), [], 0
        for shape, dtype in self.parts:
            own = packed[:, start : (start := start + math.prod(shape) * dtype.itemsize // 4)]
            arrays.append(own.view(dtype).reshape(len(packed) * shape[0], *shape[1:]))
        return jax.tree.unflatten(self.structure, arrays)
