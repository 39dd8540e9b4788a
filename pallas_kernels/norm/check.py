import dataclasses
import functools
from typing import Any

import numpy as np

from pallas_kernels import norm
from pallas_kernels.backend import Backend
from pallas_kernels.call import Call
from pallas_kernels.norm import reference
from pallas_kernels.norm.reference import Branch
from pallas_kernels.sample import Noise, Sample, Step


@dataclasses.dataclass(frozen=True)
class NormCall(Call):
    operation = "norm"
    epsilons = 2  # It rounds once, as its reference does.
    xla_is_reference = True

    width: int
    eps: float = dataclasses.field(repr=False)
    offset: float = dataclasses.field(repr=False)
    adds: bool
    norms_update: bool
    scales: bool = False  # whether it takes a scalar
    others: int = 0
    branches: tuple[tuple[str, ...], ...] = ()  # the `Branch.steps` of each, if the update is given so

    @classmethod
    def typical(cls, dtype: np.dtype) -> list[Call]:
        return [
            cls(dtype, 5376, 1e-6, 0.0, adds=True, norms_update=True, scales=True),
            cls(dtype, 2048, 1e-6, 1.0, adds=True, norms_update=False, branches=((), ("gate",))),
        ]

    def sample(self, step: Step, backend: Backend) -> Sample:
        """Tokens differ in size, down to where epsilon counts."""
        how: dict[str, Any] = {"eps": self.eps, "offset": self.offset, "dtype": self.dtype}
        sizes = np.geomspace(1e-4, 100, step.tokens, dtype=np.float32)[:, None]

        def draw(noise: Noise) -> tuple[Any, ...]:
            def weight(is_there: bool = True) -> Any:
                return 1 + noise(self.width) / 2 if is_there else None

            def product(width: int = self.width, is_there: bool = True) -> Any:
                return noise.product(step.tokens, width, self.dtype) if is_there else None

            branches = (Branch(product(), weight("norm" in each), product(1, "gate" in each)) for each in self.branches)
            x, update = noise(step.tokens, self.width) * sizes, tuple(branches) or product(is_there=self.adds)
            scalar = np.full(1, 0.3, np.float32) if self.scales else None
            others = [weight() for _ in range(self.others)]
            return x, update, weight(), weight(self.norms_update), scalar, others

        kernel = functools.partial(norm.add_norm, **how, backend=backend)
        return Sample(draw, kernel, functools.partial(reference.add_norm, **how))
