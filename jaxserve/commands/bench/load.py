"""Sends requests on a schedule, with a limit on how many are open."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from jaxserve.commands.bench.connection import Client
from jaxserve.commands.bench.stream import Outcome, stream


@dataclasses.dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]  # in the order of the requests
    seconds: float
    cpu_seconds: float  # the client's own


def arrival_times(count: int, rate: float, burstiness: float, random: np.random.Generator) -> list[float]:
    """Gaps have a gamma distribution, which at a burstiness of 1 is a Poisson process."""
    if math.isinf(rate):
        return [0.0] * count
    times = np.cumsum(np.ones(count) if math.isinf(burstiness) else random.gamma(burstiness, size=count))
    return (times * (count / rate / (times[-1] or 1))).tolist()  # Every seed then offers the same rate overall.


async def send_all(
    client: Client,
    path: str,
    bodies: Sequence[bytes],
    *,
    time_limit: float,
    concurrency: int | None = None,
    times: Sequence[float] | None = None,
    on_end: Callable[[], object] = lambda: None,
) -> Run:
    """A request's clock starts when it is sent, so waiting for one of the `concurrency` places is not latency."""
    places = asyncio.Semaphore(concurrency or len(bodies))

    async def send(body: bytes) -> Outcome:
        try:
            return await stream(client, path, body, time_limit)
        finally:
            places.release()
            on_end()

    started, cpu_started, tasks = time.perf_counter(), time.thread_time(), []
    async with client, asyncio.TaskGroup() as group:
        for body, due in zip(bodies, times or [0.0] * len(bodies), strict=True):
            if (wait := started + due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            await places.acquire()
            tasks.append(group.create_task(send(body)))
    return Run([task.result() for task in tasks], time.perf_counter() - started, time.thread_time() - cpu_started)
