"""What clients see of the prefix cache, priorities and drafts."""

import contextlib

import pytest

from devtools.server import as_flags
from jaxserve import SamplingParams
from tests.support.server import QUICK_LLAMA, running_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def drafting(seeded):
    options = {
        "scheduling_policy": "priority",
        "speculative_config": '{"method":"ngram","num_speculative_tokens":3,"adaptive":false}',
    }
    with running_server(seeded("llama"), *QUICK_LLAMA, *as_flags(options)) as server:
        yield server


def test_usage_and_metrics_report_hits_and_a_salt_prevents_them(server):
    def cached(salt, **more):
        usage = server.post(COMPLETIONS, **{"prompt": [9] * 70, "max_tokens": 1, "cache_salt": salt} | more)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    names = ("prefix_cache_queries_total", "prefix_cache_hits_total")
    before = [server.metric(name) for name in names]
    assert [cached("one"), cached("one"), cached("two")] == [0, 64, 0]
    assert [server.metric(name) - start for name, start in zip(names, before, strict=True)] == [210, 64]
    assert cached("one", prompt=[[9] * 70, [9] * 40], n=3) == 64 + 32


def test_the_library_reports_hits_and_takes_a_salt(llm):
    def cached(salt):
        (output,) = llm.generate({"prompt_token_ids": [9] * 70, "cache_salt": salt}, SamplingParams(max_tokens=1))
        return output.num_cached_tokens

    assert [cached("one"), cached("one"), cached("two")] == [0, 64, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("priority", "overtakes"), [(-1, True), (0, False)])
def test_a_lower_priority_number_overtakes_the_queue(drafting, priority, overtakes):
    ask = {"messages": HELLO, "ignore_eos": True, "stream": True}
    drafting.wait_until_idle()
    with contextlib.ExitStack() as stack:
        with drafting.engine_paused():
            _, late = (
                stack.enter_context(drafting.http.stream("POST", CHAT, json=ask | fields))
                for fields in ({"n": 80, "max_tokens": 30}, {"max_tokens": 1, "priority": priority})
            )
        late.read()
        assert (drafting.metric("num_requests_waiting") > 0) == overtakes


@pytest.mark.slow
def test_drafts_are_counted_and_a_stop_string_cuts_a_group_of_tokens(drafting, server):
    ask = {"prompt": "abc" * 9, "guided_regex": "(abc){12}!", "stop": "abc" * 8 + "a", "max_tokens": 60, "logprobs": 0}
    ask |= {"temperature": 0, "return_token_ids": True}
    drafted, plain = drafting.post(COMPLETIONS, **ask), server.post(COMPLETIONS, **ask)
    assert drafted["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"] == 25
    assert drafted["choices"][0]["token_ids"] == plain["choices"][0]["token_ids"]
    assert drafted["choices"][0]["logprobs"]["tokens"] == plain["choices"][0]["logprobs"]["tokens"]
    assert len(drafting.stream(COMPLETIONS, **ask)) < 25
    drafting.wait_until_idle()
    by_position = [drafting.metric("spec_decode_num_accepted_tokens_per_pos_total", position=at) for at in "012"]
    assert 0 < by_position[2] <= by_position[0] <= drafting.metric("spec_decode_num_drafts_total")
    accepted = drafting.metric("spec_decode_num_accepted_tokens_total")
    assert sum(by_position) == accepted <= drafting.metric("spec_decode_num_draft_tokens_total")
