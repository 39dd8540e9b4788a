"""Adapters through the whole engine, against what PEFT gives."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from devtools.seeded import make_checkpoint
from devtools.seeded.adapters import KINDS, make_adapter
from jaxserve import LLM, RequestError, SamplingParams, StartupError
from jaxserve.lora.request import LoRARequest
from jaxserve.weights.split import WHOLE
from tests.support import quantised
from tests.support.adapters import WITH_SLOTS, adapter_cases, check_mixed_batch, edit_adapter, request_for
from tests.support.expected import TOLERANCE, check_cases, own_logprobs
from tests.support.loading import described
from tests.support.unpacking import unpacked

slow, heavy, triton = pytest.mark.slow, pytest.mark.heavy, pytest.mark.triton
PROMPT = {"prompt_token_ids": list(range(5, 55))}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
NGRAM = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False, "prompt_lookup_min": 1}
}
TWO = {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def llama(seeded):
    return LLM(seeded("llama"), **WITH_SLOTS)


def answer(llm, request, prompt=PROMPT):
    (result,) = llm.generate(prompt, GREEDY, lora_request=request, use_tqdm=False)
    return result.outputs[0].token_ids, result.num_cached_tokens


def scores(llm, requests):
    """[requests, tokens] of the prompt."""
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([PROMPT] * len(requests), scoring, lora_request=requests, use_tqdm=False)
    return np.array([own_logprobs(each.prompt_token_ids, each.prompt_logprobs)[1:] for each in results])


def test_adapters_give_pefts_output_alone_and_together_with_no_compilation_for_any(llama, tmp_path):
    def run(directory):
        for kind in KINDS:
            request = request_for(make_adapter("llama", kind, directory / "alone" / kind))
            check_cases(llama, adapter_cases("llama", kind), request, ignore_eos=True)
        check_mixed_batch(llama, "llama", directory)

    def addresses():
        return [leaf.unsafe_buffer_pointer() for leaf in engine.runner._weights]

    engine = llama._local.engine
    run(tmp_path / "first")
    before = engine.stats().compilations, addresses()
    run(tmp_path / "second")  # Other folders are other adapters, so each slot is written again.
    assert (engine.stats().compilations, addresses()) == before


def test_an_adapter_outlasts_sleep(llama, tmp_path):
    request = request_for(make_adapter("llama", next(iter(KINDS)), tmp_path))
    tokens, _ = answer(llama, request)
    llama.sleep(2)
    llama.wake_up()
    assert answer(llama, request) == (tokens, 0) != answer(llama, None)
    llama.reset_prefix_cache()


@pytest.mark.parametrize(
    ("base", "options"),
    [
        pytest.param("qwen3_5_moe_fp8", TWO, id="experts in FP8, on two devices"),
        pytest.param("llama_biased", {"tensor_parallel_size": 4, "max_loras": 1}, id="copied KV heads", marks=heavy),
        pytest.param("gemma4_moe", TWO | {"enable_expert_parallel": True}, id="whole experts", marks=heavy),
        pytest.param("gemma4_e2b", {}, id="shared KV", marks=heavy),
        pytest.param("llama", NGRAM, id="drafts", marks=heavy),
        pytest.param(
            "qwen3_5_moe_fp8",
            TWO | {"kernels": "interpret", "enable_expert_parallel": True},
            id="Triton's experts",
            marks=[heavy, triton],
        ),
    ],
)
def test_a_mixed_batch_gives_pefts_output(seeded, tmp_path, base, options):
    check_mixed_batch(LLM(seeded(base), **WITH_SLOTS | options), base, tmp_path)


@heavy
@pytest.mark.parametrize("base", ["llama", "qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_shared_adapters_give_pefts_output_alone_and_with_three_others(shared_models, tmp_path, base):
    def completions(folder):
        return json.loads((folder / "expected.json").read_text())["completions"]

    llm = LLM(shared_models / "tiny" / base, **WITH_SLOTS | {"max_loras": 4, "max_lora_rank": 16})
    folders = []
    for folder in sorted((shared_models / "adapters").iterdir()):
        expected = json.loads((folder / "expected.json").read_text())
        if expected["base"] == f"tiny/{base}" and expected["refuse"]:
            with pytest.raises(RequestError, match=expected["refuse"]):
                llm.add_lora(request_for(folder))
        elif expected["base"] == f"tiny/{base}":
            check_cases(llm, completions(folder), request_for(folder))
            folders += folder, shutil.copytree(folder, tmp_path / folder.name)
    assert len(folders) == 4
    columns = [[(case, request_for(folder)) for case in completions(folder)] for folder in folders]
    columns.append([(case, None) for case in completions(shared_models / "tiny" / base)])
    check_cases(llm, *zip(*(pair for row in zip(*columns, strict=False) for pair in row), strict=True))

    (with_tower,) = (folder for folder in folders[::2] if folder.name.endswith("all_linear"))
    if base != "llama":
        with pytest.raises(RequestError, match=f"{with_tower.name} changes the vision tower"):
            answer(
                llm, request_for(with_tower), {"prompt": "a", "multi_modal_data": {"image": Image.new("RGB", (64, 64))}}
            )


@heavy
@pytest.mark.parametrize("name", ["gptq_4_act_order", "awq_4_experts"])
def test_an_adapter_does_to_a_4_bit_base_what_it_does_to_the_same_weights_unpacked(tmp_path, name):
    base, packed = quantised.record(name)["base"], quantised.make_quantised(name, tmp_path / "packed")
    spec = quantised.resized(base, quantised.record(name)["sizes"])
    plain = (quantised.one_by_one(*pair) for pair in quantised.plain_tensors(base, spec).items())
    tensors = {key: tensor for each in plain for key, tensor in each.items()}
    tensors |= {f"{key}.weight": each.astype("f4") for key, each in unpacked(*described(packed, None, WHOLE)).items()}
    requests = [request_for(make_adapter(base, "all", tmp_path / "adapter", spec)), None]
    expected = scores(LLM(quantised.write_checkpoint(tmp_path / "plain", spec, tensors), **WITH_SLOTS), requests)
    assert scores(LLM(packed, **WITH_SLOTS | TWO), requests) == pytest.approx(expected, abs=TOLERANCE)
    assert np.abs(expected[0] - expected[1]).mean() > 100 * TOLERANCE


@heavy
def test_bfloat16_keeps_an_adapters_effect(seeded, llama, tmp_path):
    requests = [request_for(make_adapter("llama", "all", tmp_path)), None]
    exact, rounded = (
        scores(llama, requests),
        scores(LLM(seeded("llama"), **WITH_SLOTS | {"dtype": "bfloat16"}), requests),
    )
    with_adapter, without = np.abs(rounded - exact).mean(axis=1)
    assert with_adapter < 3 * without < np.abs(exact[0] - exact[1]).mean() / 3


@heavy
def test_an_mtp_head_drafts_for_an_adapted_model(tmp_path):
    folder, base = make_checkpoint("qwen3_5_moe", tmp_path / "model", draft_head=True), "qwen3_5_moe"
    many_groups = {"max_loras": 17, "max_num_batched_tokens": 16}  # so that XLA fetches each row's own expert
    llm = LLM(
        folder,
        **WITH_SLOTS | many_groups,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1, "adaptive": False},
    )
    check_mixed_batch(llm, base, tmp_path)
    assert llm._local.engine.stats().draft_tokens > 0


def test_the_prefix_cache_never_crosses_adapters(llama, tmp_path):
    first, second = (request_for(make_adapter("llama", kind, tmp_path / kind)) for kind in ("all", "qv"))
    cold = [answer(llama, request) for request in (None, first, second)]
    assert [cached for _, cached in cold] == [0, 0, 0]
    assert len({tuple(tokens) for tokens, _ in cold}) == 3
    assert [answer(llama, request) for request in (None, first, second)] == [(tokens, 48) for tokens, _ in cold]

    assert answer(llama, dataclasses.replace(first, load_inplace=True)) == cold[1]
    make_adapter("llama", "qv", first.path)  # A trainer saves over the folder.
    assert answer(llama, first) == cold[2]
    assert (
        answer(llama, dataclasses.replace(second, lora_path=make_adapter("llama", "all", tmp_path / "new"))) == cold[1]
    )


def test_the_library_keeps_few_adapters_and_needs_no_folder_once_it_has_read_one(llama, tmp_path):
    folder = make_adapter("llama", "all", tmp_path / "adapter")
    requests = [LoRARequest(f"step {step}", step, folder) for step in range(1, 11)]
    assert all(map(llama.add_lora, requests))
    assert llama.list_loras() == set(range(3, 11))
    shutil.rmtree(folder)
    check_cases(llama, adapter_cases("llama", "all"), requests[-1], ignore_eos=True)
    assert (llama.remove_lora(10), llama.remove_lora(10)) == (True, False)
    with pytest.raises(RequestError, match=r"^Prompt 1: The adapter step 10 cannot be used\. .* is not a folder"):
        llama.chat([[{"role": "user", "content": "a"}]] * 2, lora_request=requests[-2:])


def test_only_the_named_modules_get_slots(seeded, tmp_path):
    narrow = LLM(seeded("llama"), **WITH_SLOTS, lora_target_modules=["self_attn"])
    assert narrow.add_lora(request_for(make_adapter("llama", "qv", tmp_path / "qv")))
    with pytest.raises(RequestError, match=r"down_proj, which is not a target .*--lora-target-modules"):
        narrow.add_lora(request_for(make_adapter("llama", "all", tmp_path / "all")))
    with pytest.raises(
        StartupError, match=r"--lora-target-modules names qkv, which this model lacks\. It has .*q_proj"
    ):
        LLM(seeded("llama"), **WITH_SLOTS, lora_target_modules=["qkv"])


def test_an_engine_without_enable_lora_has_no_slots_and_refuses_adapters(llm, llama, tmp_path):
    def traced(engine):
        programs = engine._local.engine.runner._programs
        return "".join(program.lower(32).as_text(debug_info=True) for program in programs.forward.programs[:2])

    with pytest.raises(RequestError, match="enable_lora=True"):
        answer(llm, request_for(edit_adapter(make_adapter("llama", "qv", tmp_path))))
    assert ["/lora/dot" in traced(each) or "/lora/mk" in traced(each) for each in (llm, llama)] == [False, True]
    weights = [len(jax.tree.leaves(each._local.engine.runner._weights)) for each in (llm, llama)]
    assert weights[1] - weights[0] == 2 * 4 * 2  # A and B, for four products in each of two layers
