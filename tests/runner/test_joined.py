"""A GPU's joined programs and bursts give what a CPU's separate programs do. Here both run on the CPU."""

import dataclasses
import math

import pytest

from devtools.seeded import make_checkpoint
from devtools.server import SMALL
from jaxserve import LLM
from jaxserve.engine.request import Request, Sampling
from jaxserve.runner import shapes
from jaxserve.runner.device import Device
from jaxserve.startup import sized as startup
from tests.support.engines import run
from tests.support.expected import TOLERANCE, check_cases, golden_cases

SAMPLINGS = [
    Sampling(38),
    Sampling(27, temperature=0.9, top_k=5, top_p=0.9, presence_penalty=1, seed=1),
    Sampling(22, temperature=1.2, top_k=70, top_p=0.8, repetition_penalty=1.2, seed=2, logprobs=2),
    Sampling(19, min_tokens=4, withheld_ids=tuple(range(0, 200, 2))),
]
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}}
OPTIONS = SMALL | {"max_num_seqs": 4, "max_model_len": 256, "language_model_only": True}


def like_a_gpu(monkeypatch):
    def open_devices(*arguments, real=startup.open_devices):
        device, mesh = real(*arguments)
        return dataclasses.replace(device, bandwidth=math.inf), mesh

    monkeypatch.setattr(startup, "open_devices", open_devices)
    monkeypatch.setattr(Device, "joins_programs", True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("llama", {}, marks=pytest.mark.heavy),
        pytest.param("llama", NGRAM, marks=pytest.mark.slow),
        pytest.param("gemma4_moe", NGRAM, marks=pytest.mark.heavy),
        pytest.param(
            "qwen3_5",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}},
            marks=pytest.mark.heavy,
        ),
        pytest.param("qwen3_5_moe_fp8", {"tensor_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
)
def test_each_kind_of_sampling_gives_the_same_tokens_alone_and_together(tmp_path, monkeypatch, name, options):
    folder = make_checkpoint(name, tmp_path, draft_head=name == "qwen3_5")
    prompt = golden_cases(name)[0]["prompt_token_ids"][:9]
    requests = [Request(number, prompt, sampling) for number, sampling in enumerate(SAMPLINGS)]
    expected = run(LLM(folder, **OPTIONS)._local.engine, *requests)

    like_a_gpu(monkeypatch)
    monkeypatch.setattr(shapes.Ladder, "doubling", lambda _, largest, __: shapes.Ladder((1, 4, largest)))
    engine = LLM(folder, **OPTIONS | options)._local.engine
    alone = [run(engine, request)[0] for request in requests]
    for got, wanted in zip(alone + run(engine, *requests), expected * 2, strict=True):
        assert got.tokens == wanted.tokens
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=TOLERANCE)
    assert all(max(len(update.token_ids) for update in got.updates) >= 4 for got in alone)
    assert all(program.compiled for program in engine.runner._programs.joined.decode.values())


@pytest.mark.slow
@pytest.mark.triton
def test_warming_up_runs_every_program_within_the_kernels_bounds_and_changes_no_reply(seeded):
    llm = LLM(seeded("qwen3_5"), kernels="interpret", **OPTIONS | {"max_num_batched_tokens": 16})
    runner = llm._local.engine.runner
    runner.warm_up()  # It compiles on first need, so what it has compiled it has run.
    assert [program for program in runner._programs.all() if set(program.compiled) != set(program.sizes)] == []
    check_cases(llm, golden_cases("qwen3_5")[:2], ignore_eos=True)
    assert runner.compilations == 0
