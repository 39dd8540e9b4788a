"""Drafts, from the MTP head and from n-grams. test_traffic.py mixes them with everything else."""

import collections
import itertools
import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.seeded import make_checkpoint
from devtools.server import SMALL
from jaxserve import LLM, SamplingParams, StartupError, StructuredOutputsParams
from jaxserve.config import ServerConfig
from jaxserve.config.flags import parse_flags
from jaxserve.config.speculation import Speculation, read_speculation
from jaxserve.engine.plan import NO_DRAFT
from jaxserve.engine.request import Request, Sampling
from jaxserve.engine.step import Step
from jaxserve.layers.cache import States
from jaxserve.runner.drafters import mtp, ngram
from tests.runner.test_prefix_cache import random_tokens, warm_and_cold
from tests.server.test_talking import check_every_case
from tests.support.engines import ScriptedDrafts, run, tightened
from tests.support.expected import TINY, TOLERANCE, check_cases, golden_cases
from tests.support.server import running_server

SETUP_C = shlex.split(
    "--served-model-name Qwen3.5-35B-A3B --port 8000 --max-num-seqs 128 --max-model-len 262144 "
    "--gpu-memory-utilization 0.45 --mm-encoder-tp-mode data --mm-processor-cache-type shm --reasoning-parser qwen3 "
    "--tensor-parallel-size 1 --disable-fastapi-docs --enable-auto-tool-choice --tool-call-parser qwen3_coder "
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
)
ONE_SIZE = SMALL | {"max_num_batched_tokens": 16}  # Each size of step compiles the head once for each draft.


def drafting_llm(folder, method, drafts, **options):
    return LLM(
        folder,
        speculative_config={"method": method, "num_speculative_tokens": drafts, "adaptive": False},
        **ONE_SIZE | options,
    )


def assert_proposing_touches_no_recurrent_state(llm):
    propose = llm._local.engine.runner._programs.propose
    arguments, program = propose.arguments(propose.sizes[0]), propose.trace(propose.sizes[0]).jaxpr.jaxpr
    states = set(map(id, jax.tree.leaves([pool for pool in arguments[0].cache.pools if isinstance(pool, States)])))
    inputs = zip(program.invars, jax.tree.leaves(arguments), strict=True)
    recurrent = {id(variable) for variable, leaf in inputs if id(leaf) in states}
    assert recurrent
    assert recurrent.isdisjoint(id(operand) for equation in program.eqns for operand in equation.invars)


@pytest.fixture(scope="module")
def hybrid(seeded):
    return drafting_llm(seeded("qwen3_5"), "ngram", 3)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, kernels, marks=pytest.mark.slow if is_chosen else pytest.mark.heavy)
        for name, kernels in itertools.product(TINY, ("native", "xla", "interpret"))
        for is_chosen in [(name, kernels) == ("qwen3_5_moe_fp8", "native")]
        if name.startswith("qwen3_5")
    ],
)
def test_the_head_gives_the_expected_drafts(shared_models, monkeypatch, name, kernels):
    depths, logprobs, likeliest = itertools.cycle(range(3)), collections.defaultdict(list), mtp.likeliest

    def spy(logits):
        jax.debug.callback(logprobs[next(depths)].append, jax.nn.log_softmax(logits[0]).max())
        return likeliest(logits)

    monkeypatch.setattr(mtp, "likeliest", spy)
    folder = shared_models / "tiny" / name
    expected = json.loads((folder / "expected.json").read_text())
    started = drafting_llm(folder, "mtp", 3, kernels=kernels, max_model_len=512)._local.engine
    engine = tightened(started, longest=512, chunk=16, caches_prefixes=False)
    assert expected["mtp"]
    for case in expected["mtp"]:
        (completion,) = (each for each in expected["completions"] if each["name"] == case["name"])
        output, rows = completion["output_token_ids"], len(case["draft_token_ids"])
        request = Request(0, completion["prompt_token_ids"], Sampling(len(output)))

        engine.runner = rejecting = ScriptedDrafts(
            started.runner, lambda done, output=output: [output[done % len(output)] ^ 1]
        )
        assert run(engine, request)[0].tokens == output
        jax.effects_barrier()
        assert [rejecting.proposed[done + 1] for done in range(rows)] == case["draft_token_ids"]
        seen = np.array([logprobs[depth][-len(output) :][:rows] for depth in range(3)]).T
        np.testing.assert_allclose(seen, case["draft_logprobs"], atol=TOLERANCE)

        engine.runner = own = ScriptedDrafts(started.runner, lambda done: engine.runner.proposed[done])
        assert run(engine, request)[0].tokens == output
        for (done, proposed), (drafts, accepted) in zip(own.proposed.items(), own.steps[1:], strict=False):
            if done <= rows:
                assert proposed == case["draft_token_ids"][done - 1]
                assert accepted == min(case["accepted"][done - 1], drafts)


@pytest.mark.parametrize("drafts", [1, pytest.param(8, marks=pytest.mark.heavy)])
def test_a_seeded_head_changes_no_token(tmp_path, drafts):
    llm = drafting_llm(make_checkpoint("qwen3_5", tmp_path, draft_head=True), "qwen3_next_mtp", drafts)
    check_cases(llm, golden_cases("qwen3_5"), ignore_eos=True)
    assert llm._local.engine.stats().draft_tokens > 0
    assert_proposing_touches_no_recurrent_state(llm)
    check_turning_down(llm._local.engine)


def check_turning_down(started):
    """Right drafts come and go. The head keeps up meanwhile, so it then proposes what it would have."""
    case, proposed = golden_cases("qwen3_5")[-1], []
    output = case["output_token_ids"]
    for turns in ([True], [True, True, False, False]):
        engine, turn = tightened(started, chunk=16, caches_prefixes=False), itertools.cycle(turns)
        engine.scheduler.drafting.pays = lambda *_, turn=turn: next(turn)
        # The first run has every draft rejected, so that the head proposes after each token.
        # The second has one accepted, or eight drafts would end the reply before drafting had come and gone.
        script = (lambda done: output[done:][:1]) if len(turns) > 1 else (lambda done: [output[done % len(output)] ^ 1])
        engine.runner = ScriptedDrafts(started.runner, script)
        (got,) = run(engine, Request(0, case["prompt_token_ids"], Sampling(len(output), logprobs=0)))
        assert (got.tokens, got.logprobs) == (output, pytest.approx(case["output_logprobs"], abs=TOLERANCE))
        proposed.append({done: drafts for done, drafts in engine.runner.proposed.items() if done < len(output) - 8})
    always, at_times = proposed
    asked = {done: drafts for done, drafts in at_times.items() if drafts[0] != NO_DRAFT}
    assert 0 < len(asked) < len(at_times)
    assert asked == {done: always[done] for done in asked}


@given(
    tokens=st.lists(st.integers(0, 2), min_size=12, max_size=12), last=st.integers(0, 11), shortest=st.integers(1, 3)
)
def test_an_ngram_draft_continues_the_longest_and_latest_match(tokens, last, shortest):
    known, expected = tokens[: last + 1], [NO_DRAFT] * 4
    for length in range(shortest, 4):
        for end in range(length, len(known)):
            if known[end - length : end] == known[-length:]:
                expected = (known[end:] * 4)[:4]
    how = Speculation("ngram", 4, range(shortest, 4))
    drafts = jax.jit(ngram.from_ngrams, static_argnums=2)(np.array([tokens]), np.array([last]), how)
    assert drafts[0].tolist() == expected


def test_recurrent_state_follows_just_the_accepted_drafts(hybrid):  # fault S1
    case, started, turns = golden_cases("qwen3_5")[-1], hybrid._local.engine, itertools.count()
    output, engine = case["output_token_ids"], tightened(started, chunk=16)

    def script(done):
        right = next(turns) // 2
        return [token ^ (at >= right) for at, token in enumerate(output[done : done + 3])]

    engine.runner = ScriptedDrafts(started.runner, script)
    engine.add(Request(0, case["prompt_token_ids"], Sampling(len(output), logprobs=0)))
    updates = []
    while engine.busy:
        updates += engine.step()
        for sequence in engine.scheduler.running:  # Having seen no drafts, the scheduler leaves no place for any.
            sequence.drafts = [0] if len(engine.runner.steps) % 2 else []
    assert engine.runner.steps[1:9] == [(3, 0), (0, 0), (3, 1), (0, 0), (3, 2), (0, 0), (3, 3), (0, 0)]
    (got,) = run(engine, earlier=updates)
    assert got.tokens == output
    assert got.logprobs == pytest.approx(case["output_logprobs"], abs=TOLERANCE)


def test_accepted_drafts_wait_for_their_own_request_and_reach_no_other(hybrid):
    """A request sits out a step with accepted drafts in its slot. It leaves with more there, and takes it again."""
    assert_proposing_touches_no_recurrent_state(hybrid)
    case, started = golden_cases("qwen3_5")[-1], hybrid._local.engine
    prompt, output, engine = case["prompt_token_ids"], case["output_token_ids"], tightened(started, chunk=16, slots=1)
    engine.runner = scripted = ScriptedDrafts(started.runner, lambda done: output[done : done + 3])
    engine.add(Request(0, prompt, Sampling(len(output), logprobs=0)))
    updates = []
    while (3, 3) not in scripted.steps:
        updates += engine.step()
    padding = Step(0).finish([]).plan  # Its rows all name the request's slot.
    started.runner.forward(padding)
    started.runner.sample(padding, {})()
    updates += engine.step()
    engine.pause(0)  # It resumes as after a preemption, from its snapshot.
    updates += engine.step()
    assert scripted.steps[-2:] == [(3, 3)] * 2
    engine.resume(0)
    scripted.script = lambda done: None
    (got,) = run(engine, earlier=updates)
    assert got.tokens == output
    assert got.logprobs == pytest.approx(case["output_logprobs"], abs=TOLERANCE)


def test_a_last_chunk_as_long_as_a_verification_is_not_taken_for_one(hybrid):  # fault S2
    for extra in range(1, 7):
        prompt = random_tokens(extra, 16 + extra)
        assert [warm_and_cold(hybrid, prompt), warm_and_cold(hybrid, [*prompt, 9, 9, 9])] == [0, 16]


@pytest.mark.slow
def test_a_hit_after_drafts_matches_a_cold_run(shared_models):  # fault P1
    folder = shared_models / "tiny" / "qwen3_5"
    llm = drafting_llm(folder, "mtp", 2)
    cases = [
        case for case in json.loads((folder / "expected.json").read_text())["completions"] if "block" in case["name"]
    ]
    check_cases(llm, cases)
    stats = llm._local.engine.stats()
    assert 0 < sum(stats.accepted_by_position) < stats.draft_tokens
    for case in cases:
        turn = case["prompt_token_ids"] + case["output_token_ids"] + random_tokens(0, 5)
        assert warm_and_cold(llm, turn) == (len(case["prompt_token_ids"]) - 1) // 16 * 16
        assert warm_and_cold(llm, [*turn, 9]) == (len(turn) - 1) // 16 * 16


@pytest.mark.slow
def test_a_grammar_begins_within_the_step_that_ends_the_thought(shared_models):  # fault S3
    folder = shared_models / "talking" / "qwen3_5-2b-like"
    case = next(c for c in json.loads((folder / "expected.json").read_text()) if c["expect"]["reasoning"])
    llm = drafting_llm(folder, "ngram", 3, max_model_len=1024)
    engine, tokenizer = llm._local.engine, llm.get_tokenizer()
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    closer, runner = tokenizer.convert_tokens_to_ids("</think>"), engine.runner
    brace = tokenizer.encode("{", add_special_tokens=False)[0]

    def ask(script):
        engine.runner = ScriptedDrafts(runner, script)
        params = SamplingParams(
            temperature=0,
            max_tokens=300,
            structured_outputs=StructuredOutputsParams(json=schema),
            bad_words=["</think>\n", "</think>\n\n"],
        )
        return llm.generate({"prompt_token_ids": case["prompt_token_ids"]}, params, use_tqdm=False)[0].outputs[0]

    plain = ask(lambda done: [0])
    at = plain.token_ids.index(closer)
    assert tokenizer.decode(plain.token_ids[at + 1]).startswith("{")
    assert set(json.loads(plain.text.partition("</think>")[2])) == {"ok"}
    for ahead in (plain.token_ids[at : at + 3], [closer, plain.token_ids[at + 1], brace]):
        assert ask(lambda done, ahead=ahead: ahead if done == at else [0]).token_ids == plain.token_ids
        assert max(accepted for _, accepted in engine.runner.steps) == (2 if ahead[2] == brace else 3)


def test_a_grammar_gives_the_same_reply_with_drafts_as_without(hybrid, seeded):
    grammar = StructuredOutputsParams(regex="(ab|abc|ba){12}!")
    params = [SamplingParams(seed=seed, max_tokens=60, structured_outputs=grammar) for seed in range(4)]
    accepted = sum(hybrid._local.engine.stats().accepted_by_position)
    drafted, plain = (
        [result.outputs[0].text for result in llm.generate([{"prompt_token_ids": [7]}] * 4, params, use_tqdm=False)]
        for llm in (hybrid, LLM(seeded("qwen3_5"), **SMALL))
    )
    assert drafted == plain
    assert all(text.endswith("!") for text in plain)
    assert sum(hybrid._local.engine.stats().accepted_by_position) > accepted


def test_a_stop_string_in_the_middle_of_accepted_drafts_cuts_there(hybrid):
    engine, prompt = hybrid._local.engine, {"prompt_token_ids": random_tokens(9, 5)}
    letters = hybrid.get_tokenizer().convert_tokens_to_ids(list("abcdefgh"))
    options = {"max_tokens": 24, "seed": 3, "allowed_token_ids": letters, "logprobs": 1}
    (whole,) = hybrid.generate(prompt, SamplingParams(**options), use_tqdm=False)[0].outputs
    stop = whole.text[3:7]
    runner, engine.runner = engine.runner, ScriptedDrafts(engine.runner, lambda done: whole.token_ids[done:])
    try:
        (cut,) = hybrid.generate(prompt, SamplingParams(**options, stop=[stop]), use_tqdm=False)[0].outputs
        assert engine.runner.steps[:3] == [(0, 0), (3, 3), (3, 3)]
    finally:
        engine.runner = runner
    assert (cut.text, cut.token_ids, len(cut.logprobs)) == (whole.text[:3], whole.token_ids[:7], 7)


@pytest.mark.optimised
@pytest.mark.parametrize(
    "eager", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.heavy)]
)
def test_setup_c_gives_every_scripted_case_and_accepts_most_drafts(shared_models, eager):
    folder = shared_models / "talking" / "qwen3_5-35b-fp8-like"
    one_size = ["--enforce-eager", "--max-num-seqs=8", "--max-num-batched-tokens=16"]
    with running_server("--model", folder, *SETUP_C, *one_size * eager) as server:
        check_every_case(server, folder)
        drafted, accepted = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
        print(f"{accepted:.0f} of {drafted:.0f} drafts accepted")
        assert 0.5 < accepted / drafted < 1
        assert server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="0") == accepted
        assert server.metric("prefix_cache_hits_total") > 0
        assert (server.metric("compilations_after_warmup_total") > 0) == eager


def test_the_config_file_is_setup_c():
    file = Path(__file__).parents[2] / "configs" / "qwen3.5-35b-a3b-fp8.yaml"
    assert parse_flags(ServerConfig, ["M", "--config", str(file)]) == parse_flags(ServerConfig, ["M", *SETUP_C])


@pytest.mark.parametrize(
    ("name", "message"), [("qwen3_5", r"lacks mtp\.layers\.0\."), ("llama", "has no MTP head. The method ngram")]
)
def test_missing_draft_weights_stop_start_up(seeded, name, message):
    with pytest.raises(StartupError, match=message):
        drafting_llm(seeded(name), "mtp", 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "eagle"}, "needs the method mtp, eagle3 or ngram, not 'eagle'"),
        ({"num_speculative_tokens": 2}, "needs the method"),
        ({"method": "draft_model", "model": "small"}, "not 'draft_model'"),
        ({"method": "eagle3"}, "needs model"),
        ({"model": 7}, "model .* must be a name, not 7"),
        ({"method": "ngram", "model": "small"}, "model .* applies to the methods mtp and eagle3"),
        ({"model": "small", "num_speculative_tokens": 9}, "from 1 to 8 for a draft model"),
        ({"method": "mtp", "num_speculative_token": 2}, "Did you mean num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": 9}, "from 1 to 8 for mtp, not 9"),
        ({"method": "ngram", "num_speculative_tokens": True}, "from 1 to 15 for ngram, not True"),
        ({"method": "ngram", "adaptive": "no"}, "adaptive .* must be true or false, not 'no'"),
        ({"method": "mtp", "prompt_lookup_max": 2}, "prompt_lookup_max .* applies to the method ngram"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min .* from 1 to 3"),
    ],
)
def test_a_config_is_honoured_or_refused(given, message):
    with pytest.raises(StartupError, match=message):
        read_speculation(given)


def test_one_bound_of_the_lookup_moves_the_other_if_it_must():
    bounds = [{}, {"prompt_lookup_max": 1}, {"prompt_lookup_min": 7}]
    assert [list(read_speculation({"method": "ngram"} | given).lookup) for given in bounds] == [[2, 3, 4, 5], [1], [7]]
