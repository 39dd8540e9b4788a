"""What the readers of the three call syntaxes share. Each turns its syntax into JSON as it goes.

A reader holds back the end of that JSON and returns it, or None if the call is cut or garbled. So only the arguments of
a whole call ever parse, and half a value is never passed off as all of it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxserve.text.grammar.keywords import STRING
from jaxserve.text.parsing.cursor import Cursor, Reading, Sink
from jaxserve.text.parsing.values import Expected, Parameters, as_json

TEXT = Expected(STRING)


class CallWriter(NamedTuple):
    schemas: Mapping[str, Mapping[str, Any]]
    begin: Sink  # takes the name; until then the text may still prove to be content
    write: Sink
    stray: Sink  # takes text inside a call that is no part of its syntax
    is_guided: bool  # A grammar wrote the call, so nothing in it is a slip.

    def parameters(self, name: str) -> Parameters:
        return Parameters(self.schemas.get(name, {}), heeds_nullable=not self.is_guided)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def write_value(read: Callable[[Sink], Reading[bool]], expected: Expected, write: Sink) -> Reading[bool]:
    """A string is streamed. Any other type is known only once its text has ended."""
    if expected.types == STRING:
        write('"')
        whole = yield from read(lambda text: write(quoted(text)[1:-1]))
        write('"' * whole)
        return whole
    pieces: list[str] = []
    if whole := (yield from read(pieces.append)):
        write(as_json("".join(pieces), expected))
    return whole


def read_name(cursor: Cursor, before: str, after: str) -> Reading[str]:
    """Empty unless a name stands between the two."""
    if not (yield from cursor.accept(before)):
        return ""
    name = yield from cursor.text_until(after, "\n", "<")
    return name.strip() if (yield from cursor.accept(after)) else ""
