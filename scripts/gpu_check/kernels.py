"""Steps that hold each kernel to its reference, and time it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpu_check.steps import ATTENTION_SHAPES
from gpu_check.timing import CACHE_BYTES, LAYERS, median_seconds
from gpu_check.worker import Checker
from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import reference as write_reference
from pallas_kernels.kv_write import write_kv
from pallas_kernels.paged_attention import paged_attention, reference, why_not_mosaic
from tests.support.kernel_cases import (
    ATTENTION_CASES,
    MIXED,
    TOLERANCE,
    AttentionInputs,
    attention_inputs,
    sized_for,
    write_inputs,
)

# Lists of (query tokens, context length): on a GPU, and in a rehearsal.
WORKLOADS = {
    "one long decode": ([(1, 16384)], [(1, 140)]),
    "64 decodes": ([(1, 512 + 16 * index) for index in range(64)], [(1, 9), (1, 20)]),
    "prefill": ([(4096, 4096)], [(17, 17)]),
    "mixed": ([(1, 16384), (480, 2048), *[(1, 512)] * 31], [(1, 9), (17, 20)]),
}


def attention_cases(checker: Checker) -> None:
    """The cases of the test suite."""
    for name, case in ATTENTION_CASES.items():
        _check_case(checker, name, case, checker.backend)


def mosaic_cases(checker: Checker) -> None:
    """The same cases, at sizes that Mosaic takes. The test suite interprets them, so a rehearsal takes the first."""
    for name, case in list(ATTENTION_CASES.items())[: 1 if checker.rehearsal else None]:
        case = sized_for(checker.mosaic, case)
        if checker.serves(name, _refusal(checker, case)):
            _check_case(checker, name, case, checker.mosaic)


def large_pool(checker: Checker) -> None:
    """Write to and attend over pages that lie past 2**31 elements, where 32-bit offsets wrap."""
    shape = ATTENTION_SHAPES["Llama-3.1-8B"]
    inputs = attention_inputs(MIXED[:2] if checker.rehearsal else MIXED, dtype="bfloat16", **shape)
    pages, _, kv_heads, page_size, dim = inputs.pool.shape
    first = 3 if checker.rehearsal else 2**31 // inputs.pool[0].size + 1
    with checker.check("write, then attend") as notes:
        pool = jnp.full((first + pages, *inputs.pool.shape[1:]), jnp.nan, inputs.pool.dtype)
        notes.append(f"a pool of {pool.nbytes / 2**30:.2f} GiB")
        keys, values = inputs.pool.transpose(1, 0, 3, 2, 4).reshape(2, -1, kv_heads, dim)
        slots = first * page_size + jnp.arange(pages * page_size, dtype=jnp.int32)
        pool = jax.jit(functools.partial(write_kv, backend=checker.backend), donate_argnums=0)(
            pool, keys, values, slots
        )
        np.testing.assert_array_equal(_bits(pool[first:]), _bits(inputs.pool))
        for backend in [checker.backend, *[checker.mosaic] * checker.serves("Mosaic", _refusal(checker, shape))]:
            notes.append(backend.implementation("attention"))
            attend = functools.partial(paged_attention, **_options(shape), backend=backend)
            _compare(jax.jit(attend)(inputs.q, pool, inputs.page_table + first, inputs.batch), inputs, shape, notes)


def write_speed(checker: Checker) -> None:
    for name, shape in ATTENTION_SHAPES.items():
        for tokens in (1, 20 if checker.rehearsal else 4096):
            with checker.check(f"{name}, {tokens} tokens") as notes:
                _time_write(checker, tokens, shape, notes)


def attention_speed(checker: Checker, model: str) -> None:
    shape = ATTENTION_SHAPES[model]
    mosaic = checker.serves("Mosaic", _refusal(checker, shape))
    for name, (full_size, small) in WORKLOADS.items():
        # Mosaic's interpreter is slow, so a rehearsal gives it one workload.
        both = mosaic and (name == "one long decode" or not checker.rehearsal)
        for backend in [checker.backend, *[checker.mosaic] * both]:
            with checker.check(f"{name}, {backend.implementation('attention')}") as notes:
                _time_attention(checker, backend, small if checker.rehearsal else full_size, shape, notes)


def _check_case(checker: Checker, name: str, case: dict[str, Any], backend: Backend) -> None:
    with checker.check(name) as notes:
        inputs = attention_inputs(**case)
        attend = functools.partial(paged_attention, **_options(case), backend=backend)
        _compare(jax.jit(attend)(*inputs), inputs, case, notes)


def _refusal(checker: Checker, case: dict[str, Any]) -> str | None:
    return why_not_mosaic(
        heads=case.get("heads", 4),
        kv_heads=case.get("kv_heads", 2),
        head_size=case["dim"],
        page_size=case.get("page_size", 16),
        dtype=case.get("dtype", "bfloat16"),
        backend=checker.mosaic,
    )


def _time_write(checker: Checker, tokens: int, shape: dict[str, int], notes: list[str]) -> None:
    arrays = write_inputs(tokens=tokens, kv_heads=shape["kv_heads"], dim=shape["dim"], dtype="bfloat16")
    pool, keys, values, slots = map(jnp.asarray, arrays)
    pools = [jnp.copy(pool) for _ in range(1 if checker.rehearsal else LAYERS)]

    @functools.partial(jax.jit, donate_argnums=0)
    def layers(pools: list[jax.Array], *new: jax.Array) -> list[jax.Array]:
        return [write_kv(each, *new, backend=checker.backend) for each in pools]

    def run() -> list[jax.Array]:
        pools[:] = layers(pools, keys, values, slots)
        return pools

    np.testing.assert_array_equal(_bits(run()[-1]), _bits(jax.jit(write_reference.write_kv)(pool, keys, values, slots)))
    seconds = median_seconds(checker, run) / len(pools)
    moved = 2 * keys[0].nbytes * (tokens + np.count_nonzero(arrays[3] >= 0))
    notes += ["exact", f"{seconds * 1e6:.1f} us", f"{moved / seconds / 1e9:.0f} GB/s"]


def _time_attention(
    checker: Checker, backend: Backend, sequences: list[tuple[int, int]], shape: dict[str, int], notes: list[str]
) -> None:
    inputs = attention_inputs(sequences, max_sequences=256, dtype="bfloat16", **shape)
    window, calls = shape.get("window") or 2**30, 1 if checker.rehearsal else LAYERS
    keys_read = sum(min(length, window + queries - 1) for queries, length in sequences)
    bytes_read = keys_read * 2 * shape["kv_heads"] * shape["dim"] * inputs.pool.dtype.itemsize
    pairs = sum(min(length - back, window) for queries, length in sequences for back in range(queries))
    pools = [jnp.copy(inputs.pool) for _ in range(min(calls, -(-CACHE_BYTES // bytes_read)))]
    attend = jax.jit(functools.partial(paged_attention, **_options(shape), backend=backend))

    @jax.jit
    def layers(q: jax.Array, pools: list[jax.Array], *metadata: Any) -> tuple[jax.Array, jax.Array]:
        first = q = attend(q, pools[0], *metadata)
        for layer in range(1, calls):
            q = attend(q, pools[layer % len(pools)], *metadata)
        return first, q

    run = functools.partial(layers, inputs.q, pools, inputs.page_table, inputs.batch)
    first, last = run()
    _compare(first, inputs, shape, notes)
    seconds = median_seconds(checker, run) / calls
    np.testing.assert_array_equal(_bits(run()[1]), _bits(last), err_msg="a replay gave another result")
    flops = 4 * pairs * shape["heads"] * shape["dim"]
    notes += [
        f"{seconds * 1e6:.1f} us",
        f"{bytes_read / seconds / 1e9:.0f} GB/s",
        f"{flops / seconds / 1e12:.1f} TFLOP/s",
    ]


def _options(case: dict[str, Any]) -> dict[str, Any]:
    return {"scale": case.get("dim", 16) ** -0.5, "window": case.get("window")}


def _compare(got: jax.Array, inputs: AttentionInputs, case: dict[str, Any], notes: list[str]) -> None:
    expected = jax.jit(functools.partial(reference.paged_attention, **_options(case)))(*inputs)
    live = np.asarray(inputs.batch.query_starts)[-1]
    error = np.abs(np.asarray(got, np.float32) - np.asarray(expected, np.float32))[:live].max(initial=0)
    notes.append(f"error {error:.1e}")
    if not error <= TOLERANCE[got.dtype.name]:  # NaN fails too.
        raise AssertionError(f"error {error} is over the {TOLERANCE[got.dtype.name]} allowed in {got.dtype}")


def _bits(array: jax.Array) -> np.ndarray:
    return np.asarray(array).view(np.uint16)
