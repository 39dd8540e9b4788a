"""The work, and what jaxserve aims to reach on it."""

import dataclasses
import re
from typing import Literal

from benchmarks.compare import CompareError

SMOLLM2, QWEN_2B, QWEN_35B = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-2B", "Qwen/Qwen3.5-35B-A3B-FP8"


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    # Over the whole wall time. A rate after the first event would reward a server that holds that event back.
    # Only "later" leaves out the first token's time, where a long prefill would hide the decoding.
    counts: Literal["new", "prompt", "total", "later"] = "new"
    turns: int = 1  # requests in each stream
    model: str = SMOLLM2
    dummy_weights: bool = False
    ratios: tuple[tuple[str, float], ...] = ()  # targets, each against the fastest contender of a family
    h100_goal: float | None = None
    only_for_plot: bool = False


def _cpu(prefix: str, model: str) -> list[Workload]:
    beside = ("transformers", 1.0)
    return [
        Workload(f"{prefix}one-stream", 1, 128, 128, model=model, ratios=(("llama.cpp", 1.0), beside)),
        Workload(f"{prefix}16-streams", 16, 128, 128, model=model, ratios=(("llama.cpp", 1.6), beside)),
        Workload(f"{prefix}prefill", 2, 1024, 1, "prompt", model=model, ratios=(("llama.cpp", 1.8), beside)),
    ]


def _shaped(name: str, streams: int, prompt_tokens: int, new_tokens: int) -> Workload:
    return Workload(name, streams, prompt_tokens, new_tokens, "prompt" if new_tokens == 1 else "new")


_QWEN_2B_GOAL = 0.85 * 3350 / 3.76  # 85% of an H100's GB/s, over the GB of weights that each token reads
DEFAULTS = {
    "cpu": [
        *_cpu("", SMOLLM2),
        Workload("long-context", 1, 4096, 128, "later", ratios=(("llama.cpp", 1.0),)),
        *_cpu("360m-", SMOLLM2.replace("135M", "360M")),
    ],
    "gpu": [
        Workload("2b-one-stream", 1, 128, 1024, "new", 1, QWEN_2B, True, h100_goal=_QWEN_2B_GOAL),
        Workload("2b-saturated", 128, 8192, 1024, "total", 3, QWEN_2B, True, h100_goal=79_000),
        Workload("35b-one-stream", 1, 128, 1024, "new", 1, QWEN_35B, True, h100_goal=1000 / 3),
        Workload("35b-saturated", 128, 8192, 1024, "total", 3, QWEN_35B, True, h100_goal=22_700),
    ],
}
NAMED = {workload.name: workload for each in DEFAULTS.values() for workload in each}
_BETWEEN = [Workload(f"{count}-streams", count, 128, 128, only_for_plot=True) for count in (2, 4, 8)]
CURVE = [NAMED["one-stream"], *_BETWEEN, NAMED["16-streams"]]


def find_workload(name: str) -> Workload:
    if shape := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+([1-9]\d*)", name):
        return _shaped(name, *map(int, shape.groups()))
    if name not in NAMED:
        raise CompareError(f"There is no workload {name}. Choose from {', '.join(NAMED)}, or give a shape: 4x256+32.")
    return NAMED[name]
