"""Which implementation of each operation runs, and for which GPU."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar, get_args

if TYPE_CHECKING:
    from pallas_kernels.call import Call

Name = Literal["xla", "native", "triton", "interpret", "mosaic", "interpret-mosaic"]
Implementation = Literal["mosaic", "triton", "native", "xla"]

_Row = TypeVar("_Row")


class Operation(NamedTuple):
    folder: str
    has_mosaic: bool = False
    has_native: bool = False


OPERATIONS = {
    "attention": Operation("paged_attention", has_mosaic=True, has_native=True),
    "moe": Operation("matmul", has_mosaic=True, has_native=True),
    "gated_delta": Operation("gated_delta", has_native=True),
    "kv_write": Operation("kv_write", has_native=True),
    "route": Operation("route", has_native=True),
    "causal_conv": Operation("causal_conv", has_native=True),
    "linear": Operation("matmul", has_native=True),
    "norm": Operation("norm", has_native=True),
    "lora": Operation("lora"),
    "draw": Operation("draw"),
}


def implementations(operation: str, *, native: bool = False) -> tuple[Implementation, ...]:
    """Those that the operation has for a GPU, or for the `native` backend, each before the one that replaces it."""
    if operation not in OPERATIONS:
        raise ValueError(f"unknown operation {operation!r}: choose from {', '.join(OPERATIONS)}")
    if native:
        return ("native", "xla") if OPERATIONS[operation].has_native else ("xla",)
    return ("mosaic", "triton", "xla") if OPERATIONS[operation].has_mosaic else ("triton", "xla")


class Record:
    """The calls that entry points get while a step is traced. No two are equal, so no cached trace can hide one."""

    def __init__(self) -> None:
        self._calls: dict[Call, None] = {}

    def add(self, call: "Call") -> None:
        self._calls[call] = None

    @property
    def calls(self) -> list["Call"]:
        """Each once, by operation."""
        return sorted(self._calls, key=lambda call: list(OPERATIONS).index(call.operation))


@dataclasses.dataclass(frozen=True)
class Backend:
    """Hashable, so it can be a static jit argument.

    `xla` uses no custom kernels, and `native` the C++ ones for a CPU. `triton` compiles the Triton kernels for a GPU,
    and `mosaic` prefers the Pallas Mosaic GPU ones, for Hopper. `interpret` and `interpret-mosaic` run those sources on
    CPU. The name sets the first choice for every operation, and `replacing` changes one.
    """

    name: Name
    capability: int = 90  # 80, 90, 100, 120, ...: picks the tiles and the compile target
    overrides: tuple[tuple[str, Implementation], ...] = ()  # set by `replacing`
    fp8_prefill: bool = False  # whether large steps round their activations to FP8, to multiply FP8 weights
    record: Record | None = dataclasses.field(default=None, repr=False)  # With one, no custom kernel is launched.

    def __post_init__(self) -> None:
        if self.name not in get_args(Name):
            raise ValueError(f"unknown kernel backend {self.name!r}: choose from {', '.join(get_args(Name))}")
        for operation, implementation in self.overrides:
            if implementation not in (choices := self._choices(operation)):
                raise ValueError(f"{operation} has no {implementation!r} kernel: choose from {', '.join(choices)}")

    @property
    def interpreted(self) -> bool:
        """Whether the Triton and Mosaic kernels run on CPU."""
        return self.name.startswith("interpret")

    @property
    def is_plain(self) -> bool:
        """Whether it has no kernel that was written for a GPU."""
        return self.name in ("xla", "native")

    def _choices(self, operation: str) -> tuple[Implementation, ...]:
        return implementations(operation, native=self.name == "native")

    def implementation(self, operation: str) -> Implementation:
        """The one that is wanted. `Call.kernel` says whether Triton must serve in Mosaic's place."""
        choices = self._choices(operation)
        usual = "xla" if self.name == "xla" else choices[0] if self.name.endswith(("mosaic", "native")) else "triton"
        return dict(self.overrides).get(operation, usual)

    def replacing(self, operation: str, implementation: Implementation) -> "Backend":
        """This backend, with one operation served by another implementation."""
        overrides = dict(self.overrides) | {operation: implementation}
        return dataclasses.replace(self, overrides=tuple(sorted(overrides.items())))

    def demoting(self, operation: str) -> "Backend | None":
        """This backend, with one operation served by its next implementation; None after the last."""
        choices = self._choices(operation)
        rest = choices[choices.index(self.implementation(operation)) + 1 :]
        return self.replacing(operation, rest[0]) if rest else None

    def prepare(self) -> None:
        """Import what this backend needs; raise ImportError if it is missing, or cannot be built."""
        used = {self.implementation(operation) for operation in OPERATIONS}
        if "native" in used:
            importlib.import_module("pallas_kernels.runtime.native").library()
        elif used != {"xla"}:  # Triton also serves the shapes that Mosaic does not take.
            importlib.import_module(
                f"pallas_kernels.runtime.triton_{'interpreter' if self.interpreted else 'compiler'}"
            )
        if "mosaic" in used:
            importlib.import_module("jax.experimental.pallas.mosaic_gpu")

    @property
    def has_fp8(self) -> bool:
        """Whether the GPU converts and multiplies e4m3."""
        return self.capability >= 89

    @property
    def has_tensor_memory(self) -> bool:
        """Whether Triton gives tcgen05 to a product of 64 rows or more, on 4 or 8 warps.

        Before 3.8 it then leaves out barriers where one product feeds another, and the results differ from run to run
        (triton-lang/triton#9871 and #10590). So on these GPUs, such kernels take at most 32 rows, or 2 or 16 warps.
        """
        return 100 <= self.capability < 120

    def row_of(self, table: Mapping[int, _Row]) -> _Row:
        """A GPU with no tiles of its own takes sm_120's, which need the least shared memory, unless they would race."""
        return table.get(self.capability, table[100 if self.has_tensor_memory else 120])

    @property
    def multiprocessors(self) -> int:
        """The count on this generation's flagship. It only sizes grids, so other cards are still correct."""
        if self.interpreted:
            return 16  # Programs run in turn, so spare ones cost time; this many still splits long contexts.
        return {80: 108, 86: 82, 89: 142, 90: 132, 100: 148, 103: 148, 120: 170}.get(self.capability, 128)
