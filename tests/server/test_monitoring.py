"""What an operator sees: the log, /metrics and traces."""

import concurrent.futures
import http.server
import os
import queue
import re
import threading

import grpc
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from devtools.server import as_flags, running_server, wait_until
from jaxserve import RequestError, StartupError, __version__
from jaxserve.engine_process.memory import read_memory
from jaxserve.server.context import RequestContext
from jaxserve.server.errors import reason_of
from jaxserve.server.tracing import Tracer, export_protocol
from tests.support.server import QUICK_LLAMA

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEY, TOKEN, TEXT = "sesame-1234", "hf_sesame", "my diagnosis is zebrapox"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def spans_of(export):
    return [span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans]


def attributes_of(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture(scope="module")
def collector():
    """Its address, and what it has been sent."""
    exports = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}", exports
    server.stop(0).wait()


@pytest.fixture(scope="module")
def watched(seeded, collector):
    options = {"otlp_traces_endpoint": collector[0], "hf_token": TOKEN, "disable_access_log_for_endpoints": "/tokenize"}
    env = os.environ | {"VLLM_API_KEY": KEY, "OTEL_BSP_SCHEDULE_DELAY": "50", "no_grpc_proxy": "127.0.0.1"}
    with running_server(seeded("llama"), *QUICK_LLAMA, *as_flags(options), env=env) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


def logged(server, request_id):
    return wait_until(lambda: re.search(rf".* id={request_id} .*(?=\n)", server.log_file.read_text()))[0]


def post(server, request_id, path, headers=None, **body):
    response = server.http.post(path, json=body, headers={"x-request-id": request_id, **(headers or {})})
    return response, logged(server, request_id)


def test_start_up_gives_the_version_and_the_settings_but_no_secret(watched):
    log = watched.log_file.read_text()
    assert f"jaxserve {__version__} on Python" in log
    settings = re.search("Settings: (.*)", log)[1].split()
    assert {"max_num_seqs=8", "block_size=16", "api_key=(hidden)", "hf_token=(hidden)"} <= set(settings)
    assert "sesame" not in log


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_has_its_id_status_tokens_and_latency(watched, stream):
    body = {"prompt": [7 + stream] * 40, "n": 2, "max_tokens": 3, "ignore_eos": True, "stream": stream}
    _, line = post(watched, f"line-{stream}", COMPLETIONS, **body)
    times = r"latency=[\d.]+s first_token=[\d.]+s"
    counts = "prompt_tokens=40 cached_tokens=0 completion_tokens=6 finish=length"
    assert re.search(f'INFO 127.0.0.1 "POST /v1/completions HTTP/1.1" 200 id=line-{stream} {times} {counts}$', line)
    assert " cached_tokens=32 " in post(watched, f"again-{stream}", COMPLETIONS, **body)[1]


SAID = [{"role": "user", "content": TEXT}]
REFUSALS = {
    "long": (CHAT, {"messages": SAID, "max_tokens": 10**8}, 400, "max_tokens: .*maximum context length"),
    "role": (CHAT, {"messages": [{"role": TEXT, "content": "a"}]}, 400, "messages: Invalid"),
    "missing": (COMPLETIONS, {}, 400, r"prompt: Invalid \(missing\)"),
    "field": (CHAT, {"messages": SAID, TEXT: 1}, 400, "Unknown field"),
    "regex": (CHAT, {"messages": SAID, "guided_regex": f"({TEXT}"}, 400, r"RequestError at \S+\.py:\d+"),
    "context": (COMPLETIONS, {"prompt": TEXT * 2000}, 400, r"prompt: .*maximum context length is \d+"),
    "value": (COMPLETIONS, {"prompt": "a", "top_k": TEXT}, 400, "top_k: top_k must be"),
    "key": (CHAT, {"messages": [{**SAID[0], TEXT: 1}], "chat_template_kwargs": {TEXT: 1}}, 400, r"\w"),
    "stored": ("/v1/responses", {"input": "a", "previous_response_id": TEXT}, 404, "No such response"),
    "model": (COMPLETIONS, {"prompt": "a", "model": TEXT}, 404, "model: No such model"),
    "messages": ("/v1/messages", {"messages": [{"role": TEXT, "content": "a"}], "max_tokens": 1}, 400, "messages"),
    "route": ("/v1/nothing", {"prompt": TEXT}, 404, r"\w"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_has_its_reason_and_none_of_the_text(watched, case):
    path, body, status, reason = REFUSALS[case]
    response, line = post(watched, f"refused-{case}", path, **body)
    assert response.status_code == status
    assert re.search(f'" {status} .* reason=".*{reason}', line), line
    assert not re.search("diagnosis|zebrapox", watched.log_file.read_text())


def test_by_default_a_reason_has_no_message_and_only_a_field_of_the_route():
    assert reason_of(RequestError(TEXT, TEXT), {"messages"}) == "RequestError"
    assert reason_of(RequestError(TEXT, "messages[3].zebrapox"), {"messages"}) == "messages: RequestError"


def test_a_wrong_key_and_a_client_that_leaves_are_logged(watched):
    _, line = post(watched, "stranger", COMPLETIONS, {"x-api-key": "sesame-0"}, prompt="a")
    assert re.search('" 401 .* reason="The API key is missing or wrong."', line)
    body = {"prompt": "a", "n": 8, "max_tokens": 400, "ignore_eos": True, "stream": True}
    with watched.engine_paused():
        with watched.http.stream("POST", COMPLETIONS, json=body, headers={"x-request-id": "gone"}):
            pass
        assert logged(watched, "gone").endswith('reason="The client left."')


def test_every_line_has_the_one_format_and_probes_have_none(watched):
    for path in ("/health", "/ping", "/load", "/version", "/metrics", "/health_generate"):
        assert watched.http.get(path).status_code == 200
    watched.post("/tokenize", prompt="a")
    post(watched, "last", COMPLETIONS, prompt="a", max_tokens=1)
    log = watched.log_file.read_bytes().decode()
    form = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} (INFO|WARNING) [^\r]*"
    assert [line for line in log.split("\n")[:-1] if not re.fullmatch(form, line)] == []
    assert all(said in log for said in ("Started server", "Loading weights: 100%", "The engine started"))
    assert not re.search('"(GET /(health|ping|load|version|metrics)|POST /tokenize)', log)


def test_the_new_series_count_what_happened(watched):
    def totals():
        watched.wait_until_idle()
        return {(each.name, *sorted(each.labels.items())): each.value for each in watched.samples()}

    def gained(name, **labels):
        keys = [key for key in after if key[0] == name and labels.items() <= set(key[1:])]
        assert keys, name
        return sum(after[key] - before.get(key, 0) for key in keys)

    before = totals()
    for _ in range(2):
        watched.post(COMPLETIONS, prompt=[3] * 40, max_tokens=1)
    watched.http.post(COMPLETIONS, json={})
    watched.http.get("/made/up")
    after = totals()
    assert gained("http_requests_total") == gained("http_request_duration_seconds_count") == 4
    assert gained("http_requests_total", handler=COMPLETIONS, method="POST", status="2xx") == 2
    assert gained("http_requests_total", handler=COMPLETIONS, status="4xx", code="400") == 1
    assert gained("http_requests_total", handler="none", code="404") == 1
    assert gained("vllm:prompt_tokens_cached_total") == 32
    assert gained("vllm:prompt_tokens_by_source_total", source="local_compute") == 48
    assert gained("vllm:request_prefill_kv_computed_tokens_sum") == gained("vllm:iteration_tokens_total_sum") == 48
    assert gained("vllm:iteration_tokens_total_count") == 3  # 32 and 8 tokens, and the 8 that were not cached
    assert gained("vllm:request_params_max_tokens_sum") == gained("vllm:request_params_n_sum") == 2
    resident = [process.memory_info().rss for process in (psutil.Process(watched.process.pid), watched.engine)]
    reported = after["process_resident_memory_bytes",], watched.metric("engine_resident_memory_bytes")
    assert reported == pytest.approx(resident, rel=0.2)
    assert 0 < watched.metric("device_memory_used_bytes") < watched.metric("device_memory_limit_bytes")


def test_a_gpus_memory_is_its_allocators(monkeypatch):
    class Gpu(str):
        def memory_stats(self):
            return {"bytes_in_use": 5, "peak_bytes_in_use": 6, "bytes_limit": 7}

    monkeypatch.setattr("jax.local_devices", lambda: [Gpu("cuda:0"), Gpu("cuda:1")])
    assert read_memory().devices == (("cuda:0", 5, 7), ("cuda:1", 5, 7))


def test_the_collector_gets_a_span_under_the_clients_trace(watched, collector):
    def span(request_id):
        spans = (span for export in list(collector[1]) for span in spans_of(export))
        return next((each for each in spans if attributes_of(each)["gen_ai.request.id"] == request_id), None)

    parent = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    response, _ = post(watched, "traced", CHAT, parent, messages=SAID, max_tokens=4, temperature=0.5, ignore_eos=True)
    post(watched, "failed", CHAT, messages=[{"role": TEXT}])
    traced, failed = wait_until(lambda: span("traced")), wait_until(lambda: span("failed"))
    assert (traced.name, traced.trace_id.hex(), traced.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    attributes, usage = attributes_of(traced), response.json()["usage"]
    assert [attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("prompt", "completion")] == [
        usage["prompt_tokens"],
        4,
    ]
    assert (attributes["gen_ai.request.temperature"], attributes["http.response.status_code"]) == (0.5, 200)
    assert 0 < attributes["gen_ai.latency.time_to_first_token"] <= attributes["gen_ai.latency.e2e"]
    assert (traced.end_time_unix_nano - traced.start_time_unix_nano) / 1e9 == pytest.approx(
        attributes["gen_ai.latency.e2e"], abs=1e-6
    )
    assert (traced.status.code, failed.status.code) == (0, failed.status.STATUS_CODE_ERROR)
    sent = "".join(map(str, collector[1]))
    assert ('"jaxserve"' in sent, re.search("zebrapox|sesame|/health", sent)) == (True, None)


def test_spans_can_go_over_http(monkeypatch):
    received = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()
            received.put((self.path, trace_service_pb2.ExportTraceServiceRequest.FromString(body)))

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        tracer = Tracer(f"http://127.0.0.1:{server.server_port}/v1/traces", "m")
        tracer.add_span(RequestContext("a"), "/v1/models", "GET", 200, 0.5, {})
        path, export = received.get(timeout=60)
    assert (path, [span.name for span in spans_of(export)]) == ("/v1/traces", ["GET /v1/models"])


@pytest.mark.parametrize(("protocol", "message"), [("http/json", "grpc or http/protobuf"), ("http/protobuf", "4318")])
def test_a_protocol_that_cannot_work_stops_start_up(monkeypatch, protocol, message):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(StartupError, match=message):
        export_protocol("grpc://127.0.0.1:4317")
