"""Inputs for the products. Needs only JAX and NumPy, as `gpu-check` uses it too."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.matmul.check import BLOCK_FP8, INT4, NVFP4
from pallas_kernels.matmul.matrix import Layout, Matrix

# Largest error allowed, as a share of the largest expected value. In 16 bits it is two roundings, each half of a unit
# in the last place: the hidden values and the output in a mixture, and ours and the reference's in a linear layer.
TOLERANCE = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}

# (experts, chosen, the model's width, an expert's width, activation)
PUBLISHED_MIXTURES = {
    "Qwen3.5-35B-A3B": (256, 8, 2048, 512, "silu"),
    "Qwen3-30B-A3B": (128, 8, 2048, 768, "silu"),
    "Gemma-4-26B-A4B": (128, 8, 2816, 704, "gelu_tanh"),
}
PUBLISHED_LINEARS = [(12288, 2048), (2048, 4096), (1024, 2048)]  # (outputs, inputs)


def fp8(rows, columns):
    return Layout("e4m3", (rows, columns))


# Arguments of `linear_inputs`, `route_inputs` and `moe_inputs`. Every backend runs every case.
LINEAR_CASES = {
    "one token": {"tokens": 1, "outputs": 128, "inputs": 512, "dtype": "bfloat16"},
    "ragged blocks": {"tokens": 4, "outputs": 150, "inputs": 464},
    "narrow shard": {"tokens": 32, "outputs": 48, "inputs": 96, "layout": fp8(16, 32), "dtype": "float16"},
    "a scale per row": {"tokens": 64, "outputs": 37, "inputs": 50, "layout": fp8(1, 64)},
    "prompt": {"tokens": 1100, "outputs": 160, "inputs": 160, "dtype": "bfloat16"},
}
# Each packed layout, with a count of inputs that is awkward for it.
LAYOUTS = {
    "FP8 by channel": (Layout("e4m3", (1, 0)), 200),
    "INT8 by channel": (Layout("int8", (1, 0)), 74),
    "INT8 with zero points, and a short group": (Layout("int8", (1, 64), "float16", has_zeros=True), 160),
    "INT4 in three groups": (Layout("int4", (1, 128), "bfloat16"), 384),
    "INT4 with zero points": (INT4, 352),
    "INT4 by channel, with an odd width": (Layout("int4", (1, 0), has_zeros=True), 37),
    "INT4 in groups of 96": (Layout("int4", (1, 96), "float16"), 288),
    "INT4 in groups narrower than a product": (Layout("int4", (1, 8), "float16", has_zeros=True), 24),
    "INT4 with activation order": (Layout("int4", (1, 32), "float16", has_zeros=True, orders=1), 96),
    "INT4 in halves of whole groups": (INT4, 128),
    "INT4 by channel": (Layout("int4", (1, 0), has_zeros=True), 64),
    "NVFP4": (NVFP4, 128),
    "NVFP4 with a padded row": (NVFP4, 176),
    "NVFP4 with halved blocks": (Layout("e2m1", (1, 8), "uint8"), 24),
}
ROUTE_CASES = {
    "one token": {"tokens": 1, "count": 256, "top_k": 8, "renormalize": True},
    "odd sizes": {"tokens": 300, "count": 6, "top_k": 3, "renormalize": False},
    "every expert": {"tokens": 8, "count": 4, "top_k": 4, "renormalize": True},
}
MOE_CASES = {
    "one token": {"tokens": 1, "count": 8, "dim": 48, "dtype": "bfloat16"},
    "decodes that share experts": {"tokens": 4, "live": 3, "count": 20, "top_k": 3, "used": 5, "layout": fp8(16, 32)},
    "more pairs than experts": {"tokens": 16, "live": 13, "used": 3, "activation": "gelu_tanh", "dtype": "float16"},
    "only padding": {"tokens": 32, "live": 0},
    "listed": {"tokens": 300, "live": 270, "count": 40, "used": 9, "dim": 32, "width": 16},
    "sorted": {"tokens": 72, "live": 68, "count": 7, "top_k": 4, "dim": 50, "width": 21, "activation": "gelu_tanh"},
    "two busy experts": {
        "tokens": 140,
        "used": 2,
        "count": 4,
        "width": 80,
        "layout": BLOCK_FP8,
        "dtype": "bfloat16",
    },
    "one of several devices": {"tokens": 3, "count": 12, "top_k": 3, "used": 4, "elsewhere": 0.5},
    "one of several devices, listed": {"tokens": 20, "live": 18, "count": 4, "top_k": 3, "elsewhere": 0.5},
    "one of several devices, sorted": {"tokens": 66, "live": 61, "count": 4, "top_k": 3, "elsewhere": 0.5},
    "deeper than the pipeline": {"tokens": 2, "count": 2, "top_k": 1, "dim": 512, "width": 128, "dtype": "bfloat16"},
    "many scales": {"tokens": 40, "count": 2, "top_k": 1, "dim": 640, "width": 256, "layout": BLOCK_FP8},
    "INT4": {"tokens": 3, "count": 4, "layout": INT4, "dtype": "bfloat16"},
    "NVFP4, listed": {"tokens": 20, "live": 18, "count": 4, "layout": NVFP4},
    "activation order": {"tokens": 3, "count": 3, "layout": Layout("int4", (1, 16), orders=1)},
    "prompt": {"tokens": 2048, "live": 1500, "top_k": 3, "dim": 160, "used": 5},
}


def sized_for(backend, case):
    """The case, with sizes and a type that Mosaic takes if it is the choice; otherwise Triton would serve."""
    if backend.implementation("moe") != "mosaic":
        return case
    if not backend.interpreted:
        case = {"dtype": "bfloat16"} | case
    layout = case.get("layout") and BLOCK_FP8
    step = 128 if layout else 64
    dim, width = case.get("dim", 96), case.get("width", 48)
    return case | {"dim": dim + -dim % 128, "width": width + -width % step, "layout": layout}


class MoeInputs(NamedTuple):
    x: jax.Array
    experts: jax.Array
    weights: jax.Array
    gate_up: Matrix
    down: Matrix
    live: jax.Array


def relative_error(got, expected):
    """The largest error as a share of the largest expected value; NaN if either holds one."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.abs(got - expected).max(initial=0) / np.abs(expected).max(initial=1e-30)


def packed(rng, shape, layout):
    """Codes of every finite kind, and scales that are not powers of two and give outputs of about 1."""
    arrays, size = {}, {"int4": 6}.get(layout.code, 100) * shape[-1] ** 0.5
    for role, each in layout.arrays(shape).items():
        if role == "order":
            array = rng.random(each.shape).argsort()
        elif each.dtype != np.uint8:
            array = rng.uniform(0.5, 1.5, each.shape) / size * rng.choice([-1, 1], each.shape)
        else:
            array = rng.integers(0, 1 << layout.bits if role == "zeros" else 256, each.shape)
            if role == "scales" or layout.code == "e4m3":
                array[array & 0x7F == 0x7F] = 0
        arrays[role] = array.astype(each.dtype)
    return Matrix(**arrays, layout=layout, inputs=shape[-1])


def _small_float(codes, exponent_bits, mantissa_bits):
    one, bias = 1 << mantissa_bits, (1 << exponent_bits - 1) - 1
    sign, exponent, mantissa = codes >> exponent_bits + mantissa_bits, codes // one % (1 << exponent_bits), codes % one
    return (-1.0) ** sign * ((exponent > 0) + mantissa / one) * 2.0 ** (np.maximum(exponent, 1) - bias)


def dequantized(matrix):
    """The values [..., O, I] in float64, from the layout's definition."""
    matrix, layout = jax.tree.map(np.asarray, matrix), matrix.layout
    if not layout:
        return matrix.values.astype(float)
    (outputs, inputs), width = matrix.shape[-2:], matrix.values.shape[-1]
    row, column = np.indices((outputs, inputs))
    codes = matrix.values[..., row, column % width].astype(int) >> column // width * 4 & (1 << layout.bits) - 1
    block = ..., row // layout.block[0], column // (layout.block[1] or inputs)
    scales = matrix.scales[block].astype(float)
    if layout.code == "e2m1":
        values = _small_float(codes, 2, 1) * _small_float(scales.astype(int), 4, 3) * matrix.factors
    elif layout.code == "e4m3":
        values = _small_float(codes, 4, 3) * scales
    else:
        values = (codes - (matrix.zeros[block] if layout.has_zeros else 2 ** (layout.bits - 1))) * scales
    if layout.orders:
        np.put_along_axis(values, matrix.order.repeat(outputs // layout.orders, -2), values.copy(), -1)
    return values


def shaped(shape, layout, dtype="bfloat16", array=jax.ShapeDtypeStruct):
    """A matrix with no data."""
    if not layout:
        return Matrix(array(shape, dtype))
    arrays = {role: array(each.shape, each.dtype) for role, each in layout.arrays(shape).items()}
    return Matrix(**arrays, layout=layout, inputs=shape[-1])


def linear_inputs(*, tokens, outputs, inputs, layout=BLOCK_FP8, dtype="float32"):
    """The arguments of `matmul`."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, inputs), np.float32).astype(dtype)
    return jax.device_put((x, packed(rng, (outputs, inputs), layout)))


def route_inputs(*, tokens, count, top_k, renormalize):
    """The logits and the options of `route`. Logits are multiples of a half, so many are tied."""
    logits = np.random.default_rng(0).integers(-8, 8, (tokens, count)).astype(np.float32) / 2 + 100
    return jnp.asarray(logits), {"top_k": top_k, "renormalize": renormalize}


def moe_inputs(
    *,
    tokens,
    live=None,
    count=6,
    used=None,
    top_k=2,
    dim=96,
    width=48,
    activation="silu",
    layout=None,
    dtype="float32",
    elsewhere=0,
):
    """The arrays and the options of `fused_moe`. Tokens choose among `used` experts, and padding is NaN.

    Experts that no live token chose are NaN too, and are what the padding chooses. A share `elsewhere` of the
    choices, and all of the first token's, belong to another device and have NaN weights.
    """
    rng = np.random.default_rng(0)
    live = tokens if live is None else live
    order = rng.permutation(count).astype(np.int32)
    experts = order[rng.random((tokens, used or count)).argsort(1)[:, :top_k]]
    experts[live:] = order[-top_k:]
    x, weights = rng.standard_normal((tokens, dim), np.float32), rng.random((tokens, top_k), np.float32)
    x[live:] = weights[live:] = np.nan
    if elsewhere:
        foreign = rng.random(experts.shape) < elsewhere
        foreign[0] = True
        experts[foreign], weights[foreign], x[0] = count, np.nan, np.nan
    idle = np.setdiff1d(order, experts[:live])

    def projection(outputs, inputs, runs=1):
        if layout:
            matrix = packed(rng, (count, outputs, inputs), dataclasses.replace(layout, orders=layout.orders * runs))
            (matrix.factors if layout.code == "e2m1" else matrix.scales)[idle] = np.nan
            return matrix
        weight = rng.standard_normal((count, outputs, inputs), np.float32)
        weight *= inputs**-0.5
        weight[idle] = np.nan
        return Matrix(weight.astype(dtype))

    gate_up, down = projection(2 * width, dim, runs=2), projection(dim, width)
    inputs = MoeInputs(x.astype(dtype), experts, weights, gate_up, down, np.int32(live))
    return jax.device_put(inputs), {"activation": activation} | ({"partial": True} if elsewhere else {})
