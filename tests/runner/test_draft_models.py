"""Draft models with checkpoints of their own. A wrong one changes no token, so its drafts are compared too."""

import collections
import functools
import itertools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from devtools.gpu_programs import gpu_programs
from devtools.seeded import make_checkpoint
from devtools.seeded.adapters import make_adapter
from devtools.seeded.drafts import SPECS, TAPS, make_draft
from devtools.server import SMALL
from devtools.shapes import DRAFT_MODELS, LLAMA_8B
from jaxserve import LLM, SamplingParams, StartupError
from jaxserve.commands.cli import main
from jaxserve.config import EngineConfig
from jaxserve.engine.request import Request, Sampling
from jaxserve.layers import shortlist
from jaxserve.lora.request import LoRARequest
from jaxserve.runner.sharing import Sharing
from jaxserve.startup import memory
from jaxserve.startup.draft_model import with_draft_tensors
from jaxserve.startup.resolve import describe_model
from jaxserve.weights.files import open_tensors
from jaxserve.weights.hub import find_checkpoint
from jaxserve.weights.loading import check_layout
from jaxserve.weights.naming import weights_of
from jaxserve.weights.weight import value
from tests.startup.test_cache_dtype import with_scales
from tests.support.engines import run, tightened
from tests.support.expected import TOLERANCE, golden_cases
from tests.support.images import check_image_cases, image_cases

ONE_SIZE = SMALL | {"max_num_batched_tokens": 16, "max_model_len": 256}
IN_CI = ("gemma4_e2b_assistant", 1), ("llama_eagle3", 1)
SHORTLISTED = "gemma4_unified_assistant", "llama_eagle3"  # as if their vocabularies were large


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return functools.cache(lambda name: make_draft(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def drafting(seeded, draft):
    @functools.cache
    def start(name, **options):
        given = {"model": str(draft(name)), "num_speculative_tokens": 3}
        with pytest.MonkeyPatch.context() as patch:
            if name in SHORTLISTED:
                patch.setattr(shortlist, "_SMALLEST_VOCABULARY", 0)
            return LLM(seeded(SPECS[name].target), speculative_config=given, **ONE_SIZE | options)

    return start


class Proposals:
    """Notes what a runner proposes. Seeded drafts are nearly all wrong, so it verifies some right ones instead."""

    def __init__(self, runner, cases):
        self.runner, self.cases, self.compilations, self.admissions = runner, cases, 0, 0
        self.seen = collections.defaultdict(dict)  # by case, then by the tokens that it has
        self._slots, self._turns = {}, itertools.count()

    def case_in(self, slot):
        return self._slots[slot][0]

    def forward(self, plan):
        self.admissions += len(plan.admissions)
        prompts = [case["prompt_token_ids"] for case in self.cases]
        self._slots |= {each.slot: [prompts.index(list(each.prompt)), len(each.output)] for each in plan.admissions}
        self.runner.forward(plan)

    def sample(self, plan, constraints):
        result, sampler = self.runner.sample(plan, constraints)(), self.runner.state.sampler
        upcoming, drafts = np.array(sampler.upcoming), result.drafts.copy()
        for row in np.flatnonzero(plan.samples):
            self._slots[plan.slots[row]][1] += int(result.accepted[row]) + 1
            (case, done), right = self._slots[plan.slots[row]], next(self._turns) % 7
            self.seen[case][done] = drafts[row].tolist()
            ahead = self.cases[case]["output_token_ids"][done : done + right * (right < 4)]
            drafts[row, : len(ahead)] = ahead
            upcoming[plan.slots[row], 1:] = drafts[row]
        sampler = sampler._replace(upcoming=sampler.upcoming.at[:].set(upcoming))
        self.runner.state = self.runner.state._replace(sampler=sampler)
        return lambda: result._replace(drafts=drafts)


def check_drafts(engine, name, *, interrupt=False):
    cases, runner = golden_cases(SPECS[name].target), engine.runner
    engine.runner = proposals = Proposals(runner, cases)
    for at, case in enumerate(cases):
        engine.add(Request(at, case["prompt_token_ids"], Sampling(16, logprobs=0)))
    updates, waiting = [], set(range(len(cases)) if interrupt else ())
    while waiting:  # Each is taken out once, half way, and computes its tokens again as after a preemption.
        updates += engine.step()
        for sequence in list(engine.scheduler.running):
            if (at := proposals.case_in(sequence.slot)) in waiting and max(proposals.seen[at], default=0) > 4:
                waiting.remove(at)
                engine.scheduler.pause(sequence)
                updates += engine.step()
                engine.scheduler.resume(sequence)
                break
    received, engine.runner = run(engine, earlier=updates), runner
    assert proposals.admissions == len(cases) * (1 + interrupt)
    for at, (got, case, expected) in enumerate(zip(received, cases, golden_cases(name), strict=True)):
        assert got.tokens == case["output_token_ids"]
        assert got.logprobs == pytest.approx(case["output_logprobs"], abs=TOLERANCE)
        wanted = {done: drafts for done, drafts in enumerate(expected["drafts"], 1) if done in proposals.seen[at]}
        assert len(wanted) >= 4
        assert {done: proposals.seen[at][done][: len(drafts)] for done, drafts in wanted.items()} == wanted
    return received


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        pytest.param(name, devices, marks=() if (name, devices) in IN_CI else pytest.mark.heavy)
        for name, devices in itertools.product(SPECS, (1, 2))
    ],
)
def test_drafts_are_the_publishers_through_chunks_hits_and_preemption(drafting, name, devices):
    started = drafting(name, tensor_parallel_size=devices)._local.engine
    engine = tightened(started, chunk=16)
    check_drafts(engine, name)
    assert check_drafts(engine, name, interrupt=True)[-1].cached_tokens == 96
    assert min(engine.stats().accepted_by_position) > 0


@pytest.mark.heavy
@pytest.mark.triton
@pytest.mark.parametrize("name", ["gemma4_e2b_assistant", "llama_eagle3"])
def test_so_are_they_on_the_gpus_kernels(drafting, name):
    check_drafts(tightened(drafting(name, kernels="interpret")._local.engine, chunk=16), name)


@pytest.mark.heavy
def test_an_assistant_finds_its_targets_pages_in_shared_blocks(seeded, draft, monkeypatch):
    name = "gemma4_e2b_assistant"
    monkeypatch.setattr(memory, "_choose_sharing", lambda config, model, _: Sharing.of(model, config.block_size))
    given, sizes = {"model": str(draft(name)), "num_speculative_tokens": 3}, {"num_gpu_blocks_override": None}
    engine = LLM(seeded(SPECS[name].target), speculative_config=given, **ONE_SIZE | sizes)._local.engine
    assert engine.scheduler.capacity.stride > 1
    check_drafts(tightened(engine, chunk=16), name)


@pytest.mark.heavy
@pytest.mark.triton
@pytest.mark.optimised
@pytest.mark.usefixtures("no_compile_cache")
def test_and_on_a_gpu_it_copies_no_array_to_read_them(seeded, draft):
    name = "gemma4_e2b_assistant"
    config = json.loads((seeded(SPECS[name].target) / "config.json").read_text())
    given = {"model": str(draft(name)), "num_speculative_tokens": 2}
    _, capacity, programs = gpu_programs(config, speculative_config=given, dtype="bfloat16")
    decode = next(iter(programs.joined.decode.values()))
    used = decode[max(decode.sizes[:2], key=lambda size: size.tokens)].memory_analysis().temp_size_in_bytes
    assert capacity.stride > 1
    assert used < max(pool.size for pool in jax.tree.leaves(programs.forward.cache.pools)) / 2


def test_a_draft_model_sleeps_wakes_and_is_updated_with_its_target(drafting, draft):
    llm = drafting("llama_eagle3", tensor_parallel_size=1)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        check_drafts(tightened(llm._local.engine, chunk=16), "llama_eagle3")
    head, copy = load_file(draft("llama_eagle3") / "model.safetensors")["lm_head.weight"], []
    for given in (head + head, head):
        llm.update_weights({"draft_model.lm_head.weight": given})
        copy.append(np.array(value(llm._local.engine.runner._model.draft_model.shortlist.copy.scales), np.float32))
    assert copy[0].any()
    np.testing.assert_array_equal(copy[0], 2 * copy[1])
    check_drafts(tightened(llm._local.engine, chunk=16), "llama_eagle3")


@pytest.mark.heavy
def test_an_assistant_drafts_after_images_for_a_converted_model(draft, seeded, tmp_path):
    assert main(["convert", str(seeded("gemma4_unified_images")), str(tmp_path / "converted")]) == 0
    given = {
        "model": str(draft("gemma4_unified_assistant")),
        "method": "mtp",
        "num_speculative_tokens": 8,
        "adaptive": False,
    }
    llm = LLM(tmp_path / "converted", speculative_config=given, **ONE_SIZE | {"max_model_len": 1024})
    check_image_cases(llm, image_cases("gemma4_unified_images"), ignore_eos=True)
    assert llm._local.engine.stats().draft_tokens > 0


@pytest.mark.heavy
def test_eagle3_changes_no_token_of_a_quantised_and_adapted_model(draft, seeded, tmp_path):
    options = ONE_SIZE | {"enable_lora": True, "quantization": "fp8", "kv_cache_dtype": "fp8"}
    adapter = LoRARequest("all", 1, make_adapter("llama", "all", tmp_path))
    prompts = [{"prompt_token_ids": case["prompt_token_ids"]} for case in golden_cases("llama")]
    params, replies = SamplingParams(max_tokens=12, seed=1, ignore_eos=True), []
    for given in ({}, {"model": str(draft("llama_eagle3")), "method": "eagle3", "adaptive": False}):
        llm = LLM(seeded("llama"), speculative_config=given, **options)
        results = llm.generate(prompts, params, use_tqdm=False, lora_request=[adapter, None] * 2)
        replies.append([result.outputs[0].token_ids for result in results])
    assert replies[0] == replies[1]
    assert llm._local.engine.stats().draft_tokens > 0


def test_an_assistant_reads_an_fp8_cache_with_its_writers_scales(draft, tmp_path):
    target = with_scales(make_checkpoint("gemma4_e2b", tmp_path), lambda layer, _: np.array(1 + layer, np.float32))
    model = described(target, draft("gemma4_e2b_assistant"), kv_cache_dtype="fp8")
    names = {id(weight): sources[0].name for weight, sources in weights_of(model)}
    scales = [names[id(layer.self_attn.v_scale)] for layer in model.draft_model.model.layers]
    assert scales == [f"model.language_model.layers.{at}.self_attn.v_scale" for at in (1, 2)]


def test_plan_counts_its_weights_its_cache_and_the_copy_of_its_head(tmp_path, capsys):
    draft, plans = DRAFT_MODELS["RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"], []
    for name, config in {"target": LLAMA_8B, "draft": draft}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    for flags in ([], ["--spec-model", str(tmp_path / "draft")]):
        assert main(["plan", str(tmp_path / "target"), "--gpu", "h100", "--json", *flags]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    layer, head = 4096 * (3 * 4096 + 2 * 6144 + 4096 + 3 * 14336), 32000 * 4096
    added = plans[1]["weight_bytes"] - plans[0]["weight_bytes"]
    assert added == pytest.approx(2 * (layer + head) + head * (1 / 2 + 2 / 128), rel=1e-3)
    assert [plan["pool_bytes"]["full_attention"] // plan["cache_tokens"] // 4096 for plan in plans] == [32, 33]


@pytest.mark.parametrize("name", SPECS)
def test_each_layout_has_a_place_for_every_tensor(seeded, draft, name):
    model = described(seeded(SPECS[name].target), draft(name))
    wanted = {source.name for _, sources in weights_of(model) for source in sources}
    stored = {
        f"draft_model.{each}".replace("midlayer", "layers.0") for each in load_file(draft(name) / "model.safetensors")
    }
    assert stored - wanted <= {"draft_model.t2d"}


def described(target, folder, method=None, **options):
    config = EngineConfig(speculative_config={"model": str(folder), "method": method}, **options)
    checkpoint = find_checkpoint(str(target))
    files = with_draft_tensors(config, open_tensors(checkpoint))
    model = describe_model(config, checkpoint.model_config({}), files)
    check_layout(model, files.layout)
    return model


def rewrite(folder, **tensors):
    path = folder / "model.safetensors"
    save_file({name: each for name, each in (load_file(path) | tensors).items() if each is not None}, path)
    return folder


def test_a_copy_of_the_targets_embedding_is_not_loaded(seeded, tmp_path):
    target, folder = seeded("llama"), make_draft("llama_eagle3", tmp_path)
    assert described(target, folder).draft_model.embed_tokens is not None
    table = open_tensors(find_checkpoint(str(target))).read("model.embed_tokens.weight")
    assert described(target, rewrite(folder, **{"embed_tokens.weight": table})).draft_model.embed_tokens is None


def test_the_usual_taps_and_both_ways_to_name_them(edited, tmp_path):
    target = json.loads((edited("qwen3") / "config.json").read_text()) | {"num_hidden_layers": 12, "layer_types": None}
    for taps in (None, [1, 5, 8], [2, 6, 9]):
        folder = make_draft("gemma4_e2b_eagle3", tmp_path / "draft", eagle_config={TAPS: taps})
        assert describe_model(EngineConfig(speculative_config={"model": str(folder)}), target).taps == (2, 6, 9)


@pytest.mark.parametrize(
    ("name", "target", "changes", "message"),
    [
        ("llama_eagle3", "qwen3", {}, "hidden size of 96, and this one's is 64"),
        ("gemma4_e2b_eagle3", "qwen3", {}, r"after \[2, 3, 4\] layers .* this model has 2"),
        ("gemma4_e2b_eagle3", "gemma4_e2b", {"vocab_size": 400}, "vocabulary of 400, and this one's is 336"),
        ("gemma4_e2b_eagle3", "gemma4_e2b", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("llama_eagle3", "llama", {"speculators_model_type": "dflash"}, "architecture, dflash, is not supported"),
        ("gemma4_e2b_assistant", "qwen3", {}, "this model is not a Gemma 4"),
        ("gemma4_e2b_assistant", "gemma4_e2b", {"backbone_hidden_size": 96}, "hidden size of 96"),
        ("gemma4_e2b_assistant", "gemma4_moe", {}, "with 1 KV heads of 16 and a window of 24, and this model has 2 KV"),
        ("gemma4_e2b_assistant", "gemma4_e2b", {"num_centroids": 25}, "num_centroids must divide"),
    ],
)
def test_a_draft_model_that_does_not_suit_its_target_is_refused(seeded, tmp_path, name, target, changes, message):
    with pytest.raises(StartupError, match=f"The draft model {tmp_path} cannot be used.*{message}"):
        described(seeded(target), make_draft(name, tmp_path, **changes))


def test_so_is_one_in_the_wrong_place_or_with_wrong_tensors(seeded, draft, tmp_path):
    target, folder = seeded("llama"), make_draft("llama_eagle3", tmp_path)
    with pytest.raises(StartupError, match="Its method is eagle3, but --speculative-config gives mtp"):
        described(target, folder, method="mtp")
    with pytest.raises(StartupError, match="architecture, Qwen3ForCausalLM, is not supported"):
        described(target, seeded("qwen3"))
    with pytest.raises(StartupError, match=r"This is a draft model\. Serve its target"):
        LLM(make_draft("gemma4_e2b_eagle3", make_checkpoint("llama", tmp_path / "served")))
    with pytest.raises(StartupError, match="d2t names tokens outside the vocabulary"):
        described(target, rewrite(folder, d2t=np.full(100, 300)))
    with pytest.raises(StartupError, match=r"lacks draft_model\.d2t"):
        described(target, rewrite(folder, d2t=None))
