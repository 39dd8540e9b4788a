"""A real `jaxserve serve` process on loopback."""

import contextlib
import dataclasses
import json
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Engines with the same options share compiled programs through the cache on disk, which keeps the suite quick.
SMALL = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 256}
TALKING = {"max_model_len": 8192, "max_num_seqs": 16, "max_num_batched_tokens": 32}  # for ../shared/models/talking
JAXSERVE = [sys.executable, "-m", "jaxserve"]


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str
    verify: ssl.SSLContext | bool = True

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=self.verify)
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, nothing = response.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def send(self, path, **body):
        """A connection that has sent its request, and reads nothing unless it is told to."""
        content = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=120)
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    @contextlib.contextmanager
    def engine_paused(self):
        engine = self.engine
        engine.suspend()
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.resume()

    def load(self):
        return self.http.get("/load").json()["server_load"]

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not self.load() and not any(map(self.metric, gauges)))

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = (s for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
        return next(found).value


def spawned(arguments, log, env, program=JAXSERVE):
    return subprocess.Popen([*program, *arguments], stdout=log, stderr=log, env=env)


@contextlib.contextmanager
def running_server(*arguments, env=None, verify=True, start=spawned, patience=600):
    command = ["serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, start(command, log, env) as process:
        log_file = Path(log.name)

        def address():
            assert process.poll() is None, log_file.read_text()
            return re.search(r"Serving .* on (https?://\S+)\n", log_file.read_text())

        try:
            server = Server(process, log_file, wait_until(address, patience)[1], verify)
            with server.http, server.sdk:
                yield server
        finally:
            process.terminate()
