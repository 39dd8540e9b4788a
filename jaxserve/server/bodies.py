"""Request bodies. A field is honoured, is metadata that cannot change the answer, or is refused by name."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import pydantic
import pydantic_core

from jaxserve.errors import RequestError, did_you_mean
from jaxserve.text.params import SamplingParams, Unset

_ANY: Any = object()
_METADATA = dict.fromkeys(
    (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prediction",
        "session_id",
    ),
    _ANY,
)
# vLLM's fields that jaxserve does not build, each with the value that asks for nothing.
_NOT_SUPPORTED: dict[str, Any] = {
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "include_reasoning": True,
    "priority": 0,
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "spaces_between_special_tokens": True,
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("guided_whitespace_pattern", "guided_decoding_backend", "thinking_token_budget", "suffix")),
    **dict.fromkeys(("documents", "logprob_token_ids", "repetition_detection", "stream_interval", "vllm_xargs")),
    **dict.fromkeys(("mm_processor_kwargs", "kv_transfer_params", "functions", "function_call", "prompt_embeds")),
}


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)
    tolerated: ClassVar[dict[str, Any]] = {}  # other fields, with the value at which they are let through

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        for name, value in present.items():
            if name in cls.model_fields or cls.tolerated.get(name) in (_ANY, value):
                continue
            if name in cls.tolerated:
                raise RequestError(f"{name} is not supported in this version of jaxserve.", name)
            raise RequestError(f"Unknown field {name}.{did_you_mean(name, cls.model_fields)}", name)
        return present


class Body(Strict):
    tolerated: ClassVar[dict[str, Any]] = _METADATA

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = pydantic_core.from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The request's body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise RequestError("The request's body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"][:2]))
        if isinstance(refusal := problem.get("ctx", {}).get("error"), RequestError):
            raise RequestError(f"In {path}: {refusal}", f"{path}.{refusal.param}") if path else refusal
        raise RequestError(f"{path}: {problem['msg']}.", str(problem["loc"][0]))


class StreamOptions(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"include_obfuscation": _ANY}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """`SamplingParams` checks the sampling fields, so that HTTP and the library refuse the same things."""

    tolerated: ClassVar[dict[str, Any]] = _METADATA | _NOT_SUPPORTED

    n: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    min_tokens: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: Any = None
    include_stop_str_in_output: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    skip_special_tokens: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None
    prompt_logprobs: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[str, float] = {}

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    cache_salt: str | None = None  # No cache is shared between requests, so every salt is honoured.

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @contextlib.contextmanager
    def errors_in_its_own_words(self) -> Iterator[None]:
        """The layers below know the limit on a reply only as `max_tokens`."""
        try:
            yield
        except RequestError as error:
            if error.param == "max_tokens" and self.max_completion_tokens is not None:
                name = "max_completion_tokens"
                raise RequestError(str(error).replace("max_tokens", name), name) from None
            raise

    def sampling_params(self, **replaced: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream: true.", "stream_options")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        fields: dict[str, Any] = {
            field.name: getattr(self, field.name, None) for field in dataclasses.fields(SamplingParams)
        }
        max_tokens = Unset.UNSET if self.token_limit is None else self.token_limit
        fields.update(logit_bias=logit_bias, max_tokens=max_tokens)
        return SamplingParams(**fields | replaced)


class ConversationFields(Strict):
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None


class ChatBody(GenerationBody, ConversationFields):
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Any = None
    parallel_tool_calls: bool = True


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    logprobs: int | None = None
    add_special_tokens: bool = True


class TokenizeBody(Body, ConversationFields):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int]
