"""`--kv-cache-dtype`, through whole engines."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from devtools.seeded import make_checkpoint
from devtools.server import SMALL
from devtools.shapes import LLAMA_8B
from jaxserve import LLM, SamplingParams, StartupError
from jaxserve.commands.cli import main
from jaxserve.config import EngineConfig
from jaxserve.startup.resolve import resolve_model
from jaxserve.weights.hub import find_checkpoint
from jaxserve.weights.tensors import TensorFiles
from tests.support.expected import golden_cases, own_logprobs

FP8 = SMALL | {"kv_cache_dtype": "fp8"}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)


def with_scales(folder, scale_of):
    """Adds `scale_of(layer, letter)` for each layer that writes a cache, as compressed-tensors names them."""
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        modules = [name.removesuffix("k_proj.weight") for name in tensors if name.endswith("self_attn.k_proj.weight")]
        added = {
            f"{module}{letter}_scale": scale
            for module in modules
            for letter in "kv"
            if (scale := scale_of(int(module.split(".")[-3]), letter)) is not None
        }
        save_file(tensors | added, path)
        if (index := folder / "model.safetensors.index.json").exists():
            listed = json.loads(index.read_text())
            index.write_text(
                json.dumps(listed | {"weight_map": listed["weight_map"] | dict.fromkeys(added, path.name)})
            )
    return folder


def prompts_of(name):
    return [{"prompt_token_ids": case["prompt_token_ids"]} for case in golden_cases(name)]


def replies(llm, prompts):
    outputs = [result.outputs[0] for result in llm.generate(prompts, GREEDY, use_tqdm=False)]
    return [x.token_ids for x in outputs], np.array([own_logprobs(x.token_ids, x.logprobs) for x in outputs])


def assert_alike(got, expected):
    """A key within rounding of a tie may take either code, which moves logprobs by more than rounding does."""
    assert got[0] == expected[0]
    np.testing.assert_allclose(got[1], expected[1], atol=0.02)


def scores(llm, texts):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": text} for text in texts], params, use_tqdm=False)
    return [own_logprobs(result.prompt_token_ids, result.prompt_logprobs)[1:] for result in results]


def shift_from_transformers(llm, name):
    """The mean change in the logprobs of the tokens that transformers chose, with an exact cache."""
    cases = golden_cases(name)
    scored = scores(llm, [case["prompt_token_ids"] + case["output_token_ids"] for case in cases])
    pairs = [(ours, case["output_logprobs"]) for ours, case in zip(scored, cases, strict=True)]
    return np.concatenate([np.abs(np.subtract(ours[-len(exact) :], exact)) for ours, exact in pairs]).mean()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Windows, and layers that read another's cache. Each scale is a power of two from the next, or more."""
    folder = make_checkpoint("gemma4_e2b", tmp_path_factory.mktemp("gemma"))
    return with_scales(folder, lambda layer, letter: np.array(0.023 * 2**layer * (1 + 2 * (letter == "v")), np.float32))


@pytest.fixture(scope="module")
def gemma_llm(gemma):
    return LLM(gemma, **FP8)


def test_a_layer_that_shares_a_cache_reads_it_with_the_writers_scales(gemma_llm):
    assert 1e-3 < shift_from_transformers(gemma_llm, "gemma4_e2b") < 0.1


def test_an_updated_scale_reaches_every_layer_that_shares_its_cache(gemma):
    llm, files = LLM(gemma, **FP8), TensorFiles(find_checkpoint(str(gemma)))
    names = [name for name in files.layout if name.endswith(("self_attn.k_scale", "self_attn.v_scale"))]
    llm.update_weights({name: np.float32(7) for name in names})
    layers = [layer.self_attn for layer in llm._local.engine.runner._model.model.layers]
    assert {float(scale.get_value()) for layer in layers for scale in (layer.k_scale, layer.v_scale)} == {7}


def test_a_prefix_hit_changes_nothing(gemma_llm):
    prompt = [{"prompt_token_ids": list(range(5, 75))}]
    first = replies(gemma_llm, prompt)
    assert gemma_llm.generate(prompt, GREEDY, use_tqdm=False)[0].num_cached_tokens == 64
    assert_alike(replies(gemma_llm, prompt), first)


@pytest.mark.slow
@pytest.mark.triton
def test_triton_takes_mosaics_place_and_gives_xlas_tokens(gemma, gemma_llm, log):
    with log.at_level("INFO", "jaxserve"):
        llm = LLM(gemma, kernels="interpret-mosaic", **FP8 | {"num_gpu_blocks_override": 32, "max_model_len": 256})
    assert "takes only a cache of the model's own type" in log.text
    assert "The KV cache is in FP8, with the checkpoint's scales" in log.text
    prompts = prompts_of("gemma4_e2b")[:1]
    assert_alike(replies(llm, prompts), replies(gemma_llm, prompts))


@pytest.mark.slow
def test_scales_for_each_head_follow_their_heads_across_devices(tmp_path):
    folder = make_checkpoint("qwen3", tmp_path)
    heads = json.loads((folder / "config.json").read_text())["num_key_value_heads"]
    with_scales(folder, lambda *_: np.float32(0.03 * 5.0 ** np.arange(heads)).reshape(-1, 1, 1))
    one, two = (LLM(folder, tensor_parallel_size=size, **FP8) for size in (1, 2))
    assert heads > 1
    assert 1e-3 < shift_from_transformers(one, "qwen3") < 0.2  # FP8 with no scales moves this model by 0.09.
    assert_alike(replies(two, prompts_of("qwen3")), replies(one, prompts_of("qwen3")))


@pytest.mark.slow
def test_drafts_change_nothing(tmp_path):
    folder, prompts = make_checkpoint("qwen3_5", tmp_path, draft_head=True), prompts_of("qwen3_5")[:2]
    drafting = LLM(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}, **FP8)
    assert_alike(replies(drafting, prompts), replies(LLM(folder, **FP8), prompts))


@pytest.mark.slow
def test_scales_that_are_far_too_small_saturate_and_give_no_nan(tmp_path):
    llm = LLM(with_scales(make_checkpoint("llama", tmp_path), lambda *_: np.float32([1e-6])), **FP8)
    assert 0.5 < shift_from_transformers(llm, "llama") < np.inf


@pytest.mark.slow
def test_a_float32_model_with_a_bfloat16_cache(seeded):
    assert 1e-4 < shift_from_transformers(LLM(seeded("llama"), kv_cache_dtype="bfloat16", **SMALL), "llama") < 0.02


def test_auto_keeps_the_models_type_and_names_the_flag(gemma, log):
    with log.at_level("INFO", "jaxserve"):
        llm = LLM(gemma, **SMALL)
    assert "pass --kv-cache-dtype fp8" in log.text
    assert shift_from_transformers(llm, "gemma4_e2b") < 1e-3


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.float32([np.nan]), "layers.1.self_attn.v_scale holds a scale that is not a positive"),
        (np.float32([0]), "layers.1.self_attn.v_scale holds a scale that is not a positive"),
        (np.ones(7, np.float32), r"layers.1.self_attn.v_scale has the shape \(7,\)"),
        (None, "layers.1.self_attn.k_scale, but an FP8 cache needs both"),
    ],
)
def test_a_bad_scale_stops_the_load_by_name(tmp_path, bad, message):
    folder = make_checkpoint("llama", tmp_path)
    with_scales(folder, lambda *which: bad if which == (1, "v") else np.float32([0.1]))
    with pytest.raises(StartupError, match=message):
        LLM(folder, **FP8)


def test_plan_finds_room_for_twice_the_tokens(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def tokens(dtype):
        assert main(["plan", str(tmp_path), "--gpu", "h100", "--kv-cache-dtype", dtype, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["cache_tokens"]

    plain = tokens("auto")
    assert tokens("bfloat16") == plain
    assert 2 * plain <= tokens("fp8") == tokens("fp8_e4m3") <= 2 * plain + 16


@pytest.mark.slow
def test_modelopts_scales_move_logprobs_as_far_as_in_transformers_and_survive_conversion(shared_models, tmp_path):
    folder = shared_models / "quantised/llama_modelopt_fp8_kv"
    expected = json.loads((folder / "expected.json").read_text())
    cases = expected["completions"]
    assert main(["convert", str(folder), str(tmp_path / "converted")]) == 0
    for each in (folder, tmp_path / "converted"):
        scored = scores(LLM(each, **FP8), [case["prompt_token_ids"] for case in cases])
        changes = [np.subtract(ours, case["prompt_logprobs"][1:]) for ours, case in zip(scored, cases, strict=True)]
        shift = np.abs(np.concatenate(changes)).mean()
        assert shift == pytest.approx(expected["fp8_kv_cache"]["mean_shift"], rel=0.05)


def test_a_declared_fp8_cache_is_noticed_from_the_configs_alone(shared_models):
    folder = str(shared_models / "quantised/llama_modelopt_fp8_kv")
    model = resolve_model(EngineConfig(model=folder), find_checkpoint(folder))
    assert ({cache.dtype for cache in model.caches}, model.is_made_for_fp8_cache) == ({model.dtype}, True)


@pytest.mark.heavy
def test_smollm2s_perplexity_is_within_2_percent_of_a_16_bit_caches(smollm2):
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())

    def perplexity(cache):
        sizes = {"max_model_len": 1025, "max_num_seqs": 1, "max_num_batched_tokens": 256}
        llm = LLM(smollm2, dtype="bfloat16", kv_cache_dtype=cache, **sizes)
        return np.exp(-np.mean(scores(llm, [llm.get_tokenizer().encode(text)[:1024]])))

    plain, fp8 = perplexity("auto"), perplexity("fp8")
    print(f"Perplexity: {plain:.4f} with a bfloat16 cache, and {fp8:.4f} with an FP8 one")
    assert fp8 == pytest.approx(plain, rel=0.02)
    assert fp8 != plain
