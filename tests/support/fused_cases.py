"""Inputs for the kernels that save a step launches."""

import functools

import jax
import numpy as np

from pallas_kernels.kv_write import Heads, rotate_and_write
from pallas_kernels.kv_write import reference as write_reference
from pallas_kernels.matmul import Matrix, linear
from pallas_kernels.matmul import reference as linear_reference
from pallas_kernels.matmul.check import INT4
from pallas_kernels.norm import Branch, add_norm
from pallas_kernels.norm import reference as norm_reference
from pallas_kernels.partial_sums import PartialSums
from tests.support.kernel_cases import write_inputs
from tests.support.moe_cases import fp8, packed, relative_error


def as_terms(rng, tokens, width, count, dtype="float32"):
    """Between columns of NaN, which nothing may read."""
    values = rng.standard_normal((count * tokens, width)).astype(dtype)
    return PartialSums(np.pad(values, [(0, 0), (8, 3)], constant_values=np.nan), count, 8, width)


def linear_inputs(*, tokens, outputs, inputs, finish, side=0, layout=None, dtype="float32"):
    rng = np.random.default_rng(0)
    x, weight, beside = (rng.standard_normal((rows, inputs)) for rows in (tokens, outputs, side))
    matrix = packed(rng, weight.shape, layout) if layout else Matrix((weight / inputs**0.5).astype(dtype))
    side_arrays = (Matrix(beside.astype(dtype)), x[::-1].astype(dtype)) if side else (None, None)
    return (x.astype(dtype), matrix, *side_arrays), {"finish": finish}


def norm_inputs(
    *, tokens, width, terms=0, branches=(), norms_update=False, scalar=None, others=0, offset=0.0, dtype="float32"
):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((tokens, width)) * np.geomspace(1e-3, 10, tokens)[:, None])
    update = as_terms(rng, tokens, width, terms, dtype if terms == 1 else "float32") if terms else None
    weight, update_weight, *more = rng.standard_normal((2 + others, width), np.float32)

    def branch(count, steps):
        own, gate = rng.standard_normal(width, np.float32), as_terms(rng, tokens, 1, 2)
        terms = as_terms(rng, tokens, width, count, "bfloat16")
        return Branch(terms, own if "norm" in steps else None, gate if "gate" in steps else None)

    update = tuple(map(branch, (terms, 1), branches)) or update
    arrays = x, update, weight, update_weight if norms_update else None, scalar, more
    return arrays, {"eps": 1e-5, "offset": offset, "dtype": dtype}


def rotary_inputs(*, heads, rotated, terms=1, **sizes):
    rng, (pool, _, _, slots) = np.random.default_rng(0), write_inputs(**sizes)
    width = sum(heads.widths(sizes["kv_heads"], sizes["dim"]))
    projected = as_terms(rng, len(slots), width, terms, pool.dtype if terms == 1 else "float32")
    angles = np.float32(rng.uniform(0, 7, (len(slots), 1, rotated // 2)))
    weights = (None, None) if heads.eps is None else rng.standard_normal((2, sizes["dim"]), np.float32)
    arrays = pool, projected, np.cos(angles), np.sin(angles), slots, weights[0], weights[1] if heads.projects else None
    return arrays, {"heads": heads}


# By operation: its entry point, its reference, and what makes their arguments.
OPERATIONS = {
    "linear": (linear, linear_reference.linear, linear_inputs),
    "norm": (add_norm, norm_reference.add_norm, norm_inputs),
    "rotary": (rotate_and_write, write_reference.rotate_and_write, rotary_inputs),
}
CASES = {
    "linear": {
        "one token, split": {"tokens": 1, "outputs": 40, "inputs": 1000, "finish": "sums", "dtype": "bfloat16"},
        "FP8, split": {"tokens": 20, "outputs": 48, "inputs": 256, "finish": "sums", "layout": fp8(16, 32)},
        "unequal parts": {"tokens": 2, "outputs": 32, "inputs": 640, "finish": "sums"},
        "INT4 in unequal parts": {"tokens": 2, "outputs": 32, "inputs": 448, "finish": "sums", "layout": INT4},
        "a side matrix": {
            "tokens": 4,
            "outputs": 150,
            "inputs": 70,
            "finish": "rounded",
            "side": 37,
            "dtype": "float16",
        },
        "gelu": {"tokens": 64, "outputs": 300, "inputs": 100, "finish": "gelu_tanh", "dtype": "bfloat16"},
        "many that decode": {"tokens": 200, "outputs": 300, "inputs": 70, "finish": "silu", "side": 65},
        "FP8, silu and a side": {
            "tokens": 3,
            "outputs": 96,
            "inputs": 160,
            "finish": "silu",
            "side": 17,
            "layout": fp8(16, 32),
        },
    },
    "norm": {
        "nothing to add": {"tokens": 1, "width": 64, "dtype": "bfloat16"},
        "terms": {"tokens": 37, "width": 100, "terms": 3, "offset": 1.0},
        "an update with a norm": {"tokens": 3, "width": 2500, "terms": 1, "norms_update": True, "dtype": "float16"},
        "a gated branch": {"tokens": 5, "width": 100, "terms": 8, "branches": [(), ("gate",)], "offset": 1.0},
        "normed branches, a scalar and three norms": {
            "tokens": 37,
            "width": 100,
            "terms": 2,
            "branches": [("norm",), ("norm", "gate")],
            "norms_update": True,
            "scalar": np.float32([0.3]),
            "others": 2,
        },
    },
    "rotary": {
        "plain": {"heads": Heads(9), "tokens": 1, "kv_heads": 3, "dim": 64, "rotated": 64, "dtype": "bfloat16"},
        "gated, partly rotated": {
            "heads": Heads(4, True, "kv", 0.1, 1.0),
            "tokens": 21,
            "kv_heads": 2,
            "dim": 80,
            "rotated": 20,
            "terms": 3,
        },
        "keys are values": {
            "heads": Heads(2, False, "k", 0.1, 0.0, 0.3),
            "tokens": 9,
            "kv_heads": 1,
            "dim": 512,
            "rotated": 512,
            "dtype": "float16",
        },
        "a shared cache": {"heads": Heads(4, False, "", 0.1), "tokens": 5, "kv_heads": 2, "dim": 16, "rotated": 16},
    },
}


def totals(values):
    return [each.total() if isinstance(each, PartialSums) else each for each in values]


def errors(operation, name, backend):
    """Each result's type, and its error against the reference."""
    kernel, reference, make = OPERATIONS[operation]
    arrays, options = make(**CASES[operation][name])
    got = jax.jit(lambda *arrays: totals(kernel(*arrays, **options, backend=backend)))(*arrays)
    expected = jax.jit(functools.partial(reference, **options))(*totals(arrays))
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in expected]
    return [(ours.dtype.name, relative_error(ours, theirs)) for ours, theirs in zip(got, expected, strict=True)]
