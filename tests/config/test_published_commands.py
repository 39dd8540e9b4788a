"""The `vllm serve` commands of recipes and model cards, with only the program's name changed."""

import json
import re
import shlex
import shutil

import pytest

from devtools.shapes import DRAFT_MODELS
from jaxserve import StartupError
from jaxserve.commands.cli import main
from jaxserve.config import ServerConfig
from jaxserve.config.flags import parse_flags
from tests.support.frontend import make_frontend

GEMMA_EXAMPLE = "examples/tool_chat_template_gemma4.jinja"
# model: its published configs, the card, and the stand-in whose quantization_config it has
PLANNED = {
    "Qwen/Qwen3.5-35B-A3B-FP8": ("reconstructed/Qwen3.5-35B-A3B-FP8", "h100", None),
    "google/gemma-4-31B-it": ("gemma-4-31B-it", "h100", None),
    "google/gemma-4-26B-A4B-it": ("gemma-4-26B-A4B-it", "h100", None),
    "RedHatAI/gemma-4-26B-A4B-it-FP8-dynamic": ("gemma-4-26B-A4B-it", "h100", "gemma4_moe_ct_fp8_dynamic"),
    "meta-llama/Llama-3.1-8B-Instruct": ("Llama-3.1-8B-Instruct", "h100", None),
}


@pytest.fixture
def sample(shared_models):
    return (shared_models.parent / "peers" / "vllm_commands.txt").read_text().splitlines()


@pytest.fixture
def commands(sample):
    return [shlex.split(line.partition("\t")[0])[2:] for line in sample if line.startswith("vllm serve ")]


def refusal(words):
    """What a command needs that is not built."""
    return "audio are not supported" if "audio" in " ".join(words) else None


def test_each_command_parses_or_is_refused_for_what_it_needs(commands):
    assert len(commands) >= 17
    for words in commands:
        if cause := refusal(words):
            with pytest.raises(StartupError, match=cause):
                parse_flags(ServerConfig, words)
        else:
            assert parse_flags(ServerConfig, words).model == words[0]


def test_the_flags_of_the_recipes_tips_parse(sample):
    tips = shlex.split(" ".join(line[1:] for line in sample if line.startswith("#   ")))
    config = parse_flags(ServerConfig, ["m", *tips])
    assert (config.tokenizer_revision, config.chat_template_content_format) == ("main", "string")
    assert config.speculation.drafts == 5


@pytest.mark.parametrize("model", PLANNED)
def test_each_command_plans_on_its_cards(commands, shared_models, tmp_path, monkeypatch, capsys, model):
    monkeypatch.chdir(tmp_path)
    for name, config in DRAFT_MODELS.items():  # A folder takes the place of the hub's model of that name.
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    published, card, stand_in = PLANNED[model]
    folder = shutil.copytree(shared_models / "published" / published, tmp_path / "model", copy_function=shutil.copyfile)
    if stand_in:
        packing = json.loads((shared_models / "quantised" / stand_in / "config.json").read_text())[
            "quantization_config"
        ]
        # The stand-in has fewer layers, and lists those that it leaves alone one by one.
        packing["ignore"] = ["re:" + re.sub(r"\d+", r"\\d+", name) + "$" for name in packing["ignore"]]
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": packing}
        (folder / "config.json").write_text(json.dumps(config))
    own = [words[1:] for words in commands if words[0] == model and not refusal(words)]
    assert own
    for flags in own:
        # The recipe names no card for this one, and 58 GiB of weights and 262,144 tokens are too much for 80 GB.
        gpu = "h200" if "--mm-processor-kwargs" in flags else card
        assert main(["plan", str(folder), "--gpu", gpu, "--json", *flags]) == 0, (flags, capsys.readouterr().err)
        assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.parametrize(
    ("published", "example"),
    [
        ("gemma-4-26B-A4B-it", GEMMA_EXAMPLE),
        ("Llama-3.1-8B-Instruct", "/vllm-workspace/examples/tool_chat_template_llama3.1_json.jinja"),
        ("Qwen3.5-2B", "./examples/tool_chat_template_qwen3coder.jinja"),
    ],
)
def test_a_published_template_stands_in_for_its_example(edited, shared_models, log, published, example):
    folder, template = edited("llama"), (shared_models / "published" / published / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    assert make_frontend(folder, chat_template=example).prompts.source == template
    assert f"--chat-template {example} does not exist" in log.text


@pytest.mark.parametrize("example", [GEMMA_EXAMPLE, "examples/template_chatml.jinja"])
def test_any_other_example_says_which_flag_to_drop_unless_the_file_is_there(seeded, tmp_path, monkeypatch, example):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match="Drop --chat-template"):
        make_frontend(seeded("llama"), chat_template=example)
    (tmp_path / "examples").mkdir()
    (tmp_path / example).write_text("{{ messages[0].content }}")
    assert make_frontend(seeded("llama"), chat_template=example).prompts.source == "{{ messages[0].content }}"
