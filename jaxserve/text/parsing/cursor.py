"""Lets a parser be written as if it had the whole text: each reading method is a generator that waits for more.

No method decides anything before the text that could change the decision has come. So any chunking parses alike, and
nothing that was emitted is taken back. Text is looked at a bounded number of times, so parsing is linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"


class Cursor:
    def __init__(self, parse: Callable[["Cursor"], Reading[None]]) -> None:
        self.ended = self.is_cut = False
        self.ran_out = False  # Set when the end of the text, and not the text itself, has decided something.
        self.position = 0  # characters consumed
        self.recording: list[str] | None = None  # While it is a list, it gets all that is consumed.
        self._text, self._at = "", 0
        self._parser = parse(self)

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> None:
        """`is_cut` says that the model did not choose to end here."""
        self._text, self._at, self.ended, self.is_cut = self._text[self._at :] + text, 0, last, is_cut
        next(self._parser, None)

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def at_cut(self) -> Reading[bool]:
        return (yield from self.at_end()) and self.is_cut

    def looking_ahead(self, reading: Reading[T]) -> Reading[T]:
        """Runs the reading, and then puts back what it consumed."""
        self.recording = consumed = list[str]()
        found = yield from reading
        self.recording, text = None, "".join(consumed)
        self._text, self._at, self.position = text + self.unread, 0, self.position - len(text)
        return found

    def peek(self, *options: str) -> Reading[str | None]:
        """The option that comes next, if any. None may be the start of another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._at):
                    return option
            could_start = self._could_start(options, self._at)
            if self.ended or not could_start:
                self.ran_out |= could_start
                return None
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        if found := (yield from self.peek(*options)):
            self._consume(self._at + len(found))
        return found

    def character(self) -> Reading[str]:
        return "" if (yield from self.at_end()) else self._consume(self._at + 1)

    def run_of(self, characters: str) -> Reading[str]:
        run = []
        while not (yield from self.at_end()) and self._text[self._at] in characters:
            run.append(self._consume(self._at + 1))
        return "".join(run)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes text on up to the first marker, which it gives but does not consume; or to the end."""
        while True:
            found, end = _any_of(markers).search(self._text, self._at), len(self._text)
            if not self.ended:  # Stop short of a marker that may have begun, even if another lies whole inside it.
                nearest = max(self._at, end - max(map(len, markers), default=0))
                end = next(
                    (
                        at
                        for at in range(nearest, found.start() + 1 if found else end)
                        if self._could_start(markers, at)
                    ),
                    end,
                )
            if found and found.start() < end:
                sink(self._consume(found.start()))
                return found[0]
            sink(self._consume(end))
            if self.ended:
                self.ran_out = True
                return None
            yield

    def text_until(self, *markers: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.until(markers, pieces.append)
        return "".join(pieces)

    def lines_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[tuple[str | None, str]]:
        """Like `until`, but the newlines that touch the marker are given back with it, not passed on."""
        while (found := (yield from self.until((*markers, "\n"), sink))) == "\n":
            newlines = yield from self.run_of("\n")
            if found := (yield from self.peek(*markers)):
                return found, newlines
            sink(newlines)
        return found, ""

    def _could_start(self, options: tuple[str, ...], at: int) -> bool:
        left = len(self._text) - at
        return any(left < len(option) and option.startswith(self._text[at:]) for option in options)

    def _consume(self, end: int) -> str:
        consumed, self._at = self._text[self._at : end], end
        self.position += len(consumed)
        if self.recording is not None:
            self.recording.append(consumed)
        return consumed


@functools.lru_cache(64)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
