"""`StructuredOutputsParams`: the shape that an answer must have."""

import dataclasses
import functools
import json as json_module
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar.guide import LONGEST_GRAMMAR

PARAM = "structured_outputs"
_MOST_GBNF_WORK = 1 << 26  # rules times characters: the converter may walk the whole text once for each rule
# Bounded, because a small model that may write whitespace for ever often does.
_WHITESPACE = r"[ \t\r\n]{1,64}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the first five."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        kinds = {"json": str | Mapping, "regex": str, "choice": list | tuple, "grammar": str, "json_object": bool}
        for name, kind in (kinds | {"disable_any_whitespace": bool, "whitespace_pattern": str}).items():
            if not isinstance(getattr(self, name), kind | None):  # type: ignore[operator]
                raise RequestError(f"In {PARAM}, {name} has the wrong type.", PARAM)
        if sum(getattr(self, name) not in (None, False) for name in kinds) != 1:
            raise RequestError(f"{PARAM} must give exactly one constraint: {', '.join(kinds)}.", PARAM)
        if self.choice is not None and not (self.choice and all(isinstance(each, str) for each in self.choice)):
            raise RequestError(f"In {PARAM}, choice must be a list of at least one string.", PARAM)
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError(f"{PARAM} cannot have both disable_any_whitespace and whitespace_pattern.", PARAM)

    def as_grammar(self) -> dict[str, Any]:
        """One entry of an llguidance grammar list."""
        if any(isinstance(text, str) and len(text) > LONGEST_GRAMMAR for text in (self.json, self.regex, self.grammar)):
            raise RequestError(f"{PARAM} makes a grammar of more than {LONGEST_GRAMMAR} characters.", PARAM)
        if self.regex is not None:
            return {"lark_grammar": f"start: {lark_regex(self.regex)}"}
        if self.choice is not None:
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(lark_text, self.choice))}"}
        try:
            if self.grammar is not None:
                return {"lark_grammar": _as_lark(self.grammar)}
            schema = simplified(json_module.loads(self.json) if isinstance(self.json, str) else self.json)
        except Exception as error:  # The GBNF converter raises plain Exception.
            raise RequestError(f"{PARAM} cannot be read: {error}", PARAM) from None
        if not isinstance(schema := {"type": "object"} if self.json_object else schema, Mapping):
            raise RequestError(f"In {PARAM}, the JSON schema must be an object.", PARAM)
        if self.disable_any_whitespace or self.whitespace_pattern == "":
            options: dict[str, Any] = {"whitespace_flexible": False}
        else:
            options = {"whitespace_pattern": self.whitespace_pattern or _WHITESPACE}
        return {"json_schema": {**schema, "x-guidance": options}}


@functools.lru_cache(16)
def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if re.search(r"(?m)^[ \t]*(%llguidance\b|start\s*:(?!:=))", grammar):  # llguidance's own test is quadratic.
        return grammar
    if grammar.count("::=") * len(grammar) > _MOST_GBNF_WORK:
        raise ValueError(f"in GBNF, rules times characters may be at most {_MOST_GBNF_WORK}. Write it in Lark.")
    return gbnf_to_lark(grammar)


def simplified(schema: Any) -> Any:
    """Without a keyword that llguidance refuses although it constrains nothing, and that zod writes for records."""
    if isinstance(schema, Mapping):
        says_nothing = schema.get("type") == "object" and schema.get("propertyNames") == {"type": "string"}
        return {
            key: simplified(value) for key, value in schema.items() if not (says_nothing and key == "propertyNames")
        }
    return [simplified(item) for item in schema] if isinstance(schema, list) else schema


def lark_text(text: str) -> str:
    return json_module.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_regex(pattern: str) -> str:
    """Slashes and line breaks would end Lark's literal. Escapes that are there already are left alone."""
    escaped, characters = [], iter(pattern)
    for character in characters:
        if character == "\\":
            character = next(characters, "")
            escaped.append(r"\n" if character == "\n" else "\\" + character)
        else:
            escaped.append({"/": r"\/", "\n": r"\n", "\r": r"\r"}.get(character, character))
    return f"/{''.join(escaped)}/" if escaped else '""'
