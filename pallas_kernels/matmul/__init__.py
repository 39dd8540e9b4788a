"""Every product with a weight, however it is stored. Axes: T tokens, I inputs, O outputs.

A mixture has E experts, k of them per token; D is the model's width and F an expert's. A pair is one token's choice of
one expert: pair p is choice `p % k` of token `p // k`, and there are P = T * k.

Scales are multiplied in exactly as stored, in float32. Only a long prefill rounds the weights that they give: see
`unpacked.py`. Triton is optional, so it is imported on first use.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import fp8_inputs, native, reference, unpacked, xla
from pallas_kernels.matmul.check import LinearCall, MoeCall
from pallas_kernels.matmul.matrix import Matrix
from pallas_kernels.matmul.reference import ACTIVATIONS, Activation, Added, Finish
from pallas_kernels.matmul.tiles import MAX_TOKENS
from pallas_kernels.partial_sums import PartialSums


def matmul(
    x: Array,
    matrix: Matrix,
    dtype: DTypeLike = jnp.float32,
    *,
    backend: Backend,
    may_unpack: bool = False,
    live: Array | None = None,
) -> Array:
    """[T, I] by [O, I] gives [T, O] in `dtype`. A GPU leaves a plain weight to XLA's tuned products."""
    is_native = backend.implementation("linear") == "native"
    if matrix.layout is None and not is_native:
        return xla.matmul(x, matrix, dtype)
    finish: Finish = "rounded" if (is_native or len(x) > MAX_TOKENS) and dtype == x.dtype else "sums"
    return linear(x, matrix, finish=finish, backend=backend, may_unpack=may_unpack, live=live)[0].total().astype(dtype)


def has_kernel(dtype: DTypeLike, backend: Backend) -> bool:
    """Float32 cannot use tensor cores, so a GPU leaves it to XLA. The interpreter takes it, for the exact tests."""
    kernel = backend.implementation("linear")
    return kernel == "native" or (kernel == "triton" and (jnp.dtype(dtype).itemsize == 2 or backend.interpreted))


def is_small(tokens: int, dtype: DTypeLike, backend: Backend) -> bool:
    """Whether `linear` is the better choice for a plain weight too, even if it saves no launch.

    The native kernel takes every step, so that a token's result does not depend on the step's size.
    """
    return has_kernel(dtype, backend) and (tokens <= MAX_TOKENS or backend.implementation("linear") == "native")


def wants_kernel(tokens: int, matrix: Matrix, dtype: DTypeLike, backend: Backend, saves_launch: bool) -> bool:
    """Whether `linear` is the better choice. A large step leaves a plain weight to XLA, but to save a launch."""
    return has_kernel(dtype, backend) and (bool(matrix.layout) or saves_launch or is_small(tokens, dtype, backend))


def linear(
    x: Array,
    matrix: Matrix,
    side: Matrix | None = None,
    side_x: Array | None = None,  # the side's inputs, unless they are `x`
    *,
    finish: Finish,
    backend: Backend,
    may_unpack: bool = False,  # whether a long step may spend two launches and a plain weight's memory
    live: Array | None = None,  # int32 scalar: the rows from here on are padding, whose results may be zeros
) -> list[PartialSums]:
    """The product with `matrix` and then, in float32, the one with a small `side` matrix, if there is one.

    A small step reads each weight once and does little with it, so a launch costs as much as megabytes of weights do.
    With "sums" the first result is float32, and may be left unsummed. With "rounded" it is one term in x's dtype. With
    an activation it is [T, O / 2] in x's dtype: `activation(gate) * up`, where the gate's rows come first.
    """
    side_x, is_native = x if side_x is None else side_x, backend.implementation("linear") == "native"
    if side and (side.layout or is_native):
        first = linear(x, matrix, finish=finish, backend=backend, may_unpack=may_unpack, live=live)
        return first + linear(side_x, side, finish="sums", backend=backend, live=live)
    if (side_x.shape, side_x.dtype) != (x.shape, x.dtype):
        raise ValueError(f"the side's inputs, {side_x.dtype} {side_x.shape}, do not fit {x.dtype} {x.shape}")
    for each in filter(None, (matrix, side)):
        if x.ndim != 2 or each.shape[1:] != x.shape[1:]:
            raise ValueError(f"inputs of shape {x.shape} do not fit a weight of shape {each.shape}")
        each.check(x)
    if finish not in ("sums", "rounded", *ACTIVATIONS):
        raise ValueError(f"unknown finish {finish!r}: choose from sums, rounded, {', '.join(ACTIVATIONS)}")
    if finish in ACTIVATIONS and matrix.shape[0] % 2:
        raise ValueError(f"{matrix.shape[0]} rows do not divide into gate and up")
    beside, is_large = side.shape[0] if side else 0, len(x) > MAX_TOKENS and not is_native
    may_unpack = may_unpack and is_large and unpacked.takes(matrix.layout, backend)
    call = LinearCall(x.dtype, matrix.shape[0], x.shape[1], matrix.layout, finish, beside, is_large, may_unpack)
    if (kernel := call.record(backend)) != "triton":
        x = fp8_inputs.as_multiplied(x, len(x), matrix.layout, backend)
    if kernel == "native":
        return [PartialSums.of(native.product(x, matrix, finish, live=live))]
    if kernel == "xla":
        return list(map(PartialSums.of, reference.linear(x, matrix, side, side_x, finish=finish, product=xla.matmul)))
    if may_unpack and len(x) >= unpacked.LEAST_TOKENS:
        return unpacked.linear(x, matrix, side, side_x, finish=finish)
    from pallas_kernels.matmul import triton

    return triton.linear(x, matrix, side, side_x, finish=finish, backend=backend)


def fused_moe(
    x: Array,  # [T, D]
    experts: Array,  # [T, k] int32: in range, and all different within a token
    weights: Array,  # [T, k] float32
    gate_up: Matrix,  # [E, 2F, D], the gate's rows first
    down: Matrix,  # [E, D, F]
    live: Array,  # int32 scalar
    *,
    activation: Activation,
    backend: Backend,
    partial: bool = False,
    added: Added | None = None,
    decoding: bool = False,  # Then launches count, however many tokens there are.
) -> PartialSums:  # [T, D]
    """The sum over each token's experts of `weight * down(activation(gate) * up)`. Only chosen experts are read.

    Tokens from `live` on are padding: their rows may hold anything, they choose nothing, and their output is
    unspecified. With `partial`, a token may also choose E, any number of times, for an expert on another device: that
    pair reads nothing and adds exactly nothing, whatever its weight.
    """
    count, dim, width = down.shape
    if x.shape[1:] != (dim,) or gate_up.shape != (count, 2 * width, dim):
        raise ValueError(f"inputs {x.shape}, gate_up {gate_up.shape} and down {down.shape} do not fit")
    if experts.ndim != 2 or experts.shape != weights.shape or len(experts) != len(x):
        raise ValueError(f"experts {experts.shape} and their weights {weights.shape} do not fit inputs {x.shape}")
    if (count + 1) * experts.size >= 2**31:
        raise ValueError(f"{experts.size} choices among {count} experts are too many: use fewer tokens in a step")
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}")
    for matrix in (gate_up, down):
        matrix.check(x)
    arrays = x, experts, weights, gate_up, down, jnp.minimum(jnp.asarray(live, jnp.int32), len(x))
    call = MoeCall(
        x.dtype, count, experts.shape[1], dim, width, activation, gate_up.layout, down.layout, partial, bool(added)
    )
    if (kernel := call.record(backend)) in ("xla", "native"):
        x = fp8_inputs.as_multiplied(x, len(x), gate_up.layout, backend)
    if kernel == "xla":
        return PartialSums.of(xla.fused_moe(x, *arrays[1:], activation=activation, partial=partial, added=added))
    if kernel == "native":
        return PartialSums.of(native.fused_moe(x, *arrays[1:], activation=activation, added=added))
    if kernel == "mosaic":
        from pallas_kernels.matmul import mosaic

        return PartialSums.of(mosaic.fused_moe(*arrays, activation=activation, backend=backend))
    from pallas_kernels.matmul import triton

    return triton.fused_moe(
        *arrays, activation=activation, backend=backend, partial=partial, added=added, decoding=decoding
    )
