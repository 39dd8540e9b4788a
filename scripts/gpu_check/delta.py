"""Steps that hold the gated delta rule and its convolution to their references, and time them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpu_check.timing import LAYERS, median_seconds
from gpu_check.worker import Checker
from tests.support.delta_cases import (
    CONV_CASES,
    DELTA_CASES,
    ConvInputs,
    DeltaInputs,
    assert_close,
    assert_matches_reference,
    conv_inputs,
    delta_inputs,
    operation,
    run,
)

KEY_HEADS, HEAD_SIZE = 16, 128
VALUE_HEADS = {"Qwen3.5-2B": 16, "Qwen3.5-35B-A3B": 32}

# Lists of (query tokens, context length). A rehearsal runs only the small one, with one head.
WORKLOADS = {
    "one decode": [(1, 9)],
    "64 decodes": [(1, 9)] * 64,
    "prefill": [(4096, 4096)],
    "mixed": [*[(1, 9)] * 32, (480, 2048)],
}
SMALL = [(1, 9), (17, 20)]


def cases(checker: Checker) -> None:
    """The cases of the test suite, which has already interpreted them all: a rehearsal takes the first."""
    for title, make, table in (("convolution", conv_inputs, CONV_CASES), ("delta rule", delta_inputs, DELTA_CASES)):
        for name, case in list(table.items())[: 1 if checker.rehearsal else None]:
            with checker.check(f"{title}, {name}") as notes:
                notes.append(f"error {assert_matches_reference(make(**case), checker.backend):.1e}")


def large_pool(checker: Checker) -> None:
    """Slots that lie past 2**31 elements, where 32-bit offsets wrap."""
    for title, inputs in _layer(checker, SMALL, 32).items():
        with checker.check(title) as notes:
            first = 3 if checker.rehearsal else 2**31 // inputs.state[0].size + 1
            pool = jnp.pad(inputs.state, [(first, 0)] + [(0, 0)] * (inputs.state.ndim - 1))
            notes.append(f"a pool of {pool.nbytes / 2**30:.2f} GiB")
            batch = inputs.batch._replace(table_rows=inputs.batch.table_rows + first)
            step = jax.jit(operation(type(inputs), checker.backend), donate_argnums=inputs._fields.index("state"))
            out, pool = step(*inputs._replace(state=pool, batch=batch))
            notes.append(f"error {assert_close((out, pool[first:]), run(inputs, None), inputs):.1e}")
            del pool  # The next one needs the memory.


def speed(checker: Checker) -> None:
    runs = [(model, name, sequences) for model in VALUE_HEADS for name, sequences in WORKLOADS.items()]
    for model, name, sequences in [(runs[0][0], "small", SMALL)] if checker.rehearsal else runs:
        for title, inputs in _layer(checker, sequences, VALUE_HEADS[model]).items():
            with checker.check(f"{title}, {model}, {name}") as notes:
                _time(checker, inputs, len(sequences), notes)


def _layer(checker: Checker, sequences: list[tuple[int, int]], heads: int) -> dict[str, ConvInputs | DeltaInputs]:
    key_heads, heads = (1, 1) if checker.rehearsal else (KEY_HEADS, heads)
    sizes: dict[str, Any] = {"key_heads": key_heads, "heads": heads, "key_dim": HEAD_SIZE, "value_dim": HEAD_SIZE}
    return {
        "convolution": conv_inputs(sequences, channels=(2 * key_heads + heads) * HEAD_SIZE, dtype="bfloat16"),
        "delta rule": delta_inputs(sequences, dtype="bfloat16", **sizes),
    }


def _time(checker: Checker, inputs: ConvInputs | DeltaInputs, sequences: int, notes: list[str]) -> None:
    step, on_device = operation(type(inputs), checker.backend), jax.device_put(inputs)
    states = [jnp.copy(on_device.state) for _ in range(1 if checker.rehearsal else LAYERS)]
    rows = [jnp.copy(on_device[0]) for _ in states]  # Given one array, XLA would solve its chunks once for all layers.

    @functools.partial(jax.jit, donate_argnums=0)
    def layers(states: list[jax.Array], rows: list[jax.Array], shared: Any) -> list[tuple[jax.Array, jax.Array]]:
        return [step(x, *shared._replace(state=state)[1:]) for x, state in zip(rows, states, strict=True)]

    def call() -> list[tuple[jax.Array, jax.Array]]:
        results = layers(states, rows, on_device)
        states[:] = [state for _, state in results]
        return results

    first, *others = jax.tree.map(np.array, call())
    notes.append(f"error {assert_close(first, run(inputs, None), inputs):.1e}")
    for other in others:  # A race would show as a difference between layers.
        for got, expected in zip(other, first, strict=True):
            np.testing.assert_array_equal(
                got.view(np.uint8), expected.view(np.uint8), "equal inputs gave other results"
            )
    seconds = median_seconds(checker, call) / len(states)
    moved = inputs[0].nbytes + first[0].nbytes + 2 * sequences * inputs.state[0].nbytes
    notes += [f"{seconds * 1e6:.1f} us", f"{moved / seconds / 1e9:.0f} GB/s"]
