"""Errors as OpenAI's clients read them."""

import http
import logging
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from jaxserve.errors import JaxserveError, RequestError

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError", 500: "InternalServerError"}


class UnknownModelError(RequestError):
    pass


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return 404 if isinstance(error, UnknownModelError) else 400
    return error.status_code if isinstance(error, HTTPException) else 500


def message_of(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    return str(error) if isinstance(error, JaxserveError) else "Internal error: see the server's log."


def error_body(error: Exception) -> dict[str, Any]:
    status, param = status_of(error), error.param if isinstance(error, RequestError) else None
    kind = _TYPES.get(status, http.HTTPStatus(status).phrase)
    return {"error": {"message": message_of(error), "type": kind, "param": param, "code": status}}


def error_response(error: Exception, shape: Callable[[Exception], dict[str, Any]] = error_body) -> Response:
    if not isinstance(error, JaxserveError | HTTPException | ClientDisconnect):
        logger.error("A request failed.", exc_info=error)
    return JSONResponse(shape(error), status_of(error), getattr(error, "headers", None))
