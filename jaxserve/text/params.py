"""`SamplingParams`: what a caller may ask of sampling, checked as it is made."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from jaxserve.errors import RequestError
from jaxserve.text.grammar.structured import StructuredOutputsParams

GREEDY_BELOW = 1e-5  # a temperature


class Unset(enum.Enum):
    UNSET = "unset"

    def __repr__(self) -> str:
        return "UNSET"


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """vLLM's names and meanings. A field left at `None` takes the checkpoint's default, as it does over HTTP."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    # None is all the room that is left. Unset is the same for a chat, and 16 for a raw completion.
    max_tokens: int | Unset | None = Unset.UNSET
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    spaces_between_special_tokens: bool = True  # In vLLM it matters only to tokenizers that jaxserve does not load.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, value := whole(getattr(self, field.name)))
            if value is None and field.default is not None and field.name != "max_tokens":
                setattr(self, field.name, field.default)
            elif value is not None and value is not Unset.UNSET and not _RULES[field.name][0](value):
                raise RequestError(f"{field.name} must be {_RULES[field.name][1]}, not {value!r:.100}.", field.name)
        if isinstance(self.max_tokens, numbers.Integral) and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}).", "min_tokens")
        if self.n > 1 and self.temperature is not None and self.temperature < GREEDY_BELOW:
            raise RequestError(f"n must be 1 with greedy sampling (temperature 0), not {self.n}.", "n")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True.", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(value: Any) -> Any:
    """40.0 as 40. JSON has one kind of number, and sliders and other languages write integers so."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


Check = Callable[[Any], bool]


def _integer(low: float, high: float = math.inf) -> Check:
    return lambda value: is_integer(value) and low <= value <= high


def _number(low: float, high: float) -> Check:
    return lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def _list_of(check: Check, longest: float = math.inf) -> Check:
    kinds = list | tuple | set | frozenset | range
    return lambda value: isinstance(value, kinds) and len(value) <= longest and all(map(check, value))


def _text(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 1024


def _bias(value: Any) -> bool:
    any_number = _number(-math.inf, math.inf)
    return isinstance(value, Mapping) and all(is_integer(key) and any_number(bias) for key, bias in value.items())


_ABOVE_ZERO = math.ulp(0)
_BOOLEAN = (lambda value: isinstance(value, bool), "true or false")
_COUNT = (_integer(0), "an integer of at least 0")
_PENALTY = (_number(-2, 2), "a number from -2 to 2")
_RULES: dict[str, tuple[Check, str]] = {
    "n": (_integer(1, 4096), "an integer from 1 to 4096"),
    "temperature": (_number(0, 2), "a number from 0 to 2"),
    "top_p": (_number(_ABOVE_ZERO, 1), "a number above 0 and at most 1"),
    "top_k": (_integer(-1), "an integer of at least 1, or 0 or -1 for no limit"),
    "min_p": (_number(0, 1), "a number from 0 to 1"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": (_number(_ABOVE_ZERO, math.nextafter(math.inf, 0)), "a finite number above 0"),
    "seed": (_integer(-(2**63), 2**63 - 1), "a signed 64-bit integer"),
    "max_tokens": (_integer(1), "an integer of at least 1"),
    "min_tokens": _COUNT,
    "stop": (
        lambda value: _text(value) or _list_of(_text, 256)(value),
        "a string of 1 to 1024 characters, or a list of up to 256",
    ),
    "stop_token_ids": (_list_of(is_integer), "a list of token ids"),
    "ignore_eos": _BOOLEAN,
    "include_stop_str_in_output": _BOOLEAN,
    "logit_bias": (_bias, "a mapping of token ids to numbers"),
    "allowed_token_ids": (
        lambda value: _list_of(is_integer)(value) and len(value) > 0,
        "a non-empty list of token ids",
    ),
    "bad_words": (
        _list_of(lambda word: _text(word) and not word.isspace(), 1024),
        "up to 1024 strings of up to 1024 characters, none blank",
    ),
    "logprobs": _COUNT,
    "prompt_logprobs": _COUNT,
    "skip_special_tokens": _BOOLEAN,
    "detokenize": _BOOLEAN,
    "truncate_prompt_tokens": (lambda value: _integer(-1)(value) and value != 0, "an integer of at least 1, or -1"),
    "truncation_side": (lambda value: value in ("left", "right"), "left or right"),
    "structured_outputs": (lambda value: isinstance(value, StructuredOutputsParams), "a StructuredOutputsParams"),
    "thinking_token_budget": (_integer(0, 2**63 - 1), "a 64-bit integer of at least 0"),
    "spaces_between_special_tokens": _BOOLEAN,
}
