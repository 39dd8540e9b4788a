"""Each tile table: the entries to search, their candidates, the problems that judge them, and how it is written."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.kernels.checker import Checker
from benchmarks.kernels.shapes import WORKLOADS, published, step_of
from benchmarks.kernels.timing import Problem
from pallas_kernels.backend import Backend
from pallas_kernels.gated_delta import tiles as delta_tiles
from pallas_kernels.matmul import tiles as product_tiles
from pallas_kernels.matmul.check import BLOCK_FP8
from pallas_kernels.matmul.matrix import Layout
from pallas_kernels.matmul.tiles import MAX_TOKENS
from pallas_kernels.paged_attention import tiles as attention_tiles
from pallas_kernels.sample import Step

WARPS, STAGES = (2, 4, 8), (2, 3, 4, 5, 6)
PHASES = (("one long decode", "64 decodes"), ("prefill", "mixed"))  # the workloads of a decode tile and a prefill tile


class Entry(NamedTuple):
    path: tuple[int, ...]  # of keys and indices
    choices: Mapping[int | None, Sequence[int]]  # by the index of a field; None if the entry is one number
    problems: Callable[[], list[Problem]]


@dataclasses.dataclass(frozen=True)
class Table:
    module: ModuleType
    name: str
    backend: Backend
    entries: list[Entry]
    write_row: Callable[[Any], str] | None = None  # None for a table on one line
    is_by_capability: bool = False

    @property
    def rows(self) -> dict[int, Any]:
        return getattr(self.module, self.name)

    def source(self) -> str:
        if not self.write_row:
            return f"{self.name} = {self.rows}"
        return f"{self.name} = {_block(self.rows, self.write_row)}"


def _block(rows: Mapping[int, Any], write_row: Callable[[Any], str]) -> str:
    lines = "".join(f"\n{key}: {write_row(row)}," for key, row in sorted(rows.items()))
    return "{" + lines.replace("\n", "\n    ") + "\n}"


def _call(function: str) -> Callable[[Sequence[Any]], str]:
    return lambda row: f"{function}({', '.join(str(tuple(x) if isinstance(x, tuple) else x) for x in row)})"


def _calls(checker: Checker, operation: str, **sizes: Any) -> list[Any]:
    calls = (call for call in published(checker) if call.operation == operation)
    return [call for call in calls if all(getattr(call, name) == size for name, size in sizes.items())]


def _decodes(checker: Checker, call: Any, tokens: int) -> Problem:
    return Problem(checker, call, Step.of(*[(1, 1)] * tokens))


def _attention_problems(checker: Checker, dim: int, phase: int) -> Callable[[], list[Problem]]:
    steps = [step_of(checker, workload) for workload in PHASES[phase][: 1 if checker.rehearsal else None]]
    return lambda: [Problem(checker, call, x) for call in _calls(checker, "attention", head_size=dim) for x in steps]


def _attention(checker: Checker) -> Table:
    keys, stages = (16, 32, 64, 128), (3, 5, 7)  # Two stages go to each block that is fetched ahead.
    backend = checker.backend

    def choices(dim: int, phase: int) -> dict[int | None, Sequence[int]]:
        """With tensor memory, 64 rows on 4 or 8 warps would race, so a tile that has as many keeps its warps."""
        if phase == 0:
            return {1: keys, 2: WARPS, 3: stages}
        if not backend.has_tensor_memory:
            return {0: (32, 64, 128), 1: keys, 2: WARPS, 3: stages}
        is_tall = attention_tiles.tile_sizes(backend, 2, dim).prefill.rows >= 64
        return {0: (16, 32), 1: keys, 2: (16,) if is_tall else WARPS, 3: stages}

    entries = [
        Entry((backend.capability, dim, phase), choices(dim, phase), _attention_problems(checker, dim, phase))
        for dim in sorted({call.head_size for call in _calls(checker, "attention")})
        for phase in (0, 1)
    ]
    write_row = functools.partial(_block, write_row=_call("_row"))
    return Table(attention_tiles, "SIXTEEN_BIT", checker.backend, entries, write_row, is_by_capability=True)


def _mosaic_attention(checker: Checker) -> Table:
    entries = [
        Entry((dim, phase), {0: (64, 128), 1: STAGES}, _attention_problems(checker, dim, phase))
        for dim in attention_tiles.MOSAIC
        for phase in (0, 1)
    ]
    return Table(attention_tiles, "MOSAIC", checker.mosaic, entries, str)


def _mixture(checker: Checker, layout: Layout | None, tile_tokens: int) -> Problem:
    """The largest step that takes this tile, which is sized for twice an expert's mean."""
    call = _calls(checker, "moe", down=layout)[0]
    return _decodes(checker, call, tile_tokens * call.experts // (2 * call.top_k))


def _products(checker: Checker, name: str, layout: Layout | None) -> Table:
    table, capability = getattr(product_tiles, name), checker.backend.capability
    sizes = [tile.tokens for tile in checker.backend.row_of(table)]

    def problems(tokens: int) -> list[Problem]:
        found = [_mixture(checker, layout, tokens)]
        if tokens == sizes[0] and not checker.rehearsal:
            found.append(_decodes(checker, found[0].call, 1))
        if layout and tokens == sizes[-1]:
            found.append(_decodes(checker, _calls(checker, "linear", is_large=True)[0], 4096))
        if tokens in (sizes[0], MAX_TOKENS):
            found.append(_decodes(checker, _calls(checker, "linear", layout=layout, is_large=False)[0], tokens))
        return found

    choices = {1: (32, 64, 128, 256), 2: (32, 64, 128, 256), 3: WARPS[1:], 4: STAGES}
    entries = [Entry((capability, at), choices, functools.partial(problems, size)) for at, size in enumerate(sizes)]
    return Table(product_tiles, name, checker.backend, entries, _call("_tiles"), is_by_capability=True)


def _mosaic_mixture(checker: Checker, name: str, layout: Layout | None) -> Table:
    from pallas_kernels.matmul import mosaic

    entries = [
        Entry((size,), {None: (*STAGES, 8)}, lambda size=size: [_mixture(checker, layout, size)])
        for size in getattr(mosaic, name)
    ]
    return Table(mosaic, name, checker.mosaic, entries)


def _delta(checker: Checker) -> Table:
    def problems() -> list[Problem]:
        workloads = list(WORKLOADS)[: 1 if checker.rehearsal else 3]
        return [Problem(checker, _calls(checker, "gated_delta")[0], step_of(checker, name)) for name in workloads]

    chunks, scan_warps = ((16, 32), (2,)) if checker.backend.has_tensor_memory else ((32, 64), WARPS)  # Others race.
    choices = {0: chunks, 1: WARPS, 2: (16, 32, 64), 3: scan_warps, 4: (1, 2, 3, 4), 5: (4, 8, 16)}
    entries = [Entry((checker.backend.capability,), choices, problems)]
    return Table(delta_tiles, "SIXTEEN_BIT", checker.backend, entries, _call("TileSizes"), is_by_capability=True)


TABLES: dict[str, Callable[[Checker], Table]] = {
    "attention": _attention,
    "16-bit products": functools.partial(_products, name="SIXTEEN_BIT", layout=None),
    "FP8 products": functools.partial(_products, name="FP8", layout=BLOCK_FP8),
    "the gated delta rule": _delta,
    "Mosaic attention": _mosaic_attention,
    "the 16-bit Mosaic MoE": functools.partial(_mosaic_mixture, name="SIXTEEN_BIT", layout=None),
    "the FP8 Mosaic MoE": functools.partial(_mosaic_mixture, name="FP8", layout=BLOCK_FP8),
}
