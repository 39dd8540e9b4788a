"""The library: vLLM's `LLM`."""

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from jaxserve.config import EngineConfig
from jaxserve.config.options import build_config
from jaxserve.engine.request import Adapter
from jaxserve.errors import GenerationError, RequestError
from jaxserve.inputs import PromptType
from jaxserve.logs import show_logs, shows_bars
from jaxserve.lora.cache import AdapterCache
from jaxserve.lora.request import LoRARequest
from jaxserve.offline import pooling
from jaxserve.offline.local_engine import LocalEngine
from jaxserve.offline.metrics import Metric, snapshot
from jaxserve.offline.outputs import RequestOutput, request_output
from jaxserve.offline.prompts import (
    Conversation,
    GivenPrompt,
    PromptReader,
    as_list,
    for_each_prompt,
    one_for_each,
    params_for_each,
)
from jaxserve.text.params import SamplingParams
from jaxserve.text.pooling import PoolingParams
from jaxserve.text.reply import Delta, Reply
from jaxserve.text.template import Chat

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model in this process. The keywords are the flags of `jaxserve serve`, with underscores.

    Any thread may call it, and calls that overlap share the engine's batch.
    """

    def __init__(self, model: str | os.PathLike[str], *, devices: Sequence[Any] = (), **options: Any) -> None:
        """`devices` are JAX's, one for each of `tensor_parallel_size`. Without them it takes the first."""
        show_logs()
        config = build_config(EngineConfig, {"model": model, **options})
        self._local = LocalEngine(config, list(devices))
        self._frontend = self._local.frontend
        self._reader = PromptReader(self._frontend)
        kept = config.max_cpu_loras or max(config.max_loras, 8)
        self._adapters = AdapterCache(self._frontend.limits.adapters, kept, config.download_dir)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        raw: bool = False,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. Plain text for a chat model becomes a user's message, unless `raw` or scored."""
        given = for_each_prompt(GivenPrompt.read, as_list(prompts))
        if priority is not None and (not isinstance(priority, list | tuple) or len(priority) != len(given)):
            raise RequestError(
                f"priority must be a list with a number for each of the {len(given)} prompts.", "priority"
            )
        each = params_for_each(sampling_params, len(given), SamplingParams, "sampling_params")
        adapters, ranks = self._adapters_for_each(lora_request, len(given)), priority or [0] * len(given)
        groups = for_each_prompt(functools.partial(self._replies, raw=raw), given, each, adapters, ranks)
        return self._run(groups, [prompt.text for prompt in given], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""

        def start(
            conversation: Conversation, params: SamplingParams, adapter: Adapter | None
        ) -> tuple[str, list[Reply]]:
            chat = Chat(
                conversation,
                tools,
                chat_template,
                chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
            )
            prompt = dataclasses.replace(self._frontend.prompts.chat(chat), adapter=adapter)
            return str(prompt.content), self._frontend.start_replies(prompt, params)

        conversations: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        each = params_for_each(sampling_params, len(conversations), SamplingParams, "sampling_params")
        started = for_each_prompt(start, conversations, each, self._adapters_for_each(lora_request, len(each)))
        return self._run([group for _, group in started], [text for text, _ in started], use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[pooling.EmbeddingRequestOutput]:
        """A vector for each prompt, in `outputs.embedding`."""
        listed = as_list(prompts)
        adapters = self._adapters_for_each(lora_request, len(listed))
        return pooling.embed(self._local, listed, adapters, pooling_params, truncate_prompt_tokens, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[pooling.ScoringRequestOutput]:
        """How well each document of `data_2` suits the query of `data_1`, or its own query, in `outputs.score`."""
        sides, (adapter,) = (data_1, data_2), self._adapters_for_each(lora_request, 1)
        return pooling.score(
            self._local, sides, adapter, pooling_params, truncate_prompt_tokens, chat_template, use_tqdm
        )

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer. It is a copy, so that padding or truncating with it cannot change a prompt."""
        return copy.deepcopy(self._frontend.tokenizer.hf)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._frontend.defaults.values)

    def get_metrics(self) -> list[Metric]:
        """The series that a server has at /metrics, counted from this engine's start."""
        return self._local.between_steps(lambda _: snapshot(self._local.metrics.collect()))

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks it now, which its first request would otherwise do."""
        self._adapters_for_each(lora_request, 1)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Frees its host memory, once the requests that use it have ended. False if it was not there."""
        return self._adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters.ids()

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Copies in some or all tensors, by the checkpoint's names, once running requests have ended."""
        self._local.when_idle(lambda _: self._local.engine.update_weights(weights))

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Frees the device, once running requests have ended. Level 1 keeps the weights on the host; 2 drops them."""
        if mode not in ("wait", "abort"):
            raise RequestError(f"mode must be wait or abort, not {mode!r}.", "mode")
        if level not in (1, 2):
            raise RequestError(f"level must be 1 or 2, not {level!r}.", "level")
        if mode == "abort":
            self._local.abort_all()
        self._local.when_idle(lambda _: self._local.engine.sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """`tags` may name just "weights" or "kv_cache"."""
        self._local.when_idle(lambda _: self._local.engine.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._local.engine.is_sleeping()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False, *, device: object = None
    ) -> bool:
        """vLLM's arguments change nothing: there is one cache, and weights never change under a running request."""
        self._local.between_steps(lambda engine: engine.reset_prefix_cache())
        return True

    def _adapters_for_each(self, requests: Adapters, count: int) -> list[Adapter | None]:
        each = one_for_each(requests, count, LoRARequest | None, "lora_request", "LoRARequest or None")
        once = functools.cache(lambda request: request and self._adapters.get(request))
        return for_each_prompt(once, each)

    def _replies(
        self, given: GivenPrompt, params: SamplingParams, adapter: Adapter | None, priority: int, *, raw: bool
    ) -> list[Reply]:
        prompt = self._reader.prompt(given, raw=raw or params.prompt_logprobs is not None, priority=priority)
        return self._frontend.start_replies(dataclasses.replace(prompt, adapter=adapter), params)

    def _run(self, groups: list[list[Reply]], texts: Sequence[str | None], use_tqdm: bool) -> list[RequestOutput]:
        """`groups` has each prompt's replies."""
        count, tokens = sum(map(len, groups)), 0

        def show(reply: Reply, delta: Delta) -> None:
            nonlocal tokens
            tokens += len(delta.tokens)
            progress.set_postfix_str(f"{tokens} tokens", refresh=False)
            progress.update(reply.finished)

        with tqdm(
            desc="Generating", total=count, unit="reply", disable=not (use_tqdm and shows_bars()), miniters=0
        ) as progress:
            self._local.run(groups, show if use_tqdm else None)
        tokenizer = self._frontend.tokenizer
        outputs = [request_output(text, group, tokenizer) for text, group in zip(texts, groups, strict=True)]
        if failed := [(at, reply.error) for at, group in enumerate(groups) for reply in group if reply.error]:
            summary = f"{len(failed)} of {count} replies failed; this error's `outputs` has all results."
            raise GenerationError(f"{summary} Prompt {failed[0][0]}: {failed[0][1]}", outputs)
        return outputs
