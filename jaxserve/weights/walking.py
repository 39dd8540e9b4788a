"""Finds the modules and weights inside a module."""

from typing import Any

from flax import nnx

Path = tuple[str, ...]


def nodes_in(module: nnx.Module, kind: Any) -> list[Any]:
    """Each node of that kind, the module itself included."""
    return [node for _, node in walk(module, kind)]


def walk(root: Any, kind: Any, start: Path = ()) -> list[tuple[Path, Any]]:
    """The modules or weights of that kind, in the order of `nnx.iter_graph`, which visits every static value too."""
    found, seen = [], set()

    def visit(path: Path, node: Any) -> None:
        seen.add(id(node))
        if isinstance(node, nnx.Module):
            for name, child in enumerate(node) if isinstance(node, nnx.List) else sorted(vars(node).items()):
                if issubclass(type(child), (nnx.Module, nnx.Variable)) and id(child) not in seen:
                    visit((*path, str(name)), child)
        if issubclass(type(node), kind):  # Flax's `isinstance` for variables is slow.
            found.append((path, node))

    visit(start, root)
    return found
