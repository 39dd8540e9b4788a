"""Each flag of vLLM's is honoured, logged as having no effect, or refused as unsupported. None is unknown."""

import logging
from pathlib import Path

import numpy as np
import pytest

from jaxserve import LLM, RequestError, SamplingParams, StartupError
from jaxserve.config import EngineConfig, ServerConfig
from jaxserve.config.flags import parse_flags
from jaxserve.config.options import as_flag, build_config, options_of
from jaxserve.config.vllm import VLLM_OPTIONS
from jaxserve.text.template import Chat
from tests.support.frontend import make_frontend

OPTIONS = options_of(ServerConfig)
LISTED = [
    line.split() for line in (Path(__file__).parent / "vllm_flags.txt").read_text().splitlines() if line[0] != "#"
]


def parse(flags):
    return parse_flags(ServerConfig, ["m", *flags.split()])


def with_a_value(name):
    return as_flag(name) + {bool: "", dict: ".a 7"}.get(OPTIONS[name].origin, " 7")


def test_every_flag_of_vllms_is_known_in_each_of_its_spellings():
    known = {spelling for name, option in OPTIONS.items() for spelling in (as_flag(name), option.short)}
    assert {word for where, *words in LISTED if where != "LLM" for word in words} - known == {"--config"}
    keywords = {words[0].lstrip("-").replace("-", "_") for where, *words in LISTED if where != "serve"}
    assert keywords - options_of(EngineConfig).keys() == set()


def test_the_table_of_vllms_flags_has_none_that_is_built():
    assert [name for name in VLLM_OPTIONS if options_of(EngineConfig)[name].group] == []


def test_a_flag_that_is_not_built_is_refused_by_name():
    names = [name for name, option in OPTIONS.items() if option.supports and not option.why_idle]
    assert len(names) > 50
    for name in names:
        with pytest.raises(StartupError, match=f"^{as_flag(name)} .*is not supported"):
            parse(with_a_value(name))


def test_a_flag_that_cannot_change_an_answer_gets_one_log_line(log):
    names = [name for name, option in OPTIONS.items() if option.why_idle and not (option.group or option.supports)]
    assert len(names) > 100
    with log.at_level(logging.INFO, "jaxserve"):
        assert parse(" ".join(map(with_a_value, names))) == ServerConfig(model="m")
    assert sorted(message.partition(" has no effect: ")[0] for message in log.messages) == sorted(map(as_flag, names))


@pytest.mark.parametrize(
    ("flags", "same", "idle"),
    [
        ("-O3", "", "--optimization-level"),
        ("--limit-mm-per-prompt image=4,audio=0", '--limit-mm-per-prompt {"image":4,"audio":0}', None),
        ("-O 1", "", "--optimization-level"),
        ("-cc.cudagraph_mode=NONE --compilation-config.custom_ops+ a,b", "", "--compilation-config"),
        ("-ac.backend FLASHINFER", "", "--attention-config"),
        ("--structured-outputs-config.backend xgrammar", "", "--structured-outputs-config"),
        ("--load-format runai_streamer", "", "--load-format runai_streamer"),
        ("--chat-template-content-format openai", "", "--chat-template-content-format openai"),
        ("-sc.method mtp -sc.moe_backend triton", "-sc.method mtp", "moe_backend in --speculative-config"),
        ("--spec-method ngram --spec-tokens 3", '-sc {"method":"ngram","num_speculative_tokens":3}', None),
        (
            "--device-memory-utilization .5 --kv-cache-memory=1K",
            "--gpu-memory-utilization .5 --kv-cache-memory-bytes 1024",
            None,
        ),
        ("--tensor-parallel 2", "-tp 2", None),
        (
            '--rope-scaling {"rope_type":"yarn","factor":4.0} --rope-theta 1e6 --hf-overrides {"a":1}',
            '--hf-overrides {"a":1,"rope_scaling":{"rope_type":"yarn","factor":4.0},"rope_theta":1000000}',
            None,
        ),
        ("--hf-overrides.a+ b,c --hf-overrides.a+=d", '--hf-overrides {"a":["b","c","d"]}', None),
        ("-pp 1 -dcp 1 --cpu-offload-gb 0 --no-grpc --kv-transfer-config {} --response-role assistant", "", None),
    ],
)
def test_other_spellings_and_harmless_values(log, flags, same, idle):
    with log.at_level(logging.INFO, "jaxserve"):
        assert parse(flags) == parse(same)
    assert [message.partition(" has no effect")[0] for message in log.messages] == [idle] * bool(idle)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-ac.use_non_causal true", "--attention-config is not supported.* use_non_causal"),
        ("--structured-outputs-config.disable_any_whitespace true", "--structured-outputs-config is not supported"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "rejection_sample_method in .* is not supported"),
        ("--spec-model draft --spec-method medusa", "needs the method .* not 'medusa'"),
        ("--spec-method mtp -sc.method ngram", "--spec-method or --speculative-config.method, not both"),
        ("--media-io-kwargs.video.num_frames 8", "--media-io-kwargs is not supported.* video"),
        ("--compilation-config {a}", "--compilation-config must be a JSON object, not"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        parse(flags)


def test_keywords_take_pythons_values():
    given = {"compilation_config": 3, "offload_params": {"a"}, "hf_token": True, "served_model_name": "a"}
    assert build_config(EngineConfig, {"model": "m", **given}) == EngineConfig(model="m")
    with pytest.raises(StartupError, match=r"^hf_token is not supported in this version of jaxserve. Set HF_TOKEN"):
        build_config(EngineConfig, {"model": "m", "hf_token": "sesame"})
    config = build_config(ServerConfig, {"model": Path("m"), "served_model_name": Path("m"), "seed": np.int64(3)})
    assert (config.model, config.served_model_name, config.seed) == ("m", ["m"], 3)
    with pytest.raises(StartupError, match="seed must be an integer"):
        build_config(EngineConfig, {"model": "m", "seed": np.True_})


@pytest.mark.parametrize("name", ["shutdown_timeout", "ssl_cert_reqs"])
def test_offline_takes_only_the_default_of_these_server_flags(name):
    assert build_config(EngineConfig, {"model": "m", name: 0}) == EngineConfig(model="m")
    with pytest.raises(StartupError, match=f"{name} 1 is not supported"):
        build_config(EngineConfig, {"model": "m", name: 1})


def test_auto_tool_choice_can_be_turned_off(seeded):
    frontend = make_frontend(seeded("qwen3"), enable_auto_tool_choice=False)
    chat = Chat([{"role": "user", "content": "a"}], tools=[{"function": {"name": "f"}}], tool_choice="auto")
    with pytest.raises(RequestError, match="--no-enable-auto-tool-choice"):
        frontend.start_replies(frontend.prompts.chat(chat), SamplingParams())


@pytest.mark.slow
def test_the_token_budget_reaches_the_scheduler(seeded):
    llm = LLM(seeded("llama"), max_num_batched_tokens=48)
    assert llm._local.engine.scheduler.capacity.max_num_batched_tokens == 48


@pytest.mark.parametrize(("format", "shown"), [("auto", "a b "), ("string", "a\nb")])
def test_the_content_format_decides_whether_a_template_gets_parts(seeded, format, shown):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text }} {% endfor %}{% endif %}{% endfor %}"
    )
    frontend = make_frontend(seeded("llama"), chat_template=template, chat_template_content_format=format)
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert frontend.prompts.chat(Chat([{"role": "user", "content": parts}])).content == shown
