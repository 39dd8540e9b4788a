"""Images on every route that takes a conversation. Linked ones come from loopback servers that the tests start."""

import base64
import concurrent.futures
import os
import threading

import anyio
import pytest

from devtools.seeded import picture
from devtools.server import as_flags, wait_until
from jaxserve.config import ServerConfig
from jaxserve.engine.request import Image, Request, Sampling
from jaxserve.server import limits
from jaxserve.server.backlog import Backlog
from jaxserve.server.errors import UnavailableError
from jaxserve.server.threads import HandlerPool
from tests.support.file_server import serving
from tests.support.images import QUICK, asking, check_chat_route, data_url, image_cases, saved
from tests.support.server import running_server

NAME, CHAT = "qwen3_5_images", "/v1/chat/completions"
CASE = image_cases(NAME)[0]
BEFORE, _, AFTER = CASE["content"]
FILE = saved(picture(*CASE["content"][1]))


@pytest.fixture(scope="module")
def server(seeded):
    flags = *as_flags(QUICK), "--enforce-eager", "--allowed-media-domains", "127.0.0.1", "--api-key", "any", "other"
    with running_server(seeded(NAME), *flags, env=os.environ | {"VLLM_IMAGE_FETCH_TIMEOUT": "120"}) as server:
        server.http.headers["x-api-key"] = "any"
        yield server


def agent_bodies(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    before, after = ({"type": "text", "text": text} for text in (BEFORE, AFTER))
    blocks = [before, {"type": "image", "source": source}, after]
    parts = [before, {"type": "input_image", "image_url": data_url(file), "detail": "auto"}, after]
    return {"messages": [{"role": "user", "content": blocks}]}, {"input": [{"role": "user", "content": parts}]}


def test_inline_and_linked_images_give_the_goldens(server):
    for case in image_cases(NAME):
        check_chat_route(server, case)
    with serving(lambda handler: handler.reply(FILE)) as (port, paths):
        check_chat_route(server, CASE | {"messages": asking(BEFORE, f"http://127.0.0.1:{port}/a.png", AFTER)})
    assert paths == ["/a.png"]


def test_samples_share_an_image_and_stream(server):
    asked = {"n": 2, "top_k": 1, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True, "cache_salt": "new"}
    choices = [
        choice for chunk in server.stream(CHAT, messages=CASE["messages"], **asked) for choice in chunk["choices"]
    ]
    for index in range(2):
        tokens = [token for choice in choices if choice["index"] == index for token in choice.get("token_ids") or ()]
        assert tokens == CASE["output_token_ids"][:8]


def test_an_image_that_was_encoded_counts_as_a_hit(server):
    def counts():
        server.wait_until_idle()
        return [server.metric(f"mm_cache_{kind}_total") for kind in ("queries", "hits")]

    before = counts()
    for text in ("One", "Another"):  # Text that differs ahead of the image keeps it out of the prefix cache.
        server.post(CHAT, messages=asking(text, FILE), max_tokens=1, cache_salt="hits")
    assert [now - earlier for now, earlier in zip(counts(), before, strict=True)] == [2, 1]


def test_the_other_routes_see_the_same_prompt(server):
    (messages, responses), count = agent_bodies(FILE), len(CASE["prompt_token_ids"])
    assert server.post("/tokenize", messages=CASE["messages"])["tokens"] == CASE["prompt_token_ids"]
    assert server.post("/v1/messages/count_tokens", **messages) == {"input_tokens": count}
    greedy = {"temperature": 0, "ignore_eos": True}
    expected = server.post(CHAT, messages=CASE["messages"], max_tokens=16, **greedy)["choices"][0]["message"]["content"]
    assert server.post("/v1/messages", **messages, max_tokens=16, **greedy)["content"][0]["text"] == expected
    reply = server.post("/v1/responses", **responses, max_output_tokens=16, **greedy)
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == (expected, count)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_two_keys_share_no_prefix_whatever_their_salts(server, path):
    messages, responses = agent_bodies(saved(picture(path, 64, 64)))
    chat = {"messages": asking(BEFORE, saved(picture(path, 64, 64)), AFTER), "max_tokens": 1}
    body = {CHAT: chat, "/v1/messages": messages | {"max_tokens": 1}}.get(path, responses | {"max_output_tokens": 16})

    def hits(key, salt=None, header="x-api-key"):
        before, headers = server.metric("prefix_cache_hits_total"), {"x-api-key": "", header: key}
        assert server.http.post(path, json=body | {"cache_salt": salt}, headers=headers).status_code == 200
        return server.metric("prefix_cache_hits_total") > before

    assert [hits("any"), hits("Bearer any", header="authorization"), hits("other")] == [False, True, False]
    assert [hits("any", "a"), hits("other", "a"), hits("other", "a")] == [False, False, True]


def test_a_bad_image_gets_a_400_that_names_the_cause_on_each_route(server):
    half = FILE[: len(FILE) // 2]
    messages, responses = agent_bodies(half)
    for path, body, opening in [
        (CHAT, {"messages": asking("a", half), "stream": True}, "messages[0].content[1]: The image is corrupt"),
        (CHAT, {"messages": asking(saved(picture("a", 300, 1)))}, "messages[0].content[0]: The aspect ratio"),
        ("/tokenize", {"messages": asking(half)}, "messages[0].content[0]: The image is corrupt"),
        ("/v1/messages", messages | {"max_tokens": 1}, "messages: The image is corrupt"),
        ("/v1/responses", responses, "input: The image is corrupt"),
    ]:
        response = server.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["message"][: len(opening)]) == (400, opening)


@pytest.mark.heavy
def test_an_image_that_outlasts_the_stall_timeout_is_served(seeded):
    options = QUICK | {"max_model_len": 4096, "max_num_batched_tokens": 512, "engine_stall_timeout": 1}
    flags = *as_flags(options), "--enforce-eager", "--mm-processor-kwargs.max_pixels", 496 * 496
    with running_server(seeded(NAME), *flags) as server:
        reply = server.post(CHAT, messages=asking(saved(picture("a", 496, 496))), max_tokens=1)
        assert (reply["usage"]["prompt_tokens"] > 3800, server.http.get("/health").status_code) == (True, 200)


def test_stalled_fetches_hold_up_no_other_request(server):
    count, released = 45, threading.Event()  # More than the threads that routes run on.
    with (
        serving(lambda handler: released.wait(120) and handler.reply(FILE)) as (port, paths),
        concurrent.futures.ThreadPoolExecutor(count) as clients,
    ):
        messages = asking(BEFORE, f"http://127.0.0.1:{port}/", AFTER)
        stalled = [clients.submit(server.post, "/tokenize", messages=messages) for _ in range(count)]
        try:
            wait_until(lambda: len(paths) == count, 60)
            check_chat_route(server, CASE)
            assert not any(each.done() for each in stalled)
        finally:
            released.set()
        assert all(each.result()["tokens"] == CASE["prompt_token_ids"] for each in stalled)


@pytest.mark.parametrize(
    ("limit", "most", "cause"), [("LOADING_REQUESTS", 1, "1 requests"), ("LOADING_BYTES", 9, "9 bytes")]
)
def test_loading_is_bounded_and_a_refusal_leaves_nothing_held(monkeypatch, limit, most, cause):
    monkeypatch.setattr(limits, limit, most)

    async def main():
        def load(meanwhile=lambda: None):
            with pool.loading_images() as hold:
                hold(5)
                meanwhile()

        async def run(function):
            await pool.run(function, is_large=True)

        pool = HandlerPool()
        for _ in range(3):  # More than there are slots.
            with pytest.raises(UnavailableError, match=cause):
                await run(lambda: load(lambda: anyio.from_thread.run(run, load)))
        await run(load)

    anyio.run(main)


def test_queued_pixels_are_bounded_and_samples_count_once(monkeypatch):
    def samples(*ids):
        return [Request(id, [1], Sampling(max_tokens=1), images=(Image(b"", 1, 1, bytes(40)),)) for id in ids]

    monkeypatch.setattr(limits, "HELD_PIXEL_BYTES", 100)
    backlog = Backlog(ServerConfig())
    for ids in [(0, 1, 2), (3,)]:
        backlog.join(samples(*ids), is_first_prompt=True)
    with pytest.raises(UnavailableError, match="100 bytes of images"):
        backlog.join(samples(4), is_first_prompt=True)
    backlog.leave(3)
    backlog.join(samples(4), is_first_prompt=True)
