"""Reads a template's source as transformers does, and spares it the work of idle loops."""

import re

import jinja2
from jinja2 import nodes

from jaxserve.errors import RequestError


def parse(source: str) -> nodes.Template:
    plain = re.sub(r"({%[-+]?\s*)(end)?generation\b", r"\1\2with", source)  # transformers' own tag
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    try:
        environment.compile(plain)  # Some mistakes, such as an unknown filter, show only now.
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise RequestError(f"The chat template failed: {error}", "chat_template") from None
    return environment.parse(plain)


def with_early_exits(source: str, tree: nodes.Template) -> str:
    """The same template, where a loop that does nothing once a flag is set ends there.

    Gemma 4's has two that run from each message to the last, which takes seconds for a thousand messages.
    """
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", source)
    namespaces = {
        each.target.name
        for each in tree.find_all(nodes.Assign)
        if isinstance(each.target, nodes.Name)
        and isinstance(each.node, nodes.Call)
        and each.node.node == nodes.Name("namespace", "load")
    }
    for loop in tree.find_all(nodes.For):
        match loop.body:
            case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) as guard] | [
                nodes.If(test=flag, body=[]) as guard
            ] if isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name) and not loop.else_:
                spelt, line = f"{flag.node.name}.{flag.attr}", lines[guard.lineno - 1]
                tags = list(re.finditer(rf"({{%[-+]?\s*)if (?:not )?{re.escape(spelt)}\s*[-+]?%}}", line))
                if len(tags) == 1 and flag.node.name in namespaces:
                    exit = f"{tags[0][1]}if {spelt} %}}{{% break %}}{{% endif %}}"
                    lines[guard.lineno - 1] = line[: tags[0].start()] + exit + line[tags[0].start() :]
    return "".join(lines)
