"""A tool's parameter schema as Lark rules, in the syntax that the model writes its calls in."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxserve.text.grammar.structured import lark_regex, lark_text
from jaxserve.text.parsing.formats import CallFormat
from jaxserve.text.parsing.values import ALL_TYPES, resolve

Schema = Mapping[str, Any]
ANY_TEXT = "/(?s:.*)/"

_SPACED = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Keywords that constrain a value and that the rules below would not enforce.
_UNENFORCED = {
    *("not", "if", "allOf", "uniqueItems", "contains", "prefixItems", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}

_ANNOTATIONS = {"title", "description", "default", "examples", "discriminator", "$defs", "definitions", "$schema"}
_DATE = r"[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_TIME = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class UnenforceableError(Exception):
    """The schema has a keyword that this syntax cannot enforce."""


class Rules:
    """A Lark grammar in the making. `marker` spells a marker, as a token if the model has one for it."""

    def __init__(self, marker: Callable[[str], str]) -> None:
        self.marker = marker
        self.lines: list[str] = []

    def reserve(self, prefix: str = "rule") -> str:
        self.lines.append("")
        return f"{prefix}_{len(self.lines) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self.lines[int(name.rpartition("_")[2])] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str, attributes: str = "") -> str:
        return self.define(self.reserve(), body, attributes)

    def terminal(self, body: str) -> str:
        return self.define(self.reserve("TERMINAL"), body)

    def text_without(self, marker: str) -> str:
        return f"({ANY_TEXT} & ~({ANY_TEXT} {lark_text(marker)} {ANY_TEXT}))"


class Arguments:
    def __init__(self, rules: Rules, format: CallFormat, root: Schema, *, strict: bool) -> None:
        self._rules, self._format, self._root, self._strict = rules, format, root, strict
        self._known: dict[str, str] = {}  # the rule for each schema, so that recursion ends

    def call(self, name: str) -> str:
        """What stands between the markers of a call to `name`."""
        format, root = self._format, self._root
        if format.syntax == "json":
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{format.arguments_key}": '
            return f'{lark_text(head)} {self._json({"type": "object", **root})} "}}"'
        if "$ref" in root:  # as pydantic writes a model that refers to itself
            root = self._branches(root)[0]
        if set(root) & {"$ref", "anyOf", "oneOf"}:
            self._give_up("a choice at the top of the parameters")
        self._check(root)
        if format.syntax == "braces":
            return f"{lark_text(f'call:{name}')} {self._braced_object(root)}"
        head = lark_text(f"<function={name}>\n")
        return f'{head} {self._tagged_parameters(root)} "</function>"'

    def _tagged_parameters(self, schema: Schema) -> str:
        """Required ones come in the schema's order, and optional ones anywhere, so that none can be passed over."""
        if (properties := self._properties(schema)) is None:
            others = schema.get("additionalProperties")
            value = self._tagged_value(others if isinstance(others, Mapping) else {"type": "string"})
            return r'("<parameter=" /[^<>\n]+/ ">\n" ' + value + ")*"
        required: list[str] = []
        optional: list[str] = []
        for key, value, is_required in properties:
            head = lark_text(f"<parameter={key}>\n")
            (required if is_required else optional).append(f"({head} {self._tagged_value(value)})")
        between = f" {self._rules.rule(' | '.join(optional))}{{0,{len(optional)}}} " if optional else " "
        return between.join(["", *required, ""])

    def _tagged_value(self, schema: Any) -> str:
        """A string is written as it is, and anything else as JSON or, for a constant, as Python prints it."""
        end = lark_text("\n</parameter>\n")

        def options(schema: Schema, kind: str) -> str:
            if kind == "string":
                return self._rules.terminal(
                    f"{self._string(schema, '</parameter>', '<parameter=', '</function>')} {end}"
                )
            if kind in ("boolean", "null"):
                return f"({'/[Tt]rue|[Ff]alse/' if kind == 'boolean' else '/null|None/'} {end})"
            return f"({self._json({**schema, 'type': kind})} {end})"

        def constant(value: Any) -> str:
            return f"({lark_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))} {end})"

        return self._choice(schema, self._tagged_value, options, constant)

    def _braced_value(self, schema: Any) -> str:
        quote = self._rules.marker(self._format.quote)

        def options(schema: Schema, kind: str) -> str:
            if kind == "string":
                text = self._string(schema, self._format.quote)
                if quote.startswith('"'):  # Only a marker that is a token ends a terminal by itself.
                    return self._rules.terminal(f"{quote} {text} {quote}")
                return f"({quote} {self._rules.terminal(text)} {quote})"
            if kind == "object":
                return self._braced_object(self._check(schema))
            if kind == "array":
                item, least = self._braced_value(self._check(schema).get("items")), schema.get("minItems", 0)
                most = "" if schema.get("maxItems") is None else schema["maxItems"] - 1
                items = "" if most == -1 else f'({item} ("," {item}){{{max(least - 1, 0)},{most}}})' + "?" * (not least)
                return f'("[" {items} "]")'
            return self._json({**schema, "type": kind})

        def constant(value: Any) -> str:
            if isinstance(value, dict | list):
                self._give_up("a constant that is an object or an array")
                return self._braced_value(None)
            return f"({quote} {lark_text(value)} {quote})" if isinstance(value, str) else lark_text(json.dumps(value))

        return self._choice(schema, self._braced_value, options, constant)

    def _braced_object(self, schema: Schema) -> str:
        if (properties := self._properties(schema)) is None:
            others = schema.get("additionalProperties")
            member = r'/[^\s:,{}\[\]<]+/ ":" ' + self._braced_value(others)
            return f'("{{" ({member} ("," {member})*)? "}}")'
        first, later = '""', '""'  # the members from here on: when none has come yet, and after one has
        for key, value, required in sorted(properties, key=lambda entry: entry[0].lower(), reverse=True):
            member = f"{lark_text(key + ':')} {self._braced_value(value)} {later}"
            first = self._rules.rule(member if required else f"{member} | {first}")
            later = self._rules.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return f'("{{" {first} "}}")'

    def _choice(
        self,
        schema: Any,
        recurse: Callable[[Any], str],
        of_type: Callable[[Schema, str], str],
        constant: Callable[[Any], str],
    ) -> str:
        schema = schema if isinstance(schema, Mapping) else {}
        if (key := json.dumps(schema)) in self._known:
            return self._known[key]
        name = self._known[key] = self._rules.reserve()
        if branches := self._branches(schema):
            options = list(map(recurse, branches))
        elif "enum" in schema or "const" in schema:
            options = list(map(constant, schema["enum"] if "enum" in schema else [schema["const"]]))
        else:
            named = schema.get("type", sorted(ALL_TYPES - {"integer"}))
            options = [of_type(schema, kind) for kind in (named if isinstance(named, list) else [named])]
        return self._rules.define(name, " | ".join(options))

    def _branches(self, schema: Schema) -> list[Schema]:
        """What a reference or a choice stands for, each with the keywords that stood beside it."""
        keyword = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in schema), None)
        if keyword is None:
            return []
        members = [resolve(schema[keyword], self._root)] if keyword == "$ref" else schema[keyword]
        if None in members:
            self._give_up(f"the reference {schema[keyword]}")
        members = [member if isinstance(member, Mapping) else {} for member in members]
        beside = {key: value for key, value in schema.items() if key != keyword and key not in _ANNOTATIONS}
        told_apart = len({str(member.get("const", member.get("type"))) for member in members}) == len(members)
        if keyword == "oneOf" and not told_apart and "discriminator" not in schema:
            self._give_up("a oneOf whose members may overlap")
        if keyword == "allOf" and len(members) > 1:
            self._give_up("the keyword allOf")
            return [{}]
        if any(member.get(key, value) != value for member in members for key, value in beside.items()):
            self._give_up(f"keywords that differ inside and beside {keyword}")
        return [{**beside, **member} for member in members]

    def _string(self, schema: Schema, *enders: str) -> str:
        conditions = list(map(self._rules.text_without, enders))
        if schema.get("format") in _FORMATS:
            conditions.append(lark_regex(_FORMATS[schema["format"]]))
        elif "format" in schema:
            self._give_up(f"the format {schema['format']}")
        if "minLength" in self._check(schema) or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):  # It may match anywhere, unless it is anchored.
            anchored_end = pattern.endswith("$") and not pattern.endswith("\\$")
            body = pattern.removeprefix("^")[: -1 if anchored_end else None]
            before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if anchored_end else "(?s:.*)"
            conditions.append(lark_regex(f"{before}(?:{body}){after}"))
        return f"({' & '.join(conditions)})"

    def _properties(self, schema: Schema) -> list[tuple[str, Any, bool]] | None:
        """Each key, its schema and whether it is required; or None if the keys are free."""
        required, properties = schema.get("required", ()), schema.get("properties", {})
        others = schema.get("additionalProperties", "properties" not in schema)
        if not required and not properties and others is not False:
            return None
        return [(key, properties.get(key), key in required) for key in dict.fromkeys([*properties, *required])]

    def _json(self, schema: Schema) -> str:
        if '"$ref": "#' in json.dumps(
            schema
        ):  # Its references point into the tool's whole schema, which so comes along.
            whole = json.dumps({**schema, "$defs": {"whole": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        options = _SPACED | {"lenient": not self._strict}
        return self._rules.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _check(self, schema: Schema) -> Schema:
        for keyword in sorted(_UNENFORCED.intersection(schema)):
            self._give_up(f"the keyword {keyword}")
        return schema

    def _give_up(self, what: str) -> None:
        """Without `strict`, a forced call only has to be well formed."""
        if self._strict:
            raise UnenforceableError(what)
