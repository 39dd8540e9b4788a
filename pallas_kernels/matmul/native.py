"""The products on CPU, for steps of any size: see `native.cc`."""

from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul.matrix import ARRAYS, Code, Matrix
from pallas_kernels.matmul.reference import Activation, Added, Finish
from pallas_kernels.runtime import native

_CODES, _ACTIVATIONS = (None, *get_args(Code)), (None, *get_args(Activation))  # as the kernel numbers them


def product(
    x: Array,  # [T, I]
    matrix: Matrix,
    finish: Finish,
    choices: Array | None = None,  # [P]: each row's matrix in a stack. Row p multiplies `x[p * T // P]`.
    live: Array | None = None,  # The rows from here on are zero, as are those whose choice is out of range.
    added: Array | None = None,  # [P, O], before any activation
) -> Array:
    activation, layout = finish if finish in _ACTIVATIONS else None, matrix.layout
    shape = len(x if choices is None else choices), matrix.shape[-2] // (2 if activation else 1)
    rows, columns = layout.block if layout else (0, 0)
    (y,) = native.call(
        "product",
        [jax.ShapeDtypeStruct(shape, jnp.float32 if finish == "sums" else x.dtype)],
        x,
        *(getattr(matrix, role) for role in ARRAYS),
        choices,
        live,
        None if added is None else added.astype(jnp.float32),
        code=_CODES.index(layout.code if layout else None),
        block_rows=rows or matrix.shape[-2],
        block_columns=columns or x.shape[1],
        activation=_ACTIVATIONS.index(activation),
    )
    return y


def fused_moe(
    x: Array,
    experts: Array,
    weights: Array,
    gate_up: Matrix,
    down: Matrix,
    live: Array,
    *,
    activation: Activation,
    added: Added | None,
) -> Array:
    pairs = experts.reshape(-1), live * experts.shape[1]
    hidden = product(x, gate_up, activation, *pairs, added.gate_up if added else None)
    results = product(hidden, down, "sums", *pairs, added.down(hidden) if added else None)
    mixed = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return native.call("mix", [mixed], results, experts, weights, experts=down.shape[0])[0]
