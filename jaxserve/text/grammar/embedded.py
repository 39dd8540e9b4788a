"""A client's Lark grammar for one string, rewritten to stand inside a call."""

import json
import re
from collections.abc import Callable

from jaxserve.text.grammar.lark import UnenforceableError, lark_text
from jaxserve.text.grammar.patterns import Patterns
from jaxserve.text.grammar.regexes import escaped

_TEXT = r'"(?:\\.|[^"\\\n])*"'
_NAME = r"[A-Za-z_][\w-]*"
_WORD = re.compile(
    rf"""(?P<space>[ \t\r]+|(?://|\#).*|->\s*{_NAME}|\n(?=(?:\s|(?://|\#).*\n)*\|))
    | (?P<range>(?P<first>{_TEXT})\s*\.\.\s*(?P<last>{_TEXT}))
    | (?P<text>(?P<quoted>{_TEXT})(?P<any_case>i\b)?)
    | (?P<regex>/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[a-z]*))
    | (?P<common>%import[ \t]+common(?:\.(?P<one>\w+)(?:\s*->\s*(?P<alias>\w+))?|\s*\((?P<many>[\w\s,]+)\)))
    | (?P<head>[?!]?(?P<defined>{_NAME})(?:\.-?\d+)?[ \t]*:|%ignore\b)
    | (?P<name>{_NAME})
    | (?P<operator>[|()\[\]*+?]|~\s*\d+(?:\.\.\d+)?|\{{\d*,?\d*\}})
    | (?P<end>\n)
    | (?P<unknown>\S+|\s)""",
    re.VERBOSE,
)
_FLOAT = r"([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"({_FLOAT}|[0-9]+)"}
_COMMON = {  # what `%import common` offers
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}
_IGNORED = "%ignore"


class EmbeddedGrammar:
    """All that does not recurse becomes a terminal, so that no part of it can swallow the markup that follows."""

    def __init__(self, source: str, spelling: Patterns, confine: Callable[[str], str]) -> None:
        """`confine` keeps a terminal from spelling the markup that ends the string."""
        self._spelling, self._rules = Patterns(spelling.rules, spelling.in_json, "unicode"), spelling.rules
        self._confine = confine
        self._bodies: dict[str, list[re.Match[str] | str]] = {}
        self._names: dict[str, str] = {}
        self._read(source)
        self._regular: set[str] = set()
        while found := {name for name in self._bodies.keys() - self._regular if self._uses(name) <= self._regular}:
            self._regular |= found
        self.is_terminal = "start" in self._regular
        self.start = self._name("start")

    def _read(self, source: str) -> None:
        body: list[re.Match[str] | str] | None = None
        for word in _WORD.finditer(source.removeprefix("\ufeff")):
            if word["common"]:
                for name in re.findall(r"\w+", word["one"] or word["many"]):
                    if name not in _COMMON:
                        raise UnenforceableError(f"common.{name} in its grammar")
                    self._bodies[word["alias"] or name] = [self._spelling.matching(_COMMON[name])]
            elif word["head"] and body is None:
                body = self._bodies.setdefault(word["defined"] or _IGNORED, [])
                body += ["|"] * bool(body)
            elif word["end"]:
                body = None
            elif not word["space"]:
                if body is None or word["head"] or word["unknown"]:
                    raise UnenforceableError(f"{word[0][:50]!r} in its grammar")
                body.append(word)

    def _uses(self, name: str) -> set[str]:
        return {word[0] for word in self._bodies[name] if isinstance(word, re.Match) and word["name"]}

    def _name(self, name: str) -> str:
        if name not in self._bodies:
            raise UnenforceableError(f"a grammar that does not define {name}")
        if name not in self._names:
            self._names[name] = self._rules.reserve("T" if name in self._regular else "r")
            words = (self._word(word, name) for word in self._bodies[name])
            self._rules.define(self._names[name], " ".join(words) or '""')
        return self._names[name]

    def _word(self, word: re.Match[str] | str, within: str) -> str:
        if isinstance(word, str) or word["operator"]:
            return word if isinstance(word, str) else word[0]
        spelled = self._name(word[0]) if word["name"] else self._literal(word)
        if _IGNORED in self._bodies and _is_rule(within) and not (word["name"] and _is_rule(word[0])):
            spelled = f"({self._name(_IGNORED)}* {spelled})"
        if within in self._regular or (word["name"] and word[0] not in self._regular):
            return spelled
        return self._rules.terminal(self._confine(spelled))

    def _literal(self, word: re.Match[str]) -> str:
        if word["regex"]:
            return self._spelling.matching(f"(?{word['flags']}:{word['pattern']})")
        if word["range"]:
            return self._spelling.matching(f"[{_as_regex(word['first'])}-{_as_regex(word['last'])}]")
        if word["any_case"]:
            return self._spelling.matching(f"(?i:{_as_regex(word['quoted'])})")
        return lark_text(self._spelling.spelled(_unquoted(word["quoted"])))


def _is_rule(name: str) -> bool:
    return name != _IGNORED and name.lstrip("_")[:1].islower()


def _unquoted(quoted: str) -> str:
    try:
        return json.loads(
            re.sub(r"\\(.)", lambda found: r"\u00" if found[1] == "x" else found[0], quoted), strict=False
        )
    except ValueError:
        raise UnenforceableError(f"{quoted[:50]} in its grammar") from None


def _as_regex(quoted: str) -> str:
    return "".join(map(escaped, _unquoted(quoted)))
