"""The residual sum and its norm in Triton: one launch, where XLA takes three or more."""

import dataclasses
from collections.abc import Sequence

import jax
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike
from triton import cdiv

from pallas_kernels.backend import Backend
from pallas_kernels.norm.reference import Branch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.runtime.launch import launch, next_power_of_two
from pallas_kernels.triton_partial_sums import load_sum

BLOCK_ELEMENTS = 2048  # per program, unless a row has more


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where `PartialSums` lie in their array."""

    terms: int
    stride: int
    start: int

    @classmethod
    def of(cls, sums: PartialSums) -> "_Place":
        return cls(sums.count, sums.array.shape[1], sums.start)


@dataclasses.dataclass(frozen=True)
class _Form:
    """What a kernel is compiled for, of a `Branch`."""

    terms: _Place
    norms: bool
    gate: _Place | None


def add_norm(
    x: Array,
    branches: Sequence[Branch],
    weight: Array,
    update_weight: Array | None,
    scalar: Array | None,
    others: Sequence[Array],
    *,
    eps: float,
    offset: float,
    dtype: DTypeLike,
    backend: Backend,
) -> tuple[Array, ...]:
    tokens, width = x.shape
    padded = next_power_of_two(width)
    rows = min(max(BLOCK_ELEMENTS // padded, 1), next_power_of_two(tokens))
    forms: list[_Form | None] = [None, None]
    arrays: list[Array | None] = [None] * 6
    for at, (terms, own, gate) in enumerate(branches):
        forms[at] = _Form(_Place.of(terms), own is not None, _Place.of(gate) if gate else None)
        arrays[3 * at : 3 * at + 3] = terms.array, own, gate.array if gate else None
    arrays += [update_weight, scalar, *[weight, *others, None, None][:3]]
    added, *normed = launch(
        norm_kernel,
        x,
        *(weight if array is None else array for array in arrays),  # or unread
        out_types=(
            jax.ShapeDtypeStruct(x.shape if branches else (1,), x.dtype),
            *(jax.ShapeDtypeStruct(x.shape if at <= len(others) else (1,), dtype) for at in range(3)),
        ),
        grid=(cdiv(tokens, rows),),
        warps=min(max(rows * padded // 256, 1), 16),  # eight values for each thread
        backend=backend,
        tokens=tokens,
        WIDTH=width,
        PADDED_WIDTH=padded,
        ROWS=rows,
        EPS=float(eps),
        OFFSET=float(offset),
        FIRST=forms[0],
        SECOND=forms[1],
        NORMS_UPDATE=update_weight is not None,
        SCALES=scalar is not None,
        OTHERS=len(others),
    )
    return added if branches else x, *normed[: 1 + len(others)]


@triton.jit
def norm_kernel(
    x,  # [T, WIDTH]
    first,  # the arrays of a `Branch`
    first_weight,
    first_gate,
    second,
    second_weight,
    second_gate,
    update_weight,  # [WIDTH]
    scalar,  # [1]
    weight,  # [WIDTH]
    other_weight,
    third_weight,
    added,  # [T, WIDTH]
    normed,  # [T, WIDTH]
    other_normed,
    third_normed,
    tokens,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    FIRST: tl.constexpr,  # a `_Form`, or None if there is no such branch
    SECOND: tl.constexpr,
    NORMS_UPDATE: tl.constexpr,
    SCALES: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """One program takes ROWS tokens."""
    token, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    at, live = token.to(tl.int64) * WIDTH + d, (token < tokens) & (d < WIDTH)
    # The weights come from memory and the rest from the cache, so they are asked for before a sum makes threads wait.
    stream, scale = tl.load(x + at, mask=live, other=0.0), _weight(weight, d, WIDTH, OFFSET)
    other_scale = _weight(other_weight, d, WIDTH, OFFSET) if OTHERS > 0 else scale
    third_scale = _weight(third_weight, d, WIDTH, OFFSET) if OTHERS > 1 else scale
    if FIRST is not None:
        update_scale = _weight(update_weight, d, WIDTH, OFFSET) if NORMS_UPDATE else scale
        factor = tl.load(scalar) if SCALES else 1.0
        change = _branch(first, first_weight, first_gate, token, d, FIRST, tokens, WIDTH, EPS, OFFSET)
        if SECOND is not None:
            change += _branch(second, second_weight, second_gate, token, d, SECOND, tokens, WIDTH, EPS, OFFSET)
        if NORMS_UPDATE:
            change = change * inverse_rms(change, WIDTH, EPS) * update_scale
        stream = (stream + change) * factor
        tl.store(added + at, stream, mask=live)
    stream *= inverse_rms(stream, WIDTH, EPS)
    tl.store(normed + at, (stream * scale).to(normed.dtype.element_ty), mask=live)
    if OTHERS > 0:
        tl.store(other_normed + at, (stream * other_scale).to(normed.dtype.element_ty), mask=live)
    if OTHERS > 1:
        tl.store(third_normed + at, (stream * third_scale).to(normed.dtype.element_ty), mask=live)


@triton.jit
def _branch(
    terms,
    weight,
    gate,
    token: tl.tensor,
    d: tl.tensor,
    FORM: tl.constexpr,
    tokens,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    live = token < tokens
    y = load_sum(terms + FORM.terms.start, token, d, live & (d < WIDTH), FORM.terms.terms, tokens, FORM.terms.stride)
    if FORM.norms:
        scale = _weight(weight, d, WIDTH, OFFSET)
        y = y * inverse_rms(y, WIDTH, EPS) * scale
    if FORM.gate is not None:
        y *= 1 / (1 + tl.exp(-load_sum(gate, token, FORM.gate.start, live, FORM.gate.terms, tokens, FORM.gate.stride)))
    return y


@triton.jit
def _weight(weight, d: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    return tl.load(weight + d, mask=d < WIDTH, other=0.0) + OFFSET


@triton.jit
def inverse_rms(rows: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """[rows, 1], for rows that are padded with zeros."""
    return tl.rsqrt(tl.sum(rows * rows, 1) / WIDTH + EPS)[:, None]
