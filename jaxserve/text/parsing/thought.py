"""Separates a reply's thought from its answer. Replies, streams and the gate in front of a grammar all use this."""

import dataclasses
from typing import Literal

from jaxserve.text.parsing.cursor import Cursor, Reading
from jaxserve.text.parsing.formats import ThoughtFormat

# Where a prompt leaves off: with no marker in the model's turn; right after an opener; further into a thought; right
# after a closer; or in an answer that is to be continued.
Start = Literal["fresh", "opened", "thinking", "closed", "answering"]


@dataclasses.dataclass(frozen=True)
class Thinking:
    format: ThoughtFormat
    start: Start
    call_beginnings: tuple[str, ...] = ()  # A call also ends a thought.


def start_after(turn: str, format: ThoughtFormat, *, continues_message: bool) -> Start:
    """`turn` is the end of the prompt, from where the model's own turn begins."""
    opened, closed = turn.rfind(format.opener), turn.rfind(format.closer)
    if opened > closed and not (closed >= 0 and turn[closed + len(format.closer) : opened].strip("\n")):
        thought = turn[opened + len(format.opener) :].removeprefix(format.label)
        return "thinking" if thought.strip("\n") else "opened"
    if closed >= 0:
        return "answering" if turn[closed + len(format.closer) :].strip("\n") else "closed"
    return "answering" if continues_message else "fresh"


class ThoughtSplitter:
    def __init__(self, thinking: Thinking) -> None:
        self.in_thought = thinking.start in ("opened", "thinking")
        self._thinking, self._state = thinking, thinking.start
        self._in_label = False
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._cursor = Cursor(lambda cursor: self._parse(cursor, thinking))

    @property
    def is_reasoning(self) -> bool:
        """A token is reasoning if this holds before and after it, which leaves out the markers and the label."""
        return self.in_thought and not self._in_label

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Gives the new reasoning, and the new answer, which still holds any tool calls."""
        self._cursor.feed(text, last=last)
        split = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return split

    def fork(self) -> "ThoughtSplitter":
        """A copy that finds the same markers from here on. It forgets newlines that are being held back."""
        start: Start = "fresh" if self._in_label else self._state
        forked = ThoughtSplitter(dataclasses.replace(self._thinking, start=start))
        forked.feed(self._thinking.format.opener * self._in_label + self._cursor.unread)
        return forked

    def _parse(self, cursor: Cursor, thinking: Thinking) -> Reading[None]:
        format = thinking.format
        enders = (format.closer, *thinking.call_beginnings)
        while self._state != "answering":
            newlines = "" if self._state == "thinking" else (yield from cursor.run_of("\n"))
            if self.in_thought:
                ender, _ = yield from cursor.lines_until(enders, self._reasoning.append)
                if ender is None:
                    return
                self.in_thought = False
                self._state = "closed" if (yield from cursor.accept(format.closer)) else "answering"
            elif (marker := (yield from cursor.accept(format.opener, format.closer))) == format.opener:
                self.in_thought, self._in_label, self._state = True, True, "opened"
                yield from cursor.accept(format.label)
                self._in_label = False
            elif marker:  # A closer with nothing to close.
                self._state = "closed"
            else:
                self._answer.append(newlines if self._state == "fresh" else "")
                self._state = "answering"
        yield from cursor.until((), self._answer.append)
