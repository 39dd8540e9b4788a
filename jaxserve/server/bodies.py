"""Request bodies. A field is honoured, is metadata that cannot change the answer, or is refused by name."""

import codecs
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core

from jaxserve.errors import RequestError, did_you_mean
from jaxserve.server import limits
from jaxserve.server.allowed_tools import narrowed
from jaxserve.server.field_schemas import (
    BOOLEAN,
    LOGIT_BIAS,
    MESSAGE,
    NULL,
    OBJECT,
    PROMPT,
    TEXT,
    TOKEN_IDS,
    TOOL,
    TOOL_CHOICE,
    WORD,
    any_of,
    described,
    integer,
    list_of,
    number,
    one_of,
)
from jaxserve.text.grammar.structured import StructuredOutputsParams
from jaxserve.text.params import SamplingParams, Unset, whole

ANY: Any = object()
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
        "cache_control",
    ),
    ANY,
)
# vLLM's and OpenAI's fields that jaxserve does not build, each with the value that asks for nothing.
_NOT_SUPPORTED: dict[str, Any] = {
    "modalities": ["text"],
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "suffix": "",
    "function_call": "none",
    # vllm-router adds these four to every request.
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    **{name: [] for name in ("documents", "logprob_token_ids", "functions")},
    **{name: {} for name in ("vllm_xargs", "mm_processor_kwargs", "kv_transfer_params", "media_io_kwargs")},
    **dict.fromkeys(("repetition_detection", "stream_interval", "prompt_embeds")),
    **dict.fromkeys(("audio", "moderation", "web_search_options")),
}


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)
    tolerated: ClassVar[dict[str, Any]] = {}  # other fields, with the value at which they are let through
    refuses_unknown: ClassVar[bool] = True

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        present = {name: whole(value) for name, value in given.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in present.items():
            if name in known or cls.tolerated.get(name) in (ANY, value):
                continue
            if name in cls.tolerated:
                raise RequestError(f"{name} is not supported in this version of jaxserve.", name)
            if cls.refuses_unknown:
                raise RequestError(f"Unknown field {name}.{did_you_mean(name, known)}", name)
        return present


def explained(problem: pydantic_core.ErrorDetails, path: str, param: str) -> RequestError:
    """pydantic's complaint about the field at `path`, in our words."""
    context = problem.get("ctx", {})
    if isinstance(refusal := context.get("error"), RequestError):
        return RequestError(f"In {path}: {refusal}", f"{path}.{refusal.param}") if path else refusal
    if expected := context.get("expected_tags") or context.get("expected"):
        given = context.get("tag", problem["input"])
        return RequestError(f"In {path}: {given!r:.100} is not supported. It may be {expected}.", param)
    return RequestError(f"{path}: {problem['msg']}.", param)


class Body(Strict):
    tolerated: ClassVar[dict[str, Any]] = _METADATA
    most_json_values: ClassVar[float] = limits.JSON_VALUES  # A body with lists of token ids lifts this.

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        limits.check_json_shape(raw, cls.most_json_values)
        try:
            given = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            hint = " A string may have been cut in the middle of a character, between two \\u escapes." * (
                "hex escape" in str(error)
            )
            raise RequestError(f"The request's body is not valid JSON: {error}.{hint}") from None
        if not isinstance(given, dict):
            raise RequestError("The request's body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"][:2]))
        raise explained(problem, path, path.partition(".")[0])


class StreamOptions(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"include_obfuscation": ANY}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Strict):
    tolerated: ClassVar[dict[str, Any]] = dict.fromkeys(("name", "strict"), ANY)  # It is always strict.

    description: str | None = None
    json_schema: dict[str, Any] = pydantic.Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Strict):
    tolerated: ClassVar[dict[str, Any]] = {"disable_additional_properties": False, "disable_fallback": ANY}

    json_schema: Any = pydantic.Field(None, alias="json", json_schema_extra=any_of(OBJECT, TEXT, NULL))
    regex: Any = described(TEXT)
    choice: Any = described(list_of(TEXT, 1))
    grammar: Any = described(TEXT)
    json_object: Any = described(BOOLEAN)
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class GenerationBody(Body):
    """`SamplingParams` checks the sampling fields, so that HTTP and the library refuse the same things."""

    tolerated: ClassVar[dict[str, Any]] = _METADATA | _NOT_SUPPORTED
    most_json_values: ClassVar[float] = math.inf

    n: Any = described(integer(1))
    temperature: Any = described(number(0, 2))
    top_p: Any = described(number(0, 1))
    top_k: Any = described(integer(-1))
    min_p: Any = described(number(0, 1))
    presence_penalty: Any = described(number(-2, 2))
    frequency_penalty: Any = described(number(-2, 2))
    repetition_penalty: Any = described({"type": "number", "exclusiveMinimum": 0})
    seed: Any = described({"type": "integer"})
    min_tokens: Any = described(integer(0))
    stop: Any = described(WORD, list_of(WORD))
    stop_token_ids: Any = described(TOKEN_IDS)
    ignore_eos: Any = described(BOOLEAN)
    include_stop_str_in_output: Any = described(BOOLEAN)
    allowed_token_ids: Any = described(TOKEN_IDS)
    bad_words: Any = described(list_of(WORD))
    skip_special_tokens: Any = described(BOOLEAN)
    truncate_prompt_tokens: Any = described(integer(-1))
    truncation_side: Any = described(one_of("left", "right"))
    thinking_token_budget: Any = described(integer(0))
    spaces_between_special_tokens: Any = described(BOOLEAN)
    prompt_logprobs: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: Annotated[dict[str, Any], pydantic.WithJsonSchema(LOGIT_BIAS)] = {}

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = described(OBJECT, TEXT)
    guided_regex: Any = described(TEXT)
    guided_choice: Any = described(list_of(TEXT, 1))
    guided_grammar: Any = described(TEXT)
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: Literal["auto", "guidance"] = "auto"

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def format_description(self) -> str | None:
        format = self.response_format.json_schema if self.response_format else None
        return format.description if format else None

    @contextlib.contextmanager
    def errors_in_its_own_words(self) -> Iterator[None]:
        """The layers below know some fields under only one of their names."""
        own_names = {"structured_outputs": " and ".join(self._constraints())}
        if self.max_completion_tokens is not None:
            own_names["max_tokens"] = "max_completion_tokens"
        try:
            yield
        except RequestError as error:
            if error.param and (name := own_names.get(error.param)):
                raise RequestError(str(error).replace(error.param, name), name.split()[0]) from None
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
        fields.update(logit_bias=logit_bias, max_tokens=max_tokens, structured_outputs=self._structured_outputs())
        return SamplingParams(**fields | replaced)

    def _constraints(self) -> dict[str, dict[str, Any]]:
        """What each field that shapes the answer asks for, in the words of `StructuredOutputsParams`."""
        legacy = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        found = {f"guided_{kind}": {kind: given} for kind, given in legacy.items() if given is not None}
        if (format := self.response_format) and format.type == "json_object":
            found["response_format"] = {"json_object": True}
        elif format and format.type == "json_schema":
            found["response_format"] = {"json": format.json_schema and format.json_schema.json_schema}
        if self.structured_outputs:
            found["structured_outputs"] = self.structured_outputs.model_dump(by_alias=True, exclude_defaults=True)
        return found

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        if (format := self.response_format) and (format.type == "json_schema") != bool(format.json_schema):
            raise RequestError(
                "response_format needs json_schema if, and only if, that is its type.", "response_format"
            )
        asked = [*self._constraints().values()]
        if self.guided_whitespace_pattern is not None and asked:
            asked.append({"whitespace_pattern": self.guided_whitespace_pattern})
        merged = {key: value for each in asked for key, value in each.items()}
        if len(merged) < sum(map(len, asked)):
            raise RequestError("structured_outputs ask for the same thing twice. Give one.", "structured_outputs")
        return StructuredOutputsParams(**merged) if asked else None


class ConversationFields(Strict):
    messages: Annotated[list[Any], pydantic.WithJsonSchema(list_of(MESSAGE, 1))] | None = None
    tools: Annotated[list[Any], pydantic.WithJsonSchema(list_of(TOOL))] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    @pydantic.model_validator(mode="after")
    def _tell_the_template(self) -> Self:
        if self.verbosity:
            self.chat_template_kwargs = {"verbosity": self.verbosity} | (self.chat_template_kwargs or {})
        return self


class ChatBody(GenerationBody, ConversationFields):
    model_config = pydantic.ConfigDict(json_schema_extra={"required": ["messages"]})

    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    tool_choice: Any = described(TOOL_CHOICE, default="auto")
    parallel_tool_calls: bool = True

    @pydantic.model_validator(mode="after")
    def _keep_allowed_tools(self) -> Self:
        self.tools, self.tool_choice = narrowed(self.tools, self.tool_choice)
        return self


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[Any], pydantic.WithJsonSchema(PROMPT)]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @pydantic.model_validator(mode="after")
    def _refuse_description(self) -> Self:
        if self.format_description:
            message = "response_format.json_schema.description has no place in a raw prompt. Write it in the prompt."
            raise RequestError(message, "response_format")
        return self


class TokenizeBody(Body, ConversationFields):
    model_config = pydantic.ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["messages"]}, {"required": ["prompt"]}]}
    )

    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    most_json_values: ClassVar[float] = math.inf

    tokens: Annotated[list[int], pydantic.FailFast(), pydantic.Field(max_length=limits.TOKEN_IDS)]
