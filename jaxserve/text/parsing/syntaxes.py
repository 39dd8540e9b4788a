"""The three ways in which a call's name and arguments are written. Each reader turns its way into JSON as it goes.

A reader gives whether the call was whole. The arguments of one that is cut short are left as a fragment, since closing
them would pass off half a value as all of it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxserve.text.parsing.cursor import WHITESPACE, Cursor, Reading, Sink
from jaxserve.text.parsing.formats import CallFormat
from jaxserve.text.parsing.values import Expected, as_json, expected_of, parameter_names

_STRING = Expected(frozenset({"string"}))
_NEXT_PARAMETER = "\n<parameter="


class CallWriter(NamedTuple):
    schemas: Mapping[str, Mapping[str, Any]]
    begin: Sink  # takes the name; until then the text may still prove to be content
    write: Sink
    stray: Sink  # takes text inside a call that is no part of its syntax


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _write_value(read: Callable[[Sink], Reading[bool]], expected: Expected, write: Sink) -> Reading[bool]:
    """A string is streamed. Any other type is known only once its text has ended."""
    if expected.types == _STRING.types:
        write('"')
        whole = yield from read(lambda text: write(_quoted(text)[1:-1]))
        write('"' * whole)
        return whole
    pieces: list[str] = []
    if whole := (yield from read(pieces.append)):
        write(as_json("".join(pieces), expected))
    return whole


def _read_name(cursor: Cursor, before: str, after: str) -> Reading[str]:
    """Empty unless a name stands between the two."""
    if not (yield from cursor.accept(before)):
        return ""
    name = yield from cursor.text_until(after, "\n", "<")
    return name.strip() if (yield from cursor.accept(after)) else ""


def read_tags(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    def read_value(sink: Sink) -> Reading[bool]:
        """Models sometimes leave out a </parameter>, and a value may quote any of the tags."""
        yield from cursor.accept("\n")
        while end := (
            yield from cursor.until(("\n</parameter>", "</parameter>", "\n</function>", _NEXT_PARAMETER), sink)
        ):
            if end == _NEXT_PARAMETER and (yield from cursor.peek(*(f"{end}{key}>" for key in unseen))):
                return True
            yield from cursor.accept(end)
            spaces = yield from cursor.run_of(WHITESPACE)
            followers = (format.closer,) if "function" in end else ("<parameter=", "</function>", format.closer)
            if end != _NEXT_PARAMETER and ((yield from cursor.at_end()) or (yield from cursor.peek(*followers))):
                return True
            sink(end + spaces)
        return False

    if not (name := (yield from _read_name(cursor, "<function=", ">"))):
        return False
    out.begin(name)
    out.write("{")
    schema, separator, is_clean = out.schemas.get(name, {}), "", True
    unseen = parameter_names(schema)
    while True:
        if (stray := (yield from cursor.text_until("<parameter=", "</function>", format.closer))).strip():
            out.stray(stray.strip("\n"))
            is_clean = False
        if not (yield from cursor.accept("<parameter=")):
            break
        unseen.discard(key := (yield from cursor.text_until(">")).strip())
        yield from cursor.accept(">")
        out.write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        if not (yield from _write_value(read_value, expected_of(schema, key) or _STRING, out.write)):
            return False
    if not (yield from cursor.accept("</function>")) and (yield from cursor.at_end()):
        return False
    out.write("}")
    return is_clean


def read_braces(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    def read_quoted(sink: Sink) -> Reading[bool]:
        yield from cursor.until((format.quote,), sink)
        return bool((yield from cursor.accept(format.quote)))

    def read_bare(sink: Sink) -> Reading[bool]:
        sink((yield from cursor.text_until(",", "}", "]", format.closer)).strip())
        return not (yield from cursor.at_end())

    def read_json_string(sink: Sink) -> Reading[bool]:
        text = yield from _json_text(cursor)
        sink(_string_in(text) or text.strip('"'))
        return not (yield from cursor.at_end())

    if not (name := (yield from _read_name(cursor, "call:", "{"))):
        return False
    schema = out.schemas.get(name, {})
    keys_with_colons = [key for key in parameter_names(schema) if ":" in key]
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
        separator, expected = ", ", None
        if open_brackets[-1] == "}":
            key: list[str] = []
            if (yield from cursor.accept(format.quote)):
                yield from read_quoted(key.append)
            for candidate in sorted(keys_with_colons, reverse=True):
                key.append("" if any(key) else (yield from cursor.accept(candidate)) or "")
            key.append((yield from cursor.text_until(":", "}", format.closer)).strip())
            yield from cursor.accept(":")
            yield from cursor.run_of(WHITESPACE)
            out.write(f"{_quoted(''.join(key))}: ")
            if len(open_brackets) == 1:
                expected = expected_of(schema, "".join(key))
        if (opened := (yield from cursor.accept("{", "[", format.quote))) in ("{", "["):
            out.write(opened)
            open_brackets.append("}" if opened == "{" else "]")
            separator = ""
            continue
        if opened or (yield from cursor.peek('"')):
            read = read_quoted if opened else read_json_string
            expected = expected if expected and "string" not in expected.types else _STRING
        else:  # A bare null is one, whatever the schema says.
            read, expected = read_bare, Expected((expected or Expected()).types | {"null"})
        if not (yield from _write_value(read, expected, out.write)):
            return False
    return True


def read_json(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[bool]:
    if not (yield from cursor.accept("{")):
        return False
    name, arguments, streamed, has_strays = None, None, None, False
    while True:
        yield from cursor.run_of(WHITESPACE + ",")
        if not (yield from cursor.peek('"')):
            break
        key = _string_in((yield from _json_text(cursor)))
        yield from cursor.run_of(WHITESPACE + ":")
        if key == "name" and name is None:
            name = _string_in((yield from _json_text(cursor)))
            if not name or (format.bare and name not in out.schemas):  # It is an answer in JSON.
                return False
        elif key not in ("arguments", "parameters") or streamed is not None:
            if format.bare and streamed is None and key != "type":
                return False
            has_strays |= key != "type"
            yield from _json_text(cursor)
        elif name and (yield from cursor.peek("{")):
            out.begin(name)
            streamed = yield from _copy_json(cursor, out.write)
        else:
            text = yield from _json_text(cursor)
            arguments = "{}" if text == "null" else _string_in(text) or text  # Some models quote the whole object.
    closed = yield from cursor.accept("}")
    if streamed is None and closed and name and not (has_strays and arguments is None):  # Or they would be lost.
        out.begin(name)
        out.write("{}" if arguments is None else arguments)
        return True
    return bool(streamed)


def _json_text(cursor: Cursor) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_json(cursor, pieces.append)
    return "".join(pieces)


def _string_in(text: str) -> str | None:
    try:
        return json.loads(text).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None


def _copy_json(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Passes one JSON value on as it is written, but for escaping the line breaks and tabs in its strings."""
    if not (yield from cursor.peek("{", "[", '"')):
        return bool((yield from cursor.until((",", "}"), sink)))
    depth, in_string = 0, False
    while (yield from cursor.until(('"', "\\", "\n", "\t") if in_string else ('"', "{", "}", "[", "]"), sink)):
        found = yield from cursor.character()
        sink({"\n": r"\n", "\t": r"\t"}.get(found, found))
        if found == "\\":
            sink((yield from cursor.character()))
        in_string ^= found == '"'
        depth += (found in "{[") - (found in "}]")
        if not depth and not in_string:
            return True
    return False


READERS = {"tags": read_tags, "braces": read_braces, "json": read_json}
