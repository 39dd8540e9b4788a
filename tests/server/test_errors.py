import pytest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def refusal(response, status=400, kind="BadRequestError"):
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (status, status, kind)
    return error


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 2.1},
        {"temperature": "hot"},
        {"temperature": 10**400},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.5},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"seed": 2**63},
        {"max_tokens": 0},
        {"max_tokens": 4097},
        {"max_tokens": True},
        {"max_completion_tokens": 0},
        {"max_completion_tokens": 4097},
        {"min_tokens": 6, "max_tokens": 5},
        {"stop": ""},
        {"stop": [1]},
        {"stop_token_ids": [336]},
        {"logit_bias": {"336": 1}},
        {"logit_bias": {"a": 1}},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"allowed_token_ids": [303], "min_tokens": 1},
        {"bad_words": [""]},
        {"top_logprobs": 1},
        {"top_logprobs": 21, "logprobs": True},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
        {"stream_options": {"include_usage": True}},
        {"continue_final_message": True},
        {"truncate_prompt_tokens": 5000},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"reasoning_effort": "extreme"},
        {"messages": []},
        {"messages": [{"role": "user", "content": "a" * 4096}], "stream": True},
        {"guided_jsno": {}},
        {"guided_json": "{"},
        {"guided_regex": "(", "stream": True},
        {"guided_regex": "a", "structured_outputs": {"choice": ["a"]}},
        {"guided_decoding_backend": "outlines"},
        {"response_format": {"type": "structural_tag"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array", "contains": {}}}}},
        {"response_format": {"type": "json_object"}, "tool_choice": "required", "tools": TOOLS},
        {"structured_outputs": {}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"grammar": "start: missing"}},
        {"thinking_token_budget": -1},
        {"tool_choice": "required"},
        {"tool_choice": "any", "tools": TOOLS},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": TOOLS},
        {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"required": 1}}}]},
        {"stop": ["a"] * 257},
        {"n": 4096, "messages": [{"role": "user", "content": "a" * 3000}]},
        {"use_beam_search": True},
        {"priority": 1},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_field_that_cannot_be_honoured_gets_a_400_that_names_it(server, fields):
    error, name = refusal(server.http.post(CHAT, json={"messages": HELLO} | fields)), next(iter(fields))
    assert error["param"] == name
    assert name in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages[0].contents"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f", "strict": 1}}]}, "tools[0].function.strict"),
        (CHAT, {"messages": HELLO, "stream": True, "stream_options": {"usage": True}}, "stream_options.usage"),
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [336]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_nested_fields_and_other_routes_are_checked_too(server, path, body, param):
    assert refusal(server.http.post(path, json=body))["param"] == param


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 100_000])
def test_a_body_that_is_not_a_json_object_gets_a_400(server, content):
    assert "JSON" in refusal(server.http.post(COMPLETIONS, content=content))["message"]


def test_a_long_prompt_is_told_the_limit_and_its_count(server):
    message = refusal(server.http.post(COMPLETIONS, json={"prompt": [1] * 5000}))["message"]
    assert all(words in message for words in ("maximum context length", "4096", "5000"))


def test_an_unknown_model_or_route_gets_a_404(server):
    error = refusal(server.http.post(CHAT, json={"model": "gpt", "messages": HELLO}), 404, "NotFoundError")
    assert (error["param"], "tiny, alias" in error["message"]) == ("model", True)
    refusal(server.http.get("/v1/nothing"), 404, "NotFoundError")


def test_a_dead_end_is_a_400_or_the_streams_last_event(server):
    dead_end = {"prompt": "a", "allowed_token_ids": [ord("a")], "bad_words": ["aa"]}
    error = refusal(server.http.post(COMPLETIONS, json=dead_end))
    first, last = server.stream(COMPLETIONS, **dead_end)
    assert (first["choices"][0]["text"], last) == ("a", {"error": error})
