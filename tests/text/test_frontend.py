import json

import pytest

from jaxserve import RequestError, SamplingParams, StartupError
from jaxserve.text.prompts import Prompt
from tests.support.frontend import make_frontend

PUBLISHED = {"temperature": 0.6, "top_k": 20, "do_sample": False, "max_new_tokens": 30}


def request(frontend, prompt=None, **params):
    return frontend.start_replies(prompt or Prompt([1] * 6), SamplingParams(**params))[0].request


@pytest.fixture(scope="module")
def frontend(seeded):
    return make_frontend(seeded("llama"))


def test_a_request_beats_the_override_which_beats_the_file(edited):
    frontend = make_frontend(edited(generation_config=PUBLISHED), override_generation_config={"top_k": 5})
    unset, zeros = request(frontend).sampling, request(frontend, temperature=0, top_k=0).sampling
    assert (unset.temperature, unset.top_k, unset.top_p, unset.max_tokens) == (0.6, 5, 1, 30)
    assert (zeros.temperature, zeros.top_k) == (0, 0)
    assert request(frontend, max_tokens=99).sampling.max_tokens == 99
    assert request(frontend, max_tokens=None).sampling.max_tokens == 250


def test_vllm_mode_drops_the_sampling_defaults_but_no_end_token(edited):
    sampling = request(make_frontend(edited(generation_config=PUBLISHED), generation_config="vllm")).sampling
    assert (sampling.temperature, sampling.top_k, sampling.max_tokens, sampling.end_ids) == (1, 0, 16, {301, 303})


def test_max_new_tokens_is_a_ceiling_when_the_operator_sets_it(seeded, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(PUBLISHED))
    for options in ({"generation_config": str(tmp_path)}, {"override_generation_config": {"max_new_tokens": 30}}):
        assert request(make_frontend(seeded("llama"), **options), max_tokens=99).sampling.max_tokens == 30


@pytest.mark.parametrize("override", [{"temprature": 1}, {"top_p": 7}, {"eos_token_id": "5"}])
def test_a_bad_override_stops_start_up(seeded, override):
    with pytest.raises(StartupError, match=next(iter(override))):
        make_frontend(seeded("llama"), override_generation_config=override)


def test_max_tokens_depends_on_the_kind_of_prompt_and_the_room_left(frontend):
    assert request(frontend).sampling.max_tokens == 16
    assert request(frontend, Prompt([1] * 6, is_chat=True)).sampling.max_tokens == 250
    assert request(frontend, max_tokens=None).sampling.max_tokens == 250
    assert request(frontend, max_tokens=9999).sampling.max_tokens == 250


def test_values_are_brought_into_range(frontend):
    sampling = request(frontend, temperature=0.001, top_k=10**12, logit_bias={3: 900}, seed=-1).sampling
    assert (sampling.temperature, sampling.top_k, sampling.logit_bias, sampling.seed) == (0.01, 0, {3: 100}, None)
    assert request(frontend, temperature=1e-6).sampling.temperature == 0
    assert request(frontend, ignore_eos=True, stop_token_ids=[7]).sampling.end_ids == {7}


def test_prompts_are_truncated_from_the_chosen_side(frontend):
    long = Prompt(list(range(300)))
    assert request(frontend, long, truncate_prompt_tokens=2).prompt == [298, 299]
    assert request(frontend, long, truncate_prompt_tokens=2, truncation_side="right").prompt == [0, 1]
    assert {len(request(frontend, long, truncate_prompt_tokens=keep).prompt) for keep in (-1, 256)} == {255}


def test_text_that_cannot_fit_is_refused_without_tokenising_it(frontend):
    with pytest.raises(RequestError, match=r"maximum context length is 256 .* at least \d+ input tokens"):
        request(frontend, Prompt("a" * 100_000))


def test_n_above_one_is_refused_when_the_default_is_greedy(edited):
    with pytest.raises(RequestError, match="greedy"):
        request(make_frontend(edited(generation_config={"temperature": 0})), n=2)


def test_the_stable_part_of_a_prompt_ends_with_its_last_turn_if_that_is_near(frontend):
    end = 303
    prompts = [[1, end, 2, end, 3, 4], [1, end], [end, *[1] * 31], [end, *[1] * 32], [1, 2]]
    assert [request(frontend, Prompt(prompt)).stable_length for prompt in prompts] == [4, 2, 1, None, None]


def test_salt_and_priority_reach_every_sample_and_priority_needs_its_policy(frontend, seeded):
    prompt = Prompt([1], cache_salt="a", priority=-3)
    replies = make_frontend(seeded("llama"), scheduling_policy="priority").start_replies(prompt, SamplingParams(n=2))
    assert [(reply.request.cache_salt, reply.request.priority) for reply in replies] == [("a", -3)] * 2
    with pytest.raises(RequestError, match="--scheduling-policy priority"):
        request(frontend, prompt)
