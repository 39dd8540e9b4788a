"""Inputs for the causal convolution and the gated delta rule, as hostile as the contract allows.

Needs only JAX and NumPy, as `gpu-check` uses it too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.causal_conv import reference as conv_reference
from pallas_kernels.gated_delta import gated_delta
from pallas_kernels.gated_delta import reference as delta_reference
from pallas_kernels.paged_attention import RaggedBatch
from tests.support.kernel_cases import ragged_batch

# Largest errors allowed, as shares of the largest expected value. The convolution rounds once, so it may miss by one
# unit in the last place. In 16 bits the delta rule rounds six times by half a unit: the state, the residuals, their
# two sets of weights, the updates and the output.
CONV_TOLERANCE = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}
DELTA_TOLERANCE = {"float32": 1e-5, "float16": 3 * 2**-10, "bfloat16": 3 * 2**-7}

# (query tokens, context length): a sequence is fresh where the two are equal.
MIXED = [(1, 300), (70, 200), (2, 2), (1, 1), (2, 9), (17, 17), (3, 4)]

# Arguments of `conv_inputs` and `delta_inputs`. Every backend runs every case, and cases of one shape compile once.
_BATCHES: dict[str, dict[str, Any]] = {
    "one token": {"sequences": [(1, 5)]},
    "mixed": {"sequences": MIXED, "tokens": 128},
    "only decodes": {"sequences": [(1, n) for n in (1, 2, 3, 4, 9, 1, 70, 2)], "tokens": 128},
    "whole chunks": {"sequences": [(64, 64), (64, 65)], "tokens": 128},
    "just over a chunk": {"sequences": [(16, 20), (65, 65), (4, 4), (33, 34)], "tokens": 128},
    "only padding": {"sequences": [], "tokens": 128},
}
CONV_CASES = _BATCHES | {
    "bfloat16, two blocks of channels": {"sequences": MIXED, "channels": 328, "dtype": "bfloat16"},
    "float16, 2 taps": {"sequences": [(1, 3), (2, 2)], "tokens": 4, "taps": 2, "dtype": "float16"},
    "6 taps": {"sequences": MIXED, "taps": 6},
}
_ODD = {"sequences": [(2, 9), (70, 90)], "key_heads": 1, "heads": 1, "key_dim": 24, "value_dim": 40}
_REAL = {"sequences": [(1, 9), (150, 200)], "key_heads": 1, "heads": 1, "key_dim": 128, "value_dim": 128}
DELTA_CASES = _BATCHES | {
    "strong decay": {"sequences": MIXED, "tokens": 128, "decay": "strong"},
    "repeated keys": {"sequences": [(3, 5), (125, 130)], "tokens": 128, "decay": "none", "keys": "repeated"},
    "float16, odd sizes, tiny keys": _ODD | {"dtype": "float16", "keys": "tiny", "value_scale": 500},
    "bfloat16": _REAL | {"dtype": "bfloat16"},
    "bfloat16, repeated keys": _REAL | {"dtype": "bfloat16", "decay": "none", "keys": "repeated"},
}


class ConvInputs(NamedTuple):
    x: Any
    weight: Any
    state: Any
    batch: RaggedBatch


class DeltaInputs(NamedTuple):
    qkv: Any
    a: Any
    b: Any
    a_log: Any
    dt_bias: Any
    state: Any
    batch: RaggedBatch


def conv_inputs(
    sequences: Sequence[tuple[int, int]],
    *,
    tokens: int | None = None,
    max_sequences: int = 8,
    channels: int = 40,
    taps: int = 4,
    dtype: DTypeLike = "float32",
    seed: int = 0,
) -> ConvInputs:
    rng = np.random.default_rng(seed)
    state, batch, padding = _slots(rng, sequences, tokens, max_sequences, (taps - 1, channels))
    x = rng.standard_normal((len(padding), channels), np.float32) + padding
    return ConvInputs(x.astype(dtype), rng.standard_normal((channels, taps), np.float32).astype(dtype), state, batch)


def delta_inputs(
    sequences: Sequence[tuple[int, int]],
    *,
    tokens: int | None = None,
    max_sequences: int = 8,
    key_heads: int = 2,
    heads: int = 6,
    key_dim: int = 32,
    value_dim: int = 16,
    decay: str = "usual",
    keys: str = "random",
    value_scale: float = 1,
    dtype: DTypeLike = "float32",
    seed: int = 0,
) -> DeltaInputs:
    """`decay` is "usual", "none" or "strong"; `keys` is "random", "repeated" or "tiny"."""
    rng = np.random.default_rng(seed)
    state, batch, padding = _slots(rng, sequences, tokens, max_sequences, (heads, key_dim, value_dim))
    q, k = rng.standard_normal((2, len(padding), key_heads * key_dim), np.float32)
    v = rng.standard_normal((len(padding), heads * value_dim), np.float32) * value_scale
    a, b = rng.standard_normal((2, len(padding), heads), np.float32)
    a_log, dt_bias = np.log(rng.uniform(1, 16, heads)), np.linspace(-9, -2, heads)
    if decay == "none":
        a -= 30
    elif decay == "strong":  # Some tokens wipe the state, and the weak decays after them must keep their digits.
        a[::11] += 300
    if keys == "repeated":  # With beta near 1, each token all but undoes the one before.
        k, b = k[:1] + 0.01 * k, b + 6
        q += k
    elif keys == "tiny":  # The norm's epsilon matters, and dividing a value by the norm overflows float16.
        k *= 1e-4
    qkv = (np.hstack([q, k, v]) + padding).astype(dtype)
    return DeltaInputs(qkv, a + padding, b + padding, np.float32(a_log), np.float32(dt_bias), state, batch)


def _slots(
    rng: np.random.Generator,
    sequences: Sequence[tuple[int, int]],
    tokens: int | None,
    max_sequences: int,
    shape: tuple[int, ...],
) -> tuple[np.ndarray, RaggedBatch, np.ndarray]:
    """The state, the batch, and [T, 1] that is NaN for padding tokens and otherwise 0.

    Slots are shuffled and fresh sequences find NaN in theirs. Slot 0, which padding names, is the first sequence's.
    """
    live = sum(queries for queries, _ in sequences)
    tokens = tokens or live
    size = min(tokens, max(max_sequences, len(sequences)))
    state = rng.standard_normal((size + 2, *shape), np.float32)
    slots = [0, *rng.permutation(np.arange(1, len(state)))][: len(sequences)]
    for (queries, length), slot in zip(sequences, slots, strict=True):
        if queries == length:
            state[slot] = np.nan
    padding = np.where(np.arange(tokens) < live, 0, np.nan).astype(np.float32)[:, None]
    return state, ragged_batch(sequences, slots, size), padding


@functools.cache
def operation(kind: type, backend: Backend | None) -> Callable[..., tuple[jax.Array, ...]]:
    """The jitted operation that takes inputs of this kind. `backend` None is the reference."""
    if backend is None:
        return jax.jit(conv_reference.causal_conv if kind is ConvInputs else delta_reference.gated_delta)
    return jax.jit(functools.partial(causal_conv if kind is ConvInputs else gated_delta, backend=backend))


def run(inputs: ConvInputs | DeltaInputs, backend: Backend | None, **options: Any) -> tuple[np.ndarray, ...]:
    return tuple(map(np.asarray, operation(type(inputs), backend)(*inputs, **options)))


def assert_matches_reference(inputs: ConvInputs | DeltaInputs, backend: Backend) -> float:
    return assert_close(run(inputs, backend), run(inputs, None), inputs)


def assert_close(got: Any, expected: Any, inputs: ConvInputs | DeltaInputs) -> float:
    """Compares two (output, state) pairs and returns the larger error. Slots outside the batch must be untouched."""
    starts, _, slots = map(np.asarray, inputs.batch[:3])
    used = np.isin(np.arange(len(inputs.state)), slots[np.diff(starts) > 0])
    (out, state), (expected_out, expected_state) = jax.tree.map(np.asarray, (got, expected))
    assert (out.shape, out.dtype) == (expected_out.shape, inputs[0].dtype)
    np.testing.assert_array_equal(state[~used], np.asarray(inputs.state)[~used])

    conv = isinstance(inputs, ConvInputs)
    tolerance = (CONV_TOLERANCE if conv else DELTA_TOLERANCE)[out.dtype.name]
    out_error = _error(out[: starts[-1]], expected_out[: starts[-1]])
    state_error = _error(state[used], expected_state[used])
    if not (out_error <= tolerance and state_error <= (0 if conv else tolerance)):  # NaN fails too.
        raise AssertionError(f"errors of {out_error} in the output and {state_error} in the state; {tolerance=}")
    return max(out_error, state_error)


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    return float(np.abs(got - expected).max(initial=0) / np.abs(expected).max(initial=1e-30))
