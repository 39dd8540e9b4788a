"""Gives a model its adapter slots, and lays an adapter out as they hold it."""

from collections.abc import Iterator, Sequence

import numpy as np
from flax import nnx

from jaxserve.engine.request import Adapter, AdapterFormat
from jaxserve.errors import StartupError
from jaxserve.layers.linear import Linear
from jaxserve.layers.lora import LowRank
from jaxserve.layers.moe import Experts
from jaxserve.models.base import CausalLM
from jaxserve.weights.split import WHOLE, Dim, Split
from jaxserve.weights.walking import walk
from jaxserve.weights.weight import Weight, dims_of, part_bytes, value


def add_slots(model: CausalLM, count: int, rank: int, only: Sequence[str] = ()) -> None:
    """To each product of the backbone, or to the modules with one of `only` in a part's name. Nothing is allocated."""
    products, chosen = list(_products(model)), set[int]()
    for piece in only:
        named = {id(module) for module, _, parts, *_ in products if any(f".{piece}." in f".{name}." for name in parts)}
        if not named:
            words = {word for _, _, parts, *_ in products for name in parts for word in name.split(".")}
            known = ", ".join(sorted(word for word in words if not word.isdigit()))
            raise StartupError(f"--lora-target-modules names {piece}, which this model lacks. It has {known}.")
        chosen |= named
    for module, attribute, parts, inputs, experts in products:
        if not only or id(module) in chosen:
            slots = LowRank(tuple(parts.values()), inputs, experts, count, rank, model.dtype, model.split)
            setattr(module, attribute, slots)


def slots_of(model: CausalLM) -> dict[tuple[str, ...], LowRank]:
    """By the names of their parts, as `fitting.short_name` gives them."""
    found = ((tuple(parts), getattr(module, attribute)) for module, attribute, parts, *_ in _products(model))
    return {names: slots for names, slots in found if slots is not None}


def slot_bytes(model: CausalLM) -> int:
    """Of all slots, on each device."""
    return part_bytes(list(slots_of(model).values()), model.split)


def adapter_format(model: CausalLM) -> AdapterFormat | None:
    if not (found := slots_of(model)):
        return None
    targets = {
        name: (slots.stack.count, WHOLE.width(part), WHOLE.width(slots.inputs))
        for names, slots in found.items()
        for name, part in zip(names, slots.parts, strict=True)
    }
    first, tower = next(iter(found.values())), model.tower_class.tensors if model.tower_class else ()
    unused = tuple(glob for glob, _ in model.skipped)
    return AdapterFormat(len(value(first.a)), first.rank, model.dtype.name, targets, tuple(tower), unused)


def laid_out(adapter: Adapter, names: Sequence[str], slots: LowRank, split: Split) -> list[tuple[Weight, np.ndarray]]:
    """One slot of A and of B, for all devices. Zeros fill the ranks and the parts that the adapter lacks."""
    assert adapter.factors is not None
    dtype, widths = value(slots.a).dtype, [WHOLE.width(part) for part in slots.parts]
    bits, experts = f"u{dtype.itemsize}", slots.stack.count
    a = np.zeros((experts, len(names), slots.rank, WHOLE.width(slots.inputs)), bits)
    b = np.zeros((experts, slots.rank, sum(widths)), bits)
    for at, name in enumerate(names):
        if name in adapter.factors:
            own_a, own_b = adapter.factors[name]
            rank, start = own_a.shape[1], sum(widths[:at])
            a[:, at, :rank], b[:, :rank, start : start + widths[at]] = own_a, own_b
    return [
        (weight, _by_device(whole.reshape(1, -1, whole.shape[-1]), dims_of(weight)[-1], split).view(dtype))
        for weight, whole in ((slots.a, a), (slots.b, b))
    ]


def _by_device(whole: np.ndarray, columns: Dim, split: Split) -> np.ndarray:
    """Each device's columns, one device after another. Experts are in that order already."""
    if not split.cuts(columns):
        return whole
    spans = (span for shard in range(split.devices) for span in split.spans(columns, shard))
    return np.concatenate([whole[..., span.start : span.stop] for span in spans], axis=-1)


def _products(model: CausalLM) -> Iterator[tuple[nnx.Module, str, dict[str, Dim], Dim, int]]:
    """Each module with its attribute for slots, its parts' outputs by name, its inputs, and its count of experts."""
    for path, module in walk(model.model, Linear | Experts):
        if isinstance(module, Linear):
            parts = {".".join([*path[:-1], name]): dim for name, dim in module.parts}
            yield module, "lora", parts, module.inputs, 1
        else:
            name, hidden, count = ".".join(path), module.hidden, module.stack.count
            yield module, "gate_up_lora", {f"{name}.gate_proj": hidden, f"{name}.up_proj": hidden}, module.width, count
            yield module, "down_lora", {f"{name}.down_proj": module.width}, hidden, count
