"""The `images` cases of the tiny checkpoints in `../shared`, with everything that must not change an answer."""

import os
from pathlib import Path

import pytest

from jaxserve import LLM
from tests.support.expected import TINY
from tests.support.images import check_image_cases, tiny_image_cases

MULTIMODAL = [name for name in TINY if name.startswith(("qwen3_5", "gemma4"))]
CHUNKED = {"max_num_batched_tokens": 32}
MODES = {
    "whole": {"max_num_batched_tokens": 512},
    "chunked": CHUNKED,
    "drafts": CHUNKED | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}},
    "two devices": CHUNKED | {"tensor_parallel_size": 2},
}
IN_CI = [("qwen3_5", "chunked", "native"), ("gemma4", "chunked", "native")]


def matrix():
    ways = "native", "xla", "interpret"
    for case in ((name, mode, kernels) for kernels in ways for name in MULTIMODAL for mode in MODES):
        name, mode, kernels = case
        if mode != "drafts" or name.startswith("qwen"):
            marks = [pytest.mark.slow if case in IN_CI else pytest.mark.heavy]
            yield pytest.param(*case, marks=marks + [pytest.mark.triton] * (kernels == "interpret"))


@pytest.mark.parametrize(("name", "mode", "kernels"), list(matrix()))
def test_float32_gives_the_expected_cases_and_does_again_from_the_cache(shared_models, name, mode, kernels):
    folder = Path(os.environ.get("JAXSERVE_TINY", shared_models / "tiny")) / name
    limits = {"max_num_seqs": 4, "max_model_len": 256, "num_gpu_blocks_override": 64}
    llm, cases = LLM(folder, dtype="float32", kernels=kernels, **limits, **MODES[mode]), tiny_image_cases(folder)
    check_image_cases(llm, cases)
    assert any(result.num_cached_tokens > 64 for result in check_image_cases(llm, cases))
