"""Other libraries' ways to do an operation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernels.timing import Problem, Program, cold, within
from pallas_kernels.paged_attention.check import AttentionCall
from pallas_kernels.sample import row_error


def rivals_of(problem: Problem, *, is_rehearsal: bool) -> dict[str, Callable[[], Program]]:
    call, counts = problem.call, problem.step.sequences()[0]
    if type(call) is AttentionCall and not (call.two_way or call.cache) and (len(counts) == 1 or counts.max() == 1):
        # A rehearsal has no cuDNN, so JAX's other implementation of the same call stands in.
        library, name = ("xla", "stand-in for cuDNN") if is_rehearsal else ("cudnn", "cuDNN")
        return {name: lambda: _unpaged(problem, library)}
    if hasattr(call, "outputs") and hasattr(call, "inputs"):
        return {f"XLA's product in {call.dtype}": lambda: _plain_product(problem)}
    return {}


def _plain_product(problem: Problem) -> Program:
    """What a layer with 16-bit weights would launch: cuBLAS, or a kernel of XLA's own."""
    call, x = problem.call, problem.inputs[0]
    weight = jax.random.normal(jax.random.key(0), (call.outputs, call.inputs), x.dtype) * call.inputs**-0.5
    expected = jnp.matmul(x.astype(jnp.float32), weight.T.astype(jnp.float32), precision="highest")
    own = [(x, each) for each in cold(weight, weight.nbytes, problem.layers)]
    return Program(lambda x, weight: x @ weight.T, own, (), lambda y: within(row_error(y, expected), call.tolerance))


def _unpaged(problem: Problem, library: str) -> Program:
    """JAX's own attention, for decodes or one whole prompt. The keys that it needs are put in order beforehand."""
    (q, pool, table, batch, *_), call, (counts, lengths) = problem.inputs, problem.call, problem.step.sequences()
    pool, table, rows = map(np.asarray, (pool, table, batch.table_rows))
    window, queries = call.window, int(counts[0])
    seen = [np.arange(max(length - window, 0) if window and queries == 1 else 0, length) for length in lengths]
    cache = np.zeros((len(seen), max(map(len, seen)), 2, call.kv_heads, call.head_size), pool.dtype)
    for number, keys in enumerate(seen):
        cache[number, : len(keys)] = pool[table[rows[number], keys // call.page_size], :, :, keys % call.page_size]

    def attend(q: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array) -> jax.Array:
        masks: dict[str, Any] = {"query_seq_lengths": jnp.ones_like(lengths), "key_value_seq_lengths": lengths}
        if queries > 1:
            masks = {"is_causal": True, "local_window_size": window and (window - 1, 0)}
        batched = q.reshape(len(seen), queries, *q.shape[1:])
        out = jax.nn.dot_product_attention(batched, keys, values, scale=call.scale, implementation=library, **masks)
        return out.reshape(q.shape)

    caches = cold((jnp.asarray(cache[:, :, 0]), jnp.asarray(cache[:, :, 1])), cache.nbytes, problem.layers)
    return Program(attend, [(q, *each) for each in caches], (np.array(list(map(len, seen)), np.int32),), problem.check)
