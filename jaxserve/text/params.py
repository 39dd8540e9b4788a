"""`SamplingParams`: what a caller may ask of sampling, checked as it is made."""

import copy
import dataclasses
import enum
import functools
import math
import numbers
from typing import Annotated, Any, Literal, TypeGuard, TypeVar

import pydantic
from pydantic import Field

from jaxserve.engine.logits_params import LogitsParams, parameter
from jaxserve.errors import RequestError
from jaxserve.text.grammar.structured import StructuredOutputsParams

GREEDY_BELOW = 1e-5  # a temperature


def is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(value: Any) -> Any:
    """40.0 and NumPy's 40 as 40. JSON has one kind of number, and sliders and other languages write integers so."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole or is_integer(value) else value


def without_arrays(value: Any) -> Any:
    """A JAX or NumPy array as Python's numbers, and likewise a list of such arrays."""
    if isinstance(value, list | tuple) and any(hasattr(item, "tolist") for item in value):
        return [without_arrays(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Unset(enum.Enum):
    UNSET = "unset"

    def __repr__(self) -> str:
        return "UNSET"


class RequestOutputKind(enum.Enum):
    """What each of `AsyncLLM.generate`'s outputs holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


T = TypeVar("T")
_List = Annotated[list[T], Field(strict=False, fail_fast=True)]  # A tuple, a set or a range will do.
_TokenId = Annotated[int, pydantic.BeforeValidator(whole)]
_Text = Annotated[str, Field(min_length=1, max_length=1024)]
BOOLEAN, COUNT = "true or false", "an integer of at least 0"


@dataclasses.dataclass(kw_only=True)
class SamplingParams(LogitsParams):
    """vLLM's names and meanings. A field left at `None` takes the checkpoint's default, as it does over HTTP.

    `temperature`, `top_k`, `top_p`, `min_p` and the penalties are inherited.
    """

    n: int = parameter("an integer from 1 to 4096", 1, ge=1, le=4096)
    seed: int | None = parameter("a signed 64-bit integer", ge=-(2**63), lt=2**63)
    # None is all the room that is left. Unset is the same for a chat, and 16 for a raw completion.
    max_tokens: pydantic.PositiveInt | Unset | None = parameter("an integer of at least 1", Unset.UNSET)
    min_tokens: int = parameter(COUNT, 0, ge=0)
    stop: _Text | Annotated[_List[_Text], Field(max_length=256)] | None = parameter(
        "a string of 1 to 1024 characters, or a list of up to 256"
    )
    stop_token_ids: _List[_TokenId] | None = parameter("a list of token ids")
    ignore_eos: bool = parameter(BOOLEAN, False)
    include_stop_str_in_output: bool = parameter(BOOLEAN, False)
    logit_bias: Annotated[dict[_TokenId, Annotated[float, Field(ge=-math.inf)]], Field(strict=False)] | None = (
        parameter("a mapping of token ids to numbers")
    )
    allowed_token_ids: _List[_TokenId] | None = parameter("a non-empty list of token ids", min_length=1)
    bad_words: _List[Annotated[_Text, Field(pattern=r"\S")]] | None = parameter(
        "up to 1024 strings of up to 1024 characters, none blank", max_length=1024
    )
    logprobs: int | None = parameter(COUNT, ge=0)
    prompt_logprobs: int | None = parameter(COUNT, ge=0)
    skip_special_tokens: bool | None = parameter(BOOLEAN)
    detokenize: bool = parameter(BOOLEAN, True)
    truncate_prompt_tokens: pydantic.PositiveInt | Literal[-1] | None = parameter("an integer of at least 1, or -1")
    truncation_side: Literal["left", "right"] | None = parameter("left or right")
    structured_outputs: StructuredOutputsParams | None = parameter("a StructuredOutputsParams")
    thinking_token_budget: int | None = parameter("a 64-bit integer of at least 0", ge=0, lt=2**63)
    # In vLLM it matters only to tokenizers that jaxserve does not load.
    spaces_between_special_tokens: bool = parameter(BOOLEAN, True)
    output_kind: RequestOutputKind = parameter("a RequestOutputKind", RequestOutputKind.CUMULATIVE)

    def __post_init__(self) -> None:
        check_fields(self, SamplingParams, may_be_none="max_tokens")
        if isinstance(self.max_tokens, int) and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}).", "min_tokens")
        if self.n > 1 and self.temperature is not None and self.temperature < GREEDY_BELOW:
            raise RequestError(f"n must be 1 with greedy sampling (temperature 0), not {self.n}.", "n")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True.", "stop")

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def check_fields(params: Any, kind: Any, *, may_be_none: str = "") -> None:
    """Validates and converts each `parameter` of the dataclass `kind`, in place. None stands for its default."""
    for field in dataclasses.fields(kind):
        if (value := getattr(params, field.name)) is None and field.name != may_be_none:
            value = field.default
        elif value is not field.default:
            try:
                value = _validator(field).validate_python(whole(without_arrays(value)))
            except pydantic.ValidationError:
                rule = f"{field.name} must be {field.metadata['accepts']}"
                raise RequestError(f"{rule}, not {value!r:.100}.", field.name).logged_as(f"{rule}.") from None
        object.__setattr__(params, field.name, value)  # It may be frozen.


def checked_type(field: dataclasses.Field[Any]) -> Any:
    """What validates a `parameter`, and describes it in /openapi.json."""
    return Annotated[field.type, Field(description=field.metadata["accepts"], **field.metadata["bounds"])]


@functools.cache
def _validator(field: dataclasses.Field[Any]) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(checked_type(field), config=pydantic.ConfigDict(strict=True))
