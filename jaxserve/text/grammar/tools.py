"""What a request says about tools, and the grammar that holds the model to it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.grammar.arguments import ANY_TEXT, Arguments, Rules, UnenforceableError
from jaxserve.text.grammar.structured import lark_text, simplified
from jaxserve.text.parsing.formats import CallFormat


@dataclasses.dataclass(frozen=True)
class ToolUse:
    format: CallFormat
    functions: list[Mapping[str, Any]]  # those that may be called
    required: bool = False
    named: bool = False
    parallel: bool = True

    @classmethod
    def of(
        cls, tools: Sequence[Mapping[str, Any]], choice: Any, format: CallFormat | None, *, parallel: bool
    ) -> "ToolUse | None":
        """None if calls are not to be parsed. A `choice` of None is "auto" where there is a format to parse."""
        functions = [tool["function"] for tool in tools]
        named = isinstance(choice, Mapping)
        if named and (choice.get("type", "function") != "function" or not isinstance(choice.get("function"), Mapping)):
            raise RequestError('A named tool_choice is {"type": "function", "function": {"name": ...}}.', "tool_choice")
        if not named and choice not in (None, "none", "auto", "required"):
            raise RequestError('tool_choice must be "none", "auto", "required" or a named function.', "tool_choice")
        required = named or choice == "required"
        if required and not functions:
            raise RequestError("This tool_choice needs tools.", "tool_choice")
        if named:
            name = choice["function"].get("name")
            if not (functions := [function for function in functions if function["name"] == name]):
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
        if not functions or choice == "none" or (choice is None and format is None):
            return None
        if format is None:
            raise RequestError(
                "This tool_choice needs a tool parser, and none is set for this model. "
                'Start the server with --tool-call-parser, or send tool_choice "none".',
                "tool_choice",
            )
        return cls(format, functions, required, named, parallel and not named)

    @property
    def schemas(self) -> dict[str, Mapping[str, Any]]:
        return {function["name"]: function.get("parameters") or {} for function in self.functions}

    @property
    def constrains(self) -> bool:
        return self.required or any(function.get("strict") for function in self.functions)

    def without_loose_schemas(self) -> "ToolUse":
        functions = [each if each.get("strict") else {**each, "parameters": {}} for each in self.functions]
        return dataclasses.replace(self, functions=functions)

    def as_grammar(self, marker: Callable[[str], str], *, or_answer: bool) -> dict[str, Any]:
        """With `or_answer`, the reply is calls or else the grammar named `answer`, instead of free text."""
        rules, format = Rules(marker), self.format
        bodies = rules.rule(" | ".join(f"({self._body(rules, function)})" for function in self.functions))
        padding = lark_text(format.padding) if format.padding else ""
        rest = rules.rule(f"{padding} {bodies} {padding} {marker(format.closer) if format.closer else ''}")
        opener = marker(format.opener)
        call = rest if format.bare else f"{opener} {rest}"
        more = f"""({'"; "' if format.bare else padding} {call})*""" if self.parallel else ""
        if self.required:
            start = f"{call} {more}"
        elif or_answer:
            start = f"{call} {more} | @answer"
        elif format.bare:
            start = rf"{call} {more} | /\s*[^\s{{](?s:.*)/"
        else:
            text = rules.terminal(rules.text_without(format.opener))
            # Text ends at a marker that is not a token only if it is matched lazily.
            lead = rules.rule(f"{ANY_TEXT} {opener}", "[lazy]") if opener.startswith('"') else f"{text}? {opener}"
            start = f"{text}? | {lead} {rest} {more}"
        return {"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}

    def _body(self, rules: Rules, function: Mapping[str, Any]) -> str:
        strict, parameters = bool(function.get("strict")), function.get("parameters")
        schema = {"properties": {}, "additionalProperties": False} if parameters is None else simplified(parameters)
        if not strict and not self.required:
            schema = {}  # Another tool's `strict` brought the grammar, and this one did not ask for it.
        try:
            return Arguments(rules, self.format, schema, strict=strict).call(function["name"])
        except UnenforceableError as error:
            problem = f"has {error}, which strict cannot enforce in this model's call syntax"
        except (TypeError, AttributeError, KeyError, ValueError, RecursionError):
            problem = "is not a valid JSON schema"
        raise RequestError(f"In tools, the schema of {function['name']} {problem}.", "tools")
