import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels import gated_delta
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.gated_delta import reference
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.sample import Noise, Sample, Step, recurrent


@dataclasses.dataclass(frozen=True)
class DeltaCall(Call):
    operation = "gated_delta"
    epsilons = 6  # A chunk rounds six times.

    channels: int
    heads: int
    key_size: int
    value_size: int
    drafts: int = 0  # the most that a slot holds
    eps: float | None = None  # of the gated norm, if there is one
    shares_array: bool = dataclasses.field(default=False, repr=False)  # whether slots have `homes`

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        return [cls(dtype, 2048, 8, 128, 128, drafts=3, eps=1e-6, shares_array=True)]

    def sample(self, step: Step, backend: Backend) -> Sample:
        """The decay is slow, so that the old state still counts after many tokens."""

        def draw(noise: Noise, slots: int) -> tuple[Any, ...]:
            qkv = noise(step.tokens, self.channels).astype(self.dtype)
            a, b = PartialSums.of(noise(step.tokens, 2 * self.heads)).split([self.heads] * 2)
            a_log, dt_bias = noise(2, self.heads)
            state = noise(slots, self.heads, self.key_size, self.value_size) / math.sqrt(self.key_size)
            return qkv, a, b, a_log - 4, dt_bias, state, draw_norm(noise)

        def draw_norm(noise: Noise) -> reference.GatedNorm | None:
            if self.eps is None:
                return None
            projected = PartialSums.of(noise(step.tokens, 16 + self.heads * self.value_size).astype(self.dtype))
            gate = projected.split([16, self.heads * self.value_size])[1]  # Other columns come first.
            return reference.GatedNorm(gate, 1 + noise(self.value_size) / 4, self.eps)

        def held(noise: Noise, slots: int) -> jax.Array:
            entries = noise(slots, self.drafts, self.heads, self.key_size + self.value_size + 1)
            return (entries / math.sqrt(self.key_size)).at[..., -1].add(0.8)

        def with_norm(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
            def call(*inputs: Any, drafts: Any) -> Any:
                last = len(inputs[5]) - 1  # That slot is not judged. Each of the others has its neighbour's entry.
                homes = np.append(np.roll(range(last), 1), last).astype(np.int32) if self.shares_array else None
                return function(*inputs[:6], inputs[7], norm=inputs[6], drafts=drafts, homes=homes, **options)

            return call

        kernel, truth = with_norm(gated_delta.gated_delta, backend=backend), with_norm(reference.gated_delta)
        return recurrent(draw, held, kernel, truth, step, state=5, most_drafts=self.drafts)
