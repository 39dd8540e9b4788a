"""Products with block FP8 weights in plain XLA: the CPU path."""

import jax.numpy as jnp
from jax import Array, lax

BAND_ELEMENTS = 1 << 19  # Weights are widened this many at a time, so that the product finds them in the cache.


def fp8_product(x: Array, weight: Array, scales: Array, block: tuple[int, int], *index: Array) -> Array:
    """x [T, I] times the matrix `weight[*index]` [O, I], as float32 [T, O]. Only that matrix is read."""
    outputs, inputs = weight.shape[-2:]
    x = x.astype(jnp.float32)

    def band(first_block: Array | int, rows: int) -> Array:
        codes = take_rows(weight, index, first_block * block[0], rows)
        factors = take_rows(scales, index, first_block, -(-rows // block[0]))
        return jnp.einsum("ti,oi->to", x, _dequantize(codes, factors, block), precision="highest")

    blocks = max(BAND_ELEMENTS // (block[0] * inputs), 1)
    rows = blocks * block[0]
    if outputs < 2 * rows:
        return band(0, outputs)
    while outputs % block[0] == 0 and outputs % rows:  # Equal bands save compiling a last, shorter one.
        blocks, rows = blocks - 1, rows - block[0]

    def visit(number: Array, out: Array) -> Array:
        part = band(number * blocks, rows)
        return lax.dynamic_update_slice_in_dim(out, part, number * rows, 1, allow_negative_indices=False)

    whole, rest = divmod(outputs, rows)
    out = lax.fori_loop(0, whole, visit, jnp.zeros((len(x), outputs), jnp.float32))
    return out.at[:, -rest:].set(band(whole * blocks, rest)) if rest else out


def take_rows(array: Array, index: tuple[Array, ...], first: Array | int, count: int) -> Array:
    """`array[*index, first : first + count]` as one slice, so that nothing larger is copied."""
    sizes = (*[1] * len(index), count, array.shape[-1])
    return lax.dynamic_slice(array, (*index, first, 0), sizes, allow_negative_indices=False).reshape(sizes[-2:])


def _dequantize(codes: Array, scales: Array, block: tuple[int, int]) -> Array:
    """Codes [O, I] to their float32 values."""
    outputs, inputs = codes.shape
    rows, columns = scales.shape
    padded = jnp.pad(codes, ((0, rows * block[0] - outputs), (0, columns * block[1] - inputs)))
    # Moved to their places in a float16, a code's bits are its value / 256. XLA's own conversion is far slower.
    bits = (padded.view(jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    blocks = bits.view(jnp.float16).astype(jnp.float32).reshape(rows, block[0], columns, block[1])
    return (blocks * 256 * scales[:, None, :, None]).reshape(padded.shape)[:outputs, :inputs]
