import json

import pytest

from jaxserve import SamplingParams
from tests.support.server import running_server

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
# Every byte of two characters, so that the replies are full of split and broken ones.
MULTIBYTE = {"allowed_token_ids": list("aé東".encode()), "seed": 3, "max_tokens": 60, "temperature": 2}


def test_smollm2_answers_the_openai_sdk_whole_and_streamed(smollm2):
    with running_server("--config", "configs/smollm2.yaml", "--enforce-eager") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        ask = {"model": smollm2, "messages": messages, "temperature": 0, "max_tokens": 40}
        (whole,) = server.sdk.chat.completions.create(**ask).choices
        with server.sdk.chat.completions.stream(**ask) as stream:
            (streamed,) = stream.get_final_completion().choices
    assert "Paris" in whole.message.content
    assert (streamed.message.content, streamed.finish_reason) == (whole.message.content, "stop")


def test_a_whole_reply_has_vllms_shape_and_the_librarys_tokens(server, llm):
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    labels = {"request_id": "x", "cache_salt": "unseen"}
    body = server.post(CHAT, messages=HELLO, seed=7, max_tokens=9, return_token_ids=True, **labels, **options)
    (offline,) = llm.chat(HELLO, SamplingParams(seed=7, max_tokens=9), **options)
    output, prompt_tokens = offline.outputs[0], len(offline.prompt_token_ids)
    assert "clock" in offline.prompt
    assert body.pop("created") > 0
    assert body.pop("system_fingerprint").startswith("jaxserve")
    assert body == {
        "id": "chatcmpl-x",
        "object": "chat.completion",
        "model": "tiny",
        "prompt_token_ids": offline.prompt_token_ids,
        "choices": [
            {
                "index": 0,
                "message": {
                    "role": "assistant",
                    "content": None,
                    "reasoning": output.text,
                    "reasoning_content": output.text,
                },
                "logprobs": None,
                "finish_reason": "length",
                "stop_reason": None,
                "token_ids": output.token_ids,
            }
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 9,
            "total_tokens": prompt_tokens + 9,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 9},
        },
    }
    assert server.post("/tokenize", messages=HELLO, **options)["tokens"] == offline.prompt_token_ids


@pytest.mark.parametrize("stop", [None, "aaa"])
def test_each_choices_deltas_join_to_its_whole_reply(server, stop):
    ask = {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2, "stop": stop, **MULTIBYTE}
    whole = server.post(CHAT, **ask)
    *chunks, last = server.stream(CHAT, stream_options={"include_usage": True}, **ask)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "chat.completion.chunk")}
    assert whole["usage"]["prompt_tokens"] == server.post("/tokenize", messages=HELLO)["count"]
    for choice in whole["choices"]:
        first, *rest = (each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"])
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert "".join(each["delta"].get("content", "") for each in rest) == (choice["message"]["content"] or "")
        assert [each["finish_reason"] for each in rest] == [None] * (len(rest) - 1) + [choice["finish_reason"]]
        streamed = [entry["bytes"] for each in rest for entry in each["logprobs"]["content"]]
        assert streamed == [entry["bytes"] for entry in choice["logprobs"]["content"]]


def test_logprob_bytes_join_up_to_the_content(server):
    ask = MULTIBYTE | {"allowed_token_ids": [*MULTIBYTE["allowed_token_ids"], 303], "min_tokens": 30, "max_tokens": 500}
    ask["logit_bias"] = {"303": 3}
    body = server.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=3, **ask)
    entries = body["choices"][0]["logprobs"]["content"]
    assert (len(entries), entries[-1]["token"]) == (body["usage"]["completion_tokens"], "<|end|>")
    joined = bytes(byte for entry in entries for byte in entry["bytes"])
    assert joined.decode(errors="replace").rstrip("\ufffd") == body["choices"][0]["message"]["content"].rstrip("\ufffd")
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert (len(top), top) == (3, sorted(top, reverse=True))
        assert entry["logprob"] <= top[0]


def test_continuous_usage_counts_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(
        CHAT, messages=HELLO, max_completion_tokens=3, max_tokens=9, ignore_eos=True, stream_options=options
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3]


def test_prompt_logprobs_are_at_the_top_level(server):
    body = server.post(CHAT, messages=HELLO, max_tokens=1, prompt_logprobs=1, return_token_ids=True)
    first, *tables = body["prompt_logprobs"]
    assert first is None
    for token, table in zip(body["prompt_token_ids"][1:], tables, strict=True):
        assert set(table[str(token)]) == {"logprob", "rank", "decoded_token"}
        assert min(entry["rank"] for entry in table.values()) == 1


def test_echo_prepends_the_message_that_is_continued(server):
    ask = {"messages": [*HELLO, {"role": "assistant", "content": "the sky"}], "echo": True, "max_tokens": 2}
    ask |= {"add_generation_prompt": False, "continue_final_message": True, "allowed_token_ids": [ord("!")]}
    assert server.post(CHAT, **ask)["choices"][0]["message"]["content"] == "the sky!!"
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in server.stream(CHAT, **ask)) == "the sky!!"


def test_a_message_can_be_replayed_as_litellm_keeps_it(server):
    said = {"role": "assistant", "content": "a", "tool_calls": [{"id": "1", "function": {"name": "clock"}}]}
    extra = {"provider_specific_fields": {"refusal": None, "reasoning": None}}
    kept = said | extra | {"tool_calls": [said["tool_calls"][0] | extra]}
    assert server.post("/tokenize", messages=[*HELLO, kept]) == server.post("/tokenize", messages=[*HELLO, said])


def test_nulls_defaults_and_metadata_change_nothing(server):
    ask = {"messages": HELLO, "seed": 1, "max_tokens": 5}
    harmless = {"model": "alias", "user": "u", "store": True, "metadata": {"a": "b"}, "modalities": ["text"]}
    harmless |= {"top_p": None, "anything": None, "tools": [], "response_format": {"type": "text"}, "priority": 0}
    assert server.post(CHAT, **ask, **harmless)["choices"] == server.post(CHAT, **ask)["choices"]


def test_samples_share_a_large_schema_and_keep_their_items_unique(server):  # faults V3, V5 and V6
    digits = {"type": "array", "uniqueItems": True, "minItems": 3, "items": {"enum": [1, 2, 3]}}
    properties = {f"p{at}": {"type": "null"} for at in range(4000)} | {"digits": digits}
    schema = {"type": "object", "properties": properties, "required": ["digits"], "maxProperties": 2}
    shape = {"json": schema | {"additionalProperties": False}, "disable_any_whitespace": True}
    messages = [{"role": "user", "content": "Hello"}]
    reply = server.post("/v1/chat/completions", messages=messages, structured_outputs=shape, n=4, seed=0, max_tokens=60)
    assert [sorted(json.loads(choice["message"]["content"])["digits"]) for choice in reply["choices"]] == [
        [1, 2, 3]
    ] * 4
