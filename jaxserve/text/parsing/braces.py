"""Reads `call:f{k:3}`, in which keys are bare and strings stand between two of the format's quotes."""

import functools

from jaxserve.text.grammar.values import COLON_KEY
from jaxserve.text.parsing.arguments import TEXT, CallWriter, quoted, read_name, write_value
from jaxserve.text.parsing.cursor import WHITESPACE, Cursor, Reading, Sink
from jaxserve.text.parsing.formats import CallFormat
from jaxserve.text.parsing.json_calls import json_text, string_in
from jaxserve.text.parsing.values import Expected, as_json


def read_braces(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[str | None]:
    if not (name := (yield from read_name(cursor, "call:", "{"))):
        return None
    parameters = out.parameters(name)
    colon_keys = sorted(filter(COLON_KEY.fullmatch, parameters.names), reverse=True)  # the longer first
    out.begin(name)
    out.write("{")
    open_brackets, separator = ["}"], ""  # A stack, not recursion: a reply may nest as deep as it likes.
    while True:
        has_comma = "," in (yield from cursor.run_of(WHITESPACE + ","))
        if (yield from cursor.accept(open_brackets[-1])):
            if len(open_brackets) == 1:
                return "}"
            out.write(open_brackets.pop())
            separator = ", "
            continue
        if (separator and not has_comma) or (yield from cursor.peek("}", "]", format.closer)):
            return None
        out.write(separator)
        separator, expected = ", ", None
        if open_brackets[-1] == "}":
            if (key := (yield from _key(cursor, format, colon_keys, out.write))) is None:
                return None
            expected = parameters.expected(key) if len(open_brackets) == 1 else None
        if opened := (yield from cursor.accept("{", "[")):
            out.write(opened)
            open_brackets.append("}" if opened == "{" else "]")
            separator = ""
        elif (yield from cursor.peek(format.quote, '"')):
            expected = expected if expected and "string" not in expected.types else TEXT
            if not (yield from write_value(functools.partial(_string, cursor, format), expected, out.write)):
                return None
        else:
            word = (yield from cursor.text_until(",", "}", "]", *format.markers)).strip()
            if not word or (yield from cursor.at_end()):
                return None
            out.write(word if word == "null" else as_json(word, expected or Expected()))  # whatever the schema says


def _string(cursor: Cursor, format: CallFormat, sink: Sink) -> Reading[bool]:
    """Models sometimes write JSON's quotes in place of their own."""
    if (yield from cursor.accept(format.quote)):
        yield from cursor.until((format.quote,), sink)
        return bool((yield from cursor.accept(format.quote)))
    text = string_in((yield from json_text(cursor)))
    sink(text or "")
    return text is not None


def _key(cursor: Cursor, format: CallFormat, colon_keys: list[str], write: Sink) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from cursor.peek(format.quote, '"')):
        is_whole = yield from _string(cursor, format, pieces.append)
    else:
        for candidate in colon_keys:
            if not pieces and (yield from cursor.peek(f"{candidate}:")):
                pieces.append((yield from cursor.accept(candidate)) or "")
        pieces.append((yield from cursor.text_until(":", ",", "}", *format.markers)).strip())
        is_whole = any(pieces)
    yield from cursor.run_of(WHITESPACE)
    write(quoted(key := "".join(pieces)) if is_whole else "")
    if not (is_whole and (yield from cursor.accept(":"))):
        return None
    write(": ")
    yield from cursor.run_of(WHITESPACE)
    return key
