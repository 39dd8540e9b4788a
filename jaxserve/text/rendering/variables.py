"""A template's variables. One that it would misread, or that is meant for another, is refused."""

import difflib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jinja2.meta
from jinja2 import nodes

from jaxserve.errors import RequestError

PARAM = "chat_template_kwargs"
_MOST_VARIABLES = 256
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_FROM_FIELDS = ("enable_thinking", "reasoning_effort", "verbosity")  # Requests' fields set these for any template.
_NOT_VARIABLES = ("thinking_token_budget",)  # fields that are mistaken for variables


class Variables:
    def __init__(
        self, source: str, tree: nodes.Template, reserved: Collection[str], probe: Callable[[Mapping[str, Any]], str]
    ) -> None:
        """`reserved` names are transformers' own. `probe` renders a question, or gives "" if the template refuses."""
        self._source, self._reserved, self._probe = source, reserved, probe
        self.read = jinja2.meta.find_undeclared_variables(tree) - {*reserved, "raise_exception", "strftime_now"}
        # Jinja also counts a local that only some branches set. An input that is set has a default.
        tests = (test.node for test in tree.find_all(nodes.Test) if test.name in ("defined", "undefined", "none"))
        defaults = (each.node for each in tree.find_all(nodes.Filter) if each.name in ("default", "d"))
        optional = {node.name for node in (*tests, *defaults) if isinstance(node, nodes.Name)}
        local = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "store"} - optional
        self._inputs = self.read - local - {"bos_token", "eos_token"}
        uses = set(_uses(tree, is_condition=False))
        switches = {name for name in self._inputs if (name, "switch") in uses and (name, "value") not in uses}
        self._switches = switches | {"enable_thinking"}

    def check(self, given: Mapping[str, Any]) -> None:
        """A name that resembles none of the template's is for another model, and cannot change the answer."""
        if not isinstance(given, Mapping) or len(given) > _MOST_VARIABLES:
            raise RequestError(f"{PARAM} must be an object of at most {_MOST_VARIABLES} variables.", PARAM)
        if clashes := sorted(given.keys() & self._reserved):
            raise RequestError(f"{PARAM} cannot set {', '.join(clashes)}.", PARAM)
        for name, value in given.items():
            if value is None:
                continue
            if name in self._switches and not isinstance(value, bool):
                raise RequestError(f"{PARAM}.{name} must be true or false, not {value!r:.100}.", PARAM)
            if name in self.read or name in _FROM_FIELDS:
                continue
            if (meant := _meant(name, self._inputs)) and given.get(meant) is None:
                raise RequestError(
                    f"{PARAM} has {name:.100}, which the template never reads. Did you mean {meant}?", PARAM
                )
            if field := _meant(name, _NOT_VARIABLES, or_part=False):
                problem = f"which the template never reads. {field} is a parameter of its own."
                raise RequestError(f"{PARAM} has {name:.100}, {problem}", PARAM)

    def translated(self, variables: dict[str, Any]) -> dict[str, Any]:
        """In the template's own words."""
        if "enable_thinking" in variables and "thinking" in self._switches and "enable_thinking" not in self.read:
            variables = {"thinking": variables["enable_thinking"]} | variables
        if "reasoning_effort" in self.read and isinstance(effort := variables.get("reasoning_effort"), str):
            variables = variables | {"reasoning_effort": self._nearest_efforts.get(effort, effort)}
        return variables

    @functools.cached_property
    def _nearest_efforts(self) -> dict[str, str]:
        """For each level that the template refuses or ignores. Of two that are as near, the lower."""
        prompts = {
            level: self._probe({"enable_thinking": True, "reasoning_effort": level})
            for level in ("?", "none", *_EFFORTS)
        }
        known = [
            level
            for level in _EFFORTS
            if prompts[level] and (prompts[level] != prompts["?"] or re.search(f"[\"']{level}[\"']", self._source))
        ]
        nearest = {"none": known[0]} if known and not prompts["none"] else {}
        for rank, level in enumerate(_EFFORTS):
            # An ignored level gets the template's default, which is nearer than one from the other side of medium.
            middle = _EFFORTS.index("medium")
            choices = [
                each for each in known if not prompts[level] or (_EFFORTS.index(each) - middle) * (rank - middle) > 0
            ]
            distances = {each: abs(_EFFORTS.index(each) - rank) for each in choices}
            nearest[level] = min(distances, key=distances.__getitem__, default=level)
        return nearest


def _meant(name: str, known: Collection[str], *, or_part: bool = True) -> str | None:
    """The name that this one misspells, or is a part of."""
    letters = {_letters(each): each for each in sorted(known, key=lambda each: (len(each), each))}
    typed = _letters(str(name)[:100])
    close = difflib.get_close_matches(typed, letters, n=1, cutoff=0.8)
    close += [each for each in letters if or_part and len(typed) > 4 and typed in each]
    return letters[close[0]] if close else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _uses(node: nodes.Node, *, is_condition: bool) -> Iterator[tuple[str, str]]:
    """Each reading of a variable, as a `switch` or as a `value`. Asking whether it is defined is neither."""
    match node:
        case nodes.Name(name=name, ctx="load"):
            yield name, "switch" if is_condition else "value"
        case nodes.Test(node=nodes.Name(), name="defined" | "undefined" | "none"):
            pass
        case (
            nodes.Not(node=inner)
            | nodes.Test(node=inner, name="true" | "false")
            | nodes.Test(node=inner, args=[nodes.Const(value=bool())])
            | nodes.Filter(node=nodes.Node() as inner, name="default", args=[nodes.Const(value=bool())])
            | nodes.Compare(expr=inner, ops=[nodes.Operand(expr=nodes.Const(value=bool()))])
        ):
            yield from _uses(inner, is_condition=True)
        case _:
            passes_on = is_condition and isinstance(node, nodes.And | nodes.Or)
            for child in node.iter_child_nodes():
                is_test = isinstance(node, nodes.If | nodes.CondExpr) and child is node.test
                is_guard = isinstance(node, nodes.And) and child is node.left
                yield from _uses(child, is_condition=passes_on or is_test or is_guard)
