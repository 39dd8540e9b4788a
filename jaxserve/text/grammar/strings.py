"""What a schema asks of a string, as a terminal."""

from typing import NamedTuple

from jaxserve.text.grammar.lark import Language, Rules, lark_text
from jaxserve.text.grammar.patterns import Patterns
from jaxserve.text.salts import salted_cache

_HEX = "[0-9a-fA-F]"
_CODE_POINT = rf"([0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_ANY_JSON_CHARACTER = rf'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u{_CODE_POINT}'
_FOURTHS = "(0[48]|[2468][048]|[13579][26])"
_DAYS = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-{_DAYS}|([0-9]{{2}}{_FOURTHS}|{_FOURTHS}00)-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_DURATION = "P(nW|(nY(nM(nD)?)?|nM(nD)?|nD)(t)?|t)".replace("t", "T(nH(nM(nS)?)?|nM(nS)?|nS)")
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "({})".format(
    "|".join(
        [
            "(g:){7}g|::(g(:g){0,6})?|(g:){7}:",
            *(f"(g:){{{before}}}:(g(:g){{0,{6 - before}}})?" for before in range(1, 7)),
            f"::([fF]{{4}}:)?{_IPV4}",
        ]
    ).replace("g", f"{_HEX}{{1,4}}")
)
_IPV4_PREFIX, _IPV6_PREFIX = "/(3[0-2]|[12]?[0-9])", "/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_NAME = f"([A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH = f"({_NAME}|[:@/])*"
_QUERY = rf"(\?({_NAME}|[:@/?])*)?(#({_NAME}|[:@/?])*)?"
_AUTHORITY = rf"//(({_NAME}|:)+@)?({_HOST}|\[{_IPV6}\])(:([0-5]?[0-9]{{1,4}}|6[0-4][0-9]{{3}}|65[0-4][0-9]{{2}}))?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}(/{_PATH})?|(///|/)?{_NAME}{_PATH}){_QUERY}"
_REFERENCE = f"{_URI}|({_AUTHORITY}(/{_PATH})?|/?({_NAME}+(/{_PATH})?)?){_QUERY}"
_POINTER = "(/([^/~]|~[01])*)*"
# JSON Schema's formats, and those of pydantic that have a syntax. Any other name is an annotation.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION.replace("n", "[0-9]{1,9}"),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    "hostname": f"(?=.{{1,253}}$){_HOST}",
    "idn-hostname": f"(?=.{{1,253}}$)(?!.*--){_HOST}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), f"{_IPV4}({_IPV4_PREFIX})?"),
    **dict.fromkeys(("ipv6interface", "ipv6network"), f"{_IPV6}({_IPV6_PREFIX})?"),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4}({_IPV4_PREFIX})?|{_IPV6}({_IPV6_PREFIX})?"),
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": rf"({_NAME}|[:@/?#]|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uuid": "h{8}(-h{4}){3}-h{12}".replace("h", _HEX),
    **{f"uuid{n}": f"h{{8}}-h{{4}}-{n}h{{3}}-[89abAB]h{{3}}-h{{12}}".replace("h", _HEX) for n in range(1, 9)},
    "base64": "(c{4})*(c{2}==|c{3}=)?".replace("c", "[A-Za-z0-9+/]"),
    "base64url": "(c{4})*(c{2}==|c{3}=)?".replace("c", "[A-Za-z0-9_-]"),
}


class Strings(NamedTuple):
    least: int = 0
    most: int | None = None
    formats: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()  # patterns that must not match
    excluded: tuple[str, ...] = ()

    @property
    def only_counts(self) -> bool:
        return self == Strings(self.least, self.most)

    @property
    def repetition(self) -> str:
        return f"{{{self.least},{'' if self.most is None else self.most}}}"

    @property
    def is_empty(self) -> bool:
        if self.most is not None and self.least > self.most:
            return True
        is_endless = self.most is None and not (self.formats or self.patterns or self.lacking)
        return not (self.only_counts or is_endless) and _language(self).is_empty

    def has(self, text: str) -> bool:
        if not self.least <= len(text) <= (len(text) if self.most is None else self.most) or text in self.excluded:
            return False
        patterned = Strings(0, None, self.formats, self.patterns, self.lacking)
        return patterned.only_counts or text in _language(patterned)

    def terminal(self, spelling: Patterns) -> str:
        if spelling.in_json and self.only_counts:  # Anything else must know a character by its one spelling.
            return spelling.rules.terminal(f"/({_ANY_JSON_CHARACTER}){self.repetition}/")
        conditions = [spelling.matching(FORMATS[name]) for name in self.formats]
        conditions += [*map(spelling.containing, self.patterns), *map(spelling.lacking, self.lacking)]
        if self.least or self.most is not None or not conditions:
            conditions.append(f"/{spelling.character}{self.repetition}/")
        if self.excluded:
            conditions.append(f"~({' | '.join(lark_text(spelling.spelled(text)) for text in self.excluded)})")
        return spelling.rules.terminal(" & ".join(conditions))


@salted_cache(256)
def _language(strings: Strings) -> Language:
    rules = Rules()
    return Language(rules, strings.terminal(Patterns(rules)))
