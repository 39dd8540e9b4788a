"""A regex as a terminal: over a string's own characters, or over their spelling between JSON's quotes."""

import dataclasses
import json
from typing import Literal

from jaxserve.text.grammar.lark import ANY_BYTES, NOTHING, Language, Rules, UnenforceableError
from jaxserve.text.grammar.regexes import Anchor, Characters, Choice, Lookahead, Node, Repeat, escaped, parse_regex
from jaxserve.text.salts import salted_cache

_NEED_ESCAPES = ['"', "\\", *map(chr, range(32))]
# The one way in which `json.dumps` spells each character.
JSON_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'


@dataclasses.dataclass(frozen=True)
class Patterns:
    """`dialects` says whether a text must match in all of them, in any, or just in that of a grammar's regexes."""

    rules: Rules
    in_json: bool = False
    dialects: Literal["all", "any", "unicode"] = "all"

    @property
    def character(self) -> str:
        return JSON_CHARACTER if self.in_json else "(?s:.)"

    @property
    def any_text(self) -> str:
        return f"/{self.character}*/"

    def spelled(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1] if self.in_json else text

    def containing(self, source: str, rest: str | None = None) -> str:
        """The texts in which the pattern matches anywhere."""
        tree, rest = parse_regex(source), rest or self.any_text
        if not _asserts(tree):
            return f"({self.any_text} /{self._plain(tree)}/ {rest})"
        at_start, later = self._then((tree,), rest, True), self._then((tree,), rest, False)
        return at_start if later == NOTHING else f"({at_start} | /{self.character}+/ {later})"

    def lacking(self, source: str) -> str:
        return f"({self.any_text} & ~{self._opposite.containing(source, ANY_BYTES)})"

    def matching(self, source: str) -> str:
        """The texts that the pattern matches whole."""
        return self._then((parse_regex(source),), '""', True)

    @property
    def _opposite(self) -> "Patterns":
        """To fail in all dialects is not to match in any."""
        if self.dialects == "unicode":
            return self
        return dataclasses.replace(self, dialects="any" if self.dialects == "all" else "all")

    def _then(self, nodes: tuple[Node, ...], rest: str, at_start: bool | None) -> str:
        """The nodes and then `rest`, which an assertion among them is about. None is a start that may be past."""
        first = next((at for at, node in enumerate(nodes) if _asserts(node)), len(nodes))
        if lead := nodes[:first]:
            has_moved = at_start is False or any(map(_consumes, lead))
            rest = self._then(nodes[first:], rest, False if has_moved else None)
            return rest if rest == NOTHING else self.rules.terminal(f"/{self._plain(Choice((lead,)))}/ {rest}")
        if not nodes:
            return rest
        node = nodes[0]
        is_still = isinstance(node, Anchor | Lookahead) or at_start is False
        rest = self._then(nodes[1:], rest, at_start if is_still else None)
        match node:
            case Anchor(is_start=True) if at_start is not None:
                return rest if at_start else NOTHING
            case Anchor(is_start=False):  # In Python, it also matches before a last newline.
                ending = f"/(?:{self._plain(chr(10))})?/" if self.dialects == "any" else '""'
                return self.rules.terminal(f"{rest} & {ending}")
            case Lookahead(ahead, is_negative):
                seen = (self._opposite if is_negative else self)._then((ahead,), ANY_BYTES, at_start)
                return self.rules.terminal(f"{rest} & {'~' * is_negative}{seen}")
            case Choice(branches):
                options = [option for each in branches if (option := self._then(each, rest, at_start)) != NOTHING]
                return self.rules.terminal(" | ".join(options)) if options else NOTHING
            case Repeat(inner, 0, 1):
                return self._then((Choice(((inner,), ())),), rest, at_start)
        raise UnenforceableError("a pattern with an anchor or a lookahead in or after a repetition")

    def _plain(self, node: Node) -> str:
        match node:
            case str():
                return "".join(map(escaped, self.spelled(node)))
            case Repeat(inner, least, most):
                return f"(?:{self._plain(inner)}){{{least},{'' if most is None else most}}}"
            case Choice(branches):
                return f"(?:{'|'.join(''.join(map(self._plain, branch)) for branch in branches)})"
        assert isinstance(node, Characters)
        members, flags = node.unicode, "i" * node.ignores_case
        if self.dialects != "unicode" and node.ecma != node.unicode:
            members = f"[{node.ecma}{'&&' * (self.dialects == 'all')}{node.unicode}]"
        if not self.in_json:
            return f"(?{flags}:{members})"
        unescaped = rf'(?{flags}:[{members}&&[^"\\\x00-\x1f]])'
        return f"(?:{'|'.join([unescaped, *map(self._plain, _needing_escapes(members))])})"


@salted_cache(1024)
def _needing_escapes(members: str) -> list[str]:
    language = Language(Rules(), f"/{members}/")
    return [character for character in _NEED_ESCAPES if character in language]


def _asserts(node: Node) -> bool:
    if isinstance(node, Choice):
        return any(_asserts(each) for branch in node.branches for each in branch)
    return _asserts(node.node) if isinstance(node, Repeat) else isinstance(node, Anchor | Lookahead)


def _consumes(node: Node) -> bool:
    """Whether a node without assertions takes at least one character."""
    if isinstance(node, Choice):
        return all(any(map(_consumes, branch)) for branch in node.branches)
    return node.least > 0 and _consumes(node.node) if isinstance(node, Repeat) else True
