import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import draw
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.draw import reference
from pallas_kernels.draw.rules import FEW, Cut, Rules, grouped
from pallas_kernels.sample import Noise, Sample, Step

# temperature, min_p, top_k, top_p. Rows take these in turn, first with few ties and then with many.
_RULES = np.array(
    [
        *[(0, 0, 0, 1), (1, 0, 0, 1), (0.7, 0.0213, 0, 1), (1.5, 0, 1, 1), (2, 0, 20, 1)],
        *[(0.7, 0, 20, 0.8137), (1, 0, FEW, 0.9519), (0.1, 0.3171, FEW, 0.6113)],
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class DrawCall(Call):
    operation = "draw"
    epsilons = 0  # It is always in float32.
    xla_is_reference = True

    vocab: int

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        return [cls(np.dtype("float32"), 262144 // 4)]

    @property
    def most_tokens(self) -> int:
        return 64  # Its tokens are rows, and only a step's requests have one.

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        return (Step(2 * len(_RULES), is_light=not is_gpu),)

    def sample(self, step: Step, backend: Backend) -> Sample:
        row = np.arange(step.tokens)
        temperature, min_p, top_k, top_p = _RULES[row % len(_RULES)].T

        def inputs(noise: Noise) -> tuple[Any, ...]:
            logits = noise(step.tokens, self.vocab) + noise(step.tokens, self.vocab)
            logits = jnp.where((row // len(_RULES) % 2 == 1)[:, None], logits.round(), logits)
            logits = jnp.where(noise(step.tokens, self.vocab) > 1, -jnp.inf, logits)
            high, low = noise.bits(2, step.tokens)
            rules = Rules(temperature, min_p, top_k.astype(np.int32), top_p, high, low, jnp.int32(row))
            return logits, grouped(logits).max(2), rules

        def by_digit(results: tuple[jax.Array, Cut]) -> jax.Array:
            """So that the next token is far from right."""
            tokens, (floor, last) = results
            numbers = tokens, floor.view(jnp.int32), jnp.where(floor > -jnp.inf, last, 0)
            return jnp.concatenate([number[:, None] >> jnp.arange(0, 32, 4) & 15 for number in numbers], axis=1)

        kernel = functools.partial(draw.draw, backend=backend)
        return Sample(inputs, kernel, lambda *arguments: by_digit(reference.draw(*arguments)), rows=by_digit)
