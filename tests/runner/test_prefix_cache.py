"""Prefix hits on real caches. tests/engine has the bookkeeping, and test_traffic.py the equivalence."""

import random

import pytest

from devtools.server import SMALL, as_flags
from jaxserve import LLM, SamplingParams
from tests.support.server import running_server

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
PAGE = 16


def random_tokens(seed, count):
    return random.Random(seed).choices(range(7, 300), k=count)


def warm_and_cold(llm, tokens):
    """Returns the tokens that were cached, having checked the reply against one with a salt of its own."""
    prompts = {"prompt_token_ids": tokens}, {"prompt_token_ids": tokens, "cache_salt": str(hash(tuple(tokens)))}
    warm, cold = (llm.generate(prompt, GREEDY, use_tqdm=False)[0] for prompt in prompts)
    assert (warm.outputs[0].token_ids, cold.num_cached_tokens) == (cold.outputs[0].token_ids, 0)
    assert warm.outputs[0].cumulative_logprob == pytest.approx(cold.outputs[0].cumulative_logprob, abs=1e-3)
    return warm.num_cached_tokens


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe"])
def test_prompts_that_part_after_600_tokens_share_them_by_the_third(seeded, name):  # fault P2
    llm = LLM(seeded(name), **SMALL)
    cached = [warm_and_cold(llm, random_tokens(0, 600) + random_tokens(seed, 20)) for seed in (1, 2, 3)]
    assert (cached[0], cached[2]) == (0, 592)


def test_the_cache_can_be_turned_off(seeded):
    llm = LLM(seeded("llama"), enable_prefix_caching=False, **SMALL)
    assert [warm_and_cold(llm, random_tokens(0, 50)) for _ in range(2)] == [0, 0]


def test_a_cached_prompt_is_still_scored_whole(llm):
    prompt, scored = {"prompt_token_ids": random_tokens(4, 50)}, SamplingParams(max_tokens=1, prompt_logprobs=0)
    first, again = (llm.generate(prompt, scored, use_tqdm=False)[0] for _ in range(2))
    assert (len(again.prompt_logprobs), again.prompt_logprobs) == (50, first.prompt_logprobs)
    assert warm_and_cold(llm, prompt["prompt_token_ids"]) == 48


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize("thinking", [False, True])
def test_each_of_ten_turns_recomputes_the_last_reply_the_new_message_and_a_page(shared_models, name, thinking):
    llm = LLM(shared_models / "tiny" / name, **SMALL)
    tokenizer, options = llm.get_tokenizer(), {"chat_template_kwargs": {"enable_thinking": thinking}, "use_tqdm": False}
    messages, history = [], None
    for turn in range(10):
        messages.append({"role": "user", "content": f"Tell me more about the number {turn}." + " Please." * turn})
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True), **options)
        if history:  # All that follows the last turn's own message is its reply and the new message.
            assert result.prompt_token_ids[: len(history)] == history
            assert len(history) - result.num_cached_tokens <= PAGE
        rendered = tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=thinking)
        history = tokenizer.encode(rendered, add_special_tokens=False)
        messages.append({"role": "assistant", "content": f"It is {turn}. " * 5, "reasoning_content": "Let me think."})
    (cold,) = llm.generate({"prompt_token_ids": result.prompt_token_ids, "cache_salt": "cold"}, GREEDY, use_tqdm=False)
    assert result.outputs[0].token_ids[:12] == cold.outputs[0].token_ids


def test_usage_and_metrics_count_the_hits_and_samples_share_their_prompt(seeded):
    with running_server(seeded("qwen3_5"), *as_flags(SMALL), "--enforce-eager") as server:

        def cached(**more):
            usage = server.post("/v1/completions", prompt=random_tokens(0, 70), max_tokens=2, **more)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached(n=3), cached(), cached(cache_salt="mine"), cached(cache_salt="mine")] == [0, 64, 0, 64]
        assert server.metric("prefix_cache_queries_total") == 6 * 70
        assert server.metric("prefix_cache_hits_total") == 4 * 64
