"""Many requests at once, a tight pool, and clients that leave."""

import concurrent.futures
import random
import re

import pytest

from devtools.server import SMALL, as_flags, wait_until
from tests.support.server import running_server

pytestmark = pytest.mark.optimised

COMPLETIONS = "/v1/completions"
MIXES = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "logprobs": 3},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "echo": True, "logprobs": 1},
    {"temperature": 1.3, "min_p": 0.05, "presence_penalty": 1, "logit_bias": {"97": 4}, "bad_words": ["aa"]},
    {"temperature": 1, "n": 2, "min_tokens": 40, "ignore_eos": False},
]


@pytest.fixture(scope="module")
def tight(seeded):
    """Room for 256 tokens in all. The model has a sliding layer, so two kinds of pool run short."""
    options = SMALL | {"num_gpu_blocks_override": 16, "max_num_seqs": 16, "max_model_len": "auto"}
    with running_server(seeded("qwen3_sliding"), *as_flags(options)) as server:
        yield server


def test_every_series_starts_at_zero(tight):
    samples = {sample.name: sample for sample in tight.samples() if re.match("vllm:(?!.*(memory|sleep))", sample.name)}
    cache = {"block_size": "16", "num_gpu_blocks": "16", "cache_dtype": "auto"}
    assert samples.pop("vllm:cache_config_info").labels.items() >= cache.items()
    assert {"vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "vllm:prefix_cache_hits_total"} < samples.keys()
    assert samples.pop("vllm:engine_up").value == 1
    assert all(sample.value == 0 and sample.labels["engine"] == "0" for sample in samples.values())


def test_sixteen_requests_that_preempt_each_other_give_what_they_give_alone(tight):
    chance = random.Random(0)
    bodies = [
        {"prompt": chance.choices(range(300), k=chance.randint(1, 70)), "max_tokens": chance.randint(60, 120)}
        | {"seed": at, "ignore_eos": True, "return_token_ids": True}
        | MIXES[at % len(MIXES)]
        for at in range(16)
    ]
    alone = [tight.post(COMPLETIONS, **body) for body in bodies]
    preemptions = tight.metric("num_preemptions_total")
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda body: tight.post(COMPLETIONS, **body), bodies))

    assert tight.metric("num_preemptions_total") > preemptions
    assert 0 < tight.metric("request_num_preemptions_sum") <= tight.metric("num_preemptions_total")
    assert tight.metric("compilations_after_warmup_total") == 0
    for one, other in zip(alone, together, strict=True):
        for solo, batched in zip(one["choices"], other["choices"], strict=True):
            assert (batched["token_ids"], batched["text"]) == (solo["token_ids"], solo["text"])
            if solo["logprobs"]:
                expected = pytest.approx(solo["logprobs"]["token_logprobs"], abs=1e-4)
                assert batched["logprobs"]["token_logprobs"] == expected
    wait_until(lambda: tight.metric("kv_cache_usage_perc") == 0)


def test_a_prompt_beyond_the_cache_is_refused_and_blocks_nobody(tight):  # fault O1
    response = tight.http.post(COMPLETIONS, json={"prompt": [1] * 500})
    assert (response.status_code, "maximum context length is 256" in response.text) == (400, True)
    assert tight.post(COMPLETIONS, prompt=[1] * 10, ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_scoring_prompts_of_every_length_compiles_nothing(tight):  # fault C1
    for length in range(20, 61):
        (choice,) = tight.post(COMPLETIONS, prompt=[7] * length, prompt_logprobs=2, max_tokens=1)["choices"]
        assert len(choice["prompt_logprobs"]) == length
        assert {len(table) for table in choice["prompt_logprobs"][1:]} <= {2, 3}
    assert 0 < tight.metric("request_num_preemptions_sum") <= tight.metric("num_preemptions_total")
    assert tight.metric("compilations_after_warmup_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_its_request(server, stream):  # fault O2
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.send(COMPLETIONS, prompt="a", max_tokens=4000, ignore_eos=True, n=16, stream=stream):
        wait_until(lambda: server.metric("kv_cache_usage_perc") > 0)
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 16
    assert "Traceback" not in server.log_file.read_text()


def test_counters_agree_with_usage(server):
    names = ("prompt_tokens_total", "generation_tokens_total")
    before = [server.metric(name) for name in names]
    usage = server.post(COMPLETIONS, prompt=["a", "why"], n=2)["usage"]
    gained = [server.metric(name) - start for name, start in zip(names, before, strict=True)]
    assert gained == [usage["prompt_tokens"], usage["completion_tokens"]]


def test_the_histograms_describe_the_replies(server):
    def totals():
        names = (sample for sample in server.samples() if re.fullmatch("vllm:(?!iteration).*_(count|sum)", sample.name))
        return {sample.name.removeprefix("vllm:"): sample.value for sample in names}

    before = totals()
    server.post(COMPLETIONS, prompt=[[1] * 3, [1] * 7], n=2, max_tokens=5, ignore_eos=True)
    gained = {name: value - before[name] for name, value in totals().items()}
    counts = {name.removesuffix("_count"): value for name, value in gained.items() if name.endswith("_count")}
    assert counts == {
        "time_to_first_token_seconds": 4,
        "inter_token_latency_seconds": 16,
        "request_time_per_output_token_seconds": 4,
        "e2e_request_latency_seconds": 4,
        **{f"request_{part}_time_seconds": 4 for part in ("queue", "prefill", "decode", "inference")},
        "request_prefill_kv_computed_tokens": 4,
        "request_params_max_tokens": 4,
        "request_params_n": 2,
        "request_num_preemptions": 4,
        "request_prompt_tokens": 4,
        "request_generation_tokens": 4,
        "request_max_num_generation_tokens": 2,
    }
    assert [gained[f"request_{kind}_tokens_sum"] for kind in ("prompt", "generation", "max_num_generation")] == [
        20,
        20,
        10,
    ]
    decoding = gained["request_decode_time_seconds_sum"]
    assert gained["inter_token_latency_seconds_sum"] == pytest.approx(decoding)
    assert gained["e2e_request_latency_seconds_sum"] == pytest.approx(
        gained["time_to_first_token_seconds_sum"] + decoding
    )
