"""Measures the host's work for docs/performance.md. It needs no GPU. Keep the machine idle.

`step` runs a GPU's decode step on the null driver. `stream` runs the server in front of a runner that answers at once.

.venv/bin/python -m benchmarks.host stream
.venv/bin/python -m benchmarks.host step MODEL [--cards N] [--options JSON]
"""

import argparse
import asyncio
import functools
import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np

from devtools import null_driver
from devtools.instant_runner import STEP_SECONDS
from devtools.null_driver.steps import GREEDY, SAMPLED, count_steps
from devtools.server import SMOLLM2, running_server, spawned
from jaxserve.commands.bench.connection import Client
from jaxserve.commands.bench.load import send_all

CLIENTS, ROUNDS = 256, 5


def step(model: str, cards: int, options: dict[str, object]) -> None:
    cases = [(streams, sampling) for streams in (1, 64, 256) for sampling in (GREEDY, SAMPLED)]
    with tempfile.TemporaryDirectory() as folder:
        env, options = null_driver.environment(folder, "h100", cards), options | {"tensor_parallel_size": cards}
        for (streams, sampling), spent in zip(cases, count_steps(model, env, options, cases, ROUNDS), strict=True):
            figures = ", ".join(f"{name} {figure:.3g}" for name, figure in spent.items())
            ratio = spent["host ms"] / spent["yardstick ms"]
            print(f"{streams} {'greedy' if sampling is GREEDY else 'sampled'}: {figures}; {ratio:.1f} yardsticks")


def stream_rate(url: str, words: int, new_tokens: int) -> str:
    def body(client: int) -> bytes:
        messages = [{"role": "user", "content": f"{client} {time.time()}" + " word" * words}]
        fields = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        return json.dumps(fields | {"messages": messages, "max_tokens": new_tokens}).encode()

    run = asyncio.run(send_all(Client(url), "/v1/chat/completions", list(map(body, range(CLIENTS))), time_limit=300))
    assert all(not each.failure and each.usage.completion_tokens == new_tokens for each in run.outcomes)
    gaps = np.concatenate([np.diff(each.arrivals) for each in run.outcomes]) * 1e3
    rate, gap = CLIENTS * new_tokens / run.seconds, statistics.median(gaps)
    return (
        f"{rate:,.0f} tokens a second; between tokens {gap:.1f} ms at the median, {np.quantile(gaps, 0.99):.0f} at p99"
    )


def stream() -> None:
    """Once with a runner that outruns the server, and once at the pace of a GPU that makes 25,600 tokens a second."""
    start = functools.partial(spawned, program=[sys.executable, "-m", "devtools.instant_runner"])
    for seconds in (0, 0.01):
        env = os.environ | {STEP_SECONDS: str(seconds)}
        with running_server(SMOLLM2, "--disable-uvicorn-access-log", env=env, start=start) as server:
            stream_rate(server.url, 100, 16)
            for words, new_tokens in ((100, 1000), (100, 4000))[: 1 if seconds else 2]:
                rate = stream_rate(server.url, words, new_tokens)
                print(f"steps of {seconds * 1e3:g} ms, replies of {new_tokens}: {rate}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("stream")
    on_null_driver = parts.add_parser("step")
    on_null_driver.add_argument("model", help="an id or a folder; no weights are read")
    on_null_driver.add_argument("--cards", type=int, default=1)
    on_null_driver.add_argument("--options", type=json.loads, default={}, help="for LLM")
    given = parser.parse_args()
    stream() if given.part == "stream" else step(given.model, given.cards, given.options)
