"""The flags of an operator: keys, TLS, CORS, the queue's limits, logs, probes and the profiler."""

import concurrent.futures
import contextvars
import json
import os
import re
import socket
import ssl

import httpx
import pytest

from devtools.server import SMALL, as_flags, wait_until
from jaxserve import StartupError
from jaxserve.config import ServerConfig
from jaxserve.engine.request import Stats
from jaxserve.server import context
from jaxserve.server.errors import note_error
from jaxserve.server.status import status_line
from jaxserve.server.tls import tls_context
from tests.support.server import QUICK_LLAMA, running_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
KEY, ODD_NAME, SITE = "sesame-1234", 'a "b" \\ c,é}', "https://site.example"


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def guarded(seeded, traces):
    flags = ["--enforce-eager", "--trust-request-chat-template", "--exclude-tools-when-tool-choice-none"]
    flags += [
        "--api-key",
        "other",
        KEY,
        "--served-model-name",
        ODD_NAME,
        "--allow-credentials",
        "--no-enable-prefix-caching",
    ]
    options = {"root_path": "/llm", "allowed_origins": json.dumps([SITE]), "allowed_methods": "POST"}
    options |= {"allowed_headers": '["authorization"]', "max_num_queued_reqs": 12, "max_num_queued_tokens": 100}
    options |= {"profile_dir": traces, "log_stats_interval": 0.2}
    with running_server(seeded("llama"), *flags, *as_flags(SMALL | options), "--no-check-kernels") as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def test_only_the_probes_are_open_and_both_headers_carry_a_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"] | {"/docs": ["get"], "/openapi.json": ["get"]}
    with httpx.Client(base_url=guarded.url, trust_env=False, timeout=120) as stranger:
        statuses = {(path, stranger.request(method, path).status_code) for path in paths for method in paths[path]}
        assert {entry for entry in statuses if entry[1] != 401} == {
            (path, 200) for path in ("/health", "/ping", "/health_generate", "/version", "/load", "/metrics")
        }
        for wrong in (f"Bearer {KEY[:-1]}", f"Bearer {KEY}5", f"Basic {KEY}", "Bearer", b"Bearer \xff"):
            refused = stranger.post("/tokenize", json={"prompt": "a"}, headers={"authorization": wrong})
            assert (refused.status_code, refused.json()["error"]["type"]) == (401, "AuthenticationError")
        assert stranger.get("/v1/models", headers={"x-api-key": "other"}).status_code == 200


def test_the_template_flags_take_effect_inside_a_sandbox(guarded):
    assert guarded.post("/tokenize", messages=HELLO, chat_template="{{ 'ab' + messages[0].content }}")["tokens"][
        :2
    ] == list(b"ab")
    for reaching_out in ("{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"):
        refused = guarded.http.post("/tokenize", json={"messages": HELLO, "chat_template": reaching_out})
        assert (refused.status_code, "unsafe" in refused.text) == (400, True)
    tools = {"tools": [{"type": "function", "function": {"name": "clock"}}], "tool_choice": "none"}
    usage = guarded.post(CHAT, messages=HELLO, max_tokens=1, **tools)["usage"]
    assert usage["prompt_tokens"] == guarded.post("/tokenize", messages=HELLO)["count"]
    assert guarded.metric("compilations_after_warmup_total") > 0  # --enforce-eager skipped the warm-up.


def test_prefix_caching_can_be_turned_off(guarded):
    usages = [guarded.post(COMPLETIONS, prompt=[9] * 70, max_tokens=1)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]


def test_routes_answer_with_and_without_the_root_path(guarded, server):
    assert guarded.post("/llm/tokenize", prompt="a") == guarded.post("/tokenize", prompt="a")
    assert guarded.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert server.http.get("/llm/health").status_code == 404


def test_cors_admits_only_what_the_flags_name(guarded):
    def preflight(server, origin=SITE, method="POST", header="authorization"):
        asked = {"origin": origin, "access-control-request-method": method, "access-control-request-headers": header}
        return httpx.options(server.url + CHAT, headers=asked, trust_env=False)

    allowed = preflight(guarded).headers
    assert (allowed["access-control-allow-origin"], allowed["access-control-allow-credentials"]) == (SITE, "true")
    others = ({"origin": "https://other.example"}, {"method": "PUT"}, {"header": "x-other"})
    assert [preflight(guarded, **other).status_code for other in ({}, *others)] == [200, 403, 400, 400]
    assert guarded.http.post(CHAT, headers={"origin": SITE}).headers["access-control-allow-origin"] == SITE


@pytest.mark.parametrize(
    ("held", "flag"),
    [({"prompt": "a", "n": 12}, "--max-num-queued-reqs"), ({"prompt": [1] * 150}, "--max-num-queued-tokens")],
)
def test_a_full_queue_gets_a_503_before_any_stream_and_then_recovers(guarded, held, flag):
    guarded.wait_until_idle()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with guarded.engine_paused():
            waiting = pool.submit(guarded.post, COMPLETIONS, **held)
            # This one is invalid, so until the queue is full it gets a 400 and does not join it.
            wait_until(lambda: guarded.http.post(CHAT, json={"messages": []}).status_code == 503)
            refused = guarded.http.post(CHAT, json={"messages": HELLO, "stream": True})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert (refused.json()["error"]["type"], flag in refused.text) == ("Service Unavailable", True)
            assert (guarded.http.get("/health").status_code, guarded.load()) == (200, 1)
        assert waiting.result()["choices"]
    assert guarded.metric("admission_rejections_total", reason=flag[2:].replace("-", "_")) >= 2
    assert guarded.post(COMPLETIONS, **held)["choices"]


def test_a_request_that_fails_or_leaves_gives_its_places_back(guarded):
    assert guarded.http.post(COMPLETIONS, json={"prompt": [[1] * 200, [999]], "n": 6}).status_code == 400
    with guarded.http.stream("POST", CHAT, json={"messages": HELLO, "n": 12, "ignore_eos": True, "stream": True}):
        pass
    guarded.wait_until_idle()
    assert len(guarded.post(COMPLETIONS, prompt=[[1] * 200] * 2, n=6, max_tokens=1)["choices"]) == 12


def test_health_generate_waits_for_a_step(guarded):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with guarded.engine_paused():
            probes = [pool.submit(guarded.http.get, "/health_generate") for _ in range(2)]
            assert not concurrent.futures.wait(probes, timeout=0.5).done
        assert [probe.result().status_code for probe in probes] == [200, 200]


def test_a_trace_is_written_on_demand_and_only_with_the_flag(guarded, server, traces):
    assert server.http.post("/start_profile").status_code == 404
    assert guarded.http.post("/stop_profile").status_code == 400
    guarded.post(COMPLETIONS, prompt="a", max_tokens=2)
    assert [guarded.http.post("/start_profile").status_code for _ in range(2)] == [200, 400]
    guarded.post(COMPLETIONS, prompt="a", max_tokens=2)
    guarded.post("/stop_profile")
    assert [trace.stat().st_size > 0 for trace in traces.rglob("*.xplane.pb")] == [True]


def test_every_response_has_a_request_id(server):
    given = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers={"x-request-id": "mine"})
    assert (given.headers["x-request-id"], given.json()["id"]) == ("mine", "chatcmpl-mine")
    made = server.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1})
    assert made.json()["id"] == f"cmpl-{made.headers['x-request-id']}"
    assert len({server.http.get(path).headers["x-request-id"] for path in ("/health", "/nothing", CHAT)}) == 3


def test_prompts_and_keys_stay_out_of_the_log_and_text_stays_text(guarded):
    forged = "private\r\nx-forged: 1"
    said = [{"role": "user", "content": forged}]
    answered = guarded.http.post(CHAT, json={"messages": said, "max_tokens": 1, "request_id": forged})
    assert (answered.json()["id"], "x-forged" in answered.headers) == (f"chatcmpl-{forged}", False)
    assert guarded.http.post(CHAT, json={"messages": said, forged: 1}).status_code == 400
    assert guarded.http.get("/a%0Ax-forged").status_code == 404
    assert {sample.labels["model_name"] for sample in guarded.samples() if "vllm:" in sample.name} == {ODD_NAME}
    status = r"Status: prompt [\d.]+ tokens/s, generation [\d.]+ tokens/s, running \d+, waiting \d+, KV cache"
    wait_until(lambda: re.search(status, guarded.log_file.read_text()))
    log = guarded.log_file.read_text()
    assert '"GET /a%0Ax-forged HTTP/1.1" 404' in log
    assert not any(word in log for word in ("private", KEY, "\nx-forged", "Traceback"))


def test_a_bug_is_logged_with_its_requests_id_and_without_its_text(log):
    request = contextvars.copy_context()
    request.run(context.current.set, context.RequestContext("a\tb"))
    try:
        int("".join(["pri", "vate"]))
    except ValueError as error:
        request.run(note_error, error)
    assert ("'a\\tb' failed with ValueError" in log.text, __file__ in log.text) == (True, True)
    assert "private" not in log.text


def test_the_status_line_has_the_rates_since_the_last_one():
    before = Stats(prefix_queries=100, prefix_hits=90, draft_tokens=10, accepted_by_position=(5, 5))
    now = Stats(2, 3, 0.25, prefix_queries=300, prefix_hits=140, draft_tokens=30, accepted_by_position=(15, 10))
    assert status_line(1, 2, now, before) == (
        "Status: prompt 1.0 tokens/s, generation 2.0 tokens/s, running 2, waiting 3, KV cache 25.0%, "
        "prefix hits 25.0%, drafts accepted 75.0%"
    )
    assert status_line(1, 2, now, now).endswith("KV cache 25.0%")


def test_the_api_pages_list_every_route_and_field(server):
    page = server.http.get("/docs")
    assert page.headers["content-type"].startswith("text/html")
    assert all(word in page.text for word in (*server.http.get("/openapi.json").json()["paths"], "top_logprobs"))
    assert server.http.get("/redoc").text == page.text


@pytest.mark.slow
def test_tls_with_client_certificates_on_a_quiet_server_without_pages(seeded, pem):
    def client(*, known=True, ciphers=None):
        context = ssl.create_default_context(cafile=pem[0])
        if known:
            context.load_cert_chain(*pem)
        if ciphers:
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            context.set_ciphers(ciphers)
        return context

    cipher, other_cipher = "ECDHE-RSA-AES256-GCM-SHA384", "ECDHE-RSA-AES128-GCM-SHA256"
    tls = {"ssl_certfile": pem[0], "ssl_keyfile": pem[1], "ssl_ca_certs": pem[0]}
    flags = [*QUICK_LLAMA, *as_flags(tls | {"ssl_ciphers": cipher, "log_stats_interval": 0.1})]
    flags += ["--disable-fastapi-docs", "--disable-log-stats", "--disable-uvicorn-access-log"]
    with running_server(seeded("llama"), *flags, env=os.environ | {"VLLM_API_KEY": KEY}, verify=client()) as server:
        assert (server.url[:6], server.http.get("/v1/models").status_code) == ("https:", 401)
        server.http.headers["x-api-key"] = KEY
        assert len(server.stream(COMPLETIONS, prompt="a", max_tokens=500, ignore_eos=True)) == 500
        assert [server.http.get(path).status_code for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3
        assert httpx.get(f"{server.url}/health", verify=client(ciphers=cipher), trust_env=False).status_code == 200
        for refused in (client(known=False), client(ciphers=other_cipher)):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{server.url}/health", verify=refused, trust_env=False)
        log = server.log_file.read_text()
        assert ("Started server" in log, "Status:" in log, "/v1/models" in log) == (True, False, False)


@pytest.mark.slow
def test_the_log_level_quietens_the_http_server_and_it_listens_only_where_it_is_told(seeded):
    with running_server(seeded("llama"), *QUICK_LLAMA, "--uvicorn-log-level=error") as server:
        assert server.http.get("/v1/models").status_code == 200
        assert not re.search("Started server|/v1/models", server.log_file.read_text())
        listening = [each for each in server.engine.parent().net_connections() if each.status == "LISTEN"]
        assert [(each.family, *each.laddr) for each in listening] == [
            (socket.AF_INET, "127.0.0.1", server.http.base_url.port)
        ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ssl_keyfile": 1}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": 2}, "--ssl-certfile gone is not a file"),
        ({"ssl_certfile": 1, "ssl_keyfile": 0}, "must be a certificate and its unencrypted key"),
        ({"ssl_certfile": 0, "ssl_keyfile": 1, "ssl_ca_certs": 1}, "--ssl-ca-certs must hold certificates"),
    ],
)
def test_bad_tls_files_stop_start_up(pem, files, message):
    with pytest.raises(StartupError, match=message):
        tls_context(ServerConfig(**{name: [*pem, "gone"][at] for name, at in files.items()}))


def test_authorities_alone_require_a_clients_certificate(pem):
    def mode(**options):
        return tls_context(ServerConfig(ssl_certfile=pem[0], ssl_keyfile=pem[1], **options)).verify_mode

    assert mode() == ssl.CERT_NONE
    assert [mode(ssl_ca_certs=pem[0], ssl_cert_reqs=asked) for asked in (None, 0, 1, 2)] == [2, 0, 1, 2]
