"""Stored responses and the other routes that name a thing by its id, through the OpenAI SDK."""

import openai
import pytest

from jaxserve import RequestError
from jaxserve.server.store import ResponseStore, StoredResponse
from tests.support.server import QUICK_LLAMA, running_server

SHORT = {"model": "tiny", "max_output_tokens": 6, "temperature": 0}
CLOCK = {"type": "function", "name": "clock", "parameters": {"properties": {}, "additionalProperties": False}}


def said(text):
    return {"role": "user", "content": text}


def meaning(response):
    return response.output_text, response.usage.input_tokens


def test_a_chain_of_responses_equals_sending_the_whole_history(server):
    create, history, previous = server.sdk.responses.create, [], None
    thinking = {"reasoning": {"effort": "low", "context": "all_turns"}}
    calling = {"tools": [CLOCK], "tool_choice": {"type": "function", "name": "clock"}, "max_output_tokens": 80}
    for options in ({"instructions": "Only for this turn."}, thinking, calling, {}):
        items = [said("Hello")]
        if previous and previous.output[-1].type == "function_call":
            items = [{"type": "function_call_output", "call_id": previous.output[-1].call_id, "output": "Noon"}]
        chained = create(input=items, previous_response_id=previous and previous.id, **SHORT | options)
        assert meaning(chained) == meaning(create(input=history + items, store=False, **SHORT | options))
        assert (chained.store, chained.previous_response_id) == (True, previous and previous.id)
        if previous:  # A later response does not depend on an earlier one being kept.
            server.sdk.responses.delete(previous.id)
        history, previous = history + items + [item.model_dump() for item in chained.output], chained
    assert {"function_call", "function_call_output", "reasoning"} <= {item.get("type") for item in history}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_retrieved_as_it_was_given_until_it_is_deleted(server, stream):
    responses = server.sdk.responses
    made = responses.create(input="Hello", stream=stream, metadata={"case": "7"}, **SHORT)
    made = [*made][-1].response if stream else made
    assert responses.retrieve(made.id).model_dump() == made.model_dump()
    assert made.metadata == {"case": "7"}
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        responses.retrieve(made.id, stream=True)
    responses.delete(made.id)
    unstored = responses.create(input="Hello", store=False, **SHORT)
    assert unstored.store is False
    for gone in (made, unstored):
        for ask in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                ask(gone.id)


def test_a_response_is_private_to_its_key_and_the_store_is_bounded(seeded):
    flags = "--served-model-name", "tiny", "org/tiny", "--api-key", "a", "b", "--root-path", "/v1"
    with running_server(seeded("llama"), *QUICK_LLAMA, *flags, "--max-stored-responses-bytes", "4K") as server:
        mine, theirs = (server.sdk.with_options(api_key=key).responses for key in "ab")
        own = mine.create(input="Hello", **SHORT)
        for ask in (theirs.retrieve, theirs.delete, lambda id: theirs.create(input="a", previous_response_id=id)):
            with pytest.raises(openai.NotFoundError):
                ask(own.id)
        first, *_, last = (theirs.create(input="Hello", **SHORT) for _ in range(4))
        assert (mine.retrieve(own.id).id, theirs.retrieve(last.id).id) == (own.id, last.id)
        with pytest.raises(openai.NotFoundError, match="--max-stored-responses-bytes"):
            theirs.retrieve(first.id)
        assert mine.create(input="a", tools=[CLOCK | {"output_schema": {"title": "a" * 4096}}], **SHORT).store is False
        assert server.sdk.with_options(api_key="a").models.retrieve("org/tiny").id == "org/tiny"


def test_a_history_counts_as_part_of_the_body_that_continues_it(server):
    bulky = {"type": "additional_tools", "tools": [CLOCK | {"output_schema": "a" * (17 << 20)}]}
    first = server.sdk.responses.create(input=[bulky, said("Hello")], **SHORT)
    with pytest.raises(openai.APIStatusError, match="413"):
        server.sdk.responses.create(input=[bulky, said("Hello")], previous_response_id=first.id, **SHORT)


def test_the_response_that_was_used_longest_ago_goes_first():
    entry = StoredResponse(b"a", b"b")
    store = ResponseStore(2 * entry.size)
    for name in "abc":
        assert store.put((), name, entry)
        store.get((), "a", "id")
    with pytest.raises(RequestError, match="No response with the id 'b'"):
        store.get((), "b", "id")
    store.get((), "c", "id", removes=True)
    assert (store.put((), "d", entry), store.get((), "a", "id")) == (True, entry)


def test_a_model_is_retrieved_by_its_name(server):
    assert [server.sdk.models.retrieve(name) for name in ("tiny", "alias")] == server.sdk.models.list().data
    with pytest.raises(openai.NotFoundError, match="tiny, alias"):
        server.sdk.models.retrieve("other")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/audio/transcriptions", "is a route of vLLM's that jaxserve does not support"),
        ("/v1/responses/resp_1/cancel", "close the connection"),
        ("/start_profile", "--profile-dir"),
        ("/v1/embeddings", "--convert embed"),
        ("/v1/nothing", "is not a route"),
    ],
)
def test_a_missing_route_says_why(server, path, words):
    error = server.http.post(path).json()["error"]
    assert (error["code"], error["message"].startswith(path), words in error["message"]) == (404, True, True)
