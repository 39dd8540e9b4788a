"""The checkpoints that recite conversations, through the OpenAI SDK."""

import concurrent.futures
import json
import re
import shlex
from pathlib import Path

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import jaxserve
from devtools.server import TALKING, as_flags
from tests.support.server import running_server

pytestmark = pytest.mark.optimised  # They run thousands of steps.

SETUP_A = shlex.split(
    "--tensor-parallel-size 1 --max-model-len 8192 --gpu-memory-utilization 0.8 --reasoning-parser qwen3 "
    "--enable-auto-tool-choice --tool-call-parser qwen3_coder --enable-prefix-caching --enforce-eager"
)
QUICK = [*as_flags(TALKING), "--enforce-eager"]
QWEN, GEMMA, FP8 = "qwen3_5-2b-like", "gemma4-31b-like", "qwen3_5-35b-fp8-like"


def cases_of(folder):
    return {case["name"]: case for case in json.loads((folder / "expected.json").read_text())}


def arguments(request, **more):
    """The SDK knows only OpenAI's own fields."""
    extra = {key: value for key, value in (request | more).items() if key not in ("model", "messages", "tools")}
    return {"model": "", "messages": request["messages"], "tools": request.get("tools"), "extra_body": extra}


def whole_and_streamed(server, request, **more):
    whole = server.sdk.chat.completions.create(**arguments(request, **more))
    usage = {"stream_options": {"include_usage": True}}
    chunks = server.sdk.chat.completions.create(**arguments(request, **more, **usage), stream=True)
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return whole, state.current_completion_snapshot


def fields(message):
    calls = [
        {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        for call in message.tool_calls or ()
    ]
    return {"reasoning": getattr(message, "reasoning", None), "content": message.content or None, "tool_calls": calls}


def check_every_case(server, folder):
    def check(case):
        for reply in whole_and_streamed(server, case["request"], return_token_ids=True):
            (choice,) = reply.choices
            counts = {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": reply.usage.completion_tokens}
            assert fields(choice.message) | counts | {"finish_reason": choice.finish_reason} == case["expect"], case[
                "name"
            ]
            assert getattr(choice.message, "reasoning_content", None) == case["expect"]["reasoning"]
            assert bool(reply.usage.completion_tokens_details.reasoning_tokens) == bool(case["expect"]["reasoning"])
            assert reply.prompt_token_ids == case["prompt_token_ids"]

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(check, cases_of(folder).values()))) == 61


@pytest.fixture(scope="module", params=[QWEN, pytest.param(GEMMA, marks=pytest.mark.slow)])
def talker(request, shared_models):
    """With no parser flags."""
    folder = shared_models / "talking" / request.param
    with running_server(folder, *QUICK) as server:
        yield server, folder


def test_every_case_is_right_without_parser_flags(talker):
    check_every_case(*talker)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param(QWEN, [*SETUP_A, *QUICK], id="A in small steps"),
        pytest.param(QWEN, SETUP_A, id="A", marks=pytest.mark.heavy),
        pytest.param(GEMMA, [*QUICK, "--reasoning-parser=gemma4", "--tool-call-parser=gemma4"], id="gemma"),
        pytest.param(FP8, [*QUICK, "--reasoning-parser=qwen3", "--tool-call-parser=qwen3_xml"], id="fp8"),
        pytest.param(FP8, QUICK, id="fp8 without flags", marks=pytest.mark.heavy),
    ],
)
def test_every_case_is_right_in_the_other_setups(shared_models, name, flags):
    with running_server(shared_models / "talking" / name, *flags) as server:
        check_every_case(server, shared_models / "talking" / name)
        assert "contradicts" not in server.log_file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, GEMMA, pytest.param(FP8, marks=pytest.mark.heavy)])
def test_the_library_gives_the_servers_ids_and_fields(shared_models, name):
    folder, options = shared_models / "talking" / name, {"temperature": 0, "max_tokens": 200, **TALKING}
    for case in cases_of(folder).values():
        request = case["request"]
        chat = {"tools": request.get("tools"), "chat_template_kwargs": request.get("chat_template_kwargs")}
        reply = jaxserve.generate(folder, request["messages"], use_tqdm=False, **chat, **options)
        assert fields(reply).items() <= case["expect"].items()
        assert (reply.token_ids, case["raw_output"].startswith(reply.text)) == (case["output_token_ids"], True)
        llm = jaxserve.offline.one_call._last_engine[0][1]
        (result,) = llm.chat(request["messages"], jaxserve.SamplingParams(max_tokens=1), use_tqdm=False, **chat)
        assert result.prompt_token_ids == case["prompt_token_ids"]

    case = cases_of(folder)["poem/default"]  # fault B1
    text, one = case["request"]["messages"][0]["content"], jaxserve.SamplingParams(max_tokens=1)
    assert llm.generate(text, one)[0].prompt_token_ids == case["prompt_token_ids"]
    bos = case["prompt_token_ids"][:1] if name == GEMMA else []
    assert llm.generate(text, one, raw=True)[0].prompt_token_ids == bos + llm.get_tokenizer().encode(text)


def test_a_schema_waits_for_the_thought_and_is_enforced_without_one(talker):  # faults G1 and G2
    server, folder = talker
    cases = cases_of(folder)

    class Person(pydantic.BaseModel):
        name: str
        age: int

    case = cases["json/thinking_on"]
    message = (
        server.sdk.chat.completions.parse(**arguments(case["request"]) | {"tools": []}, response_format=Person)
        .choices[0]
        .message
    )
    assert (message.reasoning, message.parsed) == (case["expect"]["reasoning"], Person(name="Ada", age=36))
    plain = cases["poem/default"]["request"]
    for reply in whole_and_streamed(server, plain, guided_json={"enum": ["tea"]}):
        assert fields(reply.choices[0].message) == {"reasoning": None, "content": '"tea"', "tool_calls": []}
    boolean = {"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}}
    for reply in whole_and_streamed(server, plain, response_format=boolean, include_reasoning=False):
        assert isinstance(json.loads(reply.choices[0].message.content), bool)


@pytest.mark.parametrize("name", ["tool_typed_arguments/thinking_on", "tool_parallel/thinking_off"])
def test_forcing_a_call_does_not_put_the_model_off_its_own(talker, name):
    server, folder = talker
    case = cases_of(folder)[name]
    first = case["expect"]["tool_calls"][0]
    for more, calls, reason in [
        ({"tool_choice": "required"}, case["expect"]["tool_calls"], "tool_calls"),
        ({"tool_choice": {"type": "function", "function": {"name": first["name"]}}}, [first], "stop"),
        ({"parallel_tool_calls": False}, [first], "tool_calls"),
    ]:
        (choice,) = server.sdk.chat.completions.create(**arguments(case["request"], **more)).choices
        assert (fields(choice.message)["tool_calls"], choice.finish_reason) == (calls, reason)


def test_reasoning_can_be_hidden_cut_short_or_stopped_after(talker):
    server, folder = talker
    case = cases_of(folder)["stop_word/thinking_on"]
    expect = case["expect"]
    for reply in whole_and_streamed(server, case["request"], stop="STOP"):
        assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (
            expect["reasoning"],
            "At a red light you ",
        )
    for reply in whole_and_streamed(server, case["request"], include_reasoning=False, logprobs=True):
        assert fields(reply.choices[0].message) == {"reasoning": None, "content": expect["content"], "tool_calls": []}
        assert "".join(entry.token for entry in reply.choices[0].logprobs.content).lstrip().startswith("At a red")
    for reply in whole_and_streamed(server, case["request"], thinking_token_budget=2, max_tokens=20):
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2
        assert expect["reasoning"].startswith(reply.choices[0].message.reasoning)


def test_the_manuals_examples_run(talker):
    page = (Path(__file__).parents[2] / "docs" / "reasoning-and-tools.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    server, folder = talker
    names = {"client": server.sdk, "model": str(folder)}
    for example in examples:
        exec(example, names)
    assert len(examples) == 3
