"""What the agents' request bodies share: each becomes a chat request."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import pydantic_core
from pydantic_core import CoreSchema, core_schema

from jaxserve.errors import RequestError
from jaxserve.server.bodies import Body, ChatBody, Strict, explained
from jaxserve.server.responses import Json

BY_TYPE = pydantic.Discriminator("type")


class History(Strict):
    """A piece of the conversation. Clients send back the ids and notes that replies carried, so other keys pass."""

    refuses_unknown: ClassVar[bool] = False
    # Those of the chat route's messages would be lost here.
    tolerated: ClassVar[dict[str, Any]] = {
        "tool_calls": [],
        "function_call": None,
        "reasoning_content": "",
        "reasoning": "",
    }


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class _OrText:
    """Lets a string stand for a list of one text part."""

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        parts = handler(source)
        either = core_schema.union_schema([core_schema.str_schema(), parts])
        return core_schema.no_info_before_validator_function(_as_parts, parts, json_schema_input_schema=either)


Part = TypeVar("Part")
Items = Annotated[list[Part], pydantic.Field(fail_fast=True)]  # Describing each bad item would take seconds.
Parts = Annotated[Items[Annotated[Part, BY_TYPE]], _OrText()]


def _called_directly(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise RequestError("A tool that only hosted code may call is not supported.", "direct")
    return callers


Callers = Annotated[Items[str], pydantic.AfterValidator(_called_directly)]


class ChatFields(Body):
    """These mean what they mean on the chat route."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field({})


class AgentBody(ChatFields, abc.ABC):
    own_names: ClassVar[dict[str, str]]  # by the chat route's name for the same field

    stream: bool = False

    @abc.abstractmethod
    def chat_fields(self) -> Json:
        """What differs from the chat route, in that route's words."""

    @contextlib.contextmanager
    def as_chat(self) -> Iterator[ChatBody]:
        """An error in the block names the field that the client sent."""
        fields = {name: getattr(self, name) for name in ChatFields.model_fields} | self.chat_fields()
        try:
            chat = ChatBody.parse(pydantic_core.to_json(fields))
            with chat.errors_in_its_own_words():
                yield chat
        except RequestError as error:
            names = self.own_names
            if error.param and error.param.startswith("messages["):  # The client's items are numbered otherwise.
                names = {error.param: names.get("messages", "messages")}
            if error.param and (name := names.get(error.param)):
                raise RequestError(str(error).replace(error.param, name), name) from None
            raise

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _name_the_whole_path(cls, given: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """These bodies are deep, and the first two steps to a mistake would not find it."""
        try:
            return validate(given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"]))
        raise explained(problem, path, path)
