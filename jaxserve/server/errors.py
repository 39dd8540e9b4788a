"""Errors as OpenAI's clients read them."""

import http
import logging
import re
import traceback
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from jaxserve.errors import JaxserveError, RequestError
from jaxserve.server.context import request_context

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError", 500: "InternalServerError"}


class NotFoundError(RequestError):
    pass


class UnavailableError(HTTPException):
    """The server is full or stopping. Clients retry a 503, here or elsewhere."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, {"retry-after": "1"})


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return 404 if isinstance(error, NotFoundError) else 400
    return error.status_code if isinstance(error, HTTPException) else 500


def message_of(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    return _printable(str(error)) if isinstance(error, JaxserveError) else "Internal error: see the server's log."


def error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    param = _printable(error.param) if isinstance(error, RequestError) and error.param else None
    kind = _TYPES.get(status, http.HTTPStatus(status).phrase)
    return {"error": {"message": message_of(error), "type": kind, "param": param, "code": status}}


def error_response(error: Exception, shape: Callable[[Exception], dict[str, Any]] = error_body) -> Response:
    note_error(error)
    return JSONResponse(shape(error), status_of(error), getattr(error, "headers", None))


def note_error(error: Exception) -> None:
    """For the request's line in the log. A bug adds its traceback, but not its message, which may quote the prompt."""
    context = request_context()
    context.reason = reason_of(error, context.fields)
    if not isinstance(error, JaxserveError | HTTPException | ClientDisconnect):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Request %r failed with %s. Traceback:\n%s", context.request_id, type(error).__name__, frames)


def reason_of(error: Exception, fields: Container[str]) -> str:
    """For the log, so with none of the request's text. Even `param` may be the client's, unless it is in `fields`."""
    if isinstance(error, HTTPException):  # These quote headers at most.
        return error.detail[:300]
    if not isinstance(error, JaxserveError):
        return "The client left." if isinstance(error, ClientDisconnect) else type(error).__name__
    field = re.split(r"[.\[]", getattr(error, "param", None) or "")[0]
    reason = error.reason or type(error).__name__
    if not error.reason and (frames := traceback.extract_tb(error.__traceback__)):
        reason += f" at {'/'.join(Path(frames[-1].filename).parts[-2:])}:{frames[-1].lineno}"
    return f"{field}: {reason}" if field in fields else reason


def _printable(text: str) -> str:
    """It may quote the request: at any length, and with half of a surrogate pair."""
    short = text if len(text) <= 2000 else f"{text[:1000]}...{text[-1000:]}"
    return short.encode(errors="backslashreplace").decode()
