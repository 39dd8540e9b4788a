"""Walks an SDK's request types, and makes a small request for each value that each field may have."""

import collections.abc
import types
import typing
from typing import NamedTuple

import pydantic
from typing_extensions import get_type_hints, is_typeddict

_WRAPPERS = (typing.Required, typing.NotRequired, typing.Annotated)
_NEEDED = ("type", "schema", "image_url", "call_id")  # optional in some types, though the object means nothing without


class Case(NamedTuple):
    path: tuple[str, ...]  # the keys down to the field, and after a colon each `type`, `role` or listed value
    body: object
    others: list  # the same with the field left out, or at its other values


def alternatives(kind):
    """Without null, and without the classes of replies, which the SDKs dump to the same keys."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _WRAPPERS:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in arguments for each in alternatives(member)]
    if origin is typing.Literal:
        return [typing.Literal[value] for value in arguments]
    is_reply = isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
    is_file = (origin or kind).__name__ in ("IO", "PathLike")
    return [] if kind is types.NoneType or is_reply or is_file else [kind]


def _is_list(kind):
    return typing.get_origin(kind) not in (None, dict, typing.Literal, collections.abc.Mapping)


def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _is_required(kind):
    origin = typing.get_origin(kind)
    return origin is typing.Required or (origin is typing.Annotated and _is_required(typing.get_args(kind)[0]))


class Walk:
    """`samples` has values by key, where not just any value of the type would be valid. `is_served` prunes."""

    def __init__(self, samples, is_served):
        self._samples, self._is_served = samples, is_served

    def least(self, kind, key):
        if typing.get_origin(kind) is typing.Literal:
            return typing.get_args(kind)[0]
        if is_typeddict(kind):
            needed = {name: field for name, field in _fields(kind).items() if _is_required(field) or name in _NEEDED}
            return {name: self.least(alternatives(field)[0], name) for name, field in needed.items()}
        if _is_list(kind):
            return [self.least(alternatives(typing.get_args(kind)[0])[0], key)]
        plain = typing.get_origin(kind) or kind
        default = {str: "word", int: 2, float: 0.5, bool: True}.get(plain, {"key": "word"})
        return self._samples.get((key, type(default)), default)

    def cases(self, kind, place, path, absent):
        """`place` puts a value of `kind` in a request, and `absent` is the requests that lack it."""
        members = alternatives(kind)
        bodies = [place(self.least(member, path[-1])) for member in members]
        for member, body in zip(members, bodies, strict=True):
            least = self.least(member, path[-1])
            if _is_list(member):
                yield from self.cases(typing.get_args(member)[0], lambda item: place([item]), path, absent)
                continue
            tag = least.get("type", least.get("role")) if is_typeddict(member) else least
            tags = (f":{tag}",) if isinstance(tag, str) and member is not str else ()
            if least != {} or not self._is_served(body):
                yield Case((*path, *tags), body, [*absent, *(other for other in bodies if other != body)])
            if is_typeddict(member) and self._is_served(body):
                yield from self.fields(member, least, place, (*path, *tags))

    def fields(self, kind, least, place, path=()):
        for name, field in _fields(kind).items():
            if name == "type" or (name == "role" and len(alternatives(field)) == 1):
                continue
            absent = [place({key: value for key, value in least.items() if key != name})]
            yield from self.cases(field, lambda value, name=name: place(least | {name: value}), (*path, name), absent)
