"""Each tile table: the entries to search, their candidates, the problems that judge them, and how it is written."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from gpu_check.benchmark import attention, products, recurrent
from gpu_check.benchmark.timing import Problem
from gpu_check.steps import ATTENTION_SHAPES
from gpu_check.worker import Checker
from pallas_kernels.backend import Backend
from pallas_kernels.fp8_linear import tiles as product_tiles
from pallas_kernels.gated_delta import tiles as delta_tiles
from pallas_kernels.linear import MAX_TOKENS
from pallas_kernels.paged_attention import tiles as attention_tiles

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


def _attention_problems(checker: Checker, dim: int, phase: int) -> Callable[[], list[Problem]]:
    models = [model for model, shape in ATTENTION_SHAPES.items() if shape["dim"] == dim]
    workloads = PHASES[phase][: 1 if checker.rehearsal else None]
    return lambda: [attention.attention(checker, model, workload) for model in models for workload in workloads]


def _attention(checker: Checker) -> Table:
    keys, stages = (16, 32, 64, 128), (3, 5, 7)  # Two stages go to each block that is fetched ahead.
    rows = (16, 32) if checker.backend.has_tensor_memory else (32, 64, 128)  # More would race there.
    choices = {1: keys, 2: WARPS, 3: stages}, {0: rows, 1: keys, 2: WARPS, 3: stages}
    entries = [
        Entry((checker.backend.capability, dim, phase), choices[phase], _attention_problems(checker, dim, phase))
        for dim in sorted({shape["dim"] for shape in ATTENTION_SHAPES.values()})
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


def _mixture(checker: Checker, block: tuple[int, int] | None, tile_tokens: int) -> Problem:
    """The largest step that takes this tile, which is sized for twice an expert's mean."""
    model, (count, top_k, *_) = next(iter(products.mixture_models(checker).items()))
    return products.mixture(checker, model, block, tile_tokens * count // (2 * top_k))


def _products(checker: Checker, name: str, block: tuple[int, int] | None) -> Table:
    table, capability = getattr(product_tiles, name), checker.backend.capability
    sizes = [tile.tokens for tile in checker.backend.row_of(table)]

    def problems(tokens: int) -> list[Problem]:
        found = [_mixture(checker, block, tokens)]
        if tokens == sizes[0] and not checker.rehearsal:
            found.append(products.mixture(checker, next(iter(products.mixture_models(checker))), block, 1))
        if block:
            shape = products.linear_shapes(checker)[0]
            found.append(products.fp8_product(checker, shape, products.TOKENS[-1] if tokens == sizes[-1] else tokens))
        if tokens in (sizes[0], MAX_TOKENS):
            found.append(products.small_product(checker, products.linear_shapes(checker)[0], block, tokens))
        return found

    choices = {1: (32, 64, 128, 256), 2: (32, 64, 128, 256), 3: WARPS[1:], 4: STAGES}
    entries = [Entry((capability, at), choices, functools.partial(problems, size)) for at, size in enumerate(sizes)]
    return Table(product_tiles, name, checker.backend, entries, _call("_tiles"), is_by_capability=True)


def _mosaic_mixture(checker: Checker, name: str, block: tuple[int, int] | None) -> Table:
    from pallas_kernels.moe import mosaic

    entries = [
        Entry((size,), {None: (*STAGES, 8)}, lambda size=size: [_mixture(checker, block, size)])
        for size in getattr(mosaic, name)
    ]
    return Table(mosaic, name, checker.mosaic, entries)


def _delta(checker: Checker) -> Table:
    def problems() -> list[Problem]:
        workloads = list(recurrent.WORKLOADS)[: 1 if checker.rehearsal else 3]
        return [recurrent.recurrence(checker, "delta rule", "Qwen3.5-35B-A3B", workload) for workload in workloads]

    chunks, scan_warps = ((16, 32), (2,)) if checker.backend.has_tensor_memory else ((32, 64), WARPS)  # Others race.
    choices = {0: chunks, 1: WARPS, 2: (16, 32, 64), 3: scan_warps, 4: (1, 2, 3, 4), 5: (16, 32, 64), 6: WARPS}
    entries = [Entry((checker.backend.capability,), choices, problems)]
    return Table(delta_tiles, "SIXTEEN_BIT", checker.backend, entries, _call("TileSizes"), is_by_capability=True)


TABLES: dict[str, Callable[[Checker], Table]] = {
    "attention": _attention,
    "16-bit products": functools.partial(_products, name="SIXTEEN_BIT", block=None),
    "FP8 products": functools.partial(_products, name="FP8", block=products.BLOCK),
    "the gated delta rule": _delta,
    "Mosaic attention": _mosaic_attention,
    "the 16-bit Mosaic MoE": functools.partial(_mosaic_mixture, name="SIXTEEN_BIT", block=None),
    "the FP8 Mosaic MoE": functools.partial(_mosaic_mixture, name="FP8", block=products.BLOCK),
}
