"""An option that is about the model takes effect or is refused, and before any weights are fetched."""

import pytest

from devtools.server import SMALL
from jaxserve import LLM, SamplingParams, StartupError
from jaxserve.config import EngineConfig
from jaxserve.startup.resolve import resolve_model
from jaxserve.weights.hub import Checkpoint, find_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def foreseen(folder, overrides):
    return resolve_model(EngineConfig(model=str(folder), hf_overrides=overrides), find_checkpoint(str(folder)))


@pytest.mark.parametrize("name", ["qwen3_5", "llama", "qwen3"])
def test_every_spelling_of_rope_theta_has_the_same_effect(seeded, name):  # fault W1
    spellings = [
        {"rope_theta": 12345},
        {"text_config": {"rope_theta": 12345.0}},
        {"rope_scaling": {"rope_theta": 12345}},
        {"rope_theta": 12345, "text_config": {"rope_parameters": {"rope_theta": 12345}}},
    ]
    (rotary,) = {foreseen(seeded(name), overrides).rotary for overrides in spellings}
    assert rotary != foreseen(seeded(name), {}).rotary


@pytest.mark.slow
def test_a_flat_rope_theta_gives_the_logprobs_of_the_nested_one(seeded):  # fault W1
    def logprobs(overrides):
        llm = LLM(seeded("qwen3_5"), hf_overrides=overrides, **SMALL)
        return llm.generate({"prompt_token_ids": [*range(30)]}, SamplingParams(prompt_logprobs=0))[0].prompt_logprobs

    nested = {"text_config": {"rope_parameters": {"rope_theta": 1e6}}}
    assert logprobs({"rope_theta": 1e6}) == logprobs(nested) != logprobs({})


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("off", [{"rope_scaling": None}, {"rope_parameters": {"rope_type": "default"}}])
def test_scaling_can_be_switched_off(seeded, edited, spelling, off):
    folder = edited("qwen3", config={spelling: YARN})
    assert foreseen(folder, {}).rotary.reach == 16384
    assert foreseen(folder, off).rotary.reach == 0


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3_5", {"text_config": {"rope_parameters": YARN | {"mrope_interleaved": True, "beta_fast": 32}}}),
        ("qwen3_5_images", {"vision_config": {"depth": 1}}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2}, "max_position_embeddings": 9000}),
        ("llama", {"mlp_bias": False, "torch_dtype": "float16", "eos_token_id": 5}),
        ("gemma4_moe", {"rope_parameters": {"full_attention": {"rope_theta": 5}}, "final_logit_softcapping": None}),
    ],
)
def test_an_override_that_the_model_reads_is_accepted(seeded, name, overrides):
    foreseen(seeded(name), overrides)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3_5", {"rope_parameters": {"rope_thetta": 5}}, "Did you mean rope_parameters.rope_theta"),
        ("qwen3_5", {"rope_parameters": {"factor": 4.0}}, "rope_parameters.factor, which has no effect"),
        ("qwen3_5", {"rope_scaling": YARN | {"beta_fats": 9}}, "beta_fats, which has no effect"),
        ("qwen3_5", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved, which has no effect"),
        ("qwen3_5", {"full_attention_interval": 3}, "full_attention_interval, which has no effect"),
        ("qwen3_5_images", {"vision_config": {"depht": 1}}, "Did you mean vision_config.depth"),
        ("qwen3_5", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "two values for rope_parameters"),
        ("qwen3_5", {"rope_parameters": {"rope_theta": "big"}}, "rope_theta in config.json must be"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "linear", "factor": "2"}}, "factor in config.json must be"),
        ("qwen3_5_moe_fp8", {"quantization_config": {"bits": 4}}, "quantization_config.bits, which has no effect"),
        ("qwen3_5_images", {"vision_config": {"hidden_act": "relu"}}, "only text would be served. .*hidden_act"),
        ("qwen3", {"sliding_window": 7}, "sliding_window, which has no effect"),
        ("qwen3", {"max_window_layers": 7}, "max_window_layers, which has no effect"),
        ("gemma4_moe", {"rope_theta": 5}, "by layer type"),
        ("gemma4_moe", {"rope_parameters": {"global": {"rope_theta": 5}}}, "global.rope_theta, which has no effect"),
    ],
)
def test_an_override_with_no_effect_is_refused(seeded, name, overrides, message):
    with pytest.raises(StartupError, match=message):
        foreseen(seeded(name), overrides)


def test_image_sizes_are_refused_where_no_image_is_served(seeded):
    config = EngineConfig(model=str(seeded("llama")), mm_processor_kwargs={"max_pixels": 4096})
    with pytest.raises(StartupError, match="--mm-processor-kwargs has no effect"):
        resolve_model(config, find_checkpoint(config.model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "--quantization awq does not describe"),
        ({"hf_overrides": {"vision_config": {"depht": 1}}}, "has no effect"),
        ({"mm_processor_kwargs": {"max_soft_tokens": 70}}, "does not use"),
        ({"enable_expert_parallel": True}, "needs a model with experts"),
        ({"max_model_len": 10**6}, "positions"),
        ({"speculative_config": {"method": "eagle"}}, "mtp, eagle3 or ngram"),
        ({"tool_call_parser": "mine"}, "--tool-call-parser"),
    ],
)
def test_what_the_configs_decide_is_decided_before_weights_are_fetched(seeded, monkeypatch, options, message):  # W3
    fetched = []
    monkeypatch.setattr(Checkpoint, "fetch", lambda self, files: fetched.extend(files))
    with pytest.raises(StartupError, match=message):
        LLM(seeded("qwen3_5_images"), **SMALL | options)
    assert not [name for name in fetched if name.endswith(".safetensors")]
