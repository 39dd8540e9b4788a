"""Sends ten times the usual prompt, queue and reply to a real server, for docs/performance.md.

    .venv/bin/python -m benchmarks.scale [SEEDED_CHECKPOINT...]

The checkpoints are tiny, so that any cost other than arithmetic stands out. Keep the machine otherwise idle.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import psutil

from devtools.seeded import make_checkpoint
from devtools.server import Server, running_server
from jaxserve.commands.bench.connection import Client
from jaxserve.commands.bench.load import Run, send_all
from jaxserve.commands.bench.stream import Outcome, stream
from jaxserve.models import build_model
from jaxserve.models.base import CausalLM

ROUTE, CHUNK, LONGEST, ROUNDS = "/v1/completions", 512, 32768, 3
CASES = {  # requests, tokens in and tokens out: the usual, then ten times it
    "prompt": [(1, 2000, 1), (1, 20_000, 1)],
    "queue": [(200, 128, 16), (2000, 128, 16)],
    "reply": [(1, 16, 1000), (1, 16, 10_000)],
}
random = np.random.default_rng(0)


def body(prompt_tokens: int, new_tokens: int) -> bytes:
    fields = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "temperature": 0}
    prompt = random.integers(256, size=prompt_tokens).tolist()
    return json.dumps(fields | {"prompt": prompt, "max_tokens": new_tokens}).encode()


def run(server: Server, requests: int, prompt_tokens: int, new_tokens: int) -> Run:
    bodies = [body(prompt_tokens, new_tokens) for _ in range(requests)]
    result = asyncio.run(send_all(Client(server.url), ROUTE, bodies, time_limit=600))
    for outcome in result.outcomes:
        assert not outcome.failure, outcome.failure
        assert (outcome.usage.prompt_tokens, outcome.usage.completion_tokens) == (prompt_tokens, new_tokens)
    return result


def arithmetic(model: CausalLM, requests: int, prompt_tokens: int, new_tokens: int) -> int:
    """The layers' multiplications. Every expert is counted, which makes its growth look smaller, not larger."""
    keys = np.arange(1, prompt_tokens + new_tokens)
    total = len(keys) * sum(weight.size for weight in jax.tree.leaves(model.model.layers))
    for style in (layer.self_attn.style for layer in model.model.layers if hasattr(layer, "self_attn")):
        total += 2 * style.heads * style.cache.head_dim * keys.clip(max=style.cache.window).sum()
    return requests * total


def resident_megabytes(server: Server) -> float:
    return sum(each.memory_info().rss for each in (psutil.Process(server.process.pid), server.engine)) / 1e6


async def stream_beside_prefill(url: str) -> tuple[Outcome, Outcome]:
    async with Client(url) as client:
        running = asyncio.create_task(stream(client, ROUTE, body(16, 1000), 600))
        await asyncio.sleep(0.1)
        return await stream(client, ROUTE, body(20_000, 1), 600), await running


def measure(name: str, folder: Path) -> None:
    config = json.loads((make_checkpoint(name, folder) / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = LONGEST
    (folder / "config.json").write_text(json.dumps(config))
    model = build_model(config)
    with running_server(folder, f"--max-num-batched-tokens={CHUNK}", "--disable-uvicorn-access-log") as server:
        for case, shapes in CASES.items():
            run(server, *shapes[0])
            before = resident_megabytes(server)
            rounds = [[run(server, *shape).seconds for shape in shapes] for _ in range(ROUNDS)]
            usual, large = np.median(rounds, axis=0)
            growth = resident_megabytes(server) - before
            work = arithmetic(model, *shapes[1]) / arithmetic(model, *shapes[0])
            figures = f"{usual:.2f} s, then {large:.2f} s: {large / usual:.1f} times, for {work:.1f} of arithmetic"
            print(f"{name}, {case}: {figures}; memory {growth:+.0f} MB on {before:.0f}", flush=True)
        prefill, running = asyncio.run(stream_beside_prefill(server.url))
        during = [moment for moment in running.arrivals if prefill.sent < moment < prefill.finished]
        gaps, chunks = np.diff([prefill.sent, *during, prefill.finished]) * 1e3, -(-20_000 // (CHUNK - 1))
        print(
            f"{name}, a stream beside {chunks} chunks of {gaps.sum() / chunks:.0f} ms on average: "
            f"{len(during)} tokens, with a longest gap of {gaps.max():.0f} ms",
            flush=True,
        )


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    for checkpoint in sys.argv[1:] or ["qwen3_5", "gemma4_moe"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(checkpoint, Path(scratch))
