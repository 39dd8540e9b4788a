"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.may_stop = True
        self.found: str | None = None
        self.shown_until = 0  # where in the answer the text ends, once a stop string is found

    def feed(self, piece: str, position: int, *, last: bool = False) -> str:
        """Gives the text that is now safe to show. `position` is where in the answer the piece ends."""
        if self.found is not None or not self._stops:
            return "" if self._stops else piece
        text, matches = self._held + piece, []
        for stop in self._stops if self.may_stop else ():
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))  # It must end in this piece.
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            end, start, self.found = min(matches)
            safe = end if self._keep_stop else start
            self.shown_until = position - len(text) + safe
        else:
            safe = min((_start_of_partial(text, stop) for stop in self._stops if not last), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0 and not stop.startswith(text[start:]):
        start += 1
    return len(text) if start < 0 else start
