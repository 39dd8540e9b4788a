"""Products and reductions in the forms that XLA runs fastest on a CPU. Each gives what the plain form would."""

import functools
import re
from pathlib import Path

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

_TILED_ROWS = 32
_TILED_ROWS_IN_BFLOAT16 = 4  # Past this, the CPU's own bfloat16 products beat tiles of float32.
_TILE = (4, 3)  # tokens by rows of a weight: their sums and operands fill AVX2's 16 registers
_BLOCK = 8  # neighbouring rows of a weight, whose results are then moved as one vector
_UNPACKED_ROWS = range(16, 33)
_BAND_ELEMENTS = 1 << 21
_RUN = 256


@functools.cache
def has_bfloat16_products() -> bool:
    described = Path("/proc/cpuinfo")
    return described.exists() and bool(re.search(r"\b(avx512_|amx_)?bf16\b", described.read_text()))


def operand_dtype(dtype: DTypeLike) -> DTypeLike:
    """Large products of emulated 16-bit operands take half as long again as those of float32."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 and has_bfloat16_products() else jnp.float32


def compiler_options(dtype: DTypeLike) -> dict[str, str | int]:
    """For a model of that type. A multiply and sum becomes one vectorised loop, where XLA would store the products."""
    # A fused `dot` widens its operands tile by tile, with no copy of the weight. But it does so even to those that the
    # CPU could multiply as they are, at twice the speed.
    dots = "INDIVIDUAL_DOT" if operand_dtype(dtype) == jnp.bfloat16 else "DOT"
    return {
        "xla_cpu_experimental_ynn_fusion_type": f"LIBRARY_FUSION_TYPE_{dots}",
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": "tree_reduction_rewriter",
        # A tile's sums are vectorised only if arithmetic may be reordered. That also drops the sign of zero.
        "xla_cpu_enable_fast_math": True,
        **{f"xla_cpu_fast_math_honor_{what}": True for what in ("nans", "infs", "division", "functions")},
    }


def product(x: Array, matrix: Array) -> Array:
    """[T, in] by [out, in], of one dtype, gives [T, out] in float32."""
    operand = operand_dtype(matrix.dtype)
    if len(x) <= (_TILED_ROWS_IN_BFLOAT16 if operand == jnp.bfloat16 else _TILED_ROWS):
        return _by_tiles(x, matrix)
    if matrix.dtype == jnp.float16 and matrix.size > _BAND_ELEMENTS:
        return _by_bands(x, matrix)
    x, matrix = _stored(x.astype(operand)), matrix.astype(operand)
    if len(x) in _UNPACKED_ROWS:  # On the left, the weight is not repacked.
        return _stored(jnp.einsum("oi,ti->ot", matrix, x, preferred_element_type=jnp.float32)).T
    return jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=jnp.float32)


def row_argmax(x: Array) -> Array:
    """Of [R, V] floats. XLA vectorises a maximum but not an argmax, so only the best run of each row is searched."""
    x = jnp.where(jnp.isnan(x), jnp.inf, x)  # The maximum might pass over a NaN, so it counts as infinite.
    runs = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _RUN)), constant_values=-jnp.inf).reshape(len(x), -1, _RUN)
    best = runs.max(axis=2).argmax(axis=1)
    return best * _RUN + runs[jnp.arange(len(x)), best].argmax(axis=1)


def row_max(x: Array) -> Array:
    """The maximum over the last axis of float32, taken on integers of the same order. It may pass over a NaN."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    return lax.bitcast_convert_type(flip(flip(lax.bitcast_convert_type(x, jnp.int32)).max(axis=-1)), jnp.float32)


def _by_tiles(x: Array, matrix: Array) -> Array:
    """One pass over the weight, which is widened in registers. A `dot` would copy it at every call."""
    (tokens, inputs), outputs = x.shape, len(matrix)
    height, block = min(_TILE[0], tokens), min(_BLOCK, outputs)
    x = _stored(jnp.pad(x.astype(jnp.float32), ((0, -tokens % height), (0, 0)))).reshape(height, -1, 1, inputs)
    # A tile takes a row from each of three bands, since the CPU prefetches far-apart streams better than near ones.
    rows = -(-outputs // (_TILE[1] * block)) * block
    firsts = [min(first, outputs - rows) for first in range(0, outputs, rows)]  # The last band may overlap.
    wide = matrix.astype(jnp.float32)  # Before it is sliced, or jax 0.10 would copy each band.
    bands = [wide[first : first + rows].reshape(-1, 1, block, inputs) for first in firsts]
    terms = [band * part for part in x for band in bands]  # each [blocks, T / height, block, in]
    # One reduction of them all is one loop, which loads each operand once and keeps every sum in a register.
    sums = lax.reduce(terms, [0.0] * len(terms), lambda left, right: list(map(lax.add, left, right)), [3])
    tiles = jnp.stack(sums).reshape(height, len(bands), *sums[0].shape)
    out = tiles.transpose(0, 3, 1, 2, 4).reshape(-1, len(bands) * rows)
    return jnp.concatenate([out[:tokens, : firsts[-1]], out[:tokens, -rows:]], axis=1)


def _by_bands(x: Array, matrix: Array) -> Array:
    """A `dot` cannot widen float16 as it goes, and XLA would store all of the weight in float32."""
    rows = max(_BAND_ELEMENTS // matrix.shape[1], 1)

    def visit(number: Array, out: Array) -> Array:
        first = jnp.minimum(number * rows, len(matrix) - rows)  # The last band overlaps the one before it.
        band = lax.dynamic_slice_in_dim(matrix, first, rows, allow_negative_indices=False).astype(jnp.float32)
        return lax.dynamic_update_slice_in_dim(out, product(x, band), first, 1, allow_negative_indices=False)

    return lax.fori_loop(0, -(-len(matrix) // rows), visit, jnp.zeros((len(x), len(matrix)), jnp.float32))


def _stored(matrix: Array) -> Array:
    """Computed once and by rows. XLA would otherwise compute it anew for each use, or fold a transpose into a `dot`."""
    return lax.optimization_barrier(with_layout_constraint(matrix, Layout((0, 1))))
