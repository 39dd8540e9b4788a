"""A real model under fifty schemas."""

import concurrent.futures
import datetime
import enum
import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from tests.support.server import running_server

pytestmark = pytest.mark.slow


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour


class Owner(pydantic.BaseModel):
    name: Annotated[str, Field(max_length=12)]
    pet: Cat | Dog
    born: datetime.date | None


class Tree(pydantic.BaseModel):
    leaf: bool
    children: Annotated[list["Tree"], Field(max_length=1)] = []


LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "minLength": 2, "maxLength": 10},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["tea", "café", 3, None]},
    {"type": ["integer", "null"], "multipleOf": 5, "minimum": 0, "maximum": 50},
    {"const": {"fixed": [1, "東"]}},
]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SHAPES = [
    lambda leaf: leaf,
    lambda leaf: closed(value=leaf, inner=closed(ok={"type": "boolean"})),
    lambda leaf: {"type": "array", "items": leaf, "minItems": 1, "maxItems": 2},
    lambda leaf: closed(first={"$ref": "#/$defs/leaf"}, second={"$ref": "#/$defs/leaf"}) | {"$defs": {"leaf": leaf}},
    lambda leaf: {"anyOf": [closed(a=leaf), {"type": "array", "prefixItems": [leaf], "items": False, "minItems": 1}]},
]
SCHEMAS = [shape(leaf) for shape in SHAPES for leaf in LEAVES]
SCHEMAS += [model.model_json_schema() for model in (Cat, Dog, Owner, Tree)] + [{"type": "object"}]
QUESTION = [{"role": "user", "content": "Reply with a short example in JSON."}]


@pytest.fixture(scope="module")
def server(smollm2):
    with running_server("--config", "configs/smollm2.yaml", "--enforce-eager") as server:
        yield server


def test_every_reply_that_ends_by_itself_validates(server):
    def ask(seed, schema):
        format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        body = server.post("/v1/chat/completions", messages=QUESTION, response_format=format, seed=seed, max_tokens=100)
        (choice,) = body["choices"]
        if choice["finish_reason"] == "stop":
            jsonschema.validate(
                json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
            )
        return choice["finish_reason"]

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        reasons = list(pool.map(ask, range(50), SCHEMAS))
    print(f"{reasons.count('stop')} of {len(reasons)} ended by themselves")
    assert (len(reasons), reasons.count("stop") >= 40) == (50, True)


def test_the_sdk_parses_a_reply_into_its_model(server):
    reply = server.sdk.chat.completions.parse(
        model="", messages=QUESTION, response_format=Owner, temperature=0, max_tokens=200
    )
    assert isinstance(reply.choices[0].message.parsed.pet, Cat | Dog)
