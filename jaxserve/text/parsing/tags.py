"""Reads `<function=f><parameter=k>v</parameter></function>`. A value has no escapes, and may quote any tag."""

import functools

from jaxserve.text.parsing.arguments import TEXT, CallWriter, quoted, read_name, write_value
from jaxserve.text.parsing.cursor import WHITESPACE, Cursor, Reading, Sink
from jaxserve.text.parsing.formats import VALUE_END, CallFormat

_OPEN, _CLOSE, _FUNCTION, _END_FUNCTION = "<parameter=", "</parameter>", "<function=", "</function>"
# The last two end a value only where the model has left out its closing tag, which garbles the call.
_ENDINGS = (f"\n{_CLOSE}", _CLOSE, f"\n{_END_FUNCTION}", f"\n{_OPEN}")


def read_tags(cursor: Cursor, format: CallFormat, out: CallWriter) -> Reading[str | None]:
    if not (name := (yield from read_name(cursor, _FUNCTION, ">"))):
        return None
    out.begin(name)
    out.write("{")
    parameters, separator, is_clean = out.parameters(name), "", True
    unseen = parameters.names
    values = _Values(cursor, format, unseen)
    read = functools.partial(_guided_value, cursor) if out.is_guided else values.read
    while True:
        stray = yield from cursor.text_until(_OPEN, _END_FUNCTION, format.closer)
        if (yield from cursor.at_cut()):
            return None
        if stray.strip():
            out.stray(stray.strip("\n"))
            is_clean = False
        if not (yield from cursor.accept(_OPEN)):
            break
        key = yield from cursor.text_until(">\n" if out.is_guided else ">")
        if not (yield from cursor.accept(">")):
            return None
        yield from cursor.accept("\n")
        if not out.is_guided:
            unseen.discard(key := key.strip())
            is_clean &= "\n" not in key and "<" not in key
        out.write(f"{separator}{quoted(key)}: ")
        separator = ", "
        if not (yield from write_value(read, parameters.expected(key) or TEXT, out.write)):
            return None
    if not (yield from cursor.accept(_END_FUNCTION)):
        return None
    yield from cursor.run_of(WHITESPACE)
    is_closed = yield from cursor.peek(format.closer)
    may_be_quoted = not is_closed and cursor.is_cut and format.closer.startswith(cursor.unread) and separator
    return "}" if is_clean and values.are_closed and (out.is_guided or not may_be_quoted) else None


def _guided_value(cursor: Cursor, sink: Sink) -> Reading[bool]:
    end = yield from cursor.until((f"\n{VALUE_END}", VALUE_END), sink)
    return bool(end and (yield from cursor.accept(end)))


class _Values:
    def __init__(self, cursor: Cursor, format: CallFormat, unseen: set[str]) -> None:
        self._cursor, self._format, self._unseen = cursor, format, unseen
        self._followers = (_OPEN, _END_FUNCTION, format.closer)
        self._goes_on_until = 0
        self.are_closed = True

    def read(self, sink: Sink) -> Reading[bool]:
        cursor, open_quotations = self._cursor, 0
        while tag := (yield from cursor.until((*_ENDINGS, _FUNCTION, _END_FUNCTION), sink)):
            may_end = tag in _ENDINGS and cursor.position >= self._goes_on_until
            ends = may_end and (yield from cursor.looking_ahead(self._ends_at(tag, quotes_call=open_quotations > 0)))
            if not ends or _CLOSE in tag:
                yield from cursor.accept(tag)
            if ends:
                self.are_closed &= _CLOSE in tag
                return True
            sink(tag)
            open_quotations = max(open_quotations + (tag == _FUNCTION) - (_END_FUNCTION in tag), 0)
        return False

    def _ends_at(self, tag: str, *, quotes_call: bool) -> Reading[bool]:
        cursor, closer = self._cursor, self._format.closer
        yield from cursor.accept(tag)
        if _OPEN in tag:
            return not quotes_call and bool((yield from cursor.peek(*(f"{key}>" for key in self._unseen))))
        yield from cursor.run_of(WHITESPACE)
        if (yield from cursor.at_end()):
            return True
        follower = yield from cursor.peek(*(self._followers if _CLOSE in tag else (closer,)))
        if follower is None or (follower == _OPEN and not quotes_call):
            return follower is not None
        yield from cursor.accept(_END_FUNCTION)
        yield from cursor.run_of(WHITESPACE)
        is_closed = bool((yield from cursor.accept(closer)))
        yield from cursor.run_of(WHITESPACE)
        markup = (*self._format.beginnings, closer)
        only_markup_follows = bool((yield from cursor.peek(*markup))) or any(
            each.startswith(cursor.unread) for each in markup
        )
        if (yield from self._closes_again(to_the_end=quotes_call)):
            return False
        # Where the reply was cut, the rest shows nothing. Then only an ending as the template writes it is believed.
        looks_real = not quotes_call and (only_markup_follows or (is_closed and tag.startswith("\n")))
        return looks_real or not (yield from cursor.at_cut())

    def _closes_again(self, *, to_the_end: bool) -> Reading[bool]:
        """Whether a parameter that was never opened is closed, before the next call or the end."""
        cursor, depth = self._cursor, 0
        tags = (_OPEN, _CLOSE, *(() if to_the_end else self._format.beginnings))
        while (tag := (yield from cursor.until(tags, len))) in (_OPEN, _CLOSE):
            position = cursor.position
            yield from cursor.accept(_OPEN, _CLOSE)
            yield from cursor.run_of(WHITESPACE)
            if tag == _CLOSE and not depth and (yield from cursor.peek(*self._followers)):
                self._goes_on_until = position - len("\n")
                return True
            depth = max(depth + (1 if tag == _OPEN else -1), 0)
        return False
