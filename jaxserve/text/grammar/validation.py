"""Checks a finished call against a schema that its grammar could keep only in part."""

import functools
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxserve.errors import one_line
from jaxserve.text.grammar.lark import LimitError
from jaxserve.text.grammar.numbers import exact

_MOST_SECONDS = 0.25  # of processor time: patterns can backtrack, and choices multiply
_MOST_UNROLLED = 10**6  # `regex` compiles a copy for each repetition that a pattern demands.


class CallValidator:
    def __init__(self, schema: str) -> None:
        import jsonschema  # Few requests need these.
        import referencing

        if '"patternProperties":' in schema:  # jsonschema would match keys with `re`, which cannot be interrupted.
            raise LimitError("patternProperties beside a keyword that can be checked only after the call")
        self._schema, self._deadline = json.loads(schema, object_hook=_without_draft), 0.0
        is_old = re.search("draft-0[4-7]", str(json.loads(schema).get("$schema")))
        draft = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
        keywords = draft.VALIDATORS | {"pattern": self._pattern, "multipleOf": _multiple_of}
        self._new_validator = functools.partial(
            jsonschema.validators.extend(draft, {name: self._bounded(name, each) for name, each in keywords.items()}),
            format_checker=jsonschema.FormatChecker(["regex"]),
            registry=referencing.Registry(),  # so that no reference is fetched
        )

    def fault_in(self, arguments: str) -> str | None:
        self._deadline = time.thread_time() + _MOST_SECONDS
        try:
            error = next(self._new_validator(self._schema).iter_errors(json.loads(arguments)), None)
        except Exception as failure:  # A malformed schema can raise anything.
            return f"cannot be checked against its schema: {one_line(str(failure))[:200]}"
        return error and f"fails the keyword {error.validator} of its schema, at {error.json_path[:200]}"

    def _bounded(self, name: str, keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(validator: Any, given: Any, value: Any, schema: Any) -> Any:
            if time.thread_time() > self._deadline:
                raise TimeoutError("it takes too long")
            return () if given is None and name != "const" else keyword(validator, given, value, schema)

        return check

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
        import regex

        if not isinstance(value, str):
            return
        if math.prod(int(count or 2) or 1 for count in re.findall(r"\{(\d+)|\)\+", pattern)) > _MOST_UNROLLED:
            raise LimitError("a pattern has too many repetitions")
        if not regex.search(pattern, value, timeout=_MOST_SECONDS):
            yield _failure()


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """In decimal arithmetic, as in a grammar."""
    if validator.is_type(value, "number") and exact(value) % exact(step):
        yield _failure()


def _failure() -> Exception:
    import jsonschema

    return jsonschema.ValidationError("")


def _without_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """`$schema` would bring back jsonschema's own keywords."""
    return {key: value for key, value in schema.items() if not (key == "$schema" and isinstance(value, str))}
