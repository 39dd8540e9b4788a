"""Random JSON schemas, from every keyword that is enforced and from values at their edges."""

import decimal
import json
import random

import jsonschema

KEYS = ["a", "b", "A", "ab", "x:y", "é", "two words", "", 'q"', "1", "$ref", "properties"]
NUMBERS = [0, 1, -1, 2, -2, 10, 99, 343, 0.5, -0.5, 0.1, 1.0, 1e-7, 2.5e10, 2**53 + 1, -(2**63), 2**63 - 1, 1.7e308]
TEXTS = ["", "a", "ab", "343", "null", "None", "true", "[]", " a ", "\n", "a\n", "é🙂", '"', "\\", "\0", "</parameter>"]
PATTERNS = [
    *("^a", "b$", "^a|b$", "^$", "", "^[0-9]{3}$", r"^\d+$", r"^\D$", r"^\w+$", r"^\W$", r"^\s$", r"^\S{2}$", "^.$"),
    *(r"^[^\w]$", r'^["\\\n]+$', "(^a$)|(^b$)", "^a*?b+?$", r"^\u00e9", r"a\$$", r"\\$", "^(?!a).", r"^(?=.*\d).{2}$"),
    *(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "(?i)^ab$", "^[a-c-]{1,2}$", "^(a|$)", r"^\[\]$", "^(null|true)$", "^a{2}}$"),
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(seed):
    """With the parameters of a tool at its top."""
    chance = random.Random(seed)
    pick = chance.choice

    def some(make, most=3):
        return [make() for _ in range(chance.randint(1, most))]

    def constant():
        return pick([None, True, False, pick(NUMBERS), pick(TEXTS), pick(TEXTS), [pick(NUMBERS)], {pick(KEYS): None}])

    def schema(depth, kind=None):
        def inner():
            return schema(depth - 1)

        def keys():
            return sorted(set(some(lambda: pick(KEYS[: pick([2, 2, len(KEYS)])]))))

        def count():
            return pick([0, 1, 1, 2, 2.0, 3])

        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        number = dict.fromkeys(bounds, lambda: pick(NUMBERS)) | {"multipleOf": lambda: pick([2, 3, 7, 0.5, 0.01, 1.5])}
        of_type = {
            "integer": number,
            "number": number,
            "string": {"minLength": count, "maxLength": count, "pattern": lambda: pick(PATTERNS)},
            "array": {
                "minItems": count,
                "maxItems": count,
                "uniqueItems": lambda: True,
                "items": inner,
                "prefixItems": lambda: some(inner, 2),
            },
            "object": {
                "minProperties": count,
                "maxProperties": count,
                "required": keys,
                "properties": lambda: {key: inner() for key in keys()},
                "additionalProperties": lambda: pick([False, False, inner()]),
                "patternProperties": lambda: {pick(PATTERNS): inner()},
                "propertyNames": lambda: pick([{"enum": keys()}, {"pattern": pick(PATTERNS)}, {"maxLength": 2}]),
                "dependentRequired": lambda: {pick(KEYS[:2]): keys()},
            },
        }
        if kind is None and chance.random() < 0.15:
            return pick([True, {"const": constant()}, {"enum": some(constant)}, {"$ref": pick(["#", "#/$defs/d"])}])
        kind = kind or pick(TYPES if depth > 0 else TYPES[:5])
        made = {"type": pick([kind] * 4 + [sorted({kind, pick(TYPES)})])}
        made |= {key: make() for key, make in of_type.get(kind, {}).items() if chance.random() < 0.3}
        if depth > 0 and chance.random() < 0.35:
            made = made if chance.random() < 0.5 else {}

            def member():
                return schema(depth - 1, pick([kind, None]))

            how = pick(["anyOf", "anyOf", "oneOf", "allOf", "not", "if"])
            made |= {how: some(member) if how.endswith("Of") else member()}
            made |= {"then": member(), "else": member()} if how == "if" else {}
        return made

    top = schema(2, "object") if seed % 3 == 0 else {"properties": {"a": schema(2)}, "required": ["a"]}
    return top | {"type": "object", "$defs": {"d": schema(1, pick(TYPES))}}


def _multiple_of(validator, step, instance, schema):
    """jsonschema divides floats, and so takes 0.07 for no multiple of 0.01."""
    with decimal.localcontext(prec=1000):
        if validator.is_type(instance, "number") and decimal.Decimal(repr(instance)) % decimal.Decimal(repr(step)):
            yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


def validate(text, schema):
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"multipleOf": _multiple_of})
    value = json.loads(text)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    validator(schema).validate(value)
