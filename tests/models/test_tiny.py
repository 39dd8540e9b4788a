"""The tiny checkpoints in `../shared`, which are in the published formats. JAXSERVE_TINY names another set."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams, StartupError
from tests.support.expected import TINY, check_cases, golden, own_logprobs

MOE = [name for name in TINY if "moe" in name]
IN_CI = "llama", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_fp8", "gemma4_moe", "gemma4_e2b"  # The rest repeat these.
NATIVE = pytest.param("native", marks=pytest.mark.slow)
HEAVY_NATIVE, XLA = (pytest.param(name, marks=pytest.mark.heavy) for name in ("native", "xla"))
INTERPRET = pytest.param("interpret", marks=[pytest.mark.triton, pytest.mark.heavy])


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text())


def check_expected_cases(shared_models, name, **options):
    folder = Path(os.environ.get("JAXSERVE_TINY", shared_models / "tiny")) / name
    expected = read_expected(folder)
    cases = [case for case in expected["completions"] + expected["chats"] if "template_error" not in case]
    check_cases(LLM(folder, dtype="float32", max_num_seqs=16, **options), cases)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.heavy] * (name not in IN_CI)) for name in TINY])
@pytest.mark.parametrize("kernels", [NATIVE, XLA, INTERPRET])
def test_float32_gives_the_expected_cases(shared_models, name, kernels):
    # Compiling is most of the cost. Past 32 tokens XLA's products take another form, which 64 reaches.
    most = None if kernels == "interpret" else 64
    check_expected_cases(shared_models, name, kernels=kernels, max_num_batched_tokens=most)


@pytest.mark.parametrize(("name", "experts"), [(name, "sliced") for name in TINY] + [(name, "whole") for name in MOE])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kernels", [HEAVY_NATIVE, XLA, INTERPRET])
def test_so_does_a_split_model(shared_models, name, experts, size, kernels):
    split = {"tensor_parallel_size": size, "enable_expert_parallel": experts == "whole"}
    # Compiling is most of the cost, unless it is interpreted, so it gets a short ladder.
    check_expected_cases(
        shared_models, name, kernels=kernels, max_num_batched_tokens=None if kernels == "interpret" else 32, **split
    )


@pytest.mark.parametrize("name", TINY)
def test_none_divides_between_three_devices(shared_models, name):
    with pytest.raises(StartupError, match="The sizes that work are 1, 2, 4"):
        LLM(shared_models / "tiny" / name, tensor_parallel_size=3)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("kernels", [HEAVY_NATIVE, XLA, INTERPRET])
def test_bfloat16_is_off_by_at_most_twice_what_transformers_is(shared_models, name, kernels):
    folder = shared_models / "tiny" / name
    cases = read_expected(folder)["completions"]
    llm = LLM(folder, dtype="bfloat16", kernels=kernels, max_num_seqs=16, max_num_batched_tokens=1024)
    prompts = [{"prompt_token_ids": case["prompt_token_ids"]} for case in cases]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    ours = [value for result in results for value in own_logprobs(result.prompt_token_ids, result.prompt_logprobs)[1:]]
    error = np.abs(np.subtract(ours, [value for case in cases for value in case["prompt_logprobs"][1:]])).mean()
    print(f"{name} on {kernels}: {error / golden('bfloat16_errors')[name]:.2f} times transformers' error")
    assert error <= 2 * golden("bfloat16_errors")[name]
