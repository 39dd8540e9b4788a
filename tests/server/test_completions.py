import json

import pytest

from tests.support.expected import TOLERANCE, golden_cases

COMPLETIONS = "/v1/completions"


def test_the_sdk_gets_transformers_tokens_and_logprobs_with_the_prompts(server):
    cases = golden_cases("llama")
    extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    prompts = [case["prompt_token_ids"] for case in cases]
    body = server.sdk.completions.create(
        model="tiny", prompt=prompts, temperature=0, echo=True, logprobs=1, extra_body=extra
    )
    assert (body.object, body.id[:5], body.usage.completion_tokens) == ("text_completion", "cmpl-", 16 * len(cases))
    for case, choice in zip(cases, body.choices, strict=True):
        assert choice.logprobs.tokens == [f"token_id:{t}" for t in case["prompt_token_ids"] + case["output_token_ids"]]
        expected = case["prompt_logprobs"] + case["output_logprobs"]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=TOLERANCE)


def test_a_prompt_can_be_scored_without_generating(server):
    body = server.post(COMPLETIONS, prompt="Hello blue sky", echo=True, logprobs=2, max_tokens=0)
    (choice,) = body["choices"]
    assert (choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]) == (
        "Hello blue sky",
        "length",
        0,
    )
    assert choice["logprobs"]["tokens"] == ["<|bos|>", "Hello", " blue", " sky"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 5, 10]
    assert choice["logprobs"]["token_logprobs"][0] is choice["logprobs"]["top_logprobs"][0] is None


def test_choices_are_numbered_by_prompt_and_then_by_sample(server):
    ask = {"seed": 5, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    body = server.post(COMPLETIONS, prompt=["why", [1, 2, 3]], n=2, **ask)
    assert body["usage"]["prompt_tokens"] == 4 + 3
    for index, (prompt, seed) in enumerate([("why", 5), ("why", 6), ([1, 2, 3], 5), ([1, 2, 3], 6)]):
        (alone,) = server.post(COMPLETIONS, prompt=prompt, **ask | {"seed": seed})["choices"]
        assert body["choices"][index] == alone | {"index": index}


def test_a_stream_joins_to_the_whole_reply(server):
    ask = {"prompt": "Hello", "echo": True, "logprobs": 0, "seed": 2, "allowed_token_ids": list(b"abc")}
    (whole,) = server.post(COMPLETIONS, **ask)["choices"]
    parts = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, **ask)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    offsets = [offset for part in parts for offset in part["logprobs"]["text_offset"]]
    assert offsets == whole["logprobs"]["text_offset"] == [0, 0, *range(5, 21)]


def test_the_small_routes(server):
    tokens = server.post("/tokenize", prompt="a blue", return_token_strs=True)
    assert (tokens["count"], tokens["max_model_len"], tokens["token_strs"]) == (3, 4096, ["<|bos|>", "a", "Ġblue"])
    assert server.post("/tokenize", prompt="a", add_special_tokens=False)["tokens"] == [ord("a")]
    assert server.post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "<|bos|>a blue"}
    assert [(model.id, model.max_model_len) for model in server.sdk.models.list()] == [("tiny", 4096), ("alias", 4096)]
    assert (server.http.get("/health").status_code, server.http.get("/health").content) == (200, b"")
    assert list(server.http.get("/version").json()) == ["version"]


def test_unicodes_line_breaks_do_not_cut_an_event_in_two(server):
    prompt = "a\x85b\u2028c\u2029d"
    body = {"prompt": prompt, "echo": True, "max_tokens": 0, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        *events, _ = filter(None, response.iter_lines())
    assert "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events).endswith(prompt)
