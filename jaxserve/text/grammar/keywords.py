"""JSON Schema's keywords: which types each applies to, what its value may be, and what it means to fail it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jaxserve.text.grammar.lark import UnenforceableError
from jaxserve.text.grammar.numbers import MOST_DIGITS
from jaxserve.text.grammar.strings import FORMATS, Strings

NUMBER = frozenset({"integer", "fraction"})  # A fraction is a number that is not an integer.
STRING, ARRAY, OBJECT = frozenset({"string"}), frozenset({"array"}), frozenset({"object"})
ALL_TYPES = NUMBER | STRING | ARRAY | OBJECT | {"null", "boolean"}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", dict: "object", list: "array"}

GRAMMAR = "x-lark"  # a Lark grammar that a string must match
# What is left of a negation: a pattern to fail, strings to avoid, and what cannot be enforced, by type.
LACKING, EXCLUDED, UNKEPT = "x-lacking", "x-excluded", "x-unkept"

Check = Callable[[Any], bool]


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("integer" if value == int(value) else "fraction")


def types_named(named: str | list[str]) -> frozenset[str]:
    names = frozenset([named] if isinstance(named, str) else named)
    return names - {"number"} | NUMBER if "number" in names else names


def _is(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 10**MOST_DIGITS


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    return (_is_text(value) or _is_texts(value)) and types_named(value) <= ALL_TYPES


def _is_pattern(value: Any) -> bool:
    """Raises for one that cannot be enforced."""
    return _is_text(value) and Strings(patterns=(value,)).has("") is not None


_is_text, _is_schema = _is(str), _is(dict, bool)
_is_texts, _is_schemas = _list_of(_is_text), _list_of(_is_schema)
_KEYWORDS: dict[str, tuple[frozenset[str], Check]] = {
    "type": (ALL_TYPES, _is_type),
    "enum": (ALL_TYPES, _is(list)),
    "const": (ALL_TYPES, lambda _: True),
    "$ref": (ALL_TYPES, _is_text),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), (ALL_TYPES, _is_schemas)),
    **dict.fromkeys(("not", "if", "then", "else"), (ALL_TYPES, _is_schema)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (NUMBER, _is_number)),
    "multipleOf": (NUMBER, lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("minLength", "maxLength"), (STRING, _is_count)),
    **dict.fromkeys(("pattern", LACKING), (STRING, _is_pattern)),
    **dict.fromkeys(("format", GRAMMAR), (STRING, _is_text)),
    EXCLUDED: (STRING, _is_texts),
    **dict.fromkeys(("minItems", "maxItems"), (ARRAY, _is_count)),
    "prefixItems": (ARRAY, _is_schemas),
    "items": (ARRAY, _is_schema),
    "uniqueItems": (ARRAY, _is(bool)),
    **dict.fromkeys(("minProperties", "maxProperties"), (OBJECT, _is_count)),
    **dict.fromkeys(("additionalProperties", "propertyNames"), (OBJECT, _is_schema)),
    **dict.fromkeys(("properties", "dependentSchemas"), (OBJECT, _map_of(_is_schema))),
    "patternProperties": (OBJECT, lambda value: _map_of(_is_schema)(value) and all(map(_is_pattern, value))),
    "required": (OBJECT, _is_texts),
    "dependentRequired": (OBJECT, _map_of(_is_texts)),
    "dependencies": (OBJECT, _map_of(lambda value: _is_schema(value) or _is_texts(value))),
    UNKEPT: (ALL_TYPES, _map_of(_is_text)),
}
_UNENFORCEABLE = {
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), ALL_TYPES),
    **dict.fromkeys(("contains", "unevaluatedItems"), ARRAY),
    "unevaluatedProperties": OBJECT,
}
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "contains", "dependentSchemas", "dependencies"}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}


def constraints_in(schema: Any) -> dict[str, Any]:
    """The keywords that constrain a value, in the words of draft 2020-12. `UNKEPT` has those that are of no use."""
    if not isinstance(schema, dict):
        if not isinstance(schema, bool):
            raise UnenforceableError(f"{schema!r:.50} in place of a schema")
        return {} if schema else {"type": []}
    kept, unkept = {}, dict[str, str]()
    for key, value in _modernised(schema).items():
        if key in _UNENFORCEABLE:
            unkept |= dict.fromkeys(_UNENFORCEABLE[key], f"the keyword {key}")
        elif key == "format" and value == "regex":
            unkept["string"] = "the format regex"
        elif key in _KEYWORDS and (value is not None or key == "const"):
            types, is_valid = _KEYWORDS[key]
            try:
                if not is_valid(value):
                    raise UnenforceableError(f"a malformed {key}, {value!r:.50}")
                if key != "format" or value in FORMATS:
                    kept[key] = value
            except UnenforceableError as error:
                unkept |= dict.fromkeys(types, str(error))
    return kept | {UNKEPT: unkept} if unkept else kept


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.get(bound) if schema[exclusive] else None
    for unevaluated, others in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in schema and (schema[unevaluated] is True or not _IN_PLACE.intersection(schema)):
            schema.setdefault(others, schema.pop(unevaluated))
    return schema


def choices_in(keywords: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of schemas: a value must fit one from each. `$ref`, `oneOf` and `not` are left to the caller."""
    yield from ([each] for each in keywords.get("allOf", ()))
    if "anyOf" in keywords:
        yield keywords["anyOf"]
    if "if" in keywords and keywords.keys() & {"then", "else"}:
        test, then, otherwise = keywords["if"], keywords.get("then", True), keywords.get("else", True)
        yield [{"allOf": [test, then]}, {"allOf": [otherwise], "not": test}]
    for key, needed in _dependencies(keywords):
        yield [{"allOf": [needed], "type": "object", "required": [key]}, {"properties": {key: False}}]


def _dependencies(keywords: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, needed in (entry for keyword in _DEPENDENCIES for entry in keywords.get(keyword, {}).items()):
        yield key, {"required": needed} if isinstance(needed, list) else needed


def as_schema(constant: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": value} for key, value in constant.items()}
    return {"type": "object", "properties": properties, "required": list(constant), "additionalProperties": False}


def failures_of(keywords: dict[str, Any], target: Callable[[str], Any]) -> Iterator[Any]:
    """Schemas that, between them, have the values that fail these keywords."""
    for key, value in keywords.items():
        of_type = {"type": sorted(_KEYWORDS[key][0])}
        if key == "type":
            yield {"type": sorted(ALL_TYPES - types_named(value))}
        elif key in ("const", "enum"):
            yield from _other_than([value] if key == "const" else value)
        elif key in ("$ref", "allOf"):
            yield from ({"not": each} for each in (value if key == "allOf" else [target(value)]))
        elif key in ("anyOf", "oneOf"):
            yield {"allOf": [{"not": each} for each in value]}
            yield from ({"allOf": list(pair)} for pair in itertools.combinations(value if key == "oneOf" else (), 2))
        elif key == "not":
            yield value
        elif key == "if":
            yield {"allOf": [value], "not": keywords.get("then", True)}
            yield {"allOf": [{"not": value}], "not": keywords.get("else", True)}
        elif key in _OPPOSITE_BOUNDS:
            yield of_type | {_OPPOSITE_BOUNDS[key]: value}
        elif key.startswith("min"):
            yield of_type | {f"max{key[3:]}": value - 1} if value else False
        elif key.startswith("max"):
            yield of_type | {f"min{key[3:]}": value + 1}
        elif key in ("pattern", LACKING):
            yield of_type | {LACKING if key == "pattern" else "pattern": value}
        elif key == "required":
            yield from (of_type | {"properties": {name: False}} for name in value)
        elif key == "properties":
            yield from (of_type | {"required": [name], key: {name: {"not": each}}} for name, each in value.items())
        elif key == "prefixItems":
            for at, each in enumerate(value):
                yield of_type | {"minItems": at + 1, key: [*[True] * at, {"not": each}]}
        elif key in _DEPENDENCIES:
            yield from (of_type | {"required": [name], "not": each} for name, each in _dependencies({key: value}))
        elif key == UNKEPT:
            yield {"type": sorted(value), UNKEPT: value}
        elif key == "items" and value is False:
            yield of_type | {"minItems": len(keywords.get("prefixItems", ())) + 1}
        elif key not in ("then", "else") and value != {} and value is not (key != "uniqueItems"):  # Those never fail.
            yield of_type | {UNKEPT: dict.fromkeys(of_type["type"], f"{key} under not, if or an overlapping oneOf")}


def _other_than(values: list[Any]) -> Iterator[Any]:
    of_type = {kind: [value for value in values if type_of(value) == kind] for kind in ALL_TYPES}
    yield {"enum": [each for each in (None, True, False) if each not in of_type[type_of(each)]]}
    yield {"type": "string", EXCLUDED: of_type["string"]}
    for low, high in itertools.pairwise([None, *sorted(of_type["integer"] + of_type["fraction"]), None]):
        yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    for kind in ("array", "object"):
        yield {"type": kind, "allOf": [{"not": as_schema(value)} for value in of_type[kind]]}
