"""Every architecture against transformers, on both CPU paths and on the Triton kernels' own source."""

import numpy as np
import pytest

from devtools.seeded import ARCHITECTURES
from devtools.server import SMALL
from jaxserve import LLM, SamplingParams
from tests.support.expected import check_cases, golden_cases, own_logprobs

OPTIMISED = "llama", "qwen3_moe"  # The talking checkpoints and SmolLM2 are too.
XLA_IN_CI = "gemma4_moe", "qwen3_5_moe_fp8"
SLOWLY_INTERPRET = pytest.param("interpret", marks=[pytest.mark.triton, pytest.mark.slow])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.optimised] * (name in OPTIMISED)) for name in ARCHITECTURES]
)
def test_seeded_checkpoints_give_their_goldens(seeded, name):
    check_cases(LLM(seeded(name), **SMALL), golden_cases(name), ignore_eos=True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (name not in XLA_IN_CI)) for name in ARCHITECTURES]
)
def test_xlas_operations_give_them_too(seeded, name):
    check_cases(LLM(seeded(name), kernels="xla", **SMALL), golden_cases(name), ignore_eos=True)


@pytest.mark.triton
def test_the_triton_source_gives_them_too(seeded):
    """`scripts/full-check tiny` does this for every architecture."""
    check_cases(
        LLM(seeded("qwen3_sliding"), kernels="interpret", **SMALL), golden_cases("qwen3_sliding"), ignore_eos=True
    )


def test_smollm2_gives_transformers_greedy_tokens(smollm2):
    llm, cases = LLM(smollm2, dtype="float32"), golden_cases("smollm2")
    assert [len(case["output_token_ids"]) for case in cases] == [64] * 8
    check_cases(llm, cases, ignore_eos=True)
    rendered = llm.chat([case["messages"] for case in cases], SamplingParams(max_tokens=1), use_tqdm=False)
    assert [result.prompt_token_ids for result in rendered] == [case["prompt_token_ids"] for case in cases]


def test_seeded_requests_give_the_same_bits_alone_and_together(smollm2):
    """In bfloat16. Together, prompts are cut into other chunks, and steps have other sizes."""
    llm = LLM(smollm2, max_model_len=256, max_num_seqs=16, max_num_batched_tokens=128, enable_prefix_caching=False)
    text = [token for case in golden_cases("smollm2") for token in case["prompt_token_ids"] + case["output_token_ids"]]
    prompts = [{"prompt_token_ids": text[40 * n :][: 3 + n * n]} for n in range(12)]
    params = [SamplingParams(temperature=1, seed=n, max_tokens=10 + n, ignore_eos=True, logprobs=0) for n in range(12)]

    def run(*requests):
        replies = (result.outputs[0] for result in llm.generate(*requests, use_tqdm=False))
        return [(reply.token_ids, own_logprobs(reply.token_ids, reply.logprobs)) for reply in replies]

    assert run(prompts, params) == [run(*request)[0] for request in zip(prompts, params, strict=True)]


@pytest.mark.heavy
@pytest.mark.triton
def test_smollm2_gives_the_same_tokens_on_the_triton_source(smollm2):
    case = golden_cases("smollm2")[0]
    short = case | {key: case[key][:8] for key in ("output_token_ids", "output_logprobs")}
    check_cases(LLM(smollm2, dtype="float32", kernels="interpret", max_model_len=128), [short], ignore_eos=True)


@pytest.mark.parametrize("kernels", ["native", pytest.param("xla", marks=pytest.mark.optimised), SLOWLY_INTERPRET])
@pytest.mark.parametrize(("dtype", "mantissa_bits"), [("auto", 8), ("float16", 11)])
def test_16_bit_types_are_off_by_rounding_only(seeded, dtype, mantissa_bits, kernels):
    case = golden_cases("qwen3")[-1]
    llm = LLM(seeded("qwen3"), kernels=kernels, **SMALL | {"dtype": dtype, "max_num_batched_tokens": 128})
    (result,) = llm.generate(
        {"prompt_token_ids": case["prompt_token_ids"]}, SamplingParams(max_tokens=1, prompt_logprobs=0)
    )
    scored = own_logprobs(result.prompt_token_ids, result.prompt_logprobs)
    error = np.abs(np.subtract(scored[1:], case["prompt_logprobs"][1:])).mean()
    assert 0.5 < error * 2**mantissa_bits < 16  # The lower bound shows that the narrow type was really used.
