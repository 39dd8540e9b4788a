"""Reads the agents' event streams, and holds them to the SDKs' own types."""

import json

import anthropic
import pydantic
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

_TYPES = {
    "/v1/messages": pydantic.TypeAdapter(RawMessageStreamEvent),
    "/v1/responses": pydantic.TypeAdapter(ResponseStreamEvent),
}


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0, timeout=120)


def read_events(path, text):
    *blocks, nothing = text.split("\n\n")
    assert nothing == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        is_codex_only = "context_length_exceeded" in data  # The SDK does not list that code.
        if event["type"] not in ("ping", "error") and not is_codex_only:
            _TYPES[path].validate_python(event)
        events.append(event)
    if path == "/v1/responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def stream(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return read_events(path, response.text)
