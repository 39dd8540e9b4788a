"""Which implementation of the kernels runs, and for which GPU."""

import dataclasses
import importlib
from typing import Literal

_MODULES = {
    "xla": (),
    "triton": ("pallas_kernels.triton_compiler",),
    "interpret": ("pallas_kernels.triton_interpreter",),
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """Hashable, so it can be a static jit argument.

    `xla` uses no custom kernels, `triton` compiles them for a GPU, and `interpret` runs the same Triton source on CPU.
    """

    name: Literal["xla", "triton", "interpret"]
    capability: int = 90  # 80, 90, 100, 120, ...: picks the tiles and the compile target

    def __post_init__(self) -> None:
        if self.name not in _MODULES:
            raise ValueError(f"unknown kernel backend {self.name!r}: choose from {', '.join(_MODULES)}")

    def prepare(self) -> None:
        """Import what this backend needs; raise ImportError if it is missing."""
        for module in _MODULES[self.name]:
            importlib.import_module(module)

    @property
    def shared_memory(self) -> int:
        """Bytes of shared memory that one block may opt in to."""
        return 1024 * {80: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99)

    @property
    def multiprocessors(self) -> int:
        """The count on this generation's flagship. It only sizes grids, so other cards are still correct."""
        if self.name == "interpret":
            return 16  # Programs run in turn, so spare ones cost time; this many still splits long contexts.
        return {80: 108, 90: 132, 100: 148, 103: 148, 120: 170}.get(self.capability, 128)
