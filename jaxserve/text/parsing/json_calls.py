"""Reads `{"name": "f", "arguments": {"k": 3}}`."""

import json

from jaxserve.text.parsing.arguments import CallWriter, quoted
from jaxserve.text.parsing.cursor import WHITESPACE, Cursor, Reading, Sink
from jaxserve.text.parsing.formats import CallFormat

_ARGUMENTS, _LABELS = ("arguments", "parameters"), ("type", "id")


def read_json(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[str | None]:
    """Without an opener, a key or a name that no call has shows that this is an answer in JSON."""
    if not (yield from cursor.accept("{")):
        return None
    name, arguments, ending, has_strays = None, None, None, False
    while True:
        yield from cursor.run_of(WHITESPACE + ",")
        keys = map(quoted, ("name", "type", *_ARGUMENTS)) if format.bare and not ending else '"'
        if not (yield from cursor.peek(*keys)):
            break
        key = string_in(written := (yield from json_text(cursor)))
        yield from cursor.run_of(WHITESPACE + ":")
        if key == "name" and name is None:
            names = (spell(each) for each in out.schemas for spell in (quoted, json.dumps)) if format.bare else '"'
            if not (yield from cursor.peek(*names)) or not (name := string_in((yield from json_text(cursor)))):
                return None
        elif ending and key not in _LABELS:  # The arguments were closed too early.
            out.write(f", {written}: ")
            yield from _copy_json(cursor, out.write)
            has_strays = True
        elif key not in _ARGUMENTS:
            has_strays |= key not in _LABELS and not ending
            yield from json_text(cursor)
        elif name and (yield from cursor.peek("{")):
            out.begin(name)
            has_strays = False
            if not (ending := (yield from _copy_json(cursor, out.write, keeps_ending=True))):
                return None
        else:
            text = yield from json_text(cursor)
            arguments = "{}" if text == "null" else string_in(text) or text  # Some models quote the whole object.
    if not (yield from cursor.accept("}")):
        return None
    if ending:
        return None if has_strays else ending
    if not name or (arguments is None and (has_strays or out.is_guided)):  # Strays may be its arguments.
        return None
    out.begin(name)
    arguments = "{}" if arguments is None else arguments.strip()
    out.write(arguments.removesuffix("}"))
    return "}" if arguments.endswith("}") else None


def json_text(cursor: Cursor) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_json(cursor, pieces.append)
    return "".join(pieces)


def string_in(text: str) -> str | None:
    try:
        return json.loads(text).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None


def _copy_json(cursor: Cursor, sink: Sink, *, keeps_ending: bool = False) -> Reading[str | None]:
    """Passes one JSON value on as it is written, but for escaping the line breaks and tabs in its strings.

    Gives the bracket or quote that ended it. No JSON has a `<` outside its strings, so that is left for the markup.
    """
    if not (yield from cursor.peek("{", "[", '"')):
        yield from cursor.until((",", "}", "<"), sink)
        return None
    depth, in_string = 0, False
    while (yield from cursor.until(tuple('"\\\n\t' if in_string else '"{}[]<'), sink)) not in (None, "<"):
        found = yield from cursor.character()
        in_string ^= found == '"'
        depth += (found in "{[") - (found in "}]")
        if not depth and not in_string:
            sink("" if keeps_ending else found)
            return found
        sink({"\n": r"\n", "\t": r"\t"}.get(found, found))
        if found == "\\":
            sink((yield from cursor.character()))
    return None
