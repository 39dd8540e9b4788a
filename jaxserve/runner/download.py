"""What a step sends back to the host."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.plan import Result, Scores


class Sampled(NamedTuple):
    """Of the device's arrays, or of the host's copies."""

    chosen: Any  # [S, 2 * W + 1] tokens, faults and the count of accepted drafts
    drafts: Any | None  # [S, W - 1]
    scores: tuple[Any, ...] | None  # the fields of `Scores`, for [S * W] tokens

    def result(self, prompt_scores: Scores | None = None) -> Result:
        chosen = np.asarray(self.chosen)
        width = chosen.shape[1] // 2
        drafts = None if self.drafts is None else np.asarray(self.drafts)
        scores = Scores(*map(np.asarray, self.scores)) if self.scores else None
        return Result(chosen[:, :width], chosen[:, width:-1], chosen[:, -1], drafts, scores, prompt_scores)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Download:
    """`Sampled` in one flat int32 array, so that it takes one copy."""

    packed: jax.Array
    structure: Any = dataclasses.field(metadata={"static": True})
    types: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sampled: Sampled) -> "Download":
        arrays, structure = jax.tree.flatten(sampled)
        packed = jnp.concatenate([array.reshape(-1).view(jnp.int32) for array in arrays])
        return cls(packed, structure, tuple((array.shape, array.dtype) for array in arrays))

    def result(self) -> Result:
        packed, ends = np.asarray(self.packed), itertools.accumulate(math.prod(shape) for shape, _ in self.types)
        arrays = (
            packed[end - math.prod(shape) : end].view(dtype).reshape(shape)
            for end, (shape, dtype) in zip(ends, self.types, strict=True)
        )
        return jax.tree.unflatten(self.structure, arrays).result()
