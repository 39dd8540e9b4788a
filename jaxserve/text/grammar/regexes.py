"""Reads a schema's `pattern` into a tree.

JSON Schema's dialect is ECMA 262, but Python's validators and pydantic read `\\d`, `\\w`, `\\s` and `.` more widely. A
set of characters so has both readings, each as a class in the syntax of Rust's regexes, which llguidance takes.
"""

import dataclasses
import re

from jaxserve.text.grammar.lark import UnenforceableError
from jaxserve.text.salts import salted_cache

_SPACES = r"\t-\r \xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
_SHORTHANDS = {
    "d": ("0-9", r"\p{Nd}"),
    "w": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
    "s": (_SPACES + r"\x{feff}", _SPACES + r"\x1c-\x1f\x85"),
}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "0": "\0"}
_EVERYTHING = r"\x00-\x{10ffff}"


@dataclasses.dataclass(frozen=True)
class Characters:
    ecma: str
    unicode: str
    ignores_case: bool = False


@dataclasses.dataclass(frozen=True)
class Choice:
    branches: tuple[tuple["Node", ...], ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclasses.dataclass(frozen=True)
class Anchor:
    is_start: bool


@dataclasses.dataclass(frozen=True)
class Lookahead:
    node: Choice
    is_negative: bool


Node = str | Characters | Choice | Repeat | Anchor | Lookahead  # A string is one character.


def escaped(character: str) -> str:
    return character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):x}}}"


@salted_cache(256)
def parse_regex(source: str) -> Choice:
    reader = _Reader(source)
    tree = reader.choice("")
    if reader.at < len(source):
        raise reader.refusal("an unmatched bracket")
    return tree


class _Reader:
    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0

    def refusal(self, what: str) -> UnenforceableError:
        return UnenforceableError(f"{what} in the pattern {self.source[:100]!r}")

    def choice(self, flags: str) -> Choice:
        branches: list[list[Node]] = [[]]
        while self.at < len(self.source) and self.source[self.at] != ")":
            if self._take(r"\|"):
                branches.append([])
            elif found := self._take(r"\(\?([isu]+)\)"):
                flags += found[1]
            else:
                branches[-1].append(self._repeated(self._atom(flags)))
        return Choice(tuple(map(tuple, branches)))

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL | re.ASCII).match(self.source, self.at):
            self.at = found.end()
        return found

    def _repeated(self, node: Node) -> Node:
        if found := self._take(r"([*+?])\??"):
            return Repeat(node, int(found[1] == "+"), 1 if found[1] == "?" else None)
        if found := self._take(r"\{(\d{1,9})(,?)(\d{0,9})\}\??"):
            return Repeat(node, int(found[1]), int(found[3]) if found[3] else None if found[2] else int(found[1]))
        return node

    def _atom(self, flags: str) -> Node:
        if found := self._take(r"\^|\$|\\[AZz]"):
            return Anchor(found[0] in ("^", r"\A"))
        if found := self._take(r"\((?:\?([=!])|\?([isu]*):|\?P?<\w+>|(?!\?))"):
            group = self.choice(flags + (found[2] or ""))
            if not self._take(r"\)"):
                raise self.refusal("an unmatched bracket")
            return Lookahead(group, found[1] == "!") if found[1] else group
        if found := self._take(r"\(\?.{0,2}|\\[bB]|[*+?]|\{\d*,?\d+,?\}"):
            raise self.refusal(found[0])
        if self._take(r"\."):
            dots = (f"[{_EVERYTHING}]",) * 2 if "s" in flags else (r"[^\n\r\x{2028}\x{2029}]", r"[^\n]")
            return Characters(dots[0], dots[1])
        atom = self._class() if self._take(r"\[") else self._character()
        if "i" not in flags:
            return atom
        return Characters(*_readings(atom), ignores_case=True)

    def _class(self) -> Characters:
        negation, members = "^" if self._take(r"\^") else "", []
        while not self._take(r"\]"):
            if found := self._take(r"\[:\w+:\]|&&"):  # Dialects disagree on what these mean.
                raise self.refusal(found[0])
            member = "\b" if self._take(r"\\b") else self._character()
            if isinstance(member, str) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                span = f"[{escaped(member)}-{_readings(self._character())[0][1:-1]}]"
                member = Characters(span, span)
            members.append(_readings(member))
        members = members or [(f"[^{_EVERYTHING}]",) * 2]
        ecma, unicode = (f"[{negation}{''.join(reading)}]" for reading in zip(*members, strict=True))
        return Characters(ecma, unicode)

    def _character(self) -> str | Characters:
        if found := self._take(r"[^\\]|\\[^0-9A-Za-z]"):
            return found[0][-1]
        if found := self._take(r"\\([dDwWsS])"):
            ecma, unicode = (f"[{'^' * found[1].isupper()}{each}]" for each in _SHORTHANDS[found[1].lower()])
            return Characters(ecma, unicode)
        if found := self._take(r"\\[pP](\{[\w=]+\}|[A-Z])"):
            return Characters(f"[{found[0]}]", f"[{found[0]}]")
        if found := self._take(r"\\([tnrfv]|0(?!\d))"):
            return _CONTROLS[found[1]]
        if found := self._take(r"\\c([A-Za-z])"):
            return chr(ord(found[1]) % 32)
        if found := self._take(r"\\u([dD][89abAB]H{2})\\u([dD][c-fC-F]H{2})".replace("H", "[0-9a-fA-F]")):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        if found := self._take(r"\\(?:x(H{2})|u(H{4})|[ux]\{(H{1,5}|10H{4})\})".replace("H", "[0-9a-fA-F]")):
            return chr(int(found[1] or found[2] or found[3], 16))
        raise self.refusal(self.source[self.at : self.at + 2] or "an unmatched bracket")


def _readings(atom: str | Characters) -> tuple[str, str]:
    return (f"[{escaped(atom)}]", f"[{escaped(atom)}]") if isinstance(atom, str) else (atom.ecma, atom.unicode)
