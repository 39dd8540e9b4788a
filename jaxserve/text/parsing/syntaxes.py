"""The three ways in which a call's name and arguments are written. Each reader turns its way into JSON as it goes.

A reader gives whether the call was whole. The arguments of one that is cut short are left as a fragment, since closing
them would pass off half a value as all of it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxserve.text.parsing.cursor import WHITESPACE, Cursor, Reading, Sink
from jaxserve.text.parsing.formats import CallFormat
from jaxserve.text.parsing.values import ALL_TYPES, as_json, parameter_types

_STRING = frozenset({"string"})


class CallWriter(NamedTuple):
    schemas: Mapping[str, Mapping[str, Any]]
    begin: Sink  # takes the name; until then the text may still prove to be content
    write: Sink


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _write_value(read: Callable[[Sink], Reading[bool]], types: frozenset[str], write: Sink) -> Reading[bool]:
    """A string is streamed. Any other type is known only once its text has ended."""
    if types == _STRING:
        write('"')
        whole = yield from read(lambda text: write(_quoted(text)[1:-1]))
        write('"' * whole)
        return whole
    pieces: list[str] = []
    if whole := (yield from read(pieces.append)):
        write(as_json("".join(pieces), types))
    return whole


def read_tags(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    def read_value(sink: Sink) -> Reading[bool]:
        yield from cursor.accept("\n")
        while end := (yield from cursor.until(ends, sink)):
            yield from cursor.accept(end)
            spaces = yield from cursor.run_of(WHITESPACE)
            followers = (format.closer,) if "function" in end else ("<parameter=", "</function>", format.closer)
            if (yield from cursor.at_end()) or (yield from cursor.peek(*followers)):
                return True
            sink(end + spaces)  # The value only quotes the marker.
        return False

    ends = ("\n</parameter>", "</parameter>", "\n</function>")  # Models sometimes leave out the last </parameter>.
    if not (yield from cursor.accept("<function=")):
        return False
    name = (yield from cursor.text_until(">", "\n", "<")).strip()
    if not name or not (yield from cursor.accept(">")):
        return False
    out.begin(name)
    out.write("{")
    separator = ""
    while (yield from cursor.until(("<parameter=", "</function>", format.closer), lambda _: None)) == "<parameter=":
        yield from cursor.accept("<parameter=")
        key = (yield from cursor.text_until(">")).strip()
        yield from cursor.accept(">")
        out.write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        types = parameter_types(out.schemas.get(name, {}), key) or _STRING
        if not (yield from _write_value(read_value, types, out.write)):
            return False
    if not (yield from cursor.accept("</function>")) and (yield from cursor.at_end()):
        return False
    out.write("}")
    return True


def read_braces(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    def read_quoted(sink: Sink) -> Reading[bool]:
        yield from cursor.until((format.quote,), sink)
        return bool((yield from cursor.accept(format.quote)))

    def read_bare(sink: Sink) -> Reading[bool]:
        sink((yield from cursor.text_until(",", "}", "]", format.closer)).strip())
        return not (yield from cursor.at_end())

    if not (yield from cursor.accept("call:")):
        return False
    name = (yield from cursor.text_until("{", "\n", "<")).strip()
    if not name or not (yield from cursor.accept("{")):
        return False
    out.begin(name)
    out.write("{")
    open_brackets, separator = ["}"], ""  # A stack, not recursion: a reply may nest as deep as it likes.
    while open_brackets:
        yield from cursor.run_of(WHITESPACE + ",")
        if (yield from cursor.at_end()):
            return False
        if (yield from cursor.accept("}", "]")) or (yield from cursor.peek(format.closer)):
            out.write(open_brackets.pop())
            separator = ", "
            continue
        out.write(separator)
        separator, types = ", ", None
        if open_brackets[-1] == "}":
            key: list[str] = []
            if (yield from cursor.accept(format.quote)):
                yield from read_quoted(key.append)
            key.append((yield from cursor.text_until(":", "}", format.closer)).strip())
            yield from cursor.accept(":")
            yield from cursor.run_of(WHITESPACE)
            out.write(f"{_quoted(''.join(key))}: ")
            if len(open_brackets) == 1:
                types = parameter_types(out.schemas.get(name, {}), "".join(key))
        if (opened := (yield from cursor.accept("{", "[", format.quote))) in ("{", "["):
            out.write(opened)
            open_brackets.append("}" if opened == "{" else "]")
            separator = ""
        elif opened:
            types = types if types and "string" not in types else _STRING
            if not (yield from _write_value(read_quoted, types, out.write)):
                return False
        elif not (yield from _write_value(read_bare, types or ALL_TYPES, out.write)):
            return False
    return True


def read_json(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    def read_text() -> Reading[str]:
        pieces: list[str] = []
        yield from _copy_json(cursor, pieces.append)
        return "".join(pieces)

    if not (yield from cursor.accept("{")):
        return False
    name, arguments, streamed = None, "{}", None
    while True:
        yield from cursor.run_of(WHITESPACE + ",")
        if not (yield from cursor.peek('"')):
            break
        key = _string_in((yield from read_text()))
        yield from cursor.run_of(WHITESPACE + ":")
        if key == "name" and name is None:
            name = _string_in((yield from read_text()))
            if not name or (format.bare and name not in out.schemas):  # It is an answer in JSON.
                return False
        elif key not in ("arguments", "parameters") or streamed is not None:
            if format.bare and streamed is None and key != "type":
                return False
            yield from read_text()
        elif name and (yield from cursor.peek("{")):
            out.begin(name)
            streamed = yield from _copy_json(cursor, out.write)
        else:
            text = yield from read_text()
            arguments = "{}" if text == "null" else _string_in(text) or text  # Some models quote the whole object.
    closed = yield from cursor.accept("}")
    if streamed is None and closed and name:
        out.begin(name)
        out.write(arguments)
        return True
    return bool(streamed)


def _string_in(text: str) -> str | None:
    try:
        return json.loads(text).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None


def _copy_json(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Passes one JSON value on as it is written."""
    if not (yield from cursor.peek("{", "[", '"')):
        return bool((yield from cursor.until((",", "}"), sink)))
    depth, in_string = 0, False
    while (yield from cursor.until(('"', "\\") if in_string else ('"', "{", "}", "[", "]"), sink)):
        sink(found := (yield from cursor.character()))
        if found == "\\":
            sink((yield from cursor.character()))
        in_string ^= found == '"'
        depth += (found in "{[") - (found in "}]")
        if not depth and not in_string:
            return True
    return False


READERS = {"tags": read_tags, "braces": read_braces, "json": read_json}
