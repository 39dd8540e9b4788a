"""Keeps the items of an array, or the keys of an object, from repeating, which no grammar can do.

It follows the reply's text inside such a list, and bans the tokens that would finish a repeat or leave no other way on.
"""

import bisect
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxserve.text.grammar.shapes import identity
from jaxserve.text.grammar.values import BRACES_PROBE, JSON_PROBE

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPACES = b" \t\r\n"
_PROBES = (JSON_PROBE + BRACES_PROBE).encode()
_ENDINGS = [bytes([byte]) for byte in b'",:]}' + _SPACES + _PROBES]
_LONGEST_ENDING = 4  # bytes in a token that only closes things


class Spellings:
    """The vocabulary in the order of its bytes, so that the tokens with one beginning are together."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.tokenizer = tokenizer
        texts = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        self._tokens = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = sorted(texts)
        self.singles = {text: token for token, text in enumerate(texts) if len(text) == 1}

    def by_bytes(self, text: bytes) -> list[int]:
        return [self.singles.get(text[at : at + 1], self.tokenizer.eos_token) for at in range(len(text))]

    def has_beginning(self, text: bytes) -> bool:
        at = bisect.bisect_left(self._texts, text)
        return at < len(self._texts) and self._texts[at].startswith(text)

    def tokens(self, text: bytes, *, or_longer: bool = False) -> list[int]:
        last = text + b"\xff" * 256 * or_longer
        return self._tokens[bisect.bisect_left(self._texts, text) : bisect.bisect_right(self._texts, last)]


class _List(NamedTuple):
    must_differ: bool
    start: int | None  # of the item or key that is being written
    seen: frozenset[Any] = frozenset()
    spellings: tuple[bytes, ...] = ()  # sorted


class _Place(NamedTuple):
    quote: bytes = b""  # Gemma's, or else empty for JSON
    lists: tuple[_List, ...] = ()
    text: bytes = b""  # since the outermost item began, without the spaces between words
    in_string: bool = False
    is_escaped: bool = False

    def after(self, text: bytes) -> "_Place | None":
        """None if the text repeats something."""
        place: _Place | None = self
        for byte in text:
            place = place._after(bytes([byte])) if place and place.lists else place
        return place

    def opened(self, *, must_differ: bool) -> "_Place":
        return self._replace(lists=(*self.lists, _List(must_differ, len(self.text))))

    @property
    def is_at_risk(self) -> bool:
        return next(self.next_bytes(), None) is not None

    def next_bytes(self) -> Iterator[bytes]:
        """Those that go on in the way of an earlier item. It is empty for one that is the same so far."""
        for each in self.lists:
            item = self.text[each.start :]
            at = len(each.spellings) if each.start is None else bisect.bisect_left(each.spellings, item)
            while at < len(each.spellings) and each.spellings[at].startswith(item):
                yield (byte := each.spellings[at][len(item) : len(item) + 1])
                at = bisect.bisect_left(each.spellings, item + byte + b"\xff") if byte else at + 1

    def _after(self, byte: bytes) -> "_Place | None":
        is_quote = (self.text + byte).endswith(self.quote or b'"') and not self.is_escaped
        if self.in_string or is_quote:
            is_escaped = byte == b"\\" and not self.quote and not self.is_escaped
            place = self._replace(text=self.text + byte, in_string=self.in_string != is_quote, is_escaped=is_escaped)
            return place if place.in_string else place._item_ended()
        is_in_bare_key = self.quote and byte == b" "
        ended = self._item_ended() if byte in b",:]}" + _SPACES and not is_in_bare_key else self
        if ended is None or byte in _PROBES:
            return None
        if byte in _SPACES and not is_in_bare_key:
            return ended
        place, (*outer, inner) = ended._replace(text=ended.text + byte), ended.lists
        if byte == b",":
            text = place.text if outer else b""
            return place._replace(text=text, lists=(*outer, inner._replace(start=len(text))))
        if byte in b"]}":
            return place._replace(lists=tuple(outer))._item_ended() if outer else _Place()
        return place.opened(must_differ=False) if byte in b"[{" else place

    def _item_ended(self) -> "_Place | None":
        *outer, inner = self.lists
        if not inner.must_differ or inner.start is None or not (item := self.text[inner.start :]):
            return self
        if (value := self._identity(item)) in inner.seen:
            return None
        return self._replace(
            lists=(*outer, _List(True, None, inner.seen | {value}, tuple(sorted((*inner.spellings, item)))))
        )

    def _identity(self, item: bytes) -> Any:
        text = item.decode(errors="replace")
        if self.quote:
            pieces = text.split(self.quote.decode())
            pieces[::2] = [
                re.sub(r"(?<=[{,])([^{}\[\],]+)(?=:)", lambda key: json.dumps(key[0]), p) for p in pieces[::2]
            ]
            pieces[1::2] = map(json.dumps, pieces[1::2])
            text = "".join(pieces)
        try:
            return identity(json.loads(text))
        except (ValueError, OverflowError, RecursionError):  # a bare key, or a token that the grammar forbids anyway
            return identity(text)


@dataclasses.dataclass
class Distinct:
    """Copy one to fork it."""

    spellings: Spellings
    quote: str  # of the strings in braces
    place: _Place | None = _Place()  # None once something has been repeated
    _dead_ends: set[_Place] = dataclasses.field(default_factory=set)

    def advance(self, matcher: "LLMatcher", token: int) -> None:
        """Before the matcher has taken the token."""
        text = self.spellings.tokenizer.decode_bytes([token])
        for at, byte in enumerate(text, start=1):
            if (place := self.place) is None:
                return
            probes = _PROBES if byte in b"[{" and not place.in_string else b""
            allowed = [chr(probe) for probe in probes if self._allows(matcher, [], text[:at] + bytes([probe]))]
            if len(allowed) == 1:  # A string would allow both.
                quote = self.quote.encode() * (allowed == [BRACES_PROBE])
                self.place = place._replace(quote=quote, text=place.text + bytes([byte])).opened(must_differ=True)
                self._dead_ends = set()
            else:
                self.place = place.after(bytes([byte]))

    def banned(self, matcher: "LLMatcher") -> list[int]:
        banned: list[int] = []
        waiting = [(b"", self.place)] if self.place and self.place.lists else []
        while waiting:
            text, place = waiting.pop()
            is_between_items = text and all(each.start is None for each in place.lists)
            for step in {b","} if is_between_items else {*place.next_bytes(), *_ENDINGS, place.quote} - {b""}:
                if not self.spellings.has_beginning(longer := text + step):
                    continue
                if (after := place.after(step)) is None:
                    banned += self.spellings.tokens(longer, or_longer=True)
                elif after.lists and (after != place or longer == b" "):
                    if (is_at_risk := after.is_at_risk) and (tokens := self.spellings.tokens(longer)):
                        banned += tokens * self._is_dead_end(matcher, tokens[0], after)
                    if is_at_risk or (len(longer) < _LONGEST_ENDING and not after.in_string):
                        waiting.append((longer, after))
        return banned

    def _allows(self, matcher: "LLMatcher", path: list[int], text: bytes) -> bool:
        tokens = path + self.spellings.by_bytes(text)
        return matcher.validate_tokens(tokens) == len(tokens)

    def _is_dead_end(self, matcher: "LLMatcher", token: int, start: _Place) -> bool:
        """Whether all that the grammar allows after the token ends in a repeat."""
        if not matcher.validate_tokens([token]):
            return False
        waiting, reached = [([token], start)], {start}
        while waiting:
            path, place = waiting.pop()
            for step, tokens in self._steps(matcher, path) if place not in self._dead_ends else ():
                if (after := place.after(step)) is None or after in reached:
                    continue
                if not after.is_at_risk:
                    return False
                reached.add(after)
                waiting.append((path + tokens, after))
        self._dead_ends |= reached
        return True

    def _steps(self, matcher: "LLMatcher", path: list[int]) -> Iterator[tuple[bytes, list[int]]]:
        """What may follow. In free text or a number the first few settle it, without the cost of a mask."""
        spellings, quote = self.spellings, self.quote.encode()
        for step in (b"9", b"z", b"8", b"q"):
            if self._allows(matcher, path, step):
                yield step, spellings.by_bytes(step)
        matcher.consume_tokens(path)
        forced = matcher.compute_ff_bytes().partition(b"\xff")[0]  # The mask would have only their usual tokens.
        mask = b"" if forced else matcher.compute_bitmask()
        matcher.rollback(len(path))
        if forced:
            yield forced, spellings.by_bytes(forced)
            return
        steps = [*spellings.singles.items(), *((quote, token) for token in (spellings.tokens(quote) if quote else ()))]
        yield from ((step, [token]) for step, token in steps if mask[token >> 3] >> (token & 7) & 1)
