"""The products in plain XLA: a CPU's where it has no native kernels, and a GPU's for large steps with plain weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import cpu
from pallas_kernels.batch import take
from pallas_kernels.matmul.matrix import Layout, Matrix
from pallas_kernels.matmul.reference import Activation, Added, gated
from pallas_kernels.runtime.launch import next_power_of_two

BAND_ELEMENTS = 1 << 19  # Packed weights are widened this many at a time, so that the product finds them in the cache.
MAX_ROWS = 128


def matmul(x: Array, matrix: Matrix, dtype: DTypeLike = jnp.float32) -> Array:
    """Summed in float32. With more axes than two, XLA would transpose the weight."""
    if matrix.layout:
        return _by_bands(x, matrix, matrix.layout).astype(dtype)
    on_cpu, on_gpu = lambda *both: cpu.product(*both).astype(dtype), functools.partial(_dot, dtype=dtype)
    return lax.platform_dependent(x, matrix.values, cpu=on_cpu, default=on_gpu)


def fused_moe(
    x: Array,
    experts: Array,
    weights: Array,
    gate_up: Matrix,
    down: Matrix,
    live: Array,
    *,
    activation: Activation,
    partial: bool,
    added: Added | None,
) -> Array:
    """Pairs are sorted by expert, and a loop takes up to R of one expert's pairs at a time until the live ones end."""
    (tokens, top_k), pairs, count = experts.shape, experts.size, down.shape[0]
    # Twice the mean, so that most experts are read once. XLA multiplies one bfloat16 row far more slowly than two.
    rows = max(min(next_power_of_two(-(-2 * pairs // count)), tokens, MAX_ROWS), 2)
    # A key holds both expert and pair. Padding and other devices' pairs sort last; spare keys fill the last turn.
    number = jnp.arange(pairs + rows - 1, dtype=jnp.int32)
    chosen = jnp.pad(experts.reshape(-1), (0, rows - 1))
    keys = lax.sort(jnp.where(number < live * top_k, chosen * pairs + number, count * pairs), is_stable=False)
    wanted = (keys < count * pairs).sum(dtype=jnp.int32) if partial else live * top_k

    def visit(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        first, out, kept = state
        window = lax.dynamic_slice_in_dim(keys, first, rows, allow_negative_indices=False)
        expert, pair = lax.div(window[0], pairs), lax.rem(window, pairs)
        owned, token = window < (expert + 1) * pairs, lax.div(pair, top_k)
        y = _one_expert(take(x, token), gate_up, expert)
        hidden = gated(y + take(added.gate_up, pair) if added else y, activation).astype(x.dtype)
        if added:
            kept = kept.at[jnp.where(owned, pair, pairs)].set(hidden.astype(jnp.float32), mode="drop")
        result = _one_expert(hidden, down, expert) * take(weights.reshape(-1), pair)[:, None]
        out = out.at[jnp.where(owned, token, tokens)].add(result, mode="drop", wrap_negative_indices=False)
        return first + owned.sum(dtype=jnp.int32), out, kept

    start = jnp.int32(0), jnp.zeros_like(x, jnp.float32), added and jnp.zeros((pairs, down.shape[2]), jnp.float32)
    _, out, kept = lax.while_loop(lambda state: state[0] < wanted, visit, start)
    if added is None or kept is None:
        return out
    terms = added.down(kept.astype(x.dtype)).reshape(tokens, top_k, -1) * weights[:, :, None]
    return out + jnp.where(experts[:, :, None] < count, terms, 0).sum(1)


def _dot(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    """cuBLAS writes the type that it is asked for: a conversion after it would be a pass of its own."""
    if len(x) == 1:  # For one row XLA widens the weight to float32, and cuBLAS would then need a copy of it.
        return _dot(jnp.pad(x, [(0, 1), (0, 0)]), weight, dtype)[:1]
    precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None  # A GPU would round to TF32.
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=dtype)


def _one_expert(x: Array, matrix: Matrix, expert: Array) -> Array:
    """x [R, I] gives float32 [R, O]."""
    if matrix.layout:
        return _by_bands(x, matrix, matrix.layout, expert)
    weight, expert = cpu.as_bits(matrix.values, expert)
    weight = _take_rows(weight, (expert,), 0, weight.shape[1]).view(x.dtype)
    return jnp.einsum("ri,oi->ro", x, weight, precision="highest", preferred_element_type=jnp.float32)


def _by_bands(x: Array, matrix: Matrix, layout: Layout, *index: Array) -> Array:
    """x [T, I] times the packed `matrix[*index]`, as float32 [T, O]. Only that matrix is read."""
    x, outputs = x.astype(jnp.float32), matrix.shape[-2]
    if matrix.order is None:
        return _rows_by_bands(x, matrix, layout, index, range(outputs))
    run, orders = outputs // layout.orders, _take_rows(matrix.order, index, 0, layout.orders)
    runs = [(take(x.T, order).T, range(at * run, (at + 1) * run)) for at, order in enumerate(orders)]
    return jnp.hstack([_rows_by_bands(inputs, matrix, layout, index, rows) for inputs, rows in runs])


def _rows_by_bands(x: Array, matrix: Matrix, layout: Layout, index: tuple[Array, ...], span: range) -> Array:
    outputs, inputs, height = len(span), x.shape[1], layout.block[0]

    def band(first_block: Array | int, rows: int) -> Array:
        def cut(array: Array | None, step: int) -> Any:
            first = span.start // step + first_block * (height // step)
            return array if array is None else _take_rows(array, index, first, -(-rows // step))

        codes, scales, zeros = cut(matrix.values, 1), cut(matrix.scales, height), cut(matrix.zeros, height)
        y = _widened(x, codes, scales, zeros, layout)
        return y if matrix.factors is None else y * cut(matrix.factors, 1).T

    blocks = max(BAND_ELEMENTS // (height * inputs), 1)
    rows = blocks * height
    if outputs < 2 * rows:
        return band(0, outputs)
    while outputs % height == 0 and outputs % rows and 2 * rows * inputs > BAND_ELEMENTS:
        blocks, rows = blocks - 1, rows - height  # Equal bands save compiling a last, shorter one.

    def visit(number: Array, out: Array) -> Array:
        part = band(number * blocks, rows)
        return lax.dynamic_update_slice_in_dim(out, part, number * rows, 1, allow_negative_indices=False)

    whole, rest = divmod(outputs, rows)
    out = lax.fori_loop(0, whole, visit, jnp.zeros((len(x), outputs), jnp.float32))
    return out.at[:, -rest:].set(band(whole * blocks, rest)) if rest else out


def _widened(x: Array, codes: Array, scales: Array, zeros: Array | None, layout: Layout) -> Array:
    """The product with some rows, but for their factors. Their weights are stored in float32, for a `dot`."""
    inputs = x.shape[1]
    if layout.bits == 4:
        codes = lax.optimization_barrier(jnp.hstack([codes & 15, codes >> 4]))[:, :inputs]
    outputs, (rows, columns), height, width = len(codes), scales.shape, layout.block[0], layout.block[1] or inputs
    padded = jnp.pad(codes, ((0, rows * height - outputs), (0, columns * width - inputs)))
    blocks = _weights(padded.reshape(rows, height, columns, width), scales, zeros, layout)
    return jnp.einsum("ti,oi->to", x, blocks.reshape(padded.shape)[:outputs, :inputs], precision="highest")


def _weights(codes: Array, scales: Array, zeros: Array | None, layout: Layout) -> Array:
    """Codes [blocks, rows, blocks, columns], one in each byte, to float32."""
    if layout.code == "e4m3":
        values = _e4m3(codes)
    elif layout.code == "e2m1":  # Moved to their places in a float16, its bits are its value / 2**14.
        bits, scales = codes.astype(jnp.uint16), _e4m3(scales)
        values = ((bits & 8) << 12 | (bits & 7) << 9).view(jnp.float16).astype(jnp.float32) * 2**14
    else:
        values = codes.astype(jnp.float32) - (layout.middle if zeros is None else zeros[:, None, :, None])
    return values * scales[:, None, :, None]


def _e4m3(codes: Array) -> Array:
    """Moved to their places in a float16, a code's bits are its value / 256. XLA's own conversion is far slower."""
    return ((codes.view(jnp.int8).astype(jnp.int16) << 7) & ~0x4000).view(jnp.float16).astype(jnp.float32) * 256


def _take_rows(array: Array, index: tuple[Array, ...], first: Array | int, count: int) -> Array:
    """`array[*index, first : first + count]` as one slice, so that nothing larger is copied."""
    sizes = (*[1] * len(index), count, array.shape[-1])
    return lax.dynamic_slice(array, (*index, first, 0), sizes, allow_negative_indices=False).reshape(sizes[-2:])
