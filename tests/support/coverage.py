"""Checks the tables that name a test for each flag and field."""

import ast
import functools
import re
from pathlib import Path

_TESTS = Path(__file__).parents[1]


def mentions(test, name):
    """Whether `file::test` exists, and it or a definition of its file that it uses spells `name`."""
    file, function = test.split("::")
    definitions, sources, wanted = _definitions(file), {}, [function]
    while wanted:
        if (used := wanted.pop()) in definitions and used not in sources:
            sources[used] = ast.unparse(definitions[used])
            wanted += [getattr(node, "id", getattr(node, "arg", None)) for node in ast.walk(definitions[used])]
    return any(re.search(rf"(?<![a-z]){name}(?![a-z])", source.replace("-", "_")) for source in sources.values())


@functools.cache
def _definitions(file):
    found = {}
    for node in ast.parse((_TESTS / file).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found |= {name.id: node for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)}
    return found
