"""Finds what a `$ref` points to, within its own document. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jaxserve.text.grammar.lark import UnenforceableError

_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_IN_PLACE = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}


class References:
    """`root` is the document with each reference made absolute, so a part of it means the same anywhere."""

    def __init__(self, document: Any) -> None:
        self._places: dict[str, Any] = {}
        self.root = self._places[""] = self._absolute(document, "")

    def target(self, reference: str) -> Any:
        address, fragment = urldefrag(reference)
        is_pointer = fragment[:1] in ("", "/")
        try:
            return pointed_at(self._places[address], fragment) if is_pointer else self._places[reference]
        except LookupError:
            raise UnenforceableError(f"the reference {reference[:100]}, which points to nothing in it") from None

    def _absolute(self, schema: Any, base: str, is_schema: bool = True) -> Any:
        """A pointer may lead into an unknown keyword, as to OpenAPI's components, but nothing there has a name."""
        if isinstance(schema, list):
            return [self._absolute(each, base, is_schema) for each in schema]
        if not isinstance(schema, dict):
            return schema
        copy: dict[str, Any] = {}
        if is_schema and isinstance(identity := schema.get("$id"), str):
            address = _joined(base, identity).removesuffix("#")
            self._places[address], base = copy, address.partition("#")[0]
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                copy[key] = {name: self._absolute(each, base, is_schema) for name, each in value.items()}
            elif key == "$ref" and isinstance(value, str):
                copy[key] = _joined(base, value)
            else:
                copy[key] = value if key in _DATA else self._absolute(value, base, is_schema and key in _IN_PLACE)
            if is_schema and key in ("$anchor", "$dynamicAnchor"):
                self._places[f"{base}#{value}"] = copy
        return copy


def pointed_at(node: Any, pointer: str) -> Any:
    """`pointer` is a JSON pointer as a URL has it. Raises `LookupError` if nothing is there."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(pointer) from None
    return node


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)  # It would drop a URN.
    except ValueError:
        return reference
