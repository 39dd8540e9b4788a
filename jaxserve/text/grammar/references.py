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
            found = self._places[address if is_pointer else reference]
            for step in unquote(fragment).split("/")[1:] if is_pointer else ():
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise UnenforceableError(f"the reference {reference[:100]}, which points to nothing in it") from None
        return found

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


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)  # It would drop a URN.
    except ValueError:
        return reference
