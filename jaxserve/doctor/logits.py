"""The whole model, twice over one copy of its weights.

The fast path generates as the server does: the chosen kernels, a prefill, then decodes and drafts through the caches.
The reference path scores the same tokens in a single step, with no custom kernel.
"""

import dataclasses
import gc

import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.doctor.report import Report, rounded
from jaxserve.engine.engine import Engine
from jaxserve.engine.request import Request, Sampling, TokenScore, Update
from jaxserve.errors import GenerationError
from jaxserve.runner.kernel_check import PLEASE_REPORT
from jaxserve.runner.startup import Setup
from pallas_kernels.backend import Backend

_NEW_TOKENS = 16
_COMPARED, _LOOKED_UP = 5, 20  # The fast path's likeliest tokens are looked up among more of the reference's.
# In nats, on average. Logits reach about 32, so this is an epsilon of the largest; float32 has the kernels' 1e-4.
_TOLERANCE = {jnp.dtype("bfloat16"): 32 * 2**-7, jnp.dtype("float16"): 32 * 2**-10, jnp.dtype("float32"): 32 * 1e-4}


def for_one_request(config: EngineConfig, prompt_tokens: int) -> EngineConfig:
    return dataclasses.replace(
        config,
        max_model_len=prompt_tokens + _NEW_TOKENS + 1,  # type: ignore[arg-type]
        max_num_seqs=1,
        max_num_batched_tokens=None,
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=None,
        enable_prefix_caching=False,
        max_logprobs=_LOOKED_UP,
    )


def check_logits(report: Report, setup: Setup, prompt: list[int]) -> None:
    setup.load_weights()
    fast = _run(setup, prompt, Sampling(_NEW_TOKENS, logprobs=_COMPARED, prompt_logprobs=_COMPARED), "fast")
    reply = [token for update in fast for token in update.token_ids]
    scores = [*(fast[0].prompt_scores or ()), *(score for update in fast for score in update.scores or ())]
    plain = setup.using(Backend("xla", setup.device.backend.capability))
    expected = _run(plain, prompt + reply, Sampling(0, prompt_logprobs=_LOOKED_UP), "reference")[0].prompt_scores or []
    gaps = np.array([_gaps(*pair) for pair in zip(scores, expected, strict=True)])

    allowed, errors = _TOLERANCE[setup.model.dtype], {"prefill": gaps[: len(prompt)], "decode": gaps[len(prompt) :]}
    failed = [phase for phase, each in errors.items() if not each.mean() <= allowed]
    report.sections["logits"] = {
        "ok": not failed,
        **{f"{phase}_error": rounded(each.mean()) for phase, each in errors.items()},
        "tolerance": rounded(allowed),
        "largest_error": rounded(gaps.max()),
    }
    if failed:
        report.fail(
            "logits",
            f"In {' and '.join(failed)}, the fast path's log-probabilities are more than {allowed:g} from the "
            "reference path's, on average. Run again with --kernels xla, then without any --speculative-config, and "
            f"serve with the flags that pass. {PLEASE_REPORT}",
        )


def _run(setup: Setup, prompt: list[int], sampling: Sampling, path: str) -> list[Update]:
    gc.collect()  # The other path's caches
    engine, updates = Engine(setup.start_runner(warm_up=False), setup.capacity, setup.model.vocab_size), []
    engine.add(Request(0, prompt, sampling))
    while engine.busy:
        updates += engine.step()
    if updates[-1].error:
        raise GenerationError(f"On the {path} path: {updates[-1].error}")
    return updates


def _gaps(fast: TokenScore, reference: TokenScore) -> list[float]:
    """A token that the reference does not list is at most as likely as the last that it does."""
    listed, least = dict(zip(reference.top_ids, reference.top_logprobs, strict=True)), reference.top_logprobs[-1]
    pairs = zip(fast.top_ids, fast.top_logprobs, strict=True)
    return [abs(own - listed[token]) if token in listed else max(own - least, 0) for token, own in pairs]
