"""What sizing and compiling need to know of a device."""

import dataclasses
from typing import Any

from jax.typing import DTypeLike

from pallas_kernels import cpu
from pallas_kernels.backend import Backend
from pallas_kernels.runtime import native


@dataclasses.dataclass(frozen=True)
class Device:
    """It can describe a GPU that is not here."""

    name: str
    is_gpu: bool
    memory: int  # bytes that weights, workspace and caches may take together
    backend: Backend
    bandwidth: float | None = None  # a GPU's peak, in bytes a second

    @property
    def joins_programs(self) -> bool:
        """Whether a step is one program, as a CUDA graph needs. Interpreting rehearses what a GPU would run."""
        return self.is_gpu or self.backend.interpreted

    @property
    def is_native(self) -> bool:
        """Whether a layer is little but calls of native kernels, which take no time to compile."""
        return all(self.backend.implementation(operation) == "native" for operation in ("attention", "linear"))

    def cpu_options(self, dtype: DTypeLike) -> dict[str, Any] | None:
        """For the compiler, in a program that has a model's products."""
        return None if self.is_gpu else native.COMPILER_OPTIONS if self.is_native else cpu.compiler_options(dtype)
