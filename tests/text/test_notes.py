"""What clients add to a history changes no prompt, and what they say in it is shown."""

import pytest

from jaxserve import RequestError
from jaxserve.text.template import Chat
from tests.support.frontend import make_frontend

ASKED = {"role": "user", "content": "Hello"}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def render(seeded):
    prompts = make_frontend(seeded("qwen3_5")).prompts
    return lambda *messages, **options: prompts.chat(Chat(messages, **options)).content


@pytest.mark.parametrize("notes", [CACHED, {"id": "msg_1"}, {"prompt_cache_breakpoint": {"mode": "explicit"}}])
def test_notes_change_no_prompt(render, notes):  # fault A3
    def prompt(notes):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"} | notes} | notes
        return render(
            {"role": "user", "content": [{"type": "text", "text": "Hello"} | notes]} | notes,
            {"role": "assistant", "tool_calls": [call | {"id": "a"}]} | notes,
            {"role": "tool", "tool_call_id": "a", "content": "Done"} | notes,
            tools=[{"type": "function", "function": {"name": "f"} | notes} | notes],
        )

    assert prompt(notes) == prompt({})


def test_an_unknown_key_passes_only_while_it_is_empty(render):
    assert render(ASKED | {"images": [], "tool_calls": [], "reasoning": ""}) == render(ASKED)
    with pytest.raises(RequestError, match=r"messages\[0\].images is not supported"):
        render(ASKED | {"images": ["aGk="]})


@pytest.mark.parametrize("said", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}])
def test_a_refusal_is_what_the_assistant_said(render, said):  # fault A3
    plain = {"role": "assistant", "content": "No."}
    assert render(ASKED, {"role": "assistant"} | said, ASKED) == render(ASKED, plain, ASKED)
