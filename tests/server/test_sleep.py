"""The routes of --enable-sleep-mode."""

import concurrent.futures
import contextlib

from devtools.server import wait_until
from tests.support.server import QUICK_LLAMA, running_server

ASK = {"prompt": list(range(5, 45)), "temperature": 0, "max_tokens": 100, "ignore_eos": True, "logprobs": 3}
ROUTES = ("/sleep", "/wake_up", "/reset_prefix_cache")


def test_the_routes_are_absent_unless_switched_on(server):
    assert {server.http.post(path).status_code for path in ROUTES} == {404}


def test_a_server_sleeps_once_its_requests_have_ended_and_wakes_to_the_same_tokens(seeded):
    flags = "--enable-sleep-mode", "--api-key=key", "--logprobs-mode=processed_logprobs"
    with running_server(seeded("llama"), *flags, *QUICK_LLAMA) as server:
        assert {server.http.post(path).status_code for path in ROUTES} == {401}
        server.http.headers["Authorization"] = "Bearer key"

        def is_sleeping():
            return server.http.get("/is_sleeping").json()["is_sleeping"]

        expected = server.post("/v1/completions", **ASK)["choices"]
        with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as streams:
            with server.engine_paused():
                running = streams.enter_context(
                    server.http.stream("POST", "/v1/completions", json=ASK | {"stream": True})
                )
                sleeping = pool.submit(server.post, "/sleep?level=2")
                wait_until(is_sleeping)
            assert b'"finish_reason":"length"' in running.read()
        assert sleeping.result() == {"is_sleeping": True}
        wait_until(lambda: server.metric("engine_sleep_state", sleep_state="discard_all"))
        assert server.metric("engine_sleep_state", sleep_state="awake") == 0

        assert server.post("/wake_up?tags=weights") == {"is_sleeping": True}
        refused = server.http.post("/v1/completions", json=ASK)
        assert (refused.status_code, "/wake_up" in refused.text) == (503, True)
        for path in ("/sleep?level=3", "/sleep?mode=abort", "/sleep?levle=2", "/wake_up?tags=all"):
            assert server.http.post(path).status_code == 400
        assert server.post("/wake_up") == {"is_sleeping": False}
        assert server.post("/v1/completions", **ASK)["choices"] == expected
        assert server.metric("engine_sleep_state", sleep_state="awake") == 1

        server.post("/reset_prefix_cache")
        hits = server.metric("prefix_cache_hits_total")
        narrow = server.post("/v1/completions", **ASK | {"temperature": 1, "top_k": 1, "max_tokens": 1})
        assert server.metric("prefix_cache_hits_total") == hits
        assert sorted(narrow["choices"][0]["logprobs"]["top_logprobs"][0].values()) == [-9999, -9999, 0]
