"""Gives an argument that was written as text the type that its schema asks for."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

ALL_TYPES = frozenset({"null", "integer", "number", "boolean", "object", "array", "string"})
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_DEEPEST = 16  # References may form a cycle.


class Expected(NamedTuple):
    types: frozenset[str] = ALL_TYPES
    strings: frozenset[str] = frozenset()  # that the schema lists, and which so stay strings


def expected_of(parameters: Mapping[str, Any], name: str) -> Expected | None:
    """What a tool's parameter may be, or None if its schema does not know it."""
    found = [properties[name] for properties in _property_tables(parameters) if name in properties]
    if not found and isinstance(others := parameters.get("additionalProperties"), Mapping):
        found = [others]
    if not found:
        return None
    branches = (branch for schema in found for branch in _alternatives(schema, parameters, set()))
    listed = (value for branch in branches for value in (*_members(branch, "enum"), branch.get("const")))
    types = frozenset().union(*(_types(schema, parameters, {}) for schema in found))
    return Expected(types, frozenset(value for value in listed if isinstance(value, str)))


def parameter_names(parameters: Mapping[str, Any]) -> set[str]:
    return {name for properties in _property_tables(parameters) for name in properties}


def as_json(text: str, expected: Expected) -> str:
    """The first reading that is allowed, a string being the last resort. One that fits nothing stays text."""
    word, types = text.strip(), frozenset() if text in expected.strings else expected.types
    if "null" in types and word in ("null", "None"):
        return "null"
    if types & {"integer", "number"} and "string" not in types and re.fullmatch(r"[-+]?[0-9]{1,400}", word):
        return str(int(word))  # Even with leading zeros, which only a string could keep.
    if "boolean" in types and word.lower() in ("true", "false"):
        return word.lower()
    try:
        value = json.loads(word)
        if isinstance(value, float) and math.isfinite(value) and "number" not in types and value.is_integer():
            value = int(value)
        if _TYPE_NAMES.get(type(value)) in types:
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, RecursionError):  # A lone surrogate fails to encode, which is a ValueError too.
        pass
    return json.dumps(text, ensure_ascii=False)


def resolve(reference: Any, root: Mapping[str, Any]) -> Any:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def _property_tables(parameters: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    tables = (schema.get("properties") for schema in _alternatives(parameters, parameters, set()))
    return [table for table in tables if isinstance(table, Mapping)]


def _members(schema: Mapping[str, Any], key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def _alternatives(schema: Any, root: Mapping[str, Any], seen: set[int]) -> list[Mapping[str, Any]]:
    """The schema, and all that it is combined from."""
    if not isinstance(schema, Mapping) or id(schema) in seen or len(seen) > 256:
        return []
    seen.add(id(schema))
    parts = [
        resolve(schema.get("$ref"), root),
        *(m for key in ("anyOf", "oneOf", "allOf") for m in _members(schema, key)),
    ]
    return [schema, *(found for part in parts for found in _alternatives(part, root, seen))]


def _types(schema: Any, root: Mapping[str, Any], known: dict[int, frozenset[str]], depth: int = 0) -> frozenset[str]:
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return ALL_TYPES
    if id(schema) in known:
        return known[id(schema)]
    types = ALL_TYPES
    if named := schema.get("type"):
        listed = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
        types = (listed | {"integer"} if "number" in listed else listed) or ALL_TYPES
    if values := _members(schema, "enum") or ([schema["const"]] if "const" in schema else []):
        types &= {_TYPE_NAMES.get(type(value), "string") for value in values}
    for part in [resolve(schema.get("$ref"), root), *_members(schema, "allOf")]:
        types &= _types(part, root, known, depth + 1)
    if choices := _members(schema, "anyOf") + _members(schema, "oneOf"):
        types &= frozenset().union(*(_types(choice, root, known, depth + 1) for choice in choices))
    known[id(schema)] = types | {"null"} if schema.get("nullable") is True else types
    return known[id(schema)]
