import itertools
import json
import re

import pytest

from jaxserve import RequestError, StartupError
from jaxserve.text.prompts import Prompt
from jaxserve.text.template import Chat
from tests.support.expected import TINY
from tests.support.frontend import make_frontend

BOS = 300
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def prompts(seeded):
    return make_frontend(seeded("llama")).prompts


def render(prompts, messages=HELLO, **options):
    return prompts.chat(Chat(messages, **options)).content


@pytest.mark.parametrize("text", ["a", "<|bos|>a", "<|bos|><|bos|>a"])
def test_text_starts_with_exactly_one_bos(prompts, text):
    assert prompts.token_ids(Prompt(text)) == [BOS, ord("a")]


def test_bos_is_left_to_the_caller_when_asked_and_for_ids(prompts):
    assert prompts.token_ids(Prompt("a", add_special_tokens=False)) == [ord("a")]
    assert prompts.token_ids(Prompt([BOS, BOS, 5])) == [BOS, BOS, 5]
    for add in (False, True):
        assert prompts.token_ids(prompts.chat(Chat(HELLO), add_special_tokens=add)).count(BOS) == 1


def test_a_bos_that_only_the_template_writes_is_added_to_plain_text(edited):
    prompts = make_frontend(edited("llama", tokenizer={"post_processor": None})).prompts
    assert prompts.token_ids(Prompt("a")) == [BOS, ord("a")]


def test_a_base_gemma_gets_one_bos_though_no_file_asks_for_it(edited):  # fault B2
    folder = edited("gemma4_moe")
    (folder / "chat_template.jinja").unlink()
    prompts = make_frontend(folder).prompts
    assert not prompts.is_chat_tuned
    assert prompts.token_ids(Prompt("Co")) == prompts.token_ids(Prompt("<|bos|>Co")) == [BOS, *b"Co"]


def test_a_bos_that_the_model_never_uses_is_not_added(smollm2):
    frontend = make_frontend(smollm2)
    assert frontend.tokenizer.bos_id not in frontend.prompts.token_ids(Prompt("Copper is"))
    assert frontend.prompts.is_chat_tuned


def test_a_model_that_does_not_stop_at_the_end_of_a_turn_is_not_chat_tuned(edited):
    end = {"eos_token_id": 301}
    folder = edited(config=end, generation_config=end, tokenizer_config={"eos_token": "<|eos|>"})
    assert not make_frontend(folder).prompts.is_chat_tuned


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"a": 1}', '{"a": 1}'), ("", "{}"), ("[1]", '{"unparsed_arguments": "[1]"}')]
)
def test_past_calls_reach_the_template_as_objects(prompts, arguments, shown):
    call = {"id": "1", "index": 0, "type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [call]}
    assert f'<tool_call>{{"name": "f", "arguments": {shown}}}</tool_call>' in render(prompts, [*HELLO, turn])


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_reasoning_reaches_the_template_under_both_names(prompts, name):
    template = "{% for m in messages %}{{ m.content }}{{ m.reasoning }} {{ m.reasoning_content }}{% endfor %}"
    assert render(prompts, [*HELLO, {"role": "assistant", name: "x"}], chat_template=template) == "Hello x x"


def test_parts_are_joined_unless_the_template_reads_them(prompts):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    reads_parts = "{% set c = messages[0].content %}{{ c if c is string else c | map(attribute='text') | join('+') }}"
    assert "user\na\nb<|end|>" in render(prompts, messages)
    assert render(prompts, messages, chat_template=reads_parts) == "a+b"


@pytest.mark.parametrize(
    ("default", "request_options", "thinks"),
    [
        ({}, {}, False),
        ({"enable_thinking": True}, {"chat_template_kwargs": {"unused": 1}}, True),
        ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"enable_thinking": True}, {"reasoning_effort": "none"}, False),
        ({}, {"reasoning_effort": "low"}, True),
        ({}, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_template_variables_take_precedence_in_order(seeded, default, request_options, thinks):
    prompts = make_frontend(seeded("llama"), default_chat_template_kwargs=default).prompts
    assert render(prompts, **request_options).endswith("<think>\n") == thinks


def test_the_final_message_can_be_continued(prompts):
    messages = [*HELLO, {"role": "assistant", "content": "the sky is"}]
    assert render(prompts, messages, add_generation_prompt=False, continue_final_message=True).endswith("the sky is")


def test_a_template_can_come_from_a_file_and_a_missing_one_is_named(seeded, tmp_path):
    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}")
    assert render(make_frontend(seeded("llama"), chat_template=str(tmp_path / "own.jinja")).prompts) == "Q: Hello"
    with pytest.raises(StartupError, match="--chat-template"):
        make_frontend(seeded("llama"), chat_template=str(tmp_path / "gone.jinja"))


def test_a_broken_template_stops_start_up_rather_than_being_skipped(seeded, prompts):
    with pytest.raises(StartupError, match="endfo"):
        make_frontend(seeded("llama"), chat_template="{% for m in messages %}{% endfo %}")
    with pytest.raises(RequestError, match="not a file's name"):
        render(prompts, chat_template="./own.jinja")


def test_a_model_without_a_template_says_so(edited):
    with pytest.raises(RequestError, match="no chat template"):
        render(make_frontend(edited(tokenizer_config={"chat_template": None})).prompts)


@pytest.mark.parametrize("name", TINY)
def test_published_templates_and_tokenizers_give_transformers_ids(shared_models, name):
    folder = shared_models / "tiny" / name
    expected, frontend = json.loads((folder / "expected.json").read_text()), make_frontend(folder)
    assert sorted(frontend.defaults.end_ids) == sorted(expected["eos_token_ids"])
    for case in expected["tokenizer"]:
        assert frontend.tokenizer.encode(case["text"], add_special_tokens=True) == case["token_ids"]
        assert b"".join(map(frontend.tokenizer.token_bytes, case["token_ids"])).decode() == case["decoded"]
    for case in expected["completions"]:
        bos = [frontend.tokenizer.bos_id] if "gemma" in name else []  # Its tokenizer leaves that to us.
        assert frontend.prompts.token_ids(Prompt(case["prompt"])) == bos + case["prompt_token_ids"]
    for case in expected["chats"]:
        chat = Chat(case["messages"], case["tools"], chat_template_kwargs=case["chat_template_kwargs"])
        if "template_error" in case:
            assert all(message["content"] in frontend.prompts.chat(chat).content for message in case["messages"])
        else:
            assert frontend.prompts.token_ids(frontend.prompts.chat(chat)) == case["prompt_token_ids"]


def calling(*ids, **fields):
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def results(*ids):
    return [{"role": "tool", "tool_call_id": id, "content": f"result-{id}"} for id in ids]


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_e2b"])
def test_text_beside_a_call_leaves_gemma_s_turn_open_after_the_result(shared_models, name, thinks):
    prompts = make_frontend(shared_models / "tiny" / name).prompts
    silent, spoken = (
        render(
            prompts,
            [*HELLO, calling("a", content=text, reasoning="Hm."), *results("a")],
            chat_template_kwargs={"enable_thinking": thinks},
        )
        for text in ("", "On it.")
    )
    assert spoken == silent.replace("<|tool_call>", "On it.<|tool_call>") != silent


def test_each_of_gemma_s_prompts_in_a_loop_of_calls_starts_with_the_one_before(shared_models):
    prompts = make_frontend(shared_models / "tiny" / "gemma4").prompts
    steps = [[calling(id, content=f"Now {id}."), *results(id)] for id in "ab"]
    steps.append([{"role": "assistant", "content": "Done."}, *HELLO])
    first, second, third = (render(prompts, history) for history in list(itertools.accumulate([HELLO, *steps]))[1:])
    assert second.startswith(first)
    assert third.startswith(second)


def test_gemma_can_preserve_the_thought_beside_an_earlier_call(shared_models):
    prompts = make_frontend(shared_models / "tiny" / "gemma4").prompts
    messages = [*HELLO, calling("a", content="On it.", reasoning="Hm."), *results("a"), *HELLO]
    assert "Hm." in render(prompts, messages, chat_template_kwargs={"preserve_thinking": True})


@pytest.mark.parametrize(
    ("called", "answered", "shown"),
    [("abc", "cab", "abc"), ("abc", "cxa", "axc"), ("ab", "xy", "xy"), ("ab", "aba", "aab"), ("aba", "aba", "aba")],
)
def test_results_take_the_order_of_their_calls_where_the_ids_tell_it(prompts, called, answered, shown):
    assert "".join(re.findall("result-(.)", render(prompts, [*HELLO, calling(*called), *results(*answered)]))) == shown
