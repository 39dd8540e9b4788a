"""Forms that avoid XLA's worst cases on a CPU, where no native kernel serves. Each gives what the plain one would."""

import functools
import re
from pathlib import Path

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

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
    }


def product(x: Array, matrix: Array) -> Array:
    """[T, in] by [out, in], of one dtype, gives [T, out] in float32. A `dot` copies its weight, so it gets a band."""
    rows = max(_BAND_ELEMENTS // matrix.shape[1], 1)
    if len(x) == 1:  # XLA multiplies one bfloat16 row ten times more slowly than two.
        return product(jnp.pad(x, ((0, 1), (0, 0))), matrix)[:1]
    if len(matrix) <= rows:
        operands = (each.astype(operand_dtype(matrix.dtype)) for each in (x, matrix))
        return jnp.einsum("ti,oi->to", *operands, preferred_element_type=jnp.float32)

    def visit(number: Array, out: Array) -> Array:
        bits, first = as_bits(matrix, jnp.minimum(number * rows, len(matrix) - rows))  # The last band overlaps.
        band = lax.dynamic_slice_in_dim(bits, first, rows, allow_negative_indices=False).view(matrix.dtype)
        return lax.dynamic_update_slice_in_dim(out, product(x, band), first, 1, allow_negative_indices=False)

    return lax.fori_loop(0, -(-len(matrix) // rows), visit, jnp.zeros((len(x), len(matrix)), jnp.float32))


def as_bits(weight: Array, index: Array) -> tuple[Array, Array]:
    """For a slice at `index` in a loop. Jax 0.10 would widen all of a bfloat16 weight first, but it leaves bits alone.

    The barrier keeps the view inside the loop, where it is fused with the slice; outside, it would be a copy.
    """
    if weight.dtype != jnp.bfloat16:
        return weight, index
    weight, index = lax.optimization_barrier((weight, index))
    return weight.view(jnp.uint16), index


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
