"""A real `jaxserve serve` process on loopback."""

import contextlib
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Engines with the same options share compiled programs through the cache on disk, which keeps the suite quick.
SMALL = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 256}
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

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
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

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = (s for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
        return next(found).value


@contextlib.contextmanager
def running_server(*arguments, env=None):
    command = [*JAXSERVE, "serve", *map(str, arguments), "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
        log_file = Path(log.name)

        def address():
            assert process.poll() is None, log_file.read_text()
            return re.search(r"Serving .* on (http://\S+)\n", log_file.read_text())

        try:
            server = Server(process, log_file, wait_until(address, 600)[1])
            with server.http, server.sdk:
                yield server
        finally:
            process.terminate()
