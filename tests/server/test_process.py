"""Starting and stopping, and the flags that belong to the server itself."""

import os

import psutil
import pytest

from tests.support.damage import with_nan_token
from tests.support.server import SMALL, as_flags, running_server, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "n": 16, "stream": True}


def quick_server(seeded, *flags, env=None):
    return running_server(seeded("llama"), *as_flags(SMALL), "--enforce-eager", *flags, env=env)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("victim", "status"), [("engine", 1), ("server", 0)])
def test_when_either_process_stops_waiters_get_an_error_and_nothing_is_left(seeded, victim, status):
    with quick_server(seeded) as server, server.http.stream("POST", "/v1/completions", json=LONG) as response:
        (engine,) = psutil.Process(server.process.pid).children()
        events = filter(None, response.iter_lines())
        next(events)
        engine.kill() if victim == "engine" else server.process.terminate()
        *_, error, done = events
        assert ("InternalServerError" in error, done) == (True, "data: [DONE]")
        assert server.process.wait(60) == status
        assert has_ended(engine)
        assert "Traceback" not in server.log_file.read_text()


def test_non_finite_logits_get_a_500_and_the_server_goes_on(edited):
    with running_server(with_nan_token(edited("llama")), *as_flags(SMALL), "--enforce-eager") as server:
        failed = server.http.post("/v1/completions", json={"prompt": [0]})
        assert (failed.status_code, "non-finite" in failed.json()["error"]["message"]) == (500, True)
        assert server.post("/v1/completions", prompt=[5, 6, 7], temperature=0, max_tokens=2)["choices"]
        assert server.metric("corrupted_requests_total") == 1


def test_the_engine_does_not_outlive_a_server_that_is_killed(seeded):
    with quick_server(seeded) as server:
        (engine,) = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_until(lambda: has_ended(engine))


def test_the_servers_own_flags_take_effect(seeded):
    flags = ["--trust-request-chat-template", "--exclude-tools-when-tool-choice-none"]
    with quick_server(seeded, *flags, env=os.environ | {"VLLM_API_KEY": "secret"}) as server:
        assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        wrong = server.http.post("/tokenize", json={"prompt": "a"}, headers={"authorization": "Bearer secre"})
        assert wrong.json()["error"]["type"] == "AuthenticationError"
        assert server.http.get("/v1/models", headers={"x-api-key": "secret"}).status_code == 200
        server.http.headers["authorization"] = "Bearer secret"

        assert server.post("/tokenize", messages=HELLO, chat_template="{{ 'ab' }}")["tokens"] == list(b"ab")
        tools = {"tools": [{"type": "function", "function": {"name": "clock"}}], "tool_choice": "none"}
        usage = server.post("/v1/chat/completions", messages=HELLO, max_tokens=1, **tools)["usage"]
        assert usage["prompt_tokens"] == server.post("/tokenize", messages=HELLO)["count"]
        assert server.metric("compilations_after_warmup_total") > 0  # --enforce-eager skipped the warm-up.
