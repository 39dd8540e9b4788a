"""Ties a model's modules to a checkpoint's tensors: their names, and how each is stored."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from jaxserve.weights.matrix import Storage, StorageAware
from jaxserve.weights.packing import Format, Packing, Unused
from jaxserve.weights.split import Split
from jaxserve.weights.tensors import TensorInfo
from jaxserve.weights.walking import Path, walk
from jaxserve.weights.weight import Source, Weight

Node = TypeVar("Node")
_STACKED = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)(\w*)")


class Model(Protocol):
    """What loading needs of a model. A module's path, with a weight's `Source`, is the tensor's name."""

    split: Split
    backbone_name: str
    skipped: tuple[tuple[str, str], ...]
    unused: tuple[Unused, ...]
    lm_head: Any
    tower: Any
    draft_model: Any


def weights_of(model: Model, *, tower_only: bool = False) -> Iterator[tuple[Weight, list[Source]]]:
    """Each weight with its sources, by their full names in the checkpoint. Adapter slots and shortlists have none."""
    for path, weight in find(model, Weight, tower_only):
        if weight.sources[0].name:
            yield weight, [source._replace(name=full_name(path[:-1], source.name)) for source in weight.sources]


def embedding_name(model: Model) -> str:
    return full_name((model.backbone_name,), "embed_tokens.weight")


def packings_of(model: Model) -> set[Packing]:
    return {weight.packing for _, weight in find(model, Weight) if weight.packing}


def adopt_storage(model: Model, format: Format, layout: Mapping[str, TensorInfo] | None) -> None:
    """Gives each module the weights that the checkpoint has for it. With no `layout`, the config's word is taken."""
    modules: dict[str, dict[str, TensorInfo]] = collections.defaultdict(dict)
    for name, info in (layout or {}).items():
        module, suffix = _module_and_suffix(name)
        modules[module][suffix] = info

    def packing(name: str) -> Packing | None:
        module, _ = _module_and_suffix(name)
        if layout is not None:
            found = format.packing(module, modules[module])
            return found and found.as_stored(modules[module])
        return None if model.tower and name.startswith(model.tower.name) else format.packing(module, None)

    def storage_at(path: Path) -> Storage:
        return Storage(
            lambda name: bool(modules[_module_and_suffix(full_name(path, name))[0]]),
            lambda name: packing(full_name(path, name)),
        )

    for path, stored in find(model, StorageAware):
        stored.adopt(storage_at(path))
    model.unused = format.unused


def find(model: Model, kind: type[Node], tower_only: bool = False) -> Iterator[tuple[Path, Node]]:
    """Each node of that kind, with its path as the checkpoint spells it."""
    stored_as = {"model": model.backbone_name}
    stored_as |= {part: module.name for part in ("tower", "draft_model") if (module := getattr(model, part))}
    for (first, *rest), node in walk(model.tower, kind, ("tower",)) if tower_only else walk(model, kind):
        yield (stored_as.get(first, first), *rest), node


def full_name(module: Path, relative: str) -> str:
    *ups, name = relative.split("/")
    return ".".join(filter(None, [*module[: len(module) - len(ups)], name]))


def _module_and_suffix(name: str) -> tuple[str, str]:
    """The inverse of `Field.name`."""
    if stacked := _STACKED.fullmatch(name):
        return stacked[1], f"weight{stacked[2]}"
    module, _, suffix = name.rpartition(".")
    return module, suffix
