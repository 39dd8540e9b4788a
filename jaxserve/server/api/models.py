"""`GET /v1/models`, and one of them."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.server.api.route import Route
from jaxserve.server.service import Service
from jaxserve.server.streaming import Json


def _cards(service: Service) -> list[Json]:
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "jaxserve",
        "root": service.config.model,
        "parent": None,
        "max_model_len": service.frontend.limits.max_model_len,
        "permission": [],
    }
    cards = [{"id": name, **card} for name in service.config.model_names]
    for name, adapter in service.adapters.by_name.items():
        cards.append({"id": name, **card, "root": adapter.path, "parent": adapter.parent})
    return cards


def _list(service: Service, request: Request, raw: bytes) -> Response:
    """One entry for each name that a request's `model` may have."""
    return JSONResponse({"object": "list", "data": _cards(service)})


def _retrieve(service: Service, request: Request, raw: bytes) -> Response:
    """One entry of /v1/models."""
    cards, name = {card["id"]: card for card in _cards(service)}, request.path_params["model"]
    if name not in cards:
        raise service.no_such_model(name)
    return JSONResponse(cards[name])


ROUTES = [Route("GET", "/v1/models", _list), Route("GET", "/v1/models/{model:path}", _retrieve)]
