"""What /openapi.json says of the fields that the text layer checks, for HTTP and the library alike."""

from typing import Any

import pydantic

Schema = dict[str, Any]


def described(*options: Schema, default: Any = None) -> Any:
    """A field that pydantic lets through unchecked."""
    return pydantic.Field(default, json_schema_extra=any_of(*options, NULL))


def any_of(*options: Schema) -> Schema:
    return options[0] if len(options) == 1 else {"anyOf": list(options)}


def number(minimum: float, maximum: float) -> Schema:
    return {"type": "number", "minimum": minimum, "maximum": maximum}


def integer(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum}


def list_of(item: Schema, least: int = 0) -> Schema:
    return {"type": "array", "items": item, "minItems": least}


def one_of(*values: str) -> Schema:
    return {"enum": list(values)}


def record(required: Schema, **optional: Schema) -> Schema:
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


NULL: Schema = {"type": "null"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}
TEXT: Schema = {"type": "string"}
WORD: Schema = {"type": "string", "minLength": 1}
TOKEN_IDS = list_of(integer(0), 1)
LOGIT_BIAS: Schema = OBJECT | {"propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": {"type": "number"}}

_FUNCTION = one_of("function")
_CONTENT = any_of(TEXT, list_of(record({"type": one_of("text"), "text": TEXT})))
_CALL = record({"function": record({"name": TEXT}, arguments=TEXT)}, id=TEXT, type=_FUNCTION)
MESSAGE = any_of(
    record({"role": one_of("user", "system", "developer"), "content": _CONTENT}, name=TEXT),
    record({"role": one_of("assistant")}, content=_CONTENT, name=TEXT, reasoning=TEXT, tool_calls=list_of(_CALL)),
    record({"role": one_of("tool"), "content": _CONTENT}, tool_call_id=TEXT),
)
TOOL = record({"function": record({"name": TEXT}, description=TEXT, parameters=OBJECT, strict=BOOLEAN)}, type=_FUNCTION)
TOOL_CHOICE = any_of(
    one_of("auto", "none", "required"), record({"type": _FUNCTION, "function": record({"name": TEXT})})
)
PROMPT = any_of(TEXT, TOKEN_IDS, list_of(any_of(TEXT, TOKEN_IDS), 1))
