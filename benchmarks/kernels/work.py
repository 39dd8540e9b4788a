"""The least that any implementation of a call must compute and move."""

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.sample import Step


class Work(NamedTuple):
    flops: float
    bytes_moved: float


def least_work(call: Any, step: Step, inputs: Any = (), results: Any = ()) -> Work:
    """Unless an operation uses only a part of them, each input is read once and each result written once."""
    (counts, lengths), tokens, itemsize = np.int64(step.sequences()), step.live, call.dtype.itemsize
    states = len(counts) + (counts < lengths).sum()  # Each sequence writes its own, and all but the new ones read it.
    match call.operation:
        case "attention":
            window = call.window or 2**30
            keys = np.minimum(lengths, window + counts - 1).sum()
            pairs = sum(
                np.minimum(end - np.arange(count), window).sum() for count, end in zip(counts, lengths, strict=True)
            )
            moved = keys * call.kv_heads * call.cache_dtype.itemsize + tokens * call.heads * itemsize
            return Work(4 * pairs * call.heads * call.head_size, 2 * moved * call.head_size)
        case "kv_write":
            queries, written = call.heads.queries, 2 * call.kv_heads * bool(call.heads.projects)
            return Work(
                0, tokens * call.head_size * ((2 * queries + written) * itemsize + written * call.cache_dtype.itemsize)
            )
        case "causal_conv":
            return Work(0, call.channels * ((2 * tokens + call.taps) * itemsize + states * (call.taps - 1) * 4))
        case "gated_delta":  # A token has three products with the state.
            outputs = call.heads * call.value_size
            state, gate = outputs * call.key_size, outputs * (call.eps is not None)
            token_bytes = (call.channels + gate + outputs) * itemsize + 8 * call.heads
            return Work(6 * tokens * state, tokens * token_bytes + states * 4 * state)
        case "moe":  # Experts count by the share that an even choice would reach.
            chosen = call.top_k / (1 + call.partial)
            reached = 1 - (1 - min(chosen / call.experts, 1)) ** tokens
            moved = reached * size_of(inputs[3:5]) + size_of((inputs[0], results))
            return Work(2 * tokens * chosen * 3 * call.dim * call.width, moved)
        case "lora":  # Each row reaches at most one group.
            rows, factors = tokens * call.repeats, size_of(inputs[1:3]) / call.groups
            moved = min(rows, call.groups) * factors + size_of((inputs[0], results))
            return Work(2 * rows * factors / itemsize, moved)
    products = getattr(call, "outputs", 0) * getattr(call, "inputs", 0)
    return Work(2 * tokens * products, size_of((inputs, results)))


def size_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))
