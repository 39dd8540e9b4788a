"""The vision towers, and images in the language models, against transformers. The seeded checkpoints stand alone."""

import functools
import json
import threading

import jax
import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import load_file, save_file

from devtools.seeded import WITH_TOWERS, make_checkpoint, picture
from devtools.server import SMALL
from jaxserve import LLM, RequestError, SamplingParams, StartupError
from jaxserve.commands.convert import convert
from jaxserve.models.qwen3_5 import DraftHead
from jaxserve.runner.tower_pass import TowerPass
from jaxserve.startup import start as startup
from jaxserve.text.template import Chat
from jaxserve.weights.hub import find_checkpoint
from tests.support.engines import tightened
from tests.support.expected import TOLERANCE, check_cases, golden_cases, own_logprobs
from tests.support.images import QUICK, asking, check_image_cases, image_cases, saved

QWEN, GEMMA, E2B, UNIFIED = WITH_TOWERS
FAMILIES = [QWEN, pytest.param(GEMMA, marks=pytest.mark.slow)]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def engine_for(seeded):
    return functools.cache(lambda name: LLM(seeded(name), **QUICK))


@pytest.fixture
def emptied(engine_for):
    """`emptied(name, **limits)` is a shared LLM under a new scheduler, which has cached nothing."""

    def empty(name, **limits):
        llm = engine_for(name)
        original = originals.setdefault(llm._local, llm._local.engine)
        llm._local.engine = tightened(original, **{"longest": 256, "chunk": 16, "slots": 4} | limits)
        return llm

    originals = {}
    yield empty
    for local, engine in originals.items():
        local.engine = engine


@pytest.fixture
def encoded(monkeypatch):
    """The key of each image that went through a tower."""
    keys, encode = [], TowerPass.__call__
    monkeypatch.setattr(TowerPass, "__call__", lambda *given: keys.append(given[2].image.key) or encode(*given))
    return keys


def logprobs_of(result):
    return own_logprobs(result.outputs[0].token_ids, result.outputs[0].logprobs)


@pytest.mark.parametrize("name", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in (E2B, UNIFIED))])
def test_images_longer_than_a_chunk_give_their_goldens_and_are_encoded_once(emptied, encoded, name):  # fault I1
    llm, cases = emptied(name), image_cases(name)
    check_image_cases(llm, cases, ignore_eos=True)
    assert len(encoded) == len(set(encoded)) == 4
    check_image_cases(llm, cases, ignore_eos=True)  # from the cache
    check_image_cases(emptied(name), cases, ignore_eos=True, n=2, temperature=1, top_k=1)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_preempted_request_resumes_at_its_own_positions(emptied, name):
    case = image_cases(name)[0]
    longer = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=0)
    (alone,) = emptied(name).chat(case["messages"], longer, use_tqdm=False)
    llm = emptied(name, longest=len(case["prompt_token_ids"]) + 70, spare_pages=6, caches_prefixes=False)
    for result in llm.chat([case["messages"]] * 3, longer, use_tqdm=False):
        assert result.outputs[0].token_ids == alone.outputs[0].token_ids
        assert logprobs_of(result) == pytest.approx(logprobs_of(alone), abs=TOLERANCE)
    assert llm._local.engine.scheduler.preemptions


@pytest.mark.parametrize("name", FAMILIES)
def test_conversations_that_differ_only_in_their_image_share_nothing_from_it_on(emptied, name):
    first = picture("same", 120, 84)
    second = first.copy()
    second[-20:, -20:] ^= 255  # in the last tokens, several pages after the first
    opening = "why is the sky blue and why is the sea " * 2
    one, other = (asking(opening, saved(pixels), " blue" * 20) for pixels in (first, second))
    (cold,) = emptied(name).chat(other, GREEDY, use_tqdm=False)
    llm = emptied(name)
    earlier, again, warm = (llm.chat(messages, GREEDY, use_tqdm=False)[0] for messages in (one, one, other))
    start = warm.prompt_token_ids.index(llm._frontend.limits.images.token)
    assert earlier.prompt_token_ids == warm.prompt_token_ids
    assert warm.num_cached_tokens <= start < again.num_cached_tokens
    assert logprobs_of(warm) == pytest.approx(logprobs_of(cold), abs=TOLERANCE)
    assert logprobs_of(warm) != pytest.approx(logprobs_of(earlier), abs=10 * TOLERANCE)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_that_parts_right_after_its_image_resumes_soundly(emptied, name):
    """The last page that the two share ends inside the image, where only causal attention can resume."""
    case, llm = image_cases(name)[0], emptied(name)
    *same, _ = case["messages"][0]["content"]
    for ending in (" and", " sea"):
        llm.chat([{"role": "user", "content": [*same, ending * 20]}], GREEDY, use_tqdm=False)
    (result,) = check_image_cases(llm, [case], ignore_eos=True)
    places = np.flatnonzero(np.equal(result.prompt_token_ids, llm._frontend.limits.images.token))
    assert (places[0] < result.num_cached_tokens <= places[-1]) == (name == QWEN)


def test_every_offline_form_gives_the_same_reply(engine_for):
    llm, case = engine_for(QWEN), image_cases(QWEN)[0]
    before, image, after = case["content"]
    pixels, text = picture(*image), f"{before}<|image|>{after}"
    rendered = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": PIL.Image.fromarray(pixels)}},
        {"prompt": rendered, "multi_modal_data": {"image": [pixels]}},
        {"prompt_token_ids": case["prompt_token_ids"], "multi_modal_data": {"image": saved(pixels)}},
    ]
    for result in llm.generate(prompts, GREEDY, use_tqdm=False):
        assert result.prompt_token_ids == case["prompt_token_ids"]
        assert result.outputs[0].token_ids == case["output_token_ids"][:8]
    (plain,) = llm.generate({"prompt": "why", "multi_modal_data": {"image": pixels}}, GREEDY, use_tqdm=False)
    assert plain.prompt_token_ids == llm.chat(asking(saved(pixels), "why"), GREEDY, use_tqdm=False)[0].prompt_token_ids
    for medium in ("video", "audio"):
        with pytest.raises(RequestError, match=f"has {medium}, which is not supported"):
            llm.generate({"prompt": "why", "multi_modal_data": {medium: pixels}})


@pytest.mark.slow
def test_text_is_as_it_is_without_the_tower_and_compiles_none_of_it(seeded):
    llm, plain = (LLM(seeded(QWEN), language_model_only=only, **QUICK) for only in (False, True))
    ours, theirs = (each.generate("why is the sky blue", GREEDY, use_tqdm=False)[0] for each in (llm, plain))
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-5)
    programs = llm._local.engine.runner._programs
    for program in (programs.tower.begin, programs.tower.layer, programs.tower.end):
        assert not program.compiled
        assert program in programs.all()  # A server compiles these before it is ready.


@pytest.mark.slow
def test_drafts_after_an_image_change_nothing_and_are_made_at_its_positions(tmp_path, monkeypatch):
    def draft(head, model, tokens, hidden, positions, images, *rest, real=DraftHead.__call__):
        jax.debug.callback(lambda *first: seen.append(first), positions[0], images.shifts[0])
        return real(head, model, tokens, hidden, positions, images, *rest)

    seen, cases = [], image_cases(QWEN)
    monkeypatch.setattr(DraftHead, "__call__", draft)
    folder = make_checkpoint(QWEN, tmp_path, draft_head=True)
    llm = LLM(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}, **QUICK)
    check_image_cases(llm, cases[:1], ignore_eos=True)
    jax.effects_barrier()
    # The image is 8 by 11 tokens, and text resumes 11 positions after its start.
    shifts = [shift.tolist() for index, shift in seen if index >= len(cases[0]["prompt_token_ids"])]
    assert shifts == [[11 - 8 * 11] * 3] * len(shifts) != []
    check_image_cases(llm, cases, ignore_eos=True)


@pytest.mark.heavy
def test_a_step_that_grows_for_an_image_also_drafts_and_scores_its_prompt(seeded):
    llm = LLM(
        seeded(GEMMA), speculative_config={"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}, **QUICK
    )
    cases = image_cases(GEMMA)
    for result in check_image_cases(llm, cases, ignore_eos=True, prompt_logprobs=0):
        assert np.isfinite(own_logprobs(result.prompt_token_ids, result.prompt_logprobs)[1:]).all()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(pytest.param(QWEN, mode, marks=pytest.mark.slow) for mode in ("weights", "data")),
        pytest.param(E2B, "weights", marks=pytest.mark.heavy),
        pytest.param(UNIFIED, "data", marks=pytest.mark.heavy),  # It has no layers to split.
    ],
)
def test_two_devices_give_the_goldens(seeded, name, mode):
    llm = LLM(seeded(name), tensor_parallel_size=2, mm_encoder_tp_mode=mode, **QUICK)
    check_image_cases(llm, image_cases(name), ignore_eos=True)
    weights = llm._local.engine.runner._programs.tower.begin.arguments(1)[0]
    assert all(weight.sharding.is_fully_replicated for weight in weights) == (mode == "data")


@pytest.mark.slow
def test_a_tower_whose_values_overflow_float16_still_gives_float32s_answer(edited):  # fault I2
    folder, name = edited(GEMMA), "model.vision_tower.std_bias"
    (file,) = (file for file in folder.glob("*.safetensors") if name in load_file(file))
    tensors = load_file(file)
    tensors[name][::2] = -60_000
    # As in the published model, the pooled values are of the bias's size, and their difference is beyond 65,504.
    last = "model.vision_tower.encoder.layers.1.post_feedforward_layernorm.weight"
    for other in folder.glob("*.safetensors"):
        if last in (held := tensors if other == file else load_file(other)):
            held[last] *= 3000
            save_file(held, other)
    save_file(tensors, file)
    messages = asking(saved(np.full((84, 120, 3), 128, np.uint8)), "why")
    scored = SamplingParams(temperature=0, max_tokens=1, logprobs=10)
    wide, narrow = (
        LLM(folder, **QUICK | {"dtype": dtype}).chat(messages, scored, use_tqdm=False)[0].outputs[0]
        for dtype in ("float32", "float16")
    )
    assert narrow.token_ids == wide.token_ids
    assert [each.logprob for each in narrow.logprobs[0].values()] == pytest.approx(
        [each.logprob for each in wide.logprobs[0].values()], abs=0.05
    )


@pytest.mark.slow
def test_a_converted_checkpoint_has_its_tower(seeded, tmp_path):
    convert(find_checkpoint(str(seeded(E2B))), tmp_path / "orbax")
    check_image_cases(LLM(tmp_path / "orbax", **QUICK), image_cases(E2B), ignore_eos=True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {}, "no vision tower"),
        ("qwen3_5", {}, "vision tower cannot be used.*preprocessor_config.json"),
        (QWEN, {"language_model_only": True}, "--language-model-only"),
        (QWEN, {"limit_mm_per_prompt": {"image": 0}}, "At most 0 image.*--limit-mm-per-prompt"),
    ],
)
def test_without_a_tower_images_are_refused_with_the_cause(seeded, name, options, cause):
    llm = LLM(seeded(name), **SMALL, **options)
    assert llm._local.engine.runner._programs.tower is None
    with pytest.raises(RequestError, match=cause):
        llm.chat(asking(saved(picture("any", 8, 8))))


def test_a_tower_that_does_not_fit_leaves_a_model_that_serves_text(seeded, monkeypatch, log):
    monkeypatch.setattr("jaxserve.startup.memory.image_bytes", lambda model, _: bool(model.tower) << 50)
    llm = LLM(seeded(QWEN), **QUICK)
    assert "Only text is served. The vision tower does not fit" in log.text
    assert llm._local.engine.runner._programs.tower is None
    with pytest.raises(RequestError, match="does not fit in memory"):
        llm.chat(asking(saved(picture("any", 8, 8))))


def test_processor_kwargs_set_the_size_of_images(seeded):
    def tokens(name, **sizes):
        frontend = LLM(seeded(name), mm_processor_kwargs=sizes, **QUICK)._frontend
        _, (image,) = frontend.tokenize(frontend.prompts.chat(Chat(asking(saved(picture("any", 64, 64))))))
        return image.tokens

    assert tokens(QWEN, max_pixels=25 * 64) == tokens(GEMMA, max_soft_tokens=25) == 25
    with pytest.raises(StartupError, match="sets max_pixels, which this model does not use"):
        tokens(GEMMA, max_pixels=4096)
    with pytest.raises(StartupError, match=r"mm_processor_kwargs.*min_pixels"):
        tokens(QWEN, fps=2)


def test_a_checkpoint_that_lacks_its_towers_weights_serves_text(edited, seeded):
    folder = edited("qwen3_5")
    config = json.loads((folder / "config.json").read_text())
    theirs = json.loads((seeded(QWEN) / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {k: theirs[k] for k in ("vision_config", "image_token_id")})
    )
    (folder / "preprocessor_config.json").write_text((seeded(QWEN) / "preprocessor_config.json").read_text())
    llm = LLM(folder, **SMALL)
    check_cases(llm, golden_cases("qwen3_5")[:1], ignore_eos=True)
    with pytest.raises(RequestError, match=r"vision tower cannot be used.*lacks model\.visual"):
        llm.chat(asking(saved(picture("any", 8, 8))))


def test_a_server_on_cpu_answers_text_while_its_tower_loads_and_an_image_waits_for_it(seeded, monkeypatch):
    may_load, start, load = threading.Event(), startup.start_engine, startup.load_tower
    monkeypatch.setattr(startup, "start_engine", lambda *given, **_: start(*given, warm_up=True))
    monkeypatch.setattr("jaxserve.startup.sized.compile_all", (at_start := []).extend)
    monkeypatch.setattr(startup, "load_tower", lambda *given: may_load.wait(300) and load(*given))
    llm = LLM(seeded(QWEN), **QUICK)
    loading = llm._local.engine.runner.tower_loading
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 8
    assert not loading.done()
    monkeypatch.setattr(loading, "result", lambda wait=loading.result: may_load.set() or wait())
    check_image_cases(llm, image_cases(QWEN)[:1])
    for program in llm._local.engine.runner._programs.tower.programs:  # It needed none that start-up leaves out.
        assert program in at_start
        assert set() < set(program.compiled) <= set(program.sizes)
