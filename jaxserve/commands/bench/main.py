"""From flags to runs, tables and files."""

import asyncio
import contextlib
import json
import logging
import math
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import numpy as np
from tqdm import tqdm

from jaxserve.commands.bench import plot, report
from jaxserve.commands.bench.connection import Client
from jaxserve.commands.bench.flags import SAMPLING, BenchConfig, pairs
from jaxserve.commands.bench.load import Run, arrival_times, send_all
from jaxserve.commands.bench.prompts import Prompt, open_dataset
from jaxserve.commands.bench.stream import Usage, error_message
from jaxserve.errors import GenerationError, StartupError
from jaxserve.server.listening import allow_many_connections
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.hub import find_checkpoint

logger = logging.getLogger(__name__)

_TAKE_SALTS = ("jaxserve", "vllm")  # as `owned_by`. Other servers may refuse a field that they do not know.


def bench(flags: BenchConfig) -> None:
    allow_many_connections()
    results = _Bench(flags).run_all()
    if failed := sum(result["failed"] for result in results):
        raise GenerationError(f"{failed} of {sum(result['num_prompts'] for result in results)} requests failed.")


class _Bench:
    def __init__(self, flags: BenchConfig) -> None:
        self.flags = flags
        self.client = Client(flags.url, flags.headers, insecure=flags.insecure)
        self.version = "" if flags.url.endswith("/v1") else "/v1"  # OpenAI's SDKs want it in the URL.
        route = flags.endpoint or ("/v1/chat/completions" if flags.is_chat else "/v1/completions")
        self.route = self.version + route.removeprefix("/v1") if route.startswith("/v1/") else route
        self.backend = flags.backend or ("openai-chat" if flags.is_chat else "openai")
        self.metrics = flags.percentile_metrics.split(",")
        self.ignore_eos = flags.ignore_eos or flags.dataset_name == "random"
        self.date = time.strftime("%Y%m%d-%H%M%S")
        self.salt: str | None = None  # Earlier commands' prompts are then no cache hits, though they are the same.
        self.model_name, self.model_id = self._find_model()
        with contextlib.suppress(StartupError):  # With --model, the server need list none.
            self.salt = uuid.uuid4().hex if self._listed_model().get("owned_by") in _TAKE_SALTS else None
        self.tokenizer_id = None if flags.skip_tokenizer_init else flags.tokenizer or self.model_id
        self.tokenizer = _load_tokenizer(self.tokenizer_id) if self.tokenizer_id else None
        prompt_random, self.arrival_random = np.random.default_rng(flags.seed).spawn(2)
        self.dataset = open_dataset(flags, self.tokenizer, prompt_random)

    def run_all(self) -> list[report.Result]:
        flags, results = self.flags, []
        json_file = Path(flags.result_dir or "", flags.result_filename or f"{self._file_stem()}.json")
        plot_file = flags.plot or json_file.with_suffix(".svg")
        for file in [json_file] * flags.saves + [plot_file] * (len(flags.loads) > 1):
            is_new = not file.exists()
            _write(file, "", append=True)  # It fails before a long run rather than after it.
            if is_new:
                file.unlink()
        for number, (count, concurrency, rate) in enumerate(flags.loads):
            results.append(self._measure(count, concurrency, rate))
            if flags.saves:
                _write(json_file, json.dumps(results[-1]) + "\n", append=flags.append_result or number > 0)
        if flags.saves:
            print(f"The results are in {json_file}")
        if len(results) > 1:
            self._show_sweep(results, plot_file)
        return results

    def _find_model(self) -> tuple[str, str]:
        """The name to send, and where the tokenizer may be. It waits for the server if asked to."""
        flags = self.flags
        deadline = time.monotonic() + flags.ready_check_timeout_sec
        while True:
            try:
                model = {"id": flags.model} if flags.model else self._listed_model()
                self.model_name = flags.served_model_name or model["id"]
                if flags.ready_check_timeout_sec:
                    timeout = max(deadline - time.monotonic(), 1)
                    probe = send_all(self.client, self.route, [self._body(Prompt("Ready?", 1))], time_limit=timeout)
                    if failure := asyncio.run(probe).outcomes[0].failure:
                        raise StartupError(f"{flags.url} is not ready ({failure}).")
                return self.model_name, model.get("root") or model["id"]
            except StartupError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.5)

    def _listed_model(self) -> dict[str, str]:
        listing = asyncio.run(self._call("GET", f"{self.version}/models"))
        try:
            first = json.loads(listing)["data"][0]
            return {"id": first["id"], "root": first.get("root"), "owned_by": first.get("owned_by")}
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{self.flags.url} lists no model. Name one with --model.") from None

    async def _call(self, method: str, path: str) -> bytes:
        call = f"{method} {self.flags.url}{path}"
        try:
            async with self.client, asyncio.timeout(self.flags.request_timeout):
                body = await (response := await self.client.request(method, path)).read()
        except (OSError, aiohttp.ClientError) as error:
            raise StartupError(f"{call} failed: {str(error) or 'it timed out'}.") from None
        if response.status != 200:
            raise StartupError(f"{call} failed with HTTP {response.status}: {error_message(body)[:300]}")
        return body

    def _body(self, prompt: Prompt) -> bytes:
        flags = self.flags
        body = {"model": self.model_name, "stream": True, "stream_options": {"include_usage": True}}
        if flags.is_chat:
            body |= {"messages": [{"role": "user", "content": prompt.text}], "max_completion_tokens": prompt.output_len}
            body |= {} if flags.logprobs is None else {"logprobs": True, "top_logprobs": flags.logprobs}
        else:
            body |= {"prompt": prompt.text, "max_tokens": prompt.output_len, "logprobs": flags.logprobs}
        body |= {name: getattr(flags, name) for name in SAMPLING} | {"ignore_eos": self.ignore_eos or None}
        body["cache_salt"] = self.salt and f"{self.salt}-{prompt.repeats}"
        return json.dumps({key: value for key, value in body.items() if value is not None} | flags.extra_body).encode()

    def _measure(self, count: int, concurrency: int | None, rate: float) -> report.Result:
        flags = self.flags
        prompts, warm_ups = self.dataset(count), self.dataset(flags.num_warmups) if flags.num_warmups else []
        if not prompts:
            raise StartupError("Earlier runs used every conversation, and --no-oversample forbids repeating them.")
        if warm_ups:
            for outcome in self._send("Warming up", warm_ups, concurrency, math.inf).outcomes:
                if outcome.failure:
                    raise GenerationError(f"A warm-up request failed ({outcome.failure}).")
        with self._profiling():
            run = self._send("Measuring", prompts, concurrency, rate)
        self._check_counts(prompts, run)
        if run.seconds > 1 and run.cpu_seconds > 0.8 * run.seconds:
            logger.warning("This client was busy for most of the run, so it may be the limit instead of the server.")
        result: report.Result = {
            "date": self.date,
            "endpoint_type": self.backend,
            "backend": self.backend,
            "label": flags.label,
            "model_id": self.model_id,
            "tokenizer_id": self.tokenizer_id,
            "num_prompts": len(prompts),
            "request_rate": "inf" if math.isinf(rate) else rate,
            "burstiness": "inf" if math.isinf(flags.burstiness) else flags.burstiness,
            "max_concurrency": concurrency,
        }
        percentiles = list(map(float, flags.metric_percentiles.split(",")))
        limits = {name: float(milliseconds) for name, milliseconds in (text.split(":") for text in flags.goodput)}
        result |= report.summarise(run, self.metrics, percentiles, limits)
        print(report.as_text(result, run), end="\n\n", flush=True)
        shares_prefixes = flags.dataset_name == "prefix_repetition" or flags.random_prefix_len
        is_cached = not shares_prefixes and result["total_cached_tokens"] > result["total_input_tokens"] / 2
        if not self.salt and (is_cached or any(prompt.repeats for prompt in prompts)):
            logger.warning("The server has had these prompts before. For new ones, change --seed or the dataset.")
        if taken := [key for key in pairs(flags.metadata) if key in result]:
            logger.warning("--metadata cannot replace the result's own %s.", " or ".join(taken))
        return pairs(flags.metadata) | result | (report.details(run) if flags.save_detailed else {})

    def _send(self, title: str, prompts: list[Prompt], concurrency: int | None, rate: float) -> Run:
        flags = self.flags
        with tqdm(desc=title, total=len(prompts), disable=flags.disable_tqdm or None, leave=False) as progress:
            return asyncio.run(
                send_all(
                    self.client,
                    self.route,
                    list(map(self._body, prompts)),
                    time_limit=flags.request_timeout,
                    concurrency=concurrency,
                    times=arrival_times(len(prompts), rate, flags.burstiness, self.arrival_random),
                    on_end=progress.update,
                )
            )

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[None]:
        if self.flags.profile:
            asyncio.run(self._call("POST", "/start_profile"))
        try:
            yield
        finally:
            if self.flags.profile:
                asyncio.run(self._call("POST", "/stop_profile"))

    def _check_counts(self, prompts: list[Prompt], run: Run) -> None:
        """Events are never counted as tokens, since a server may put several in one."""
        estimated = short = 0
        for prompt, outcome in zip(prompts, run.outcomes, strict=True):
            if outcome.failure:
                continue
            if outcome.usage:
                short += outcome.usage.completion_tokens < prompt.output_len
            elif self.tokenizer:
                texts = prompt.text, "".join(outcome.pieces)
                prompt_tokens, completion_tokens = (len(self.tokenizer.encode(text)) for text in texts)
                outcome.usage = Usage(prompt_tokens, completion_tokens)
                estimated += 1
            else:
                outcome.fail("no usage", "the server did not count the tokens, and there is no tokenizer to do so")
        if estimated:
            logger.warning("%d replies had no usage, so their token counts are the tokenizer's estimate.", estimated)
        if short and self.ignore_eos:
            logger.warning("%d replies were shorter than asked for. Does this server honour ignore_eos?", short)

    def _file_stem(self) -> str:
        (_, concurrency, rate), *others = self.flags.loads
        load = "sweep" if others else f"{rate}qps" + (f"-concurrency{concurrency}" if concurrency else "")
        return f"{self.flags.label or self.backend}-{load}-{Path(self.model_id).name}-{self.date}"

    def _show_sweep(self, results: list[report.Result], file: Path) -> None:
        varied = "max_concurrency" if len(self.flags.max_concurrency) > 1 else "request_rate"
        medians = [f"median_{name}_ms" for name in self.metrics]
        keys = [varied, "failed", "request_throughput", "output_throughput", *medians]
        print(report.table([keys, *([result[key] for key in keys] for result in results)]))
        metric = "e2el" if "e2el" in self.metrics else self.metrics[0]
        points = [
            plot.Point(latency, each["output_throughput"], f"{each[varied]}{' (failures)' if each['failed'] else ''}")
            for each in results
            if (latency := each[f"median_{metric}_ms"]) is not None
        ]
        if points:
            title = f"Throughput against latency, by {varied.replace('_', ' ')}"
            axes = f"{report.METRICS[metric]}, median (ms)", "Output tokens a second"
            _write(file, plot.draw({self.flags.label or self.model_name: points}, title, *axes))
            print(f"The plot is in {file}")


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        return Tokenizer(find_checkpoint(name))
    except StartupError as error:
        raise StartupError(f"{error} Prompts need a --tokenizer, or --skip-tokenizer-init.") from None


def _write(file: Path, text: str, *, append: bool = False) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if text and append and file.is_file() and file.read_bytes()[-1:] not in b"\n":  # vLLM ends no line.
            text = "\n" + text
        with file.open("a" if append else "w", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise StartupError(f"Cannot write {file}: {error.strerror}.") from None
