"""Thought, call, result and answer through the real SDKs, on the checkpoints that recite conversations."""

import json

import pytest

from devtools.server import TALKING, as_flags
from tests.support.agents import anthropic_client, stream
from tests.support.server import running_server

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

RESULT = "18 C, sunny"
MODELS = ["qwen3_5-2b-like", "gemma4-31b-like", pytest.param("qwen3_5-35b-fp8-like", marks=pytest.mark.heavy)]


class Chat:
    """Each of these three keeps a history in its API's form, and gives a turn as (thought, text, calls)."""

    def __init__(self, server, request, streamed=False, **options):
        self.server, self.streamed, self.options = server, streamed, options
        self.model, self.history, self.tools = request["model"], [*request["messages"]], request["tools"]
        self.prompt_tokens, self.cached_tokens = [], []

    def turn(self):
        reply = self.server.sdk.chat.completions.create(
            model=self.model, messages=self.history, tools=self.tools, reasoning_effort="high", temperature=0
        )
        message = reply.choices[0].message
        calls = message.tool_calls or []
        self.history += [message, *({"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls)]
        self.prompt_tokens.append(reply.usage.prompt_tokens)
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return message.reasoning, message.content or "", calls


class Responses(Chat):
    def turn(self):
        tools = [{"type": "function", "strict": False, **tool["function"]} for tool in self.tools]
        request = {"model": self.model, "input": self.history, "tools": tools, "reasoning": {"effort": "high"}}
        if self.streamed:
            with self.server.sdk.responses.stream(**request, temperature=0, **self.options) as events:
                snapshots = {event.item_id: event.snapshot for event in events if hasattr(event, "snapshot")}
                reply = events.get_final_response()
            written = (item for item in reply.output if item.type != "reasoning")
            assert snapshots == {item.id: getattr(item, "arguments", reply.output_text) for item in written}
        else:
            reply = self.server.sdk.responses.create(**request, temperature=0, **self.options)
        assert reply.status == "completed"
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += reply.output
        self.history += [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
        self.prompt_tokens.append(reply.usage.input_tokens)
        self.cached_tokens.append(reply.usage.input_tokens_details.cached_tokens)
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        return reply.output[0].content[0].text, reply.output_text, calls


class Messages(Chat):
    def turn(self):
        functions = (tool["function"] for tool in self.tools)
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        request = {"model": self.model, "messages": self.history, "tools": tools, "max_tokens": 32000}
        request |= {"thinking": {"type": "adaptive"}} | self.options
        request["extra_body"] = {"temperature": 0} | request.get("extra_body", {})
        with anthropic_client(self.server) as client:
            if self.streamed:
                with client.messages.stream(**request) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request)
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        assert reply.content[0].signature
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
        self.history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        self.prompt_tokens.append(reply.usage.input_tokens + reply.usage.cache_read_input_tokens)
        self.cached_tokens.append(reply.usage.cache_read_input_tokens)
        text = "".join(block.text for block in reply.content if block.type == "text")
        return reply.content[0].thinking, text, [(call.name, call.input) for call in calls]


@pytest.fixture(scope="module", params=MODELS)
def talker(request, shared_models):
    folder = shared_models / "talking" / request.param
    cases = {case["name"]: case for case in json.loads((folder / "expected.json").read_text())}
    with running_server(folder, *as_flags(TALKING), "--enforce-eager", "--served-model-name", folder.name) as server:
        yield server, cases


def expected(case):
    calls = [(call["name"], call["arguments"]) for call in case["expect"]["tool_calls"]]
    return case["expect"]["reasoning"], case["expect"]["content"] or "", calls


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", [Responses, Messages])
def test_a_loop_gives_what_the_chat_route_gives(talker, api, streamed):
    server, cases = talker
    request = cases["tool_simple/thinking_on"]["request"]
    chat, agent = Chat(server, request), api(server, request, streamed)
    script = [expected(cases[f"{name}/thinking_on"]) for name in ("tool_simple", "tool_result")]
    assert [agent.turn(), agent.turn()] == [chat.turn(), chat.turn()] == script
    assert agent.prompt_tokens == chat.prompt_tokens


@pytest.mark.parametrize("name", ["tool_parallel", "tool_after_content", "tool_typed_arguments"])
@pytest.mark.parametrize("api", [Responses, Messages])
def test_the_accumulators_rebuild_several_calls_and_text_before_them(talker, api, name):
    server, cases = talker
    case = cases[f"{name}/thinking_on"]
    assert api(server, case["request"], streamed=True).turn() == expected(case)


def test_a_thought_that_is_not_shown_still_reaches_the_next_turn(talker):
    server, cases = talker
    request = cases["tool_simple/thinking_on"]["request"]
    chat, agent = (
        Chat(server, request),
        Messages(server, request, True, thinking={"type": "adaptive", "display": "omitted"}),
    )
    assert [agent.turn(), agent.turn()] == [("", *chat.turn()[1:]), ("", *chat.turn()[1:])]
    assert agent.prompt_tokens == chat.prompt_tokens


def test_a_stop_sequence_is_named(talker):
    server, cases = talker
    messages = cases["stop_word/default"]["request"]["messages"]
    events = stream(server, "/v1/messages", messages=messages, max_tokens=99, stop_sequences=["STOP"], temperature=0)
    assert events[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "STOP"}


@pytest.mark.parametrize("api", [Responses, Messages])
def test_the_second_turn_hits_the_prefix_cache(talker, api):
    server, cases = talker
    agent = api(server, cases["tool_simple/thinking_on"]["request"], True, extra_body={"cache_salt": api.__name__})
    agent.turn()
    agent.turn()
    assert agent.cached_tokens[0] == 0
    assert agent.cached_tokens[1] > agent.prompt_tokens[0] - 32  # all but the reply's opening and part of a page
