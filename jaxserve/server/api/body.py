"""Request bodies. A field is honoured, is metadata that cannot change the answer, or is refused by name."""

import codecs
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import pydantic
import pydantic_core

from jaxserve.engine.logits_params import NEUTRAL
from jaxserve.errors import RequestError, did_you_mean
from jaxserve.server import limits
from jaxserve.server.request import GenerationRequest
from jaxserve.text.params import SamplingParams, Unset, checked_type, whole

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
_TokenIds = Annotated[list[int], pydantic.Field(fail_fast=True)]
RawPrompts = Annotated[
    str | _TokenIds | Annotated[list[str | _TokenIds], pydantic.Field(fail_fast=True)],
    pydantic.Field(description="a string, a list of token ids, or a list of either"),
]


def as_batch(prompts: Any) -> list[str | list[int]]:
    """`RawPrompts` as a list of prompts."""
    return prompts if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else [prompts]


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
                raise RequestError(f"{name} is not supported in this version of jaxserve.", name).logged()
            if cls.refuses_unknown:
                message = f"Unknown field {name}.{did_you_mean(name, known)}"
                raise RequestError(message, name).logged_as("Unknown field.")
        return present


class Body(Strict):
    tolerated: ClassVar[dict[str, Any]] = _METADATA
    most_json_values: ClassVar[float] = limits.JSON_VALUES  # A body with lists of token ids lifts this.
    is_deep: ClassVar[bool] = False  # whether an error needs the whole path to its field, and not just two steps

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
            raise RequestError(f"The request's body is not valid JSON: {error}.{hint}").logged() from None
        if not isinstance(given, dict):
            raise RequestError("The request's body must be a JSON object.").logged()
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        field = cls.model_fields.get(name := str(problem["loc"][0])) if problem["loc"] else None
        if field and field.description and problem["type"] != "missing":  # pydantic would list a union's members.
            raise RequestError(f"{name} must be {field.description}.", name).logged()
        path, context = ".".join(map(str, problem["loc"][: None if cls.is_deep else 2])), problem.get("ctx", {})
        if isinstance(refusal := context.get("error"), RequestError):
            if path:
                refusal = RequestError(f"In {path}: {refusal}", f"{path}.{refusal.param}").logged_as(refusal.reason)
            raise refusal
        param = path if cls.is_deep else path.partition(".")[0]
        if expected := context.get("expected_tags") or context.get("expected"):
            given = context.get("tag", problem["input"])
            message = f"In {path}: {given!r:.100} is not supported. It may be {expected}."
            raise RequestError(message, param).logged_as(f"Not one of {expected}.")
        raise RequestError(f"{path}: {problem['msg']}.", param).logged_as(f"Invalid ({problem['type']}).")

    def own_name(self, param: str) -> str | None:
        """What this body calls a field of a `GenerationRequest`, if it has another name for it."""
        return None

    @contextlib.contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if error.param and (name := self.own_name(error.param)):
                error.args, error.param = (str(error).replace(error.param, name),), name.split()[0]
            raise


def with_sampling_fields(base: type[Body], names: Iterable[str]) -> Any:
    """Those of `SamplingParams`. It checks them itself, so that HTTP and the library refuse the same things."""
    declared = SamplingParams.__dataclass_fields__
    fields: Any = {name: (Annotated[checked_type(declared[name]), pydantic.SkipValidation], None) for name in names}
    return pydantic.create_model("SamplingFields", __base__=base, **fields)


if TYPE_CHECKING:
    _SamplingFields = Body
else:
    _SamplingFields = with_sampling_fields(Body, [*NEUTRAL, "seed", "ignore_eos"])


class GenerationBody(_SamplingFields):
    """A subclass has `to_request`, which gives the `GenerationRequest` that it means."""

    stream: bool = False
    cache_salt: str | None = None
    priority: int = 0

    def _params(self, max_tokens: int | None, **others: Any) -> SamplingParams:
        given: dict[str, Any] = {field.name: vars(self).get(field.name) for field in dataclasses.fields(SamplingParams)}
        given["max_tokens"] = Unset.UNSET if max_tokens is None else max_tokens
        return SamplingParams(**given | others)

    def _request(self, prompts: Sequence[Any], params: SamplingParams, **options: bool) -> GenerationRequest:
        return GenerationRequest(self.model, prompts, params, self.cache_salt, self.priority, **options)
