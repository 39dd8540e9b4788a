"""How the speed steps time a kernel."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from gpu_check.worker import Checker

LAYERS = 8  # calls in one timed program, so that they replay from a command buffer as a model's do
CACHE_BYTES = 256 << 20  # Timed calls take turns over this much memory, which no L2 cache holds.


def median_seconds(checker: Checker, run: Callable[[], Any]) -> float:
    """The median time of one call, over rounds of calls that are queued without waiting."""
    rounds, calls = (1, 1) if checker.rehearsal else (5, 20)
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        for _ in range(calls):
            result = run()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - started) / calls)
    return statistics.median(times)
