"""Rewrites tools for a template that prints only some keywords of a schema, as Gemma 4's does.

Such a template is trusted with `type`, `description`, `nullable`, a string's `enum`, an array's `items`, and an
object's `properties` and `required`. References and unions are resolved into those, and the rest joins the description.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar.references import pointed_at

Schema = dict[str, Any]

_MOST_REPEATED = 1 << 18  # characters of definitions that are shown again; references can nest exponentially
_DEFINITIONS = ("$defs", "definitions")
_SHOWN_BY_TYPE: dict[str, dict[str, type]] = {
    "string": {"enum": list},
    "array": {"items": dict},
    "object": {"properties": dict, "required": list},
}
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def flatten_tools(tools: list[Schema], *, keeps_items: bool) -> list[Schema]:
    """With `keeps_items`, the template prints every keyword of an array's `items`."""
    flattener, flat = _Flattener(keeps_items), []
    for at, tool in enumerate(tools):
        try:
            flat.append(tool | {"function": flattener.function(tool["function"])})
        except RecursionError:
            param = f"tools[{at}].function.parameters"
            raise RequestError(f"{param} is nested too deeply to be shown to the model.", param) from None
    return flat


class _Flattener:
    def __init__(self, keeps_items: bool) -> None:
        self._keeps_items = keeps_items
        self._room = _MOST_REPEATED
        self._root: Mapping[str, Any] = {}
        self._sizes: dict[int, int] = {}  # of the definitions that have been shown, by identity
        self._is_resolved = True

    def function(self, given: Schema) -> Schema:
        function = {key: value for key, value in given.items() if value is not None}
        if not function.get("parameters"):
            return function
        self._root, self._sizes, self._is_resolved = function["parameters"], {}, True
        whole = self._inlined({key: value for key, value in self._root.items() if key not in _DEFINITIONS}, ("#",))
        if not self._is_resolved:
            whole |= {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        parameters = self._flat(whole | {"type": "object"}, function["name"])
        # Templates print the function's description, and not that of its parameters as a whole.
        if (note := parameters.pop("description", "")) and note != function.get("description"):
            function["description"] = _sentences(function.get("description"), note)
        return function | {"parameters": parameters}

    def _inlined(self, node: Any, inside: tuple[str, ...]) -> Any:
        """A definition that holds itself is shown once, and then by its name."""
        if isinstance(node, list | tuple):
            return [self._inlined(item, inside) for item in node]
        if not isinstance(node, Mapping):
            return node
        own = {key: self._inlined(value, inside) for key, value in node.items()}
        if not isinstance(ref := own.get("$ref"), str):
            return own
        if (target := self._target(ref)) is None:
            self._is_resolved = False
            return own
        repeated = self._sizes.get(id(target), 0)
        if ref in inside or repeated > self._room:
            return own | {key: target[key] for key in ("type",) if key in target}
        self._room -= repeated
        self._sizes[id(target)] = repeated or len(str(target))
        del own["$ref"]
        return _both(own, self._inlined(target, (*inside, ref)))

    def _target(self, ref: str) -> Mapping[str, Any] | None:
        try:
            node = pointed_at(self._root, ref)
        except LookupError:
            return None
        return node if ref.partition("/")[0] == "#" and isinstance(node, Mapping) else None

    def _flat(self, given: Any, name: str) -> Schema:
        schema = _single(given)
        kinds = _types(schema)
        flat: Schema = {"type": " or ".join(kind for kind in kinds if kind != "null") or "null"}
        if schema.pop("nullable", False) or ("null" in kinds and len(kinds) > 1):
            flat["nullable"] = True
        if flat["type"] == "string" and "const" in schema and "enum" not in schema:
            schema["enum"] = [schema.pop("const")]
        for key, form in _SHOWN_BY_TYPE.get(flat["type"], {}).items():
            if isinstance(schema.get(key), form):
                flat[key] = schema.pop(key)
        if flat.get("items"):
            flat["items"] = self._items(flat["items"], name)
        description = schema.pop("description", None)
        rest = {key: value for key, value in schema.items() if _tells_more(key, value, name)}
        if description := _sentences(description, rest and json.dumps(rest, ensure_ascii=False, default=str)):
            flat["description"] = description
        return self._with_flat_properties(flat)

    def _items(self, schema: Schema, name: str) -> Schema:
        return self._with_flat_properties(schema) if self._keeps_items else self._flat(schema, name)

    def _with_flat_properties(self, schema: Schema) -> Schema:
        if not isinstance(properties := schema.get("properties"), dict):
            return schema
        return schema | {"properties": {name: self._flat(each, name) for name, each in properties.items()}}


def _single(given: Any) -> Schema:
    """Without nulls, and with `allOf` and a union of one schema with null merged in."""
    if not isinstance(given, dict):
        return {} if given is True or given is None else {"not": {}} if given is False else {"description": given}
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    for branch in schema.pop("allOf") if isinstance(schema.get("allOf"), list) else ():
        schema = _both(schema, _single(branch))
    for key in ("anyOf", "oneOf"):
        branches = schema[key] if isinstance(schema.get(key), list) else []
        if len(others := [branch for branch in branches if branch != {"type": "null"}]) == 1:
            del schema[key]
            schema = _both(schema, _single(others[0])) | ({"nullable": True} if len(branches) > 1 else {})
    return schema


def _both(schema: Schema, other: Schema) -> Schema:
    """One schema that says what both say."""
    both, clashes = other | schema, {}
    for key in [key for key in schema if key in other and schema[key] != other[key]]:
        match key, schema[key], other[key]:
            case "description", first, second:
                both[key] = _sentences(first, second)
            case "required" | "allOf", list(first), list(second):
                both[key] = first + second
            case "properties", dict(first), dict(second):
                both[key] = (
                    first | second | {name: {"allOf": [first[name], second[name]]} for name in first.keys() & second}
                )
            case _:
                clashes[key] = other[key]
    earlier = both["allOf"] if isinstance(both.get("allOf"), list) else []
    return both | {"allOf": [*earlier, clashes]} if clashes else both


def _types(schema: Schema) -> list[str]:
    """Those that the schema names, or else those that its other keywords imply."""
    if named := schema.get("type"):
        kinds = named if isinstance(named, list) else [named]
    elif "const" in schema or isinstance(schema.get("enum"), list):
        kinds = [_TYPE_OF.get(type(value), "null") for value in schema.get("enum") or [schema.get("const")]]
    elif isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        kinds = [kind for branch in branches for kind in _types(_single(branch))]
    else:
        kinds = ["object" if "properties" in schema else "array" if "items" in schema else "any"]
    return list(dict.fromkeys(map(str, kinds)))


def _tells_more(key: str, value: Any, name: str) -> bool:
    """Generators add these to every schema, and a model that is shown the properties learns nothing from them."""
    if key == "title":
        return re.sub(r"[\W_]", "", str(value)).lower() != re.sub(r"[\W_]", "", str(name)).lower()
    return key not in ("type", "$schema") and not (key == "additionalProperties" and isinstance(value, bool))


def _sentences(*texts: Any) -> str:
    return " ".join(str(text) for text in texts if text)
