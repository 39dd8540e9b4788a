"""Caches of what clients send. A hit can be timed, so requests with different salts share no entry."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxserve.errors import RequestError

T = TypeVar("T")

_salt = contextvars.ContextVar[str | None]("salt", default=None)


def check_cache_salt(salt: str | None) -> None:
    if salt is not None and not (
        isinstance(salt, str) and len(salt) <= 1024 and salt.encode(errors="replace").decode() == salt
    ):
        raise RequestError("cache_salt must be text of at most 1024 characters.", "cache_salt")


@contextlib.contextmanager
def salted(salt: str | None) -> Iterator[None]:
    token = _salt.set(salt)
    try:
        yield
    finally:
        _salt.reset(token)


def salted_cache(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`functools.lru_cache`, with the salt in force as part of each key."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached = functools.lru_cache(size)(lambda salt, *arguments: function(*arguments))

        @functools.wraps(function)
        def look_up(*arguments: Any) -> T:
            return cached(_salt.get(), *arguments)

        return look_up

    return decorate
