import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import causal_conv
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.causal_conv import reference
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.sample import Noise, Sample, Step, recurrent


@dataclasses.dataclass(frozen=True)
class ConvCall(Call):
    operation = "causal_conv"
    epsilons = 4

    channels: int
    taps: int
    drafts: int = 0  # the most that a slot holds

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        return [cls(dtype, 2048, 4, drafts=3)]

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        """Sequences of fewer tokens than taps, as in a decode without drafts, have a program with no tiles."""
        untiled = Step.of(*[(1, 300), (1, 1), (1, 37)][: self.taps - 1])
        return (*super().steps(backend, is_gpu), *[untiled] * is_gpu)

    def sample(self, step: Step, backend: Backend) -> Sample:
        def draw(noise: Noise, slots: int) -> tuple[Any, ...]:
            x = noise(step.tokens, self.channels + 16).astype(self.dtype)  # Other columns follow.
            taps = (noise(self.channels, self.taps) / 2).astype(self.dtype)
            earlier_inputs = noise(slots, self.taps - 1, self.channels).astype(self.dtype).astype(jnp.float32)
            return *PartialSums.of(x).split([self.channels]), taps, earlier_inputs

        def held(noise: Noise, slots: int) -> jax.Array:
            return noise(slots, self.drafts, self.channels).astype(self.dtype).astype(jnp.float32)

        kernel = functools.partial(causal_conv.causal_conv, backend=backend)
        return recurrent(draw, held, kernel, reference.causal_conv, step, state=2, most_drafts=self.drafts)
