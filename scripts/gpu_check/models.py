"""Steps that run a seeded checkpoint end to end on the Triton kernels."""

import functools
import json
import tempfile

import numpy as np

import jaxserve
from gpu_check import ROOT
from gpu_check.worker import Checker
from tests.support import seeded

LOGPROB_TOLERANCE = 1e-3
ENGINE = {"max_model_len": 512, "max_num_seqs": 8, "num_gpu_blocks_override": 96}


def architecture(checker: Checker, name: str) -> None:
    cases = json.loads((ROOT / "tests/goldens" / f"{name}.json").read_text(encoding="utf-8"))["cases"]
    prompts = [case["prompt_token_ids"] for case in cases]
    # The long prompt is chunked, and on a GPU its decodes are split. A rehearsal compiles fewer sizes of step.
    kernels, chunk = checker.backend.name, 32 if checker.rehearsal else 256
    with tempfile.TemporaryDirectory() as directory:
        folder = seeded.make_checkpoint(name, directory)

        @functools.cache
        def load(kernels: str, dtype: str) -> jaxserve.LLM:
            return jaxserve.LLM(model=str(folder), kernels=kernels, dtype=dtype, max_num_batched_tokens=chunk, **ENGINE)

        with checker.check("float32 against transformers") as notes:
            tokens, logprobs = _generate(load(kernels, "float32"), prompts, len(cases[0]["output_token_ids"]))
            np.testing.assert_array_equal(tokens, [case["output_token_ids"] for case in cases])
            error = np.abs(logprobs - [case["output_logprobs"] for case in cases]).max()
            notes += ["the same tokens", f"logprob error {error:.1e}"]
            if not error <= LOGPROB_TOLERANCE:
                raise AssertionError(f"the logprob error is over {LOGPROB_TOLERANCE}")

        # Rounding may change a greedy token, so the other engines score the tokens that the kernels chose.
        with checker.check("bfloat16 against the xla path") as notes:
            prompts.append((seeded.random_bits("gpu-check", chunk + 44) % 256).tolist())
            tokens, logprobs = _generate(load(kernels, "bfloat16"), prompts, 8)
            truth = _score(load(kernels, "float32"), prompts, tokens)
            error = np.abs(logprobs - truth).mean()
            xla_error = np.abs(_score(load("xla", "bfloat16"), prompts, tokens) - truth).mean()
            notes.append(f"mean logprob error against float32 {error:.1e}, and {xla_error:.1e} with xla")
            if not error <= 2 * xla_error:
                raise AssertionError("the kernels' error is over twice that of the xla path")


def _generate(llm: jaxserve.LLM, prompts: list[list[int]], count: int) -> tuple[list[list[int]], np.ndarray]:
    """Each prompt's greedy tokens, and their logprobs."""
    params = jaxserve.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    replies = [result.outputs[0] for result in results]
    logprobs = [[at[token].logprob for token, at in zip(r.token_ids, r.logprobs, strict=True)] for r in replies]
    return [list(reply.token_ids) for reply in replies], np.array(logprobs)


def _score(llm: jaxserve.LLM, prompts: list[list[int]], replies: list[list[int]]) -> np.ndarray:
    """The logprobs of each reply's tokens after its prompt."""
    params = jaxserve.SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    texts = [{"prompt_token_ids": prompt + reply} for prompt, reply in zip(prompts, replies, strict=True)]
    results = llm.generate(texts, params, use_tqdm=False)
    return np.array(
        [
            [at[token].logprob for token, at in zip(reply, result.prompt_logprobs[-len(reply) :], strict=True)]
            for reply, result in zip(replies, results, strict=True)
        ]
    )
