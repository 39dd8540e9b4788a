"""Errors as OpenAI's clients read them."""

import http
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.errors import GenerationError, RequestError

_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError", 500: "InternalServerError"}


class UnknownModelError(RequestError):
    pass


def error_body(error: Exception) -> dict[str, Any]:
    param = None
    if isinstance(error, RequestError):
        status, message, param = 404 if isinstance(error, UnknownModelError) else 400, str(error), error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = (
            500,
            str(error) if isinstance(error, GenerationError) else "Internal error: see the server's log.",
        )
    kind = _TYPES.get(status, http.HTTPStatus(status).phrase)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


async def error_response(request: Request, error: Exception) -> Response:
    body = error_body(error)
    return JSONResponse(body, body["error"]["code"], getattr(error, "headers", None))
