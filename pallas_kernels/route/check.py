import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels import route
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.matmul.check import BLOCK_FP8, LinearCall
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.route import reference
from pallas_kernels.sample import Noise, Sample, Step, totals


@dataclasses.dataclass(frozen=True)
class RouteCall(Call):
    operation = "route"
    epsilons = 0  # It is always in float32.
    xla_is_reference = True

    experts: int
    top_k: int
    renormalize: bool
    scaled: bool = False
    gain: float = dataclasses.field(default=1.0, repr=False)
    beside: LinearCall | None = None  # the product that shares its launch

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        product = LinearCall(dtype, 2048, 128, BLOCK_FP8, "sums")
        return [cls(np.dtype("float32"), 256, 8, renormalize=True, beside=each) for each in (None, product)]

    @property
    def tolerance(self) -> float:
        return self.beside.tolerance if self.beside else super().tolerance

    def steps(self, backend: Backend, is_gpu: bool) -> tuple[Step, ...]:
        """With a product, one for each of its tiles."""
        return (Step(16), Step(64), Step(256)) if self.beside and is_gpu else super().steps(backend, is_gpu)

    def sample(self, step: Step, backend: Backend) -> Sample:
        """The logits are evenly spaced, so that rounding cannot change a choice."""
        logits = np.tile(np.linspace(-4, 4, self.experts, dtype=np.float32) / self.gain, (step.tokens, 1))
        how: dict[str, Any] = {"renormalize": self.renormalize, "gain": self.gain}
        # A further column stands for a shared expert's gate.
        logits = np.pad(np.random.default_rng(0).permuted(logits, axis=1), [(0, 0), (0, 1)], constant_values=9)
        product = self.beside.sample(step, backend) if self.beside else None

        def draw(noise: Noise) -> tuple[Any, ...]:
            (terms,) = PartialSums.of(jnp.vstack([2 * logits, -logits]), 2).split([self.experts])
            scales = 1 + noise(self.experts) / 2 if self.scaled else None
            return terms, scales, *(product.draw(noise)[:2] if product else ())

        def kernel(logits: PartialSums, scales: Any, *operands: Any) -> tuple[Any, ...]:
            if not operands:
                return route.route(logits, self.top_k, scales, **how, backend=backend)
            x, matrix = operands
            return route.route_beside(x, matrix, logits, self.top_k, scales, **how, backend=backend)

        def run_reference(logits: PartialSums, scales: Any, *operands: Any) -> list[Any]:
            chosen = reference.route(logits.total(), self.top_k, scales, **how)
            return [*chosen, *(product.reference(*operands, None) if product else ())]

        return Sample(draw, kernel, run_reference, rows=totals)
