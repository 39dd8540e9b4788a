"""`jaxserve.generate`: a reply in one call, from an engine that is kept for the next."""

import copy
import dataclasses
import gc
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.config.options import options_of
from jaxserve.errors import RequestError, did_you_mean
from jaxserve.inputs import PromptType
from jaxserve.offline.llm import LLM
from jaxserve.offline.outputs import CompletionOutput
from jaxserve.offline.prompts import Conversation, GivenPrompt, for_each_prompt
from jaxserve.text.params import SamplingParams

_last_engine: list[tuple[dict[str, Any], LLM]] = []  # at most one, with the options that made it
_last_engine_lock = threading.Lock()


def generate(
    model: str | os.PathLike[str],
    prompt: PromptType | Conversation | Sequence[PromptType] | Sequence[Conversation],
    *,
    raw: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> Any:
    """Gives a `CompletionOutput` for a prompt or a conversation, and a list of them for a list.

    `options` are those of `SamplingParams` and of `LLM`. The engine is kept for the next call with the same ones.
    """
    sampling_names = {field.name for field in dataclasses.fields(SamplingParams)}
    for name in options.keys() - (known := sampling_names | options_of(EngineConfig).keys()):
        raise RequestError(f"Unknown option {name}.{did_you_mean(name, known)}", name)
    params = SamplingParams(**{name: options.pop(name) for name in sampling_names & options.keys()})
    if params.n != 1:
        raise RequestError("generate gives one reply to a prompt. For n above 1, use LLM.generate.", "n")
    if params.prompt_logprobs is not None:
        raise RequestError("generate's reply has no prompt_logprobs. Use LLM.generate.", "prompt_logprobs")

    is_single = isinstance(prompt, str | Mapping) or _is_conversation(prompt)
    prompts: list[Any] = [prompt] if is_single else list(prompt)
    is_chat = bool(tools or tool_choice or chat_template_kwargs) or any(map(_is_conversation, prompts))
    if is_chat and raw:
        raise RequestError("raw=True skips the template that messages, tools and chat_template_kwargs need.", "raw")
    llm = _engine_for({"model": model, **options})
    if is_chat and prompts:
        conversations = for_each_prompt(lambda each: _as_conversation(llm, each), prompts)
        results = llm.chat(
            conversations,
            params,
            use_tqdm=use_tqdm,
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
        )
    else:
        results = llm.generate(prompts, params, use_tqdm=use_tqdm, raw=raw)
    replies: list[CompletionOutput] = [result.outputs[0] for result in results]
    return replies[0] if is_single else replies


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping) and "role" in prompt[0]


def _as_conversation(llm: LLM, prompt: Any) -> Conversation:
    if _is_conversation(prompt):
        return prompt
    given = GivenPrompt.read(prompt)
    if given.cache_salt is not None:
        raise RequestError("cache_salt cannot be combined with tools or chat_template_kwargs.", "cache_salt")
    if not isinstance(given.content, str) or llm._frontend.prompts.is_templated(given.content):
        message = (
            "tools and chat_template_kwargs need plain text or messages, not ids or text that is already templated."
        )
        raise RequestError(message, "prompt")
    return given.as_message()


def _engine_for(options: dict[str, Any]) -> LLM:
    with _last_engine_lock:
        if not _last_engine or _last_engine[0][0] != options:
            _last_engine.clear()
            gc.collect()  # The next engine is sized from the memory that this one gives back.
            _last_engine.append((copy.deepcopy(options), LLM(**options)))
        return _last_engine[0][1]
